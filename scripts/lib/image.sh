# shellcheck shell=bash
# Container images from plain folders, with no daemon and no registry.

IMAGE_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

libraries_of() {
  local library
  # ldd fails on a static program, which needs nothing more, and cannot read another architecture's.
  is_cross || { ldd "$1" 2>/dev/null | grep -o '/[^ ]*' || true; return; }
  readelf --program-headers "$1" | sed -n 's/.*program interpreter: \(.*\)]/\1/p'
  for library in $(readelf --dynamic "$1" | sed -n "s|.*(NEEDED).*\[\(.*\)]|/lib/$(target_cpu)-linux-gnu/\1|p"); do
    echo "$library"
    libraries_of "$library"
  done
}

# add_programs ROOT PROGRAM...: copies each to /usr/bin, with the libraries that it loads.
add_programs() {
  local root=$1 name program library
  shift
  for name in "$@"; do
    program=$(command -v "$name") || die "$name is missing, and the image needs it"
    install -D -t "$root/usr/bin" "$program"
    for library in $(libraries_of "$program" | sort -u); do
      install -D "$library" "$root$(realpath -s "$library")"
    done
  done
}

# unpack_debian ROOT PACKAGE...: the packages and their dependencies, with no maintainer script run.
unpack_debian() {
  # The keyring is named for hosts that are not Debian. Mirrors and snapshots may be past their date.
  mmdebstrap --quiet --variant=extract --architectures="$TARGETARCH" --skip=check/qemu --include="${*:2}" \
    --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --aptopt='Acquire::Check-Date "false"' --aptopt='Acquire::Check-Valid-Until "false"' \
    "${DEBIAN_SUITE:-trixie}" "$1" >&2
}

# as_target COMMAND...: runs it where the target's programs run too. Only arm64 is emulated, which needs Linux 6.7.
as_target() {
  is_cross || { "$@"; return; }
  # An ELF header whose machine is 183.
  local format=':arm64:M::\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\xb7\0:\xff\xff\xff\xff\xff\xff\xff\0\0\0\0\0\0\0\0\0\xfe\xff\xff\xff'
  # shellcheck disable=SC2016
  unshare --map-root-user --mount bash -ec \
    'mount -t binfmt_misc none /proc/sys/fs/binfmt_misc; echo "$0" >/proc/sys/fs/binfmt_misc/register; exec "$@"' \
    "${format//\\0/\\x00}:$CACHE/bin/emulate-$TARGETARCH:F" "$@"
}

# pack_image ROOT "NAME:TAG..." ARCHIVE CONFIG: writes a one-layer archive for `ctr import` or `docker load`.
# CONFIG is the image's run-time configuration in JSON, such as {"Cmd": ["sh"]}.
pack_image() {
  local root=$1 names=$2 archive=$3 config=$4 parts digest
  parts=$(mktemp -d "$archive.XXXXXX")
  chmod 755 "$root"
  digest=$(tar -C "$root" --numeric-owner --sort=name -c . | tee "$parts/layer.tar" | openssl sha256 -r)
  jq -n --arg arch "$TARGETARCH" --arg path "PATH=$IMAGE_PATH" --arg layer "sha256:${digest%% *}" \
    --argjson config "$config" \
    '{os: "linux", architecture: $arch, config: ({Env: [$path]} + $config),
      rootfs: {type: "layers", diff_ids: [$layer]}}' >"$parts/config.json"
  jq -n --arg names "$names" '[{Config: "config.json", RepoTags: ($names / " "), Layers: ["layer.tar"]}]' \
    >"$parts/manifest.json"
  tar -C "$parts" -cf "$parts/image.tar" manifest.json config.json layer.tar
  mv "$parts/image.tar" "$archive"
  rm -r "$parts"
}
