# shellcheck shell=bash
# What an init system would do for a machine made of namespaces. It stands alone, because the locally
# built kind node image carries a copy.

cgroup_v2_only() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

mount_sys() {
  local hierarchies=(/sys/fs/cgroup/* /sys/fs/cgroup/unified)
  ! cgroup_v2_only || hierarchies=()
  umount --recursive --lazy /sys
  mount -t sysfs sysfs /sys
  mount -t bpf bpf /sys/fs/bpf
  mount_cgroups "${hierarchies[@]}"
}

# mount_cgroups HIERARCHY...: mounts this cgroup namespace's view of each v1 hierarchy, or of v2 when
# given none, and steps down into `system` so that the root can have children with controllers.
mount_cgroups() {
  local controllers mount controller
  if [[ $# == 0 ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    make_cgroup /sys/fs/cgroup/system
    echo $$ >/sys/fs/cgroup/system/cgroup.procs
    delegate_controllers /sys/fs/cgroup
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    mount=$(hierarchy_mount "$controllers")
    [[ " $* " == *" $mount "* ]] || continue
    mkdir "$mount"
    if [[ $controllers ]]; then
      mount -t cgroup -o "$controllers" cgroup "$mount"
    else
      mount -t cgroup2 cgroup2 "$mount"
    fi
    if [[ $controllers == *,* ]]; then
      for controller in ${controllers//,/ }; do ln -s "$controllers" "/sys/fs/cgroup/$controller"; done
    fi
    make_cgroup "$mount/system"
    echo $$ >"$mount/system/cgroup.procs"
  done < <(cat /proc/self/cgroup)
}

# Where a v1 system mounts the hierarchy that /proc/self/cgroup lists with these controllers.
hierarchy_mount() {
  local name=${1#name=}
  echo "/sys/fs/cgroup/${name:-unified}"
}

make_cgroup() {
  local setting
  mkdir -p "$1"
  # A v1 cpuset starts empty, and takes no process until it is filled.
  [[ -e $1/tasks && -e $1/cpuset.cpus ]] || return 0
  for setting in cpuset.cpus cpuset.mems; do cat "$1/../$setting" >"$1/$setting"; done
}

# Hands a v2 cgroup's controllers to its children.
delegate_controllers() {
  local controller
  for controller in $(<"$1/cgroup.controllers"); do
    [[ $controller =~ ^(cpu|cpuset|io|memory|hugetlb|pids)$ ]] || continue
    echo "+$controller" >"$1/cgroup.subtree_control" || die "cannot delegate the $controller controller of $1"
  done
}

# The kubelet insists on these machine-wide settings. It gets private files that already hold them.
mask_sysctls() {
  local setting
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    mask_sysctl "${setting%=*}" "${setting#*=}"
  done
  # All nodes share one kernel, yet each boot of each is its own.
  mask_sysctl kernel/random/boot_id "$(</proc/sys/kernel/random/uuid)"
}

mask_sysctl() {
  install -D -m 644 /dev/stdin "/run/sysctl/$1" <<<"$2"
  mount --bind "/run/sysctl/$1" "/proc/sys/$1"
}

# Runs a program, and runs it again whenever it ends, as an init system would.
supervise() {
  while true; do
    # Background jobs inherit an ignored SIGINT, which would reach containers.
    env --default-signal "$@" || true
    sleep 1
  done >>"$LOG_PREFIX$1.log" 2>&1 &
}
