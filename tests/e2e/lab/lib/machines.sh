# shellcheck shell=bash
# A machine is a set of namespaces around one script from boot/: `control`, or a node.
# shellcheck source=tests/e2e/lab/lib/settings.sh
source "$(dirname "${BASH_SOURCE[0]}")/settings.sh"
source "$LAB/lib/cgroups.sh"

# start_machine NAME SCRIPT: returns once the script has called `booted`.
start_machine() {
  local name=$1 script=$2 launcher
  rm -f "$LAB_DIR/$name/booted"
  mkdir -p "$LAB_DIR/$name" "$LAB_DIR/log"
  (
    join_cgroup "$name"
    # The first process is forked here, so that nothing stays behind in the root of its cgroup namespace.
    # shellcheck disable=SC2016
    exec env -i PATH="$PATH" HOME="$LAB_DIR/$name" HOSTLANE_CACHE="$CACHE" LAB_NAME="$LAB_NAME" \
      setsid unshare --net --mount --uts --ipc --cgroup --pid \
      bash -c '"$@" & echo $! >"$HOME/pid"' launch "$script" "$name"
  ) </dev/null >>"$LAB_DIR/log/$name.log" 2>&1 &
  launcher=$!
  wait "$launcher" || die "$name did not start: $(tail -n 5 "$LAB_DIR/log/$name.log")"
  wait_for 180 "$name to boot" boot_ended "$name"
  [[ -e $LAB_DIR/$name/booted ]] || die "$name did not boot: $(tail -n 5 "$LAB_DIR/log/$name.log")"
}

is_virtual() { [[ " ${LAB_VMS:-} " == *" $1 "* ]]; }
architecture_of() { if is_virtual "$1"; then echo "$LAB_VM_ARCH"; else architecture; fi; }

start_node() {
  if is_virtual "$1"; then
    start_machine "$1" "$LAB/boot/vm"
    wait_for "$PATIENCE" "containerd on $1" "$LAB/node" "$1" test -S /run/containerd/containerd.sock
  else
    start_machine "$1" "$LAB/boot/node"
  fi
}

boot_ended() { [[ -e $LAB_DIR/$1/booted ]] || ! is_running "$1"; }

# The cgroup tells our process from a stranger that was given the same number later.
is_running() {
  [[ -e $LAB_DIR/$1/pid ]] && grep -qsE "/$CGROUP_NAME/$1(/|$)" "/proc/$(<"$LAB_DIR/$1/pid")/cgroup"
}

machine_pid() {
  [[ -d $LAB_DIR/$1 ]] || die "lab '$LAB_NAME' has no machine '$1'"
  is_running "$1" || die "$1 of lab '$LAB_NAME' is not running: run 'make lab-up'"
  cat "$LAB_DIR/$1/pid"
}

# Runs a command in the control plane's network, from where the API and the nodes are reachable.
on_fabric() {
  local pid
  pid=$(machine_pid control)
  nsenter --target "$pid" --net -- "$@"
}

# Replaces this shell with a command in all of a machine's namespaces.
enter_machine() {
  local pid
  if is_virtual "$1"; then
    exec nsenter --target "$(machine_pid control)" --net -- ssh -F none -i "$PKI/ssh" -o LogLevel=error \
      -o ConnectTimeout=30 -o ServerAliveInterval=30 \
      -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null "root@$(node_address "$1" "$PRIMARY")" "$(printf '%q ' "${@:2}")"
  fi
  pid=$(machine_pid "$1")
  join_cgroup "$1/system"
  exec nsenter --target "$pid" --all -- env --chdir="$PWD" -- "${@:2}"
}

remove_lab() {
  need_root "the lab"
  remove_cgroups
  # The logs stay for whoever wants to know why a run failed.
  [[ ! -d $LAB_DIR ]] || find "$LAB_DIR" -mindepth 1 -maxdepth 1 ! -name log -exec rm -rf --one-file-system {} +
}
