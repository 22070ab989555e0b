kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
networking:
  disableDefaultCNI: true
  # The lab covers iptables.
  kubeProxyMode: nftables
nodes:
  - role: control-plane
  - role: worker
  - role: worker
kubeadmConfigPatches:
  - |
    kind: KubeletConfiguration
    maxPods: 250
    allowedUnsafeSysctls: ["net.*"]
    failCgroupV1: false
