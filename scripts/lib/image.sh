# shellcheck shell=bash
# Container images from plain folders, with no daemon and no registry.

IMAGE_PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# add_programs ROOT PROGRAM...: copies each to /usr/bin, with the libraries that it loads.
add_programs() {
  local root=$1 name program library
  shift
  for name in "$@"; do
    program=$(command -v "$name") || die "$name is missing, and the image needs it"
    install -D -t "$root/usr/bin" "$program"
    # ldd fails on a static program, which needs nothing more.
    for library in $(ldd "$program" 2>/dev/null | grep -o '/[^ ]*' || true); do
      install -D "$library" "$root$(realpath -s "$library")"
    done
  done
}

# unpack_debian ROOT PACKAGE...: the packages and their dependencies, with no maintainer script run.
unpack_debian() {
  # The keyring is named for hosts that are not Debian. Mirrors and snapshots may be past their date.
  mmdebstrap --quiet --variant=extract --include="${*:2}" --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    --aptopt='Acquire::Check-Date "false"' --aptopt='Acquire::Check-Valid-Until "false"' \
    "${DEBIAN_SUITE:-trixie}" "$1" >&2
}

# pack_image ROOT "NAME:TAG..." ARCHIVE CONFIG: writes a one-layer archive for `ctr import` or `docker load`.
# CONFIG is the image's run-time configuration in JSON, such as {"Cmd": ["sh"]}.
pack_image() {
  local root=$1 names=$2 archive=$3 config=$4 parts digest
  parts=$(mktemp -d "$archive.XXXXXX")
  chmod 755 "$root"
  digest=$(tar -C "$root" --numeric-owner --sort=name -c . | tee "$parts/layer.tar" | openssl sha256 -r)
  jq -n --arg arch "$(architecture)" --arg path "PATH=$IMAGE_PATH" --arg layer "sha256:${digest%% *}" \
    --argjson config "$config" \
    '{os: "linux", architecture: $arch, config: ({Env: [$path]} + $config),
      rootfs: {type: "layers", diff_ids: [$layer]}}' >"$parts/config.json"
  jq -n --arg names "$names" '[{Config: "config.json", RepoTags: ($names / " "), Layers: ["layer.tar"]}]' \
    >"$parts/manifest.json"
  tar -C "$parts" -cf "$parts/image.tar" manifest.json config.json layer.tar
  mv "$parts/image.tar" "$archive"
  rm -r "$parts"
}
