# shellcheck shell=bash
# What every script starts from: strict mode, the checkout, the tool cache and progress lines.
set -euo pipefail
shopt -s inherit_errexit

REPO=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
CACHE=${HOSTLANE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hostlane}
export REPO HOSTLANE_CACHE=$CACHE
[[ $PATH == "$CACHE/bin:"* ]] || export PATH=$CACHE/bin:$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }
need_root() { ((EUID == 0)) || die "$1 needs root: it creates namespaces, mounts and cgroups"; }

# wait_for SECONDS WHAT COMMAND...
wait_for() {
  local deadline=$((SECONDS + $1)) what=$2 output
  shift 2
  until output=$("$@" 2>&1); do
    ((SECONDS < deadline)) || die "timed out waiting for $what${output:+: $output}"
    sleep 0.3
  done
}

# A bare `wait` hides failures. This waits for every given job, then fails if any did.
wait_all() {
  local job status=0
  for job in "$@"; do wait "$job" || status=$?; done
  return "$status"
}

# Holds the named lock until this shell exits, so that two runs can share the cache.
lock() {
  local descriptor
  mkdir -p "$CACHE/locks"
  exec {descriptor}>"$CACHE/locks/$1"
  flock "$descriptor"
}

# The architecture as Go, Debian and image manifests spell it.
architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) die "unsupported architecture $(uname -m)" ;;
  esac
}

# What is built for, as in a Dockerfile.
export TARGETARCH=${TARGETARCH:-$(architecture)}
is_cross() { [[ $TARGETARCH != "$(architecture)" ]]; }

# The target as the kernel, compilers and QEMU spell it.
target_cpu() {
  case $TARGETARCH in
    amd64) echo x86_64 ;;
    arm64) echo aarch64 ;;
    *) die "TARGETARCH must be amd64 or arm64, not '$TARGETARCH'" ;;
  esac
}

# Where the target's tools are installed. The layout is Go's.
target_bin() { if is_cross; then echo "$CACHE/bin/linux_$TARGETARCH"; else echo "$CACHE/bin"; fi; }

# target_tools NAME...: prints the path of each, and fails if one is missing.
target_tools() {
  local name
  for name in "$@"; do
    if is_cross; then command -v "$(target_bin)/$name"; else command -v "$name"; fi || return
  done
}
