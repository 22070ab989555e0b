# shellcheck shell=bash
# Every process of a lab lives below a cgroup of the lab's name, in each hierarchy. That is how a lab is
# found and ended, whatever became of the run that started it.

CGROUP_NAME=hostlane-lab-$LAB_NAME

cgroup_v2_only() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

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

create_lab_cgroups() {
  local controllers path mount
  if cgroup_v2_only; then
    # The caller's cgroup holds processes, so under v2 it cannot delegate: the lab goes at the top.
    delegate_controllers /sys/fs/cgroup
    make_cgroup "/sys/fs/cgroup/$CGROUP_NAME"
    delegate_controllers "/sys/fs/cgroup/$CGROUP_NAME"
    echo "/sys/fs/cgroup/$CGROUP_NAME"
  else
    while IFS=: read -r _ controllers path; do
      mount=$(hierarchy_mount "$controllers")
      [[ -e $mount/cgroup.procs ]] || continue
      make_cgroup "$mount${path%/}/$CGROUP_NAME"
      echo "$mount${path%/}/$CGROUP_NAME"
    done </proc/self/cgroup
  fi >"$LAB_DIR/cgroups"
}

# Where a v1 system mounts the hierarchy that /proc/self/cgroup lists with these controllers.
hierarchy_mount() {
  local name=${1#name=}
  echo "/sys/fs/cgroup/${name:-unified}"
}

# Moves this shell to PATH below the lab's cgroups.
join_cgroup() {
  local root
  while read -r root; do
    [[ -d $root/$1 ]] || make_cgroup "$root/$1"
    echo "$BASHPID" >"$root/$1/cgroup.procs"
  done <"$LAB_DIR/cgroups"
}

# For the first process of a new cgroup namespace: mounts that namespace's view of each hierarchy, and
# steps down into `system` so that the root can have children with controllers.
mount_cgroups() {
  local controllers mount controller
  if [[ $(wc -l </proc/self/cgroup) == 1 ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    make_cgroup /sys/fs/cgroup/system
    echo $$ >/sys/fs/cgroup/system/cgroup.procs
    delegate_controllers /sys/fs/cgroup
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    mount=$(hierarchy_mount "$controllers")
    grep -q "^$mount/" "$LAB_DIR/cgroups" || continue
    mkdir "$mount"
    if [[ $controllers ]]; then mount -t cgroup -o "$controllers" cgroup "$mount"; else mount -t cgroup2 cgroup2 "$mount"; fi
    if [[ $controllers == *,* ]]; then
      for controller in ${controllers//,/ }; do ln -s "$controllers" "/sys/fs/cgroup/$controller"; done
    fi
    make_cgroup "$mount/system"
    echo $$ >"$mount/system/cgroup.procs"
  done < <(cat /proc/self/cgroup)
}

# remove_cgroups [MACHINE]: kills the processes of one machine, or of the whole lab, and removes their cgroups.
remove_cgroups() {
  wait_for 60 "the processes of lab '$LAB_NAME' to end" sweep_cgroups "${1:-}"
}

sweep_cgroups() {
  local root status=0
  while read -r root; do
    [[ -d $root/$1 ]] || continue
    xargs -r kill -KILL < <(find "$root/$1" -name cgroup.procs -exec cat {} +) 2>/dev/null || true
    find "$root/$1" -depth -type d -exec rmdir {} + || status=1
  done < <(find /sys/fs/cgroup -type d -name "$CGROUP_NAME" -prune 2>/dev/null)
  return "$status"
}
