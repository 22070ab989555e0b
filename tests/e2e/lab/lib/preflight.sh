# shellcheck shell=bash
# Names what this machine lacks before the lab trips over it.

# kernel_has FEATURE SCRIPT: the script runs in namespaces that end with it.
kernel_has() {
  local output
  output=$(unshare --net --mount sh -ec "$2" 2>&1) || die "the lab needs $1: $output"
}

check_machine() {
  need_root "the lab"
  kernel_has "permission to create namespaces" true
  kernel_has "veth links (CONFIG_VETH)" 'ip link add name t0 type veth peer name t1'
  kernel_has "bridges (CONFIG_BRIDGE)" 'ip link add name t0 type bridge'
  kernel_has "nftables with NAT (CONFIG_NF_TABLES, CONFIG_NFT_NAT)" \
    'nft "add table inet t; add chain inet t c { type nat hook postrouting priority 0; masquerade; }"'
  kernel_has "the BPF file system (CONFIG_BPF_SYSCALL)" 'mount -t bpf bpf /sys/fs/bpf'
  [[ $LAB_CNI != hostlane ]] || kernel_has "VXLAN (CONFIG_VXLAN)" 'ip link add name t0 type vxlan id 1 dstport 4789'
  [[ $LAB_FAMILY$LAB_NODE_FAMILY == ipv4ipv4 ]] || kernel_has "IPv6 (CONFIG_IPV6)" 'test -e /proc/net/if_inet6'
  [[ $(findmnt -t cgroup2) ]] || die "the lab needs cgroup2 mounted at /sys/fs/cgroup or /sys/fs/cgroup/unified"
}
