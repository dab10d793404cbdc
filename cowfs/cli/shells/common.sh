# Mounts an enabled workspace when the shell enters it, and re-enters the current directory if a mount has
# covered it since. No name starts with an underscore: harnesses that copy a shell's functions may leave such
# names out.

# Whether cowfs is mounted at or above this real path. The table spells white space and \ in octal.
cowfs_covers() {
  local table= point=$1 slash='\'
  IFS= read -r -d '' table </proc/self/mounts || :
  point=${point//"$slash"/"$slash"134}
  point=${point// /"$slash"040}
  point=${point//$'\t'/"$slash"011}
  point=${point//$'\n'/"$slash"012}
  while [[ $point == /?* ]]; do
    [[ $table != *" $point fuse.cowfs "* ]] || return 0
    point=${point%/*}
  done
  return 1
}

# Mounts only when the shell comes from outside the workspace, so that `cowfs unmount` is not reversed at the
# next prompt and a failure is reported once.
cowfs_mount_on_entering() {
  local folder=${COWFS_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/cowfs}/enabled
  local record workspace before=${cowfs_workspace-}
  cowfs_workspace=
  [[ -d $folder ]] || return 0
  for record in "$folder"/*; do
    [[ -f $record ]] && IFS= read -r -d '' workspace <"$record" || continue
    [[ $cowfs_real_pwd/ == "$workspace"/* ]] || continue
    cowfs_workspace=$workspace
    if [[ $workspace != "$before" ]] && ! cowfs_covers "$workspace"; then
      command cowfs mount --from-shell "$workspace" >&2 </dev/null || :
    fi
  done
}

cowfs_enter() {
  local last=$? here=$PWD
  if [[ $here != "${cowfs_pwd-}" ]]; then
    cowfs_pwd=$here
    cowfs_find_real_pwd
    cowfs_mount_on_entering
  fi
  if [[ ! . -ef $here && -d $here && -x $here ]] && cowfs_covers "$cowfs_real_pwd"; then
    cowfs_cd_again
  fi
  return $last
}
