# shellcheck shell=bash disable=SC2034
# One lab's settings, and the names and addresses that follow from them.
# shellcheck source=scripts/lib/base.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../../../scripts/lib/base.sh"

LAB=$REPO/tests/e2e/lab
export LAB_NAME=${LAB_NAME:-default}
[[ $LAB_NAME =~ ^[a-z0-9][a-z0-9-]{0,30}$ ]] || die "LAB_NAME must be up to 31 of a-z, 0-9 and '-', not '$LAB_NAME'"
# Not under /var/lib or /run, which each node replaces with its own.
export LAB_DIR=/var/cache/hostlane-lab/$LAB_NAME
PKI=$LAB_DIR/pki

# Node N is host 10+N on the fabric and owns pod subnet N. The control plane is host 1.
declare -A FABRIC=([4]=172.30.0. [6]=fd00:30::) FABRIC_BITS=([4]=24 [6]=64)
declare -A POD_RANGE=([4]=10.244.0.0/16 [6]=fd00:10:244::/48)
declare -A POD_SUBNET=([4]=10.244.N.0/24 [6]=fd00:10:244:N::/64)
declare -A SERVICES=([4]=10.96.0. [6]=fd00:10:96::) SERVICE_RANGE=([4]=10.96.0.0/16 [6]=fd00:10:96::/112)
OUTSIDE_HOST=254

node_address() { echo "${FABRIC[$2]}$((10 + ${1#node}))"; }
pod_subnet() { echo "${POD_SUBNET[$2]/N/${1#node}}"; }
pod_range() { echo "${POD_RANGE[$1]}"; }
service_range() { echo "${SERVICE_RANGE[$1]}"; }

# joined "FAMILY..." COMMAND...: runs COMMAND with each family as its last argument; joins with commas.
joined() {
  local family
  for family in $1; do "${@:2}" "$family"; done | paste -sd,
}

has_base() { [[ $LAB_CNI != @(hostlane|none) ]]; }

one_of() {
  [[ " ${*:2} " == *" ${!1} "* ]] || die "$1 must be one of: ${*:2} (not '${!1}')"
}

# Takes a new lab's settings from the environment.
choose_settings() {
  : "${LAB_NODES:=2}" "${LAB_FAMILY:=ipv4}" "${LAB_NODE_FAMILY:=$LAB_FAMILY}"
  : "${LAB_CNI:=hostlane}" "${LAB_PROXY:=iptables}" "${LAB_HELM_ARGS:=}" "${LAB_VMS:=}" "${LAB_KERNEL:=bookworm}"
  : "${LAB_VM_ARCH:=$(architecture)}" "${LAB_ADDON:=false}"
  one_of LAB_NODES {1..9}
  one_of LAB_FAMILY ipv4 ipv6 dual
  one_of LAB_NODE_FAMILY ipv4 ipv6 dual
  one_of LAB_CNI hostlane ptp vxlan kube-router none
  one_of LAB_ADDON false true
  [[ $LAB_CNI != @(vxlan|kube-router) ]] || one_of LAB_FAMILY ipv4
  one_of LAB_PROXY iptables nftables
  one_of LAB_KERNEL bookworm trixie sid
  one_of LAB_VM_ARCH amd64 arm64
}

save_settings() {
  local name
  for name in LAB_{NODES,FAMILY,NODE_FAMILY,CNI,ADDON,PROXY,HELM_ARGS,VMS,KERNEL,VM_ARCH}; do
    printf 'export %s=%q\n' "$name" "${!name}"
  done >"$LAB_DIR/settings"
}

# Takes the settings that the lab was started with, and points kubectl and helm at it.
load_settings() {
  need_root "the lab"
  [[ -e $LAB_DIR/settings ]] || die "lab '$LAB_NAME' is not up: run 'make lab-up'"
  # shellcheck source=/dev/null
  source "$LAB_DIR/settings"
  mapfile -t NODES < <(seq -f node%g "$LAB_NODES")

  local -A families=([ipv4]=4 [ipv6]=6 [dual]="4 6")
  [[ $LAB_FAMILY != ipv6 && $LAB_NODE_FAMILY != ipv6 ]] || families[dual]="6 4"
  POD_FAMILIES=${families[$LAB_FAMILY]}
  PRIMARY=${POD_FAMILIES%% *}
  # Services, the API's among them, are of the pods' first family, so a node always has an address of
  # that family too, listed after its own. ptp, which has no tunnel, needs all of the pods' families.
  local extra=$PRIMARY
  [[ $LAB_CNI != ptp ]] || extra=$POD_FAMILIES
  NODE_FAMILIES=$(xargs -n1 <<<"${families[$LAB_NODE_FAMILY]} $extra" | awk '!seen[$0]++')

  # How long a step may take, in seconds.
  PATIENCE=180
  [[ -z ${LAB_VMS:-} ]] || PATIENCE=600

  API_ADDRESS=${FABRIC[$PRIMARY]}1
  export DNS_ADDRESS=${SERVICES[$PRIMARY]}10
  export LAB_OUTSIDE_IPV4=${FABRIC[4]}$OUTSIDE_HOST LAB_OUTSIDE_IPV6=${FABRIC[6]}$OUTSIDE_HOST
  export KUBECONFIG=$PKI/admin.conf KUBECACHEDIR=$LAB_DIR/kubectl-cache
  export CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=true
  unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
}
