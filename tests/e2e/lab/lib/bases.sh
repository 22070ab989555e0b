# shellcheck shell=bash
# Pod networks without hostlane, one for each value of LAB_CNI. They run on a node, as it boots.

# write_conflist FILE PLUGIN: the plugin, given in JSON, with host-local's addresses and portmap.
write_conflist() {
  cp "$(command -v ptp)" "$(command -v host-local)" /opt/cni/bin/
  cp "$CACHE/bin/bridge.cni" /opt/cni/bin/bridge
  jq -n --argjson plugin "$2" --arg subnets "$(joined "$POD_FAMILIES" pod_subnet "$MACHINE")" '
    ($subnets | split(",")) as $subnets | {
      cniVersion: "1.0.0", name: "base",
      plugins: [
        $plugin + {ipam: {
          type: "host-local", dataDir: "/run/host-local",
          ranges: [$subnets[] | [{subnet: .}]],
          routes: [$subnets[] | {dst: (if contains(":") then "::/0" else "0.0.0.0/0" end)}]}},
        {type: "portmap", capabilities: {portMappings: true}}]
    }' >"/etc/cni/net.d/$1"
}

masquerade() {
  local family
  local -A match=([4]=ip [6]=ip6)
  nft 'add table inet base; add chain inet base leaving { type nat hook postrouting priority srcnat; }'
  for family in $POD_FAMILIES; do
    nft add rule inet base leaving "${match[$family]}" saddr "${POD_RANGE[$family]}" \
      "${match[$family]}" daddr != "${POD_RANGE[$family]}" masquerade
  done
}

peers() { printf '%s\n' "${NODES[@]}" | grep -vx "$MACHINE" || true; }

# The stock ptp plugin, and a static route to each other node.
wire_ptp() {
  local family peer
  write_conflist 10-ptp.conflist '{"type": "ptp"}'
  masquerade
  for family in $POD_FAMILIES; do
    for peer in $(peers); do
      ip route add "$(pod_subnet "$peer" "$family")" via "$(node_address "$peer" "$family")"
    done
  done
}

# What Flannel's VXLAN backend sets up.
wire_vxlan() {
  local peer subnet
  write_conflist 10-flannel.conflist '{"type": "bridge", "isGateway": true, "hairpinMode": true, "mtu": 1450}'
  masquerade
  subnet=$(pod_subnet "$MACHINE" 4)
  ip link add flannel.1 address "02:00:00:00:01:0${MACHINE#node}" up \
    type vxlan id 1 dstport 8472 nolearning dev eth0 local "$(node_address "$MACHINE" 4)"
  ip address add "${subnet%/*}/32" dev flannel.1
  for peer in $(peers); do
    subnet=$(pod_subnet "$peer" 4)
    ip neighbour add "${subnet%/*}" lladdr "02:00:00:00:01:0${peer#node}" dev flannel.1 nud permanent
    bridge fdb add "02:00:00:00:01:0${peer#node}" dev flannel.1 dst "$(node_address "$peer" 4)" self permanent
    ip route add "$subnet" via "${subnet%/*}" dev flannel.1 onlink
  done
}

# Routes by BGP, and NetworkPolicy by iptables. Services stay with kube-proxy.
wire_kube-router() {
  write_conflist 10-kuberouter.conflist '{"type": "bridge", "bridge": "kube-bridge", "isGateway": true, "hairpinMode": true}'
  {
    wait_for 300 "the Node objects" test -e "$LAB_DIR/registered"
    KUBE_ROUTER_CNI_CONF_FILE=/etc/cni/net.d/10-kuberouter.conflist supervise kube-router \
      --kubeconfig "$PKI/admin.conf" --hostname-override "$MACHINE" --service-cluster-ip-range "${SERVICE_RANGE[4]}" \
      --run-service-proxy=false --enable-overlay=false
  } &
}
