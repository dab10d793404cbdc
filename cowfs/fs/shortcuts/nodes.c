/* Makes and drops nodes, with their descriptors and watches.
 *
 * Each function is the plain case of the Python method that its comment names, and calls that method otherwise.
 */
#include "shortcuts.h"

#include <linux/fs.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>

#define CASEFOLD_FLAG 0x40000000 /* FS_CASEFOLD_FL, which headers before Linux 5.2 lack */

/* An entry of fs/handover/node_table.py, which is followed by the name. */
struct __attribute__((packed)) table_entry {
    uint64_t node, directory;
    int64_t stamp;
    uint32_t generation;
    uint8_t is_reborn;
    uint16_t name_length;
};

/* `Tree.id_of`, or 0 for an inode that it treats specially, or on a device that it has not met. */
uint64_t id_of(Shortcuts *self, const struct stat *info)
{
    if (info->st_dev == self->root.st_dev)
        return info->st_ino == self->root.st_ino || info->st_ino == FUSE_ROOT_ID ? 0 : info->st_ino;
    PyObject *index = by_number(self->other_devices, info->st_dev);
    return index ? info->st_ino ^ PyLong_AsUnsignedLongLong(index) << DEVICE_SHIFT : 0;
}

uint64_t node_id(PyObject *node)
{
    PyObject *id = borrowed(node, id_);
    return id == Py_None ? 0 : PyLong_AsUnsignedLongLong(id);
}

/* With no descriptor to keep its number taken, only a node that is unchanged is known to be the same file. */
int is_same_file(Shortcuts *self, PyObject *node, const struct stat *info)
{
    uint64_t id = id_of(self, info);
    return id && node_id(node) == id && number(node, kind_) == (info->st_mode & S_IFMT) &&
           (number(node, fd_) >= 0 || number(node, stamp_) == stamp(info));
}

/* One with further roots attached may hold our own mount point, where a stat would wait for this very thread. */
int is_plain_directory(PyObject *node)
{
    return number(node, watch_) > 0 && borrowed(node, attached_roots_) == Py_None &&
           number(node, kind_) == S_IFDIR;
}

/* Whether the node has a descriptor below the ceiling, on the workspace's own local disk. */
static int has_plain_descriptor(Shortcuts *self, PyObject *node)
{
    long long fd = number(node, fd_);
    return self->is_plain_disk && 0 <= fd && fd < self->ceiling && !(node_id(node) >> DEVICE_SHIFT) &&
           !PyErr_Occurred();
}

/* `Descriptors._replace`. */
static void replace_descriptor(Shortcuts *self, PyObject *node, int fd, int access)
{
    int old = (int)number(node, fd_);
    if (0 <= old && old < self->ceiling && self->ceiling <= fd && dup3(fd, old, O_CLOEXEC) >= 0) {
        close(fd); /* The node keeps its place below the ceiling. */
    } else {
        set_number(node, fd_, fd);
        if (old >= 0 && !PyErr_Occurred())
            close(old);
    }
    set_number(node, access_, access);
    (access == ACCESS_WRITE ? add : discard)(self->writable, node);
}

/* `Descriptors._retire`, for the node that has been longest in the cache. */
static void retire_oldest(Shortcuts *self)
{
    PyObject *iterator = temporary(self, PyObject_GetIter(self->cached));
    PyObject *node = PyErr_Occurred() ? Py_None : temporary(self, PyIter_Next(iterator));
    if (number(node, lookups_) <= 0 || !has_plain_descriptor(self, node)) {
        CALL(self->retire, node);
        return;
    }
    drop(self->cached, node);
    if (number(node, access_) > ACCESS_PATH && number(node, kind_) == S_IFREG) {
        int fd = open(link_to((int)number(node, fd_)).path, O_PATH | O_CLOEXEC);
        if (fd >= 0)
            replace_descriptor(self, node, fd, ACCESS_PATH);
        else
            CALL(self->retire, node);
    }
}

