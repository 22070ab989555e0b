# shellcheck shell=bash
# The ways to get a tool. All but apt install into the cache, whose bin folder leads PATH.

# recent MINIMUM COMMAND...: whether the first version that COMMAND prints is MINIMUM or later.
recent() {
  local minimum=$1 output
  shift
  output=$("$@" 2>&1) && [[ $output =~ [0-9]+\.[0-9]+(\.[0-9]+)? ]] &&
    printf '%s\n' "$minimum" "${BASH_REMATCH[0]}" | sort -CV
}

# from_apt PROGRAM=PACKAGE...: installs what is missing. A header or other file can stand for PROGRAM.
from_apt() {
  local entry missing=() sudo=()
  for entry in "$@"; do
    has "${entry%=*}" || [[ $entry == /* && -e ${entry%=*} ]] || missing+=("${entry#*=}")
  done
  ((${#missing[@]})) || return 0
  has apt-get || die "install your distribution's equivalents of these Debian packages: ${missing[*]}"
  if ((EUID != 0)); then
    has sudo || die "as root, run: apt-get install ${missing[*]}"
    sudo=(sudo)
  fi
  say "Installing ${missing[*]}"
  # One unreachable third-party source fails the update, yet the install may well succeed.
  "${sudo[@]}" apt-get update -qq || true
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null || die "apt-get could not install: ${missing[*]}"
}

# from_deb PROGRAM...: unpacks the packages of those names that exist. To install one would start its service.
from_deb() (
  local folder program
  has apt-get || return 1
  say "Unpacking $*"
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  cd "$folder" || return 1
  for program in "$@"; do
    if apt-get download -qq "$program" 2>/dev/null; then dpkg-deb --extract "$program"_*.deb .; fi
    install "usr/bin/$program" "$CACHE/bin/" || return 1
  done
)

# from_debian PACKAGE PROGRAM PATH: takes one of the target's programs from Debian, whatever this machine runs.
from_debian() (
  local root
  say "Unpacking $2 from Debian"
  root=$(mktemp -d)
  trap 'rm -rf --one-file-system "$root"' EXIT
  unpack_debian "$root" "$1"
  install -D "$(find "$root/usr" -type f -name "$2" -perm -u+x -print -quit)" "$3"
)

conda_client() { command -v micromamba || command -v mamba || command -v conda; }

# from_conda PACKAGE=VERSION PROGRAM...: fails if there is no conda client or no such package.
from_conda() {
  local package=$1 prefix=$CACHE/conda/${1/=/-} client program
  shift
  client=$(conda_client) || return 1
  say "Installing $package from conda-forge"
  rm -rf "$prefix"
  MAMBA_ROOT_PREFIX=$CACHE/conda/root "$client" create --yes --quiet --prefix "$prefix" \
    --override-channels --channel conda-forge "$package" >/dev/null || return 1
  for program in "$@"; do ln -sf "$prefix/bin/$program" "$CACHE/bin/"; done
}

# from_go PACKAGE[@VERSION]...: fails if there is no Go toolchain. All packages are of one module.
from_go() {
  has go || return 1
  say "Building ${*##*/}"
  # The tags drop containerd's unused snapshotters, and leaving out debug data shortens the build.
  CGO_ENABLED=${USES_C:-0} GOARCH=$TARGETARCH GOMODCACHE=$(go env GOMODCACHE) GOPATH=$CACHE GOBIN='' \
    go install -trimpath -tags no_btrfs,no_devmapper,no_zfs -gcflags=all=-dwarf=false -ldflags="-s -w ${LDFLAGS_GO:-}" \
    "$@" 2> >(grep -v '^go: downloading' >&2)
}

# from_kubernetes VERSION PROGRAM...: its go.mod points at folders that the module lacks, so one of ours stands in.
from_kubernetes() (
  local version=$1 folder replacements
  shift
  has go || return 1
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  cd "$folder" && go mod init node 2>/dev/null || return 1
  mapfile -t replacements < <(sed -n "s|^\s*\(\S*\) => ./staging.*|-replace=\1=\1@v0.${version#1.}|p" \
    "$(go mod download -json "k8s.io/kubernetes@v$version" | jq -r .GoMod)")
  go mod edit "-require=k8s.io/kubernetes@v$version" "${replacements[@]}"
  GOFLAGS=-mod=mod LDFLAGS_GO="-X k8s.io/component-base/version.gitVersion=v$version" \
    from_go "${@/#/k8s.io/kubernetes/cmd/}"
)

# from_release URL PROGRAM...: takes programs from their makers' release, a .tgz or the bare program.
from_release() (
  local url=$1 folder program
  shift
  say "Downloading $url"
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  curl --fail --silent --show-error --location --retry 3 --output "$folder/download" "$url" ||
    die "could not install $*: put that on PATH, or make $url reachable"
  case $url in
    *.tgz | *.tar.gz) tar -C "$folder" -xzf "$folder/download" ;;
    *) mv "$folder/download" "$folder/$1" ;;
  esac
  for program in "$@"; do
    install -D "$(find "$folder" -type f -name "$program" -print -quit)" "$(target_bin)/$program"
  done
)

# from_pypi PACKAGE==VERSION
from_pypi() {
  say "Installing $1 from PyPI"
  python3 -m ensurepip --version >/dev/null 2>&1 || from_apt /usr/lib/python3/ensurepip=python3-venv
  [[ -x $CACHE/python/bin/pip ]] || python3 -m venv "$CACHE/python"
  "$CACHE/python/bin/pip" install --quiet --disable-pip-version-check "$1"
  ln -sf "$CACHE/python/bin/${1%%=*}" "$CACHE/bin/"
}
