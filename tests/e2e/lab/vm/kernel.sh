# shellcheck shell=bash
# Debian's kernels, and the emulated machine that runs them.
source "$REPO/scripts/lib/image.sh"

# Sets QEMU to the command for the target, and CONSOLE to its first serial port.
# shellcheck disable=SC2034
choose_machine() {
  QEMU=("qemu-system-$(target_cpu)" -accel tcg -smp 2 -m 4G -nodefaults -display none)
  case $TARGETARCH in
    amd64) QEMU+=(-cpu max) CONSOLE=ttyS0 ;;
    arm64) QEMU+=(-machine virt -cpu neoverse-n1) CONSOLE=ttyAMA0 ;;
  esac
}

# unpack_kernel SUITE: prints the folder that holds it, with its modules and a busybox.
unpack_kernel() (
  local kernel=$CACHE/kernels/$1-$TARGETARCH
  lock "kernel-$1"
  if [[ ! -e $kernel ]]; then
    say "Unpacking the kernel of Debian $1"
    rm -rf --one-file-system "$kernel.new"
    mkdir -p "$kernel.new"
    DEBIAN_SUITE=$1 unpack_debian "$kernel.new" base-files "linux-image-$TARGETARCH" busybox-static liblzma5
    as_target chroot "$kernel.new" /sbin/depmod "$(ls "$kernel.new/lib/modules")"
    cp "$(find "$kernel.new" -type f -name 'vmlinuz*' -print -quit)" "$kernel.new/image"
    mv "$kernel.new" "$kernel"
  fi
  echo "$kernel"
)

# pack_initramfs KERNEL FOLDER INIT MODULE...: packs FOLDER, with those added, into FOLDER.cpio.
pack_initramfs() {
  local kernel=$1 folder=$2 number=10 module
  install -D "$3" "$folder/init"
  cp "$kernel/bin/busybox" "$folder/"
  while read -r module; do
    if [[ $module == *.xz ]]; then as_target "$folder/busybox" xzcat "$kernel$module"; else cat "$kernel$module"; fi \
      >"$folder/$((number++)).ko"
  done < <(as_target chroot "$kernel" /sbin/modprobe --set-version "$(ls "$kernel/lib/modules")" \
    --show-depends --all "${@:4}" | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
  (cd "$folder" && find . | as_target ./busybox cpio -o -H newc 2>/dev/null) >"$folder.cpio"
}
