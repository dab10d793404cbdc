/* The shortcuts that change nothing: lookups, listings, attributes and reads. */
#include "shortcuts.h"

#include <dirent.h>

#define HASH_MODULUS ((1LL << 31) - 19) /* as in tree/inode.py */
#define HANDLE_FOR_IDENTITY 0x200 /* AT_HANDLE_FID, from Linux 6.5 */
#define STATX_WITH_BIRTH_TIME 0xFFF
#define BATCH_BYTES 8192

/* The answer to FUSE_STATX is a head and then a struct statx, which older headers lack. */
struct statx_answer {
    uint64_t attr_valid, unused[3];
    uint32_t mask, blksize;
    uint64_t attributes;
    uint32_t nlink, uid, gid, mode;
    uint64_t ino, rest[27];
};

static void describe(struct fuse_attr *attr, uint64_t id, const struct stat *info)
{
    *attr = (struct fuse_attr){
        .ino = id, .size = info->st_size, .blocks = info->st_blocks,
        .atime = info->st_atim.tv_sec, .atimensec = info->st_atim.tv_nsec,
        .mtime = info->st_mtim.tv_sec, .mtimensec = info->st_mtim.tv_nsec,
        .ctime = info->st_ctim.tv_sec, .ctimensec = info->st_ctim.tv_nsec,
        .mode = info->st_mode, .nlink = info->st_nlink, .uid = info->st_uid, .gid = info->st_gid,
        .rdev = info->st_rdev, .blksize = info->st_blksize,
    };
}

long attributes(Shortcuts *self, uint64_t id, const struct stat *info)
{
    struct fuse_attr_out *out = (void *)self->answer;
    *out = (struct fuse_attr_out){.attr_valid = LONG_SECONDS};
    describe(&out->attr, id, info);
    return sizeof *out;
}

void describe_entry(struct fuse_entry_out *out, PyObject *node, const struct stat *info, long long seconds)
{
    *out = (struct fuse_entry_out){.nodeid = node_id(node), .generation = number(node, generation_),
                                   .entry_valid = seconds, .attr_valid = seconds};
    describe(&out->attr, out->nodeid, info);
}

/* As in tree/inode.py. */
static int handle_hash(int fd, const char *name)
{
    _Alignas(struct file_handle) char room[sizeof(struct file_handle) + MAX_HANDLE_SZ];
    struct file_handle *handle = (void *)room;
    int mount_id;
    handle->handle_bytes = MAX_HANDLE_SZ;
    if (name_to_handle_at(fd, name, handle, &mount_id, AT_EMPTY_PATH | HANDLE_FOR_IDENTITY) &&
        (errno != EINVAL || name_to_handle_at(fd, name, handle, &mount_id, AT_EMPTY_PATH)))
        return NO_FD;
    long long hash = 0;
    for (unsigned at = 0; at < handle->handle_bytes; at++)
        hash = (hash * 256 + handle->f_handle[at]) % HASH_MODULUS;
    return (int)(NO_FD - 1 - hash);
}

struct examined {
    struct stat info;
    int held; /* for a new node, as `Tree.hold` would leave it: a descriptor, or a hash */
    int is_table_full;
};

