# shellcheck shell=bash
# Every process of a lab lives below a cgroup of the lab's name, in each hierarchy. That is how a lab is
# found and ended, whatever became of the run that started it.
source "$LAB/lib/init.sh"

CGROUP_NAME=hostlane-lab-$LAB_NAME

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

# Moves this shell to PATH below the lab's cgroups.
join_cgroup() {
  local root
  while read -r root; do
    [[ -d $root/$1 ]] || make_cgroup "$root/$1"
    echo "$BASHPID" >"$root/$1/cgroup.procs"
  done <"$LAB_DIR/cgroups"
}

# remove_cgroups [MACHINE]: kills the processes of one machine, or of the whole lab, and removes their cgroups.
remove_cgroups() {
  wait_for 180 "the processes of lab '$LAB_NAME' to end" sweep_cgroups "${1:-}"
}

sweep_cgroups() {
  local root status=0
  while read -r root; do
    [[ -d $root/$1 ]] || continue
    xargs -r kill -KILL < <(find "$root/$1" -name cgroup.procs -exec cat {} +) 2>/dev/null || true
    # runc freezes a container to update it. Under v1, a frozen process does not die until it is thawed.
    find "$root/$1" -name freezer.state -exec sh -c 'echo THAWED | tee "$@" >/dev/null' thaw {} + || status=1
    find "$root/$1" -depth -type d -exec rmdir {} + || status=1
  done < <(find /sys/fs/cgroup -type d -name "$CGROUP_NAME" -prune 2>/dev/null)
  return "$status"
}
