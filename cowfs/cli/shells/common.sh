# Runs harnesses under cowfs, mounts an enabled workspace when the shell enters it, and re-enters the current
# directory if a mount has covered it since. No name starts with an underscore: harnesses that copy a shell's
# functions may leave such names out.

# This tells `cowfs enable` that this shell moves into a new mount by itself.
export _COWFS_SHELL=$$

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
      \cowfs mount --from-shell "$workspace" >&2 </dev/null || :
    fi
  done
}

cowfs_enter() {
  local last=$? here=$PWD
  if [[ -n ${cowfs_return_to-} ]]; then
    cowfs_step_back
    here=$PWD
  fi
  if [[ -n ${cowfs_stays_out-} ]]; then
    cowfs_mount_on_entering
    [[ $here == "$cowfs_stays_out" && -z $cowfs_workspace ]] && cowfs_covers "$cowfs_real_pwd" && return $last
    cowfs_stays_out=
  fi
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

# A mount that a harness made goes with the last harness, but a shell that stands in it would keep it busy. So
# a shell that is underneath stays there, and one that is inside steps out for a moment. If Ctrl-C strands it
# outside, `cowfs_enter` brings it back.
cowfs_harness() {
  local result=0
  cowfs_itself run --harness -- "$@" || result=$?
  if [[ -z ${cowfs_workspace-} ]] && cowfs_find_real_pwd && cowfs_covers "$cowfs_real_pwd"; then
    if [[ . -ef $PWD ]]; then
      cowfs_return_to=$PWD cowfs_previous=${OLDPWD-}
      cowfs_step_out
      cowfs_itself unmount --if-unused "$cowfs_return_to" || :
      cowfs_step_back
    else
      cowfs_stays_out=$PWD
    fi
  fi
  return $result
}

# A function of the user's own with a harness's name is kept.
cowfs_wrap() {
  local aliased
  if [[ -n ${ZSH_VERSION-} ]]; then aliased=${aliases[$1]-}; else aliased=${BASH_ALIASES[$1]-}; fi
  # An alias that gives the program's path would never reach the function. Some installers write one.
  [[ ${aliased%% *} != */"$1" ]] || alias "$1=cowfs_harness $aliased"
  if ! typeset -f "$1" >/dev/null; then
    eval "function $1 { cowfs_harness $1 \"\$@\"; }"
  elif [[ $(typeset -f "$1") != *cowfs* ]]; then
    echo "cowfs: your function $1 is NOT recorded; in it, start $1 with: cowfs run --harness -- $1" >&2
  fi
}