/* lstat, which for a name that has no node also takes hold of the inode. Returns an errno, or 0. */
static int examine(Shortcuts *self, int directory, const char *name, int is_new, struct examined *entry)
{
    entry->held = NO_FD;
    if (!is_new || entry->is_table_full) {
        if (fstatat(directory, name, &entry->info, AT_SYMLINK_NOFOLLOW))
            return errno;
        entry->held = is_new ? handle_hash(directory, name) : NO_FD;
        return 0;
    }
    int fd = openat(directory, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return errno;
    int error = fstat(fd, &entry->info) ? errno : 0;
    entry->is_table_full = fd >= self->ceiling;
    if (!error)
        entry->held = entry->is_table_full ? handle_hash(fd, "") : fd;
    if (entry->held != fd)
        close(fd);
    return error;
}

static int is_new_name(PyObject *parent, PyObject *name)
{
    PyObject *children = borrowed(parent, children_);
    return PyDict_Check(children) && PyDict_Contains(children, name) == 0;
}

/* `Tree.enter` and `Passthrough.hand_out`, for a file that is new to us or just as we knew it. */
static int hand_out(Shortcuts *self, PyObject *parent, PyObject *name, const struct examined *entry,
                    struct fuse_entry_out *out)
{
    const struct stat *info = &entry->info;
    PyObject *children = borrowed(parent, children_);
    uint64_t id = id_of(self, info);
    if (!PyDict_Check(children) || !id || (is_new_name(parent, name) && by_number(self->nodes, id))) {
        if (entry->held >= 0)
            close(entry->held);
        return 0;
    }
    PyObject *node = PyDict_GetItemWithError(children, name);
    if (node) {
        if (!is_same_file(self, node, info) || number(node, stamp_) != stamp(info) || number(node, is_reborn_))
            return 0;
        if (number(node, fd_) == NO_FD)
            return 0;
    } else {
        node = new_node(self, id, info, parent, name, entry->held);
    }
    long long seconds = LONG_SECONDS;
    if ((S_ISDIR(info->st_mode) || info->st_nlink > 1) && number(node, watch_) <= 0)
        seconds = start_watching(self, node, info, 0);
    if (PyErr_Occurred())
        return 0;
    set_number(node, lookups_, number(node, lookups_) + 1);
    describe_entry(out, node, info, seconds);
    return 1;
}

long lookup(Shortcuts *self, PyObject *parent, const char *text)
{
    struct fuse_entry_out *out = (void *)self->answer;
    struct examined entry = {.is_table_full = 0};
    int directory = descriptor(self, parent, ACCESS_PATH), error;
    PyObject *name = directory < 0 ? NULL : PyBytes_FromString(text);
    if (!name)
        return DECLINED;
    int is_new = is_new_name(parent, name);
    Py_BEGIN_ALLOW_THREADS
    error = examine(self, directory, text, is_new, &entry);
    Py_END_ALLOW_THREADS
    int answered = 0;
    if (!error) {
        answered = hand_out(self, parent, name, &entry, out);
    } else if (error == ENOENT && is_new) {
        *out = (struct fuse_entry_out){.entry_valid = LONG_SECONDS};
        answered = 1;
    }
    Py_DECREF(name);
    return answered ? (long)sizeof *out : DECLINED;
}

/* Fills `batch` as getdents64 does, and returns its length, or -1. */
static long read_entries(Shortcuts *self, int fd, uint64_t id, int64_t offset, char *batch, size_t room)
{
    /* None where the filesystem's own offsets can be trusted: see tree/listings.py. */
    PyObject *sorted = Py_None;
    if (!self->has_stable_offsets || id >> DEVICE_SHIFT)
        sorted = CALL(self->sorted_batch, integer(self, fd), integer(self, offset), integer(self, room));
    Py_ssize_t length = -1;
    char *data;
    if (PyErr_Occurred())
        return -1;
    if (sorted != Py_None) {
        if (PyBytes_AsStringAndSize(sorted, &data, &length) || (size_t)length > room)
            return -1;
        memcpy(batch, data, length);
        return length;
    }
    if (offset == INT64_MAX)
        return 0; /* This offset is never put to ext4, as `Listings.entries` explains. */
    Py_BEGIN_ALLOW_THREADS
    if (lseek(fd, offset, SEEK_SET) != -1)
        length = syscall(SYS_getdents64, fd, batch, room);
    Py_END_ALLOW_THREADS
    return length;
}

/* Whether a whole, aligned entry with a terminated name lies within the `rest` bytes at `entry`. */
static int is_whole_entry(const struct dirent64 *entry, size_t rest)
{
    const size_t head = offsetof(struct dirent64, d_name);
    return rest > head && entry->d_reclen > head && entry->d_reclen <= rest && entry->d_reclen % 8 == 0 &&
           memchr(entry->d_name, 0, entry->d_reclen - head);
}

long list(Shortcuts *self, PyObject *directory, uint64_t id, const struct fuse_read_in *in)
{
    /* An entry takes at least five times the room here that it does in getdents64. */
    _Alignas(8) char batch[BATCH_BYTES + sizeof(struct dirent64)];
    size_t batch_bytes = Py_MIN(BATCH_BYTES, Py_MAX(512, in->size / 4)), room = Py_MIN(in->size, ANSWER_BYTES);
    size_t used = 0;
    int fd = descriptor(self, directory, ACCESS_READ);
    long length = fd < 0 ? -1 : read_entries(self, fd, id, in->offset, batch, batch_bytes);
    int temporaries = self->temporary_count;
    struct examined found = {.is_table_full = 0};
    for (long at = 0; at < length;) {
        const struct dirent64 *entry = (void *)(batch + at);
        if (!is_whole_entry(entry, length - at))
            break;
        struct fuse_direntplus *out = (void *)(self->answer + used);
        size_t name_length = strlen(entry->d_name);
        size_t size = FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET_DIRENTPLUS + name_length);
        if (used + size > room)
            break;
        memset(out, 0, size);
        out->dirent = (struct fuse_dirent){.ino = id, .off = entry->d_off, .namelen = name_length, .type = DT_DIR};
        memcpy(out->dirent.name, entry->d_name, name_length);
        if (!strcmp(entry->d_name, "..")) {
            PyObject *parent = borrowed(directory, parent_);
            out->dirent.ino = parent == Py_None ? id : node_id(parent);
        } else if (strcmp(entry->d_name, ".")) {
            PyObject *name = PyErr_Occurred() ? NULL : PyBytes_FromStringAndSize(entry->d_name, name_length);
            int is_plain = name && !examine(self, fd, entry->d_name, is_new_name(directory, name), &found) &&
                           hand_out(self, directory, name, &found, &out->entry_out);
            Py_XDECREF(name);
            release_temporaries(self, temporaries);
            if (!is_plain)
                break;
            out->dirent.ino = out->entry_out.nodeid;
            out->dirent.type = IFTODT(found.info.st_mode);
        }
        used += size;
        at += entry->d_reclen;
    }
    /* A short answer is fine, and its entries are counted, but an empty one would end the listing. */
    return used || !length ? (long)used : DECLINED;
}

