# Runs harnesses under cowfs, mounts an enabled workspace when the shell enters it, and re-enters the current
# directory if a mount has covered it since.

# This tells `cowfs enable` that this shell moves into a new mount by itself.
set -gx _COWFS_SHELL $fish_pid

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
            cowfs mount --from-shell $workspace >&2 </dev/null
        end
    end
end

# The `test` of fish 3 has no -ef, so a change in the table of mounts is the sign to look again.
function cowfs_enter --on-variable PWD --on-event fish_prompt
    if test -n "$cowfs_return_to"
        test "$argv[1]" = VARIABLE; and return 0
        cowfs_step_back
    end
    if test -n "$cowfs_stays_out"
        cowfs_mount_on_entering
        test "$PWD" = "$cowfs_stays_out" -a -z "$cowfs_workspace"; and cowfs_covers $cowfs_real_pwd; and return 0
        set -g cowfs_stays_out
    end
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

function cowfs_step_back
    builtin cd $cowfs_return_to
    set -g cowfs_return_to
end

# A mount that a harness made goes with the last harness, but a shell that stands in it would keep it busy. So
# a shell that is underneath stays there, and one that is inside steps out for a moment. If Ctrl-C strands it
# outside, `cowfs_enter` brings it back.
function cowfs_harness
    cowfs_itself run --harness -- $argv
    set -l result $status
    if test -z "$cowfs_workspace"; and cowfs_covers $cowfs_real_pwd
        if command test . -ef $PWD
            set -g cowfs_return_to $PWD
            builtin cd /
            cowfs_itself unmount --if-unused $cowfs_return_to
            cowfs_step_back
        else
            set -g cowfs_stays_out $PWD
        end
    end
    return $result
end

# A function of the user's own with a harness's name is kept.
function cowfs_wrap --argument-names name
    if not functions -q $name
        function $name --inherit-variable name
            cowfs_harness $name $argv
        end
    else if not functions $name | string match -q '*cowfs*'
        echo "cowfs: your function $name is NOT recorded; in it, start $name with: cowfs run --harness -- $name" >&2
    end
end

cowfs_enter
