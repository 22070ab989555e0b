# shellcheck shell=bash
# A pod network without hostlane: the stock ptp plugin, and a static route to each other node.

wire_ptp() {
  local family peer
  local -A match=([4]=ip [6]=ip6)
  cp "$(command -v ptp)" "$(command -v host-local)" /opt/cni/bin/
  jq -n --arg subnets "$(joined "$POD_FAMILIES" pod_subnet "$MACHINE")" '
    ($subnets | split(",")) as $subnets | {
      cniVersion: "1.0.0", name: "ptp",
      plugins: [
        {type: "ptp", ipam: {
          type: "host-local", dataDir: "/run/host-local",
          ranges: [$subnets[] | [{subnet: .}]],
          routes: [$subnets[] | {dst: (if contains(":") then "::/0" else "0.0.0.0/0" end)}]}},
        {type: "portmap", capabilities: {portMappings: true}}]
    }' >/etc/cni/net.d/10-ptp.conflist

  nft 'add table inet ptp; add chain inet ptp leaving { type nat hook postrouting priority srcnat; }'
  for family in $POD_FAMILIES; do
    nft add rule inet ptp leaving "${match[$family]}" saddr "${POD_RANGE[$family]}" \
      "${match[$family]}" daddr != "${POD_RANGE[$family]}" masquerade
    for peer in "${NODES[@]}"; do
      [[ $peer == "$MACHINE" ]] || ip route add "$(pod_subnet "$peer" "$family")" via "$(node_address "$peer" "$family")"
    done
  done
}
