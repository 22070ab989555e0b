# shellcheck shell=bash
# For the scripts in boot/, each of which is the first process of a machine.
# shellcheck source=tests/e2e/lab/lib/machines.sh
source "$(dirname "${BASH_SOURCE[0]}")/machines.sh"

(($$ == 1)) || die "$0 rearranges mounts and networks; only the lab may start it, in new namespaces"
MACHINE=$1
DISK=$LAB_DIR/$MACHINE
export LOG_PREFIX=$LAB_DIR/log/$MACHINE-

mount_kernel_filesystems() {
  hostname "$MACHINE"
  mount -t proc proc /proc
  mount_sys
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

booted() {
  touch "$DISK/booted"
  wait
}
