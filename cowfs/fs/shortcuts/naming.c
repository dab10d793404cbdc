/* The shortcuts that make, remove and rename, under a directory's lease.
 *
 * They are the plain cases of `Editor.make`, `Editor.remove` and `Editor.rename` in capture/editor.py, and make the
 * same system calls in the same order. So recovery and a handover need not know which of the two was cut short.
 */
#include "shortcuts.h"

#include <signal.h>

/* Sets `error` to the errno of a system call, or to 0. The GIL is released, since the call may wait for the disk. */
#define ATTEMPT(error, call) \
    Py_BEGIN_ALLOW_THREADS \
    error = (call) < 0 ? errno : 0; \
    Py_END_ALLOW_THREADS

/* Finds the caller's lease. Returns 0 if it has none. */
static int begin(Shortcuts *self, const struct fuse_in_header *header, struct operation *operation)
{
    PyObject *lease = by_number(self->directory_leases, header->pid);
    if (!lease || number(lease, expires_) < now(CLOCK_MONOTONIC) || number(lease, uid_) != header->uid ||
        number(lease, gid_) != header->gid)
        return 0;
    operation->lease = temporary(self, Py_NewRef(lease));
    operation->step = borrowed(lease, step_);
    return !PyErr_Occurred();
}

/* Fills in `name`. Returns 0 unless the lease covers the directory, and the name means nothing special. */
static int is_leased(Shortcuts *self, const struct operation *operation, PyObject *directory, const char *text,
                     struct name *name)
{
    PyObject *directories = borrowed(operation->lease, directories_);
    if (!self->is_plain_disk || !is_plain_directory(directory) || node_id(directory) >> DEVICE_SHIFT ||
        number(directory, fd_) < 0)
        return 0;
    if (directories != Py_None && !has(directories, directory) &&
        CALL(self->extend_lease, operation->lease, directory) != Py_True)
        return 0;
    *name = (struct name){directory, temporary(self, PyBytes_FromString(text)), text, NULL};
    return CALL(self->is_special_name, name->bytes) == Py_None && !PyErr_Occurred();
}

static int directory_of(const struct name *name)
{
    return (int)number(name->directory, fd_);
}

static PyObject *node_at(const struct name *name)
{
    return item(borrowed(name->directory, children_), name->bytes);
}

/* This must precede the record: after a kill, recovery would take an existing file for the one that was made. */
static int is_free(const struct name *name)
{
    struct stat info;
    return !node_at(name) && fstatat(directory_of(name), name->text, &info, AT_SYMLINK_NOFOLLOW) && errno == ENOENT;
}

/* Making */

/* `Passthrough.masked`. */
static mode_t masked(int directory, mode_t mode, mode_t umask)
{
    if (mode & umask && getxattr(link_to(directory).path, "system.posix_acl_default", NULL, 0) < 0)
        return mode & ~umask;
    return mode;
}

/* Makes the node of what was just created, and counts the kernel's reference. Takes ownership of `fd`, if any. */
static PyObject *enter_made(Shortcuts *self, const struct name *name, mode_t kind, int fd)
{
    struct stat info;
    uint64_t id = fd < 0 || fstat(fd, &info) ? 0 : id_of(self, &info);
    if (!id || by_number(self->nodes, id))
        return CALL(self->enter_made, name->directory, name->bytes, integer(self, kind), integer(self, fd));
    PyObject *node = new_node(self, id, &info, name->directory, name->bytes, NO_FD);
    set_number(node, lookups_, 1);
    keep(self, node, fd, kind == S_IFDIR ? ACCESS_READ : ACCESS_WRITE);
    return node;
}

