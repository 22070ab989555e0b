# shellcheck shell=bash
# The cluster's certificates, and a kubeconfig for each.

# certificate NAME SUBJECT [OPENSSL-ARGUMENT...]
certificate() {
  local output
  output=$(openssl req -x509 -days 30 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj "$2" \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" "${@:3}" 2>&1) || die "openssl 3 could not make $1.crt: $output"
}

# identity NAME SUBJECT [ALTERNATIVE-NAMES]
identity() {
  local host=$API_ADDRESS
  [[ $PRIMARY == 4 ]] || host="[$host]"
  certificate "$1" "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" -addext basicConstraints=CA:FALSE \
    ${3:+-addext "subjectAltName=$3"}
  SERVER=https://$host:6443 IDENTITY=$1 envsubst <"$LAB/config/kubeconfig.yaml" >"$PKI/$1.conf"
}

create_pki() (
  local node
  umask 077
  mkdir "$PKI"
  certificate ca /CN=hostlane-lab
  certificate front-proxy-ca /CN=front-proxy-ca
  certificate front-proxy /CN=front-proxy -CA "$PKI/front-proxy-ca.crt" -CAkey "$PKI/front-proxy-ca.key" \
    -addext basicConstraints=CA:FALSE
  certificate service-accounts /CN=service-accounts
  [[ -z $LAB_VMS ]] || ssh-keygen -q -t ed25519 -N "" -f "$PKI/ssh"
  identity admin /O=system:masters/CN=admin
  identity kube-proxy /CN=system:kube-proxy
  identity apiserver /CN=apiserver \
    "IP:$API_ADDRESS,IP:${SERVICES[$PRIMARY]}1,DNS:kubernetes.default,DNS:kubernetes.default.svc"
  for node in "${NODES[@]}"; do
    identity "$node" "/O=system:nodes/CN=system:node:$node" \
      "DNS:$node,IP:$(node_address "$node" 4),IP:$(node_address "$node" 6)"
  done
)
