# shellcheck shell=bash
# For the scripts in boot/, each of which is the first process of a machine.
# shellcheck source=tests/e2e/lab/lib/machines.sh
source "$(dirname "${BASH_SOURCE[0]}")/machines.sh"

(($$ == 1)) || die "$0 rearranges mounts and networks; only the lab may start it, in new namespaces"
MACHINE=$1
DISK=$LAB_DIR/$MACHINE

mount_kernel_filesystems() {
  hostname "$MACHINE"
  mount -t proc proc /proc
  umount --recursive --lazy /sys
  mount -t sysfs sysfs /sys
  mount -t bpf bpf /sys/fs/bpf
  mount_cgroups
  mount -t tmpfs -o mode=755 tmpfs /run
  ip link set lo up
}

# Makes changes to a folder private to this machine. They survive its reboot.
overlay() {
  mkdir -p "$DISK/overlay$1"/{upper,work}
  mount -t overlay -o "lowerdir=$1,upperdir=$DISK/overlay$1/upper,workdir=$DISK/overlay$1/work" overlay "$1"
}

# private_folder PATH [BACKING]: replaces a folder with one that starts empty and survives a reboot.
private_folder() {
  mkdir -p "${2:-$DISK$1}"
  mount --bind "${2:-$DISK$1}" "$1"
}

# add_address LINK FAMILY ADDRESS [FLAG...]
add_address() {
  local flags=("${@:4}")
  [[ $2 == 4 ]] || flags+=(nodad)
  ip address add "$3/${FABRIC_BITS[$2]}" dev "$1" "${flags[@]}"
}

# Runs a program, and runs it again whenever it ends, as an init system would.
supervise() {
  while true; do
    # Background jobs inherit an ignored SIGINT, which would reach containers.
    env --default-signal "$@" || true
    sleep 1
  done >>"$LAB_DIR/log/$MACHINE-$1.log" 2>&1 &
}

booted() {
  touch "$DISK/booted"
  wait
}
