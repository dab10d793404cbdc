# Mounts an enabled workspace when the shell enters it, and re-enters the current directory if a mount has
# covered it since.

# Whether cowfs is mounted at or above this real path. The table spells white space and \ in octal.
function cowfs_covers --argument-names directory
    set -l point (string replace -a '\\' '\\134' -- $directory | string replace -a ' ' '\\040' |
        string replace -a \t '\\011' | string join '\\012')
    for mount in (string replace -rf '^\S+ (\S+) fuse\.cowfs .*' '$1' </proc/self/mounts)
        cowfs_is_within $point $mount; and return 0
    end
    return 1
end

function cowfs_is_within --argument-names inner outer
    string match -qr -- '^'(string escape --style=regex -- $outer/ | string collect) $inner/
end

# Mounts only when the shell comes from outside the workspace, so that `cowfs unmount` is not reversed at the
# next prompt and a failure is reported once.
function cowfs_mount_on_entering
    set -l home $HOME/.local/state/cowfs
    test -n "$XDG_STATE_HOME"; and set home $XDG_STATE_HOME/cowfs
    test -n "$COWFS_HOME"; and set home $COWFS_HOME
    set -l before "$cowfs_workspace"
    set -g cowfs_workspace
    for record in $home/enabled/*
        read -lz workspace <$record; and cowfs_is_within $cowfs_real_pwd $workspace; or continue
        set -g cowfs_workspace $workspace
        if test "$workspace" != "$before"; and not cowfs_covers $workspace
            command cowfs mount --from-shell $workspace >&2 </dev/null
        end
    end
end

# The `test` of fish 3 has no -ef, so a change in the table of mounts is the sign to look again.
function cowfs_enter --on-variable PWD --on-event fish_prompt
    if test "$PWD" != "$cowfs_pwd"
        set -g cowfs_pwd $PWD
        set -g cowfs_real_pwd (builtin realpath -- $PWD | string collect)
        cowfs_mount_on_entering
    end
    set -l mounts (string match -e ' fuse.cowfs ' </proc/self/mountinfo)
    if test "$mounts" != "$cowfs_mounts"
        set -g cowfs_mounts $mounts
        cowfs_covers $cowfs_real_pwd; and test -d $PWD; and builtin cd $PWD
    end
    return 0
end

cowfs_enter
