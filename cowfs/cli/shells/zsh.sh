
cowfs_find_real_pwd() { cowfs_real_pwd=${PWD:A}; }

# Goes through the previous directory so that `cd -` still leads there: zsh ignores an assignment to OLDPWD.
cowfs_cd_again() {
  emulate -L zsh
  setopt no_auto_pushd
  local here=$PWD
  builtin cd -q -- "$OLDPWD" 2>/dev/null || :
  builtin cd -q -- "$here"
}

cowfs_step_out() {
  emulate -L zsh
  setopt no_auto_pushd
  builtin cd -q /
}

cowfs_step_back() {
  emulate -L zsh
  setopt no_auto_pushd
  builtin cd -q -- "$cowfs_previous" 2>/dev/null || :
  builtin cd -q -- "$cowfs_return_to" || :
  cowfs_return_to=
}

autoload -Uz add-zsh-hook
add-zsh-hook chpwd cowfs_enter
add-zsh-hook precmd cowfs_enter
cowfs_enter || :