long get_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id)
{
    struct stat info;
    int fd = (int)number(node, fd_);
    /* A deleted file may have a name in the store, which its link count must not show. */
    if (parent == Py_None && id != FUSE_ROOT_ID)
        return DECLINED;
    if (fd >= 0) {
        if (fstat(fd, &info))
            return DECLINED;
    } else {
        int directory = descriptor(self, parent, ACCESS_PATH);
        const char *name = directory < 0 ? NULL : PyBytes_AsString(borrowed(node, name_));
        if (!name || fstatat(directory, name, &info, AT_SYMLINK_NOFOLLOW) || !is_same_file(self, node, &info))
            return DECLINED;
    }
    return S_ISDIR(info.st_mode) || number(node, stamp_) == stamp(&info) ? attributes(self, id, &info) : DECLINED;
}

long get_extended_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id)
{
    struct statx_answer *out = (void *)self->answer;
    long checked = get_attributes(self, node, parent, id);
    int fd = (int)number(node, fd_);
    if (checked < 0 || (fd < 0 && parent == Py_None))
        return DECLINED;
    const char *name = fd >= 0 ? "" : PyBytes_AsString(borrowed(node, name_));
    *out = (struct statx_answer){.attr_valid = LONG_SECONDS};
    if (!name || syscall(SYS_statx, fd >= 0 ? fd : (int)number(parent, fd_), name,
                         AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, STATX_WITH_BIRTH_TIME, &out->mask))
        return DECLINED;
    out->mask &= STATX_WITH_BIRTH_TIME;
    out->ino = id;
    return sizeof *out;
}

/* Most files are read whole by their first request, and are not worth a place among the open descriptors. */
static int open_for_one_read(Shortcuts *self, PyObject *node, PyObject *parent, const struct fuse_read_in *in)
{
    struct stat info;
    int directory = parent == Py_None || in->offset ? -1 : (int)number(parent, fd_);
    const char *name = directory < 0 ? NULL : PyBytes_AsString(borrowed(node, name_));
    int fd = name ? openat(directory, name, O_RDONLY | OPEN_FLAGS) : -1;
    if (fd >= 0 && (fstat(fd, &info) || !is_same_file(self, node, &info))) {
        close(fd);
        return -1;
    }
    return fd;
}

long read_file(Shortcuts *self, PyObject *node, PyObject *parent, const struct fuse_read_in *in)
{
    int own = number(node, access_) < ACCESS_READ ? open_for_one_read(self, node, parent, in) : -1;
    int fd = own >= 0 ? own : descriptor(self, node, ACCESS_READ);
    long length = -1;
    Py_BEGIN_ALLOW_THREADS
    if (fd >= 0 && in->size <= ANSWER_BYTES)
        length = pread(fd, self->answer, in->size, in->offset);
    if (own >= 0)
        close(own);
    Py_END_ALLOW_THREADS
    return length < 0 ? DECLINED : length;
}

/* The kernel asks for security.capability before a write or chown, and there is almost never one. */
long missing_xattr(PyObject *node, const char *key)
{
    if (number(node, access_) >= ACCESS_READ)
        return fgetxattr((int)number(node, fd_), key, NULL, 0) < 0 && errno == ENODATA ? -ENODATA : DECLINED;
    PyObject *parent = borrowed(node, parent_);
    int directory = parent == Py_None || number(node, kind_) != S_IFREG ? -1 : (int)number(parent, fd_);
    const char *name = directory < 0 ? NULL : PyBytes_AsString(borrowed(node, name_));
    char path[PATH_MAX];
    if (!name || snprintf(path, sizeof path, "/proc/self/fd/%d/%s", directory, name) >= PATH_MAX)
        return DECLINED;
    return lgetxattr(path, key, NULL, 0) < 0 && errno == ENODATA ? -ENODATA : DECLINED;
}
