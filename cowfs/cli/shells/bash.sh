
cowfs_find_real_pwd() { cowfs_real_pwd=$(builtin pwd -P 2>/dev/null) || cowfs_real_pwd=$PWD; }

cowfs_cd_again() {
  local before=${OLDPWD-}
  builtin cd -- "$PWD" || :
  OLDPWD=$before
}

cowfs_step_out() { builtin cd /; }

cowfs_step_back() {
  builtin cd -- "$cowfs_return_to" || :
  OLDPWD=$cowfs_previous cowfs_return_to=
}

# A prompt comes too late for `cd project && agent`, and bash has no hook for a change of directory.
for cowfs_builtin in cd pushd popd; do
  if ! declare -F "$cowfs_builtin" >/dev/null; then
    eval "function $cowfs_builtin { builtin $cowfs_builtin \"\$@\" && cowfs_enter; }"
  fi
done
unset cowfs_builtin
[[ ${PROMPT_COMMAND-} == *cowfs_enter* ]] || PROMPT_COMMAND=cowfs_enter$'\n'${PROMPT_COMMAND-}
cowfs_enter