long make(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text, mode_t mode,
          mode_t umask)
{
    struct name name;
    struct stat above, info;
    const mode_t kind = mode & S_IFMT;
    struct operation operation = {.intents = {{.kind = kind, .linked = &name}}, .count = 1};
    if ((kind != S_IFREG && kind != S_IFDIR) || mode & (S_ISUID | S_ISGID) || !begin(self, header, &operation) ||
        !is_leased(self, &operation, parent, text, &name) || !is_free(&name))
        return DECLINED;
    int directory = directory_of(&name), chowns = is_true(operation.lease, chowns_), fd = -1, error;
    const mode_t bits = masked(directory, mode, umask) & 01777;
    if ((chowns && fstat(directory, &above)) || !record(self, &operation))
        return DECLINED;
    if (kind == S_IFREG) {
        ATTEMPT(error, fd = openat(directory, text, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, bits))
    } else {
        ATTEMPT(error, mkdirat(directory, text, bits))
        fd = error ? -1 : openat(directory, text, O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
    }
    if (error)
        return retract(self, &operation);
    PyObject *node = enter_made(self, &name, kind, fd);
    if (node == Py_None) { /* Another process has removed or replaced it underneath the mount. */
        retract(self, &operation);
        return -ESTALE;
    }
    fd = descriptor(self, node, ACCESS_PATH);
    if (chowns && fchownat(fd, "", header->uid, above.st_mode & S_ISGID ? (gid_t)-1 : header->gid, AT_EMPTY_PATH))
        error = errno;
    finish(self, &operation);
    if (fstat(fd, &info))
        return -errno;
    begin_edit_run(self, &operation, node, &info, header->pid);
    if (error) {
        forget(self, node_id(node), 1);
        return -error;
    }
    long long seconds = LONG_SECONDS;
    if (kind == S_IFDIR) {
        seconds = start_watching(self, node, &info, 1);
        if (borrowed(operation.lease, directories_) != Py_None)
            add(borrowed(operation.lease, directories_), node);
    }
    describe_entry((void *)self->answer, node, &info, seconds);
    return sizeof(struct fuse_entry_out);
}

/* Removing and renaming */

/* `has_writers` in store/held.py. */
static int has_writers(int fd)
{
    /* An open during the lease sends us SIGIO, which would kill. SIGURG is ignored. */
    if (fcntl(fd, F_SETSIG, SIGURG) || fcntl(fd, F_SETLEASE, F_RDLCK))
        return 1;
    fcntl(fd, F_SETLEASE, F_UNLCK);
    return 0;
}

/* `PreImages._can_hold`. */
static int can_hold(Shortcuts *self, const struct operation *operation, const struct intent *intent, int fd)
{
    return number(operation->lease, holds_on_device_) == (long long)intent->info.st_dev &&
           intent->info.st_size <= number(operation->lease, largest_held_) &&
           PyDict_Size(self->held_files) < self->most_held &&
           !has(self->unholdable, borrowed(intent->unlinked->directory, id_)) && !has_writers(fd);
}

/* Whether the file, open as `fd`, is unlocked, and its contents either need no saving or can be held whole. */
static int probe_file(Shortcuts *self, const struct operation *operation, struct intent *intent, int fd)
{
    if (is_locked(fd))
        return 0;
    if (intent->edit_run) /* Its size when the run began is how much of it may still need saving. */
        return intent->linked || number(intent->edit_run, size_) == 0;
    intent->is_held = intent->info.st_size > 0;
    return !intent->linked && !flistxattr(fd, NULL, 0) && (!intent->is_held || can_hold(self, operation, intent, fd));
}

/* Fills in the intent of the object that has the name `intent->unlinked`. Returns 0 if it is not a plain case. */
static int examine_named(Shortcuts *self, const struct operation *operation, struct intent *intent)
{
    const struct name *name = intent->unlinked;
    struct stat *info = &intent->info;
    PyObject *node = intent->node = node_at(name);
    if (!node || number(node, kind_) != intent->kind || number(node, lookups_) <= 0 || is_true(node, links_) ||
        is_true(node, is_reborn_) || borrowed(node, attached_roots_) != Py_None)
        return 0;
    int fd = (int)number(node, fd_), is_open = number(node, access_) >= ACCESS_READ;
    /* The file may be open through the mount, so its descriptor must be pinned once it has no name. */
    if (fd < 0 || fd >= self->ceiling || PySet_Size(self->pinned) >= self->most_pinned ||
        fstatat(directory_of(name), name->text, info, AT_SYMLINK_NOFOLLOW) || !is_same_file(self, node, info) ||
        !is_countable_in_nanoseconds(info->st_mtim.tv_sec) || !find_edit_run(self, operation, intent))
        return 0;
    if (intent->kind == S_IFDIR)
        return intent->edit_run || !(is_open ? flistxattr(fd, NULL, 0) : listxattr(link_to(fd).path, NULL, 0));
    if (info->st_nlink != 1 || !(info->st_mode & S_IRUSR) || number(node, stamp_) != stamp(info) ||
        (info->st_size && info->st_size % self->special_size == 0))
        return 0;
    if (is_open)
        return probe_file(self, operation, intent, fd);
    struct stat opened;
    fd = openat(directory_of(name), name->text, O_RDONLY | OPEN_FLAGS);
    if (fd < 0)
        return 0;
    int is_plain = !fstat(fd, &opened) && is_same_file(self, node, &opened) && probe_file(self, operation, intent, fd);
    close(fd);
    return is_plain;
}

/* The name of a held file is the seq of its change. */
struct held_name {
    char text[24];
};

static struct held_name held_name_of(const struct intent *intent)
{
    struct held_name name;
    snprintf(name.text, sizeof name.text, "%lld", PyLong_AsLongLong(intent->seq));
    return name;
}

static void lose_last_name(Shortcuts *self, PyObject *node)
{
    detach(node);
    pin(self, node);
}

long remove_name(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text,
                 mode_t kind)
{
    struct name name;
    struct operation operation = {.intents = {{.kind = kind, .unlinked = &name}}, .count = 1};
    struct intent *intent = operation.intents;
    if (!begin(self, header, &operation) || !is_leased(self, &operation, parent, text, &name) ||
        !examine_named(self, &operation, intent) || !record(self, &operation))
        return DECLINED;
    int directory = directory_of(&name), error;
    if (intent->is_held) {
        const struct held_name held = held_name_of(intent);
        ATTEMPT(error, renameat(directory, text, self->held_directory, held.text))
    } else {
        ATTEMPT(error, unlinkat(directory, text, kind == S_IFDIR ? AT_REMOVEDIR : 0))
    }
    if (error)
        return retract(self, &operation);
    if (intent->is_held)
        CALL(self->add_held, intent->seq, left_as(self, &intent->info));
    lose_last_name(self, intent->node);
    finish(self, &operation);
    return 0;
}

/* Only a file that the step is already changing is renamed here, as when a program saves through a temporary. */
long rename_file(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text,
                 uint64_t new_parent_id, const char *new_text, unsigned flags)
{
    struct name old, new;
    struct operation operation = {.count = 0};
    PyObject *new_parent = by_number(self->nodes, new_parent_id);
    if (flags & ~RENAME_NOREPLACE || !new_parent || is_true(new_parent, is_reborn_) ||
        !begin(self, header, &operation) || !is_leased(self, &operation, parent, text, &old) ||
        !is_leased(self, &operation, new_parent, new_text, &new))
        return DECLINED;
    struct intent *replaced = is_free(&new) ? NULL : &operation.intents[operation.count++];
    struct intent *moved = &operation.intents[operation.count++];
    *moved = (struct intent){.kind = S_IFREG, .unlinked = &old, .linked = &new};
    if (!examine_named(self, &operation, moved))
        return DECLINED;
    if (replaced) {
        *replaced = (struct intent){.kind = S_IFREG, .unlinked = &new};
        if (flags || !examine_named(self, &operation, replaced) || replaced->node == moved->node)
            return DECLINED;
    }
    if (!record(self, &operation))
        return DECLINED;
    int from = directory_of(&old), to = directory_of(&new), error;
    if (replaced && replaced->is_held) { /* It is held by a hard link, because its name must never be missing. */
        const struct held_name held = held_name_of(replaced);
        ATTEMPT(error, linkat(to, new_text, self->held_directory, held.text, 0))
        if (error)
            return retract(self, &operation);
        CALL(self->add_held, replaced->seq, left_as(self, &replaced->info));
    }
    if (PyErr_Occurred())
        return DECLINED;
    ATTEMPT(error, flags ? syscall(SYS_renameat2, from, text, to, new_text, flags) : renameat(from, text, to, new_text))
    if (error)
        return retract(self, &operation);
    detach(moved->node);
    if (replaced)
        lose_last_name(self, replaced->node);
    attach(self, moved->node, new_parent, new.bytes);
    finish(self, &operation);
    struct stat info;
    if (fstat((int)number(moved->node, fd_), &info))
        return -errno;
    extend_edit_run(self, moved, &info);
    return 0;
}
