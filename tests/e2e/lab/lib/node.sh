# shellcheck shell=bash disable=SC2034
# How a node of either kind runs the kubelet and kube-proxy.

KUBELET_FLAGS=(--kubeconfig "$PKI/$MACHINE.conf" --node-ip "$(joined "$NODE_FAMILIES" node_address "$MACHINE")"
  --housekeeping-interval 15s)
# The size of the conntrack table is machine-wide, so kube-proxy must leave it alone.
PROXY_FLAGS=(--kubeconfig "$PKI/kube-proxy.conf" --proxy-mode "$LAB_PROXY"
  --cluster-cidr "$(joined "$POD_FAMILIES" pod_range)" --bind-address "$(node_address "$MACHINE" "$PRIMARY")"
  --conntrack-max-per-core 0 --oom-score-adj 0 --kube-api-qps 100 --kube-api-burst 200)