/* `Descriptors.keep`. It may close the descriptor of any other node. */
void keep(Shortcuts *self, PyObject *node, int fd, int access)
{
    replace_descriptor(self, node, fd, access);
    if (has(self->pinned, node))
        return;
    drop(self->cached, node);
    put(self->cached, node, Py_None);
    if (!PyErr_Occurred() && PyDict_Size(self->cached) > self->most_cached)
        retire_oldest(self);
}

/* `Descriptors.fd`. Returns -1, with a Python error set, if the node cannot be opened. */
int descriptor(Shortcuts *self, PyObject *node, int access)
{
    if (number(node, access_) >= access)
        return (int)number(node, fd_);
    if (number(node, kind_) == S_IFDIR && has_plain_descriptor(self, node)) {
        int fd = openat((int)number(node, fd_), ".", O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
        if (fd >= 0) {
            keep(self, node, fd, ACCESS_READ);
            return (int)number(node, fd_);
        }
    }
    PyObject *fd = CALL(self->open_node, node, integer(self, access));
    return PyErr_Occurred() ? -1 : (int)PyLong_AsLong(fd);
}

/* `Descriptors.pin`, for a node whose descriptor is below the ceiling, while there is room to pin it. */
void pin(Shortcuts *self, PyObject *node)
{
    drop(self->cached, node);
    add(self->pinned, node);
}

/* `NodeTable._note`. Returns 0, having done nothing, if there is no table or it has no room. */
static int append_to_table(PyObject *table, PyObject *node, PyObject *parent, PyObject *name)
{
    struct table_entry entry = {node_id(node), node_id(parent), number(node, stamp_), number(node, generation_),
                                number(node, is_reborn_), PyBytes_Size(name)};
    Py_buffer memory;
    if (table == Py_None || number(node, fd_) < NO_FD || PyErr_Occurred() ||
        PyObject_GetBuffer(table, &memory, PyBUF_WRITABLE))
        return 0;
    int64_t *end = memory.buf, size = sizeof entry + entry.name_length;
    int fits = memory.len >= (Py_ssize_t)sizeof *end && *end >= (int64_t)sizeof *end && *end <= memory.len - size;
    if (fits) {
        char *at = (char *)memory.buf + *end;
        memcpy(at, &entry, sizeof entry);
        memcpy(at + sizeof entry, PyBytes_AsString(name), entry.name_length);
        /* The next daemon reads up to the end, so the end moves only once the entry is whole. */
        __atomic_store_n(end, *end + size, __ATOMIC_RELEASE);
    }
    PyBuffer_Release(&memory);
    return fits;
}

/* `Tree.attach`, for a node that has no name. */
void attach(Shortcuts *self, PyObject *node, PyObject *parent, PyObject *name)
{
    put(borrowed(parent, children_), name, node);
    set(node, parent_, parent);
    set(node, name_, name);
    if (!append_to_table(borrowed(self->tree, name_table_), node, parent, name))
        CALL(borrowed(self->tree, on_name_), node, parent, name);
}

/* `Tree.detach`, for a node that has one name. */
void detach(PyObject *node)
{
    drop(borrowed(borrowed(node, parent_), children_), borrowed(node, name_));
    set(node, parent_, Py_None);
}

/* `Tree.new_node`. */
PyObject *new_node(Shortcuts *self, uint64_t id, const struct stat *info, PyObject *parent, PyObject *name, int fd)
{
    PyObject *node = copy_of(self, self->blank_node), *key = natural(self, id);
    set(node, id_, key);
    set_number(node, stamp_, stamp(info));
    if (!S_ISREG(info->st_mode))
        set_number(node, kind_, info->st_mode & S_IFMT);
    if (S_ISDIR(info->st_mode))
        set(node, children_, temporary(self, PyDict_New()));
    set_number(node, fd_, fd);
    if (fd >= 0)
        set_number(node, access_, ACCESS_PATH);
    put(self->nodes, key, node);
    attach(self, node, parent, name);
    return node;
}

static int may_ignore_case(int directory)
{
    long flags = 0;
    if (!ioctl(directory, FS_IOC_GETFLAGS, &flags))
        return (flags & CASEFOLD_FLAG) != 0;
    int fd = openat(directory, ".", O_RDONLY | OPEN_FLAGS); /* An O_PATH descriptor takes no ioctl. */
    if (fd < 0)
        return 1;
    int has_flag = !ioctl(fd, FS_IOC_GETFLAGS, &flags) && flags & CASEFOLD_FLAG;
    close(fd);
    return has_flag;
}

/* `Watcher._add_watch`, for the directory `fd`, which was last seen as `info`. Returns 0 if the watcher must do it. */
int add_watch(Shortcuts *self, int fd, const struct stat *info, int is_new)
{
    if (PyDict_Size(self->watched) >= self->most_watches)
        return 0;
    /* A new directory inherits the flag from its parent, which is watched and so does not have it. */
    if (self->has_casefold_flag && !is_new && may_ignore_case(fd))
        return 0;
    struct stat watched;
    int watch = inotify_add_watch(self->inotify, link_to(fd).path, self->watched_events);
    /* A change just before the watch began raised no event. The watcher's own call returns the same watch. */
    if (watch < 0 || by_number(self->watched, watch) || fstat(fd, &watched) || stamp(&watched) != stamp(info) ||
        watched.st_ino != info->st_ino || watched.st_dev != info->st_dev)
        return 0;
    return watch;
}

/* The rest of `Watcher.watch`. */
void note_watch(Shortcuts *self, PyObject *node, int watch)
{
    PyObject *key = integer(self, watch);
    set(node, watch_, key);
    put(self->watched, key, node);
    if (now(CLOCK_MONOTONIC) > self->scanning_due) {
        self->scanning_due = now(CLOCK_MONOTONIC) + SECOND / 10;
        CALL(self->keep_scanning);
    }
}

/* `Passthrough._start_watching`. Returns the seconds for which the kernel may cache the node. */
long long start_watching(Shortcuts *self, PyObject *node, const struct stat *info, int is_new)
{
    int is_plain = S_ISDIR(info->st_mode) && !number(node, watch_) && has_plain_descriptor(self, node);
    int watch = is_plain ? add_watch(self, (int)number(node, fd_), info, is_new) : 0;
    if (watch) {
        note_watch(self, node, watch);
        return LONG_SECONDS;
    }
    PyObject *seconds = CALL(self->start_watching, node);
    return PyErr_Occurred() ? 0 : PyLong_AsLongLong(seconds);
}

/* `Tree.forget` and `Tree.prune`, for the last reference to a deleted file or directory. */
void forget(Shortcuts *self, uint64_t id, uint64_t count)
{
    PyObject *key = natural(self, id), *node = item(self->nodes, key);
    long long lookups = node ? number(node, lookups_) : UNCOUNTED, watch = node ? number(node, watch_) : 0;
    if (lookups >= UNCOUNTED || (uint64_t)lookups > count || borrowed(node, parent_) != Py_None ||
        id == FUSE_ROOT_ID || watch < 0 || (watch && self->inotify < 0) || is_true(node, held_) ||
        is_true(node, children_) || borrowed(node, attached_roots_) != Py_None) {
        CALL(self->forget, key, natural(self, count));
        return;
    }
    temporary(self, Py_NewRef(node));
    set_number(node, lookups_, 0);
    drop(self->nodes, key);
    if (watch && item(self->watched, borrowed(node, watch_)) == node) {
        drop(self->watched, borrowed(node, watch_));
        inotify_rm_watch(self->inotify, watch);
    }
    set_number(node, watch_, 0);
    int fd = (int)number(node, fd_);
    if (fd < 0)
        return;
    drop(self->cached, node);
    discard(self->pinned, node);
    discard(self->writable, node);
    set_number(node, fd_, NO_FD);
    set_number(node, access_, -1);
    if (PyErr_Occurred())
        return;
    Py_BEGIN_ALLOW_THREADS /* The last close of a deleted file frees its blocks. */
    close(fd);
    Py_END_ALLOW_THREADS
}
