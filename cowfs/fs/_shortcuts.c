/* Reads FUSE requests, and answers the commonest without entering the interpreter.
 *
 * A shortcut is the plain case of a handler in passthrough.py, over the same nodes and under the same lock.
 * At anything unusual it declines, having changed nothing, and the request goes to that handler. It records
 * nothing and knows no policy: it changes an inode only under a lease that the gate has granted.
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/fuse.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#define SECOND 1000000000LL
#define LONG_SECONDS 86400
#define ANSWER_BYTES (1 << 20)
#define COUNTED_OPCODES 64
/* Headers before Linux 5.11 lack these two. */
#define SETATTR_KILLS_PRIVILEGES (1 << 11)
#define WRITE_KILLS_PRIVILEGES (1 << 2)
/* FUSE_STATX, from Linux 6.6. Its answer is a head and then a struct statx, which older headers lack. */
#define OPCODE_STATX 52
#define STATX_WITH_BIRTH_TIME 0xFFF
struct statx_answer {
    uint64_t attr_valid, unused[3];
    uint32_t mask, blksize;
    uint64_t attributes;
    uint32_t nlink, uid, gid, mode;
    uint64_t ino, rest[27];
};
#define DEVICE_SHIFT 52 /* as in tree/nodes.py */
#define NO_FD (-1) /* as in tree/inode.py */
#define HASH_MODULUS ((1LL << 31) - 19) /* likewise */
#define HANDLE_FOR_IDENTITY 0x200 /* AT_HANDLE_FID, from Linux 6.5 */
#define DECLINED (-100000)
#define NO_ANSWER (-100001)

enum { ACCESS_PATH, ACCESS_READ, ACCESS_WRITE };

/* The fields of a Node that are used here. */
#define NAMES(X) \
    X(access) X(children) X(fd) X(generation) X(attached_roots) X(id) X(is_reborn) X(kind) X(lookups) X(name) X(parent) \
    X(stamp) X(watch)
#define DECLARE(name) static PyObject *name##_;
NAMES(DECLARE)

/* What the constructor is given. _shortcuts.pyi says what each is. */
#define PARTS(X) \
    X(acquire) X(release) X(nodes) X(other_devices) X(new_node) X(open_node) X(start_watching) X(sorted_batch) \
    X(leases) X(changed) X(forget) X(errno_of)
#define FIELD(name) PyObject *name;

typedef struct {
    PyObject_HEAD
    PARTS(FIELD)
    int device;
    unsigned long long top;
    dev_t real_device;
    ino_t real_root;
    int has_stable_offsets, ceiling;
    Py_buffer request, last_change, bypassing_thread;
    char *answer;
    unsigned long long counts[COUNTED_OPCODES];
} Shortcuts;

/* capture/leases.py writes the terms and reads the rest. */
struct lease {
    int64_t thread, expires, stamp, free_first, free_end, free_from;
    int64_t was_used, wrote;
    uint64_t mode, ino, dev, nlink, uid, gid;
    int64_t size, mtime, ctime;
    uint64_t blocks, rdev;
};

/* A node's fields. A failure leaves a Python error set, with which `answer` fails the request. */

static long long number(PyObject *object, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    long long result = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return result;
}

/* The object's own reference keeps the value alive while we hold the lock. */
static PyObject *borrowed(PyObject *object, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    Py_XDECREF(value);
    return value ? value : Py_None;
}

static void set_new(PyObject *object, PyObject *name, PyObject *value)
{
    if (value)
        PyObject_SetAttr(object, name, value);
    Py_XDECREF(value);
}

static PyObject *by_number(PyObject *dict, uint64_t number)
{
    PyObject *key = PyErr_Occurred() ? NULL : PyLong_FromUnsignedLongLong(number);
    PyObject *value = key ? PyDict_GetItemWithError(dict, key) : NULL;
    Py_XDECREF(key);
    return value;
}

static int descriptor(Shortcuts *self, PyObject *node, int access)
{
    if (number(node, access_) >= access)
        return (int)number(node, fd_);
    PyObject *fd = PyErr_Occurred() ? NULL : PyObject_CallFunction(self->open_node, "Oi", node, access);
    int result = fd ? (int)PyLong_AsLong(fd) : -1;
    Py_XDECREF(fd);
    return result;
}

static long long stamp(const struct stat *info)
{
    return (long long)(info->st_ctim.tv_sec * (uint64_t)SECOND + info->st_ctim.tv_nsec + info->st_size);
}

/* `Tree.id_of`, or 0 for an inode that it treats specially, or on a device that it has not met. */
static uint64_t id_of(Shortcuts *self, const struct stat *info)
{
    if (info->st_dev == self->real_device)
        return info->st_ino == self->real_root || info->st_ino == FUSE_ROOT_ID ? 0 : info->st_ino;
    PyObject *index = by_number(self->other_devices, info->st_dev);
    return index ? info->st_ino ^ PyLong_AsUnsignedLongLong(index) << DEVICE_SHIFT : 0;
}

static uint64_t node_id(PyObject *node)
{
    PyObject *id = borrowed(node, id_);
    return id == Py_None ? 0 : PyLong_AsUnsignedLongLong(id);
}

/* With no descriptor to keep its number taken, only a node that is unchanged is known to be the same file. */
static int is_same_file(Shortcuts *self, PyObject *node, const struct stat *info)
{
    uint64_t id = id_of(self, info);
    return id && node_id(node) == id && number(node, kind_) == (info->st_mode & S_IFMT) &&
           (number(node, fd_) >= 0 || number(node, stamp_) == stamp(info));
}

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

static long attributes(Shortcuts *self, uint64_t id, const struct stat *info)
{
    struct fuse_attr_out *out = (void *)self->answer;
    *out = (struct fuse_attr_out){.attr_valid = LONG_SECONDS};
    describe(&out->attr, id, info);
    return sizeof *out;
}

/* Reading. Each shortcut returns the length of its answer, a negative errno, or DECLINED. */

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
        if (!PyErr_Occurred())
            node = PyObject_CallFunction(self->new_node, "KILOOi", (unsigned long long)id, (unsigned)info->st_mode,
                                         stamp(info), parent, name, entry->held);
        Py_XDECREF(node);
        if (!node)
            return 0;
    }
    long long seconds = LONG_SECONDS;
    if ((S_ISDIR(info->st_mode) || info->st_nlink > 1) && number(node, watch_) <= 0) {
        PyObject *lifetime = PyErr_Occurred() ? NULL : PyObject_CallFunctionObjArgs(self->start_watching, node, NULL);
        seconds = lifetime ? PyLong_AsLongLong(lifetime) : 0;
        Py_XDECREF(lifetime);
    }
    if (PyErr_Occurred())
        return 0;
    set_new(node, lookups_, PyLong_FromLongLong(number(node, lookups_) + 1));
    *out = (struct fuse_entry_out){.nodeid = id, .generation = number(node, generation_),
                                   .entry_valid = seconds, .attr_valid = seconds};
    describe(&out->attr, id, info);
    return 1;
}

static long lookup(Shortcuts *self, PyObject *parent, const char *text)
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

static long list(Shortcuts *self, PyObject *directory, uint64_t id, const struct fuse_read_in *in)
{
    /* An entry takes at least five times the room here that it does in getdents64. */
    _Alignas(8) char batch[8192];
    size_t batch_bytes = Py_MIN(sizeof batch, Py_MAX(512, in->size / 4)), room = Py_MIN(in->size, ANSWER_BYTES);
    size_t used = 0;
    long length = -1;
    int fd = descriptor(self, directory, ACCESS_READ);
    /* None where the filesystem's own offsets can be trusted: see tree/listings.py. */
    PyObject *sorted = NULL;
    if (fd >= 0 && self->has_stable_offsets && !(id >> DEVICE_SHIFT))
        sorted = Py_NewRef(Py_None);
    else if (fd >= 0)
        sorted = PyObject_CallFunction(self->sorted_batch, "iLn", fd, (long long)in->offset, (Py_ssize_t)batch_bytes);
    if (sorted == Py_None && in->offset == INT64_MAX) {
        length = 0; /* never put to ext4, as `Listings.entries` explains */
    } else if (sorted == Py_None) {
        Py_BEGIN_ALLOW_THREADS
        if (lseek(fd, in->offset, SEEK_SET) != -1)
            length = syscall(SYS_getdents64, fd, batch, batch_bytes);
        Py_END_ALLOW_THREADS
    } else if (sorted && (length = PyBytes_Size(sorted)) > 0) {
        memcpy(batch, PyBytes_AsString(sorted), length);
    }
    Py_XDECREF(sorted);
    struct examined found = {.is_table_full = 0};
    for (long at = 0; at < length;) {
        const struct dirent *entry = (void *)(batch + at);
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

static long get_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id)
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

static long get_extended_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id)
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
    int fd = name ? openat(directory, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC) : -1;
    if (fd >= 0 && (fstat(fd, &info) || !is_same_file(self, node, &info))) {
        close(fd);
        return -1;
    }
    return fd;
}

static long read_file(Shortcuts *self, PyObject *node, PyObject *parent, const struct fuse_read_in *in)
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
static long missing_xattr(PyObject *node, const char *key)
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

/* Changing */

static long long now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* After a crash, a file that changed later than this was changed by someone else. */
static void note_last_change(Shortcuts *self, long long ahead)
{
    *(volatile int64_t *)self->last_change.buf = now(CLOCK_REALTIME) + ahead;
}

/* The caller's lease, if it still runs and the inode, open as `fd`, is as the lease last knew it. */
static struct lease *lease_for(Shortcuts *self, const struct fuse_in_header *header, int fd, struct stat *info)
{
    PyObject *granted = by_number(self->leases, header->nodeid);
    if (!granted || PyByteArray_Size(granted) != sizeof(struct lease))
        return NULL;
    struct lease *lease = (void *)PyByteArray_AsString(granted);
    if (lease->thread != header->pid || lease->expires < now(CLOCK_MONOTONIC) || fstat(fd, info))
        return NULL;
    return S_ISDIR(info->st_mode) || lease->stamp == stamp(info) ? lease : NULL;
}

static int is_countable_in_nanoseconds(int64_t seconds)
{
    return -INT64_MAX / SECOND < seconds && seconds < INT64_MAX / SECOND;
}

/* Leaves `info` as the inode now is. If that fails the stamps disagree, and the gate starts a new edit run. */
static int note_use(Shortcuts *self, PyObject *node, struct lease *lease, int fd, struct stat *info, int wrote)
{
    if (fstat(fd, info) || !is_countable_in_nanoseconds(info->st_mtim.tv_sec))
        return -1;
    note_last_change(self, 0);
    *lease = (struct lease){
        lease->thread, lease->expires, stamp(info), lease->free_first, lease->free_end, lease->free_from,
        .was_used = 1, .wrote = lease->wrote || wrote,
        .mode = info->st_mode, .ino = info->st_ino, .dev = info->st_dev, .nlink = info->st_nlink,
        .uid = info->st_uid, .gid = info->st_gid, .size = info->st_size,
        .mtime = info->st_mtim.tv_sec * SECOND + info->st_mtim.tv_nsec, .ctime = stamp(info) - info->st_size,
        .blocks = info->st_blocks, .rdev = info->st_rdev,
    };
    set_new(node, stamp_, PyLong_FromLongLong(lease->stamp));
    return PyErr_Occurred() ? -1 : PySet_Add(self->changed, node);
}

/* A record lock taken underneath since the lease was granted ends it. */
static int is_locked(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

static long write_file(Shortcuts *self, PyObject *node, const struct fuse_in_header *header,
                       const struct fuse_write_in *in)
{
    struct stat info;
    if (in->write_flags & FUSE_WRITE_CACHE || number(node, access_) != ACCESS_WRITE)
        return DECLINED;
    int fd = (int)number(node, fd_);
    struct lease *lease = lease_for(self, header, fd, &info);
    int64_t first = in->offset, end = in->offset + in->size;
    if (!lease || (first < lease->free_from && (first < lease->free_first || end > lease->free_end)) ||
        (in->write_flags & WRITE_KILLS_PRIVILEGES && info.st_mode & (S_ISUID | S_ISGID)) ||
        (in->flags & O_APPEND && first != info.st_size) || is_locked(fd))
        return DECLINED;
    long written;
    note_last_change(self, SECOND);
    Py_BEGIN_ALLOW_THREADS
    written = pwrite(fd, in + 1, in->size, in->offset);
    if (written < 0)
        written = -errno;
    Py_END_ALLOW_THREADS
    note_use(self, node, lease, fd, &info, 1);
    *(struct fuse_write_out *)self->answer = (struct fuse_write_out){.size = written};
    return written < 0 ? written : (long)sizeof(struct fuse_write_out);
}

static struct timespec requested_time(uint32_t valid, uint32_t given, uint32_t is_now, uint64_t seconds, uint32_t ns)
{
    return (struct timespec){seconds, valid & is_now ? UTIME_NOW : valid & given ? ns : UTIME_OMIT};
}

static long set_attributes(Shortcuts *self, PyObject *node, const struct fuse_in_header *header,
                           const struct fuse_setattr_in *in)
{
    struct stat info;
    uint32_t valid = in->valid;
    if (valid & FATTR_SIZE || !is_countable_in_nanoseconds(in->mtime) || number(node, access_) < ACCESS_READ)
        return DECLINED;
    if (valid & FATTR_MODE && in->mode & (S_ISUID | S_ISGID))
        return DECLINED; /* Python checks who may set these. */
    int fd = (int)number(node, fd_);
    struct lease *lease = lease_for(self, header, fd, &info);
    if (!lease || (valid & SETATTR_KILLS_PRIVILEGES && info.st_mode & (S_ISUID | S_ISGID)))
        return DECLINED;
    const struct timespec times[] = {
        requested_time(valid, FATTR_ATIME, FATTR_ATIME_NOW, in->atime, in->atimensec),
        requested_time(valid, FATTR_MTIME, FATTR_MTIME_NOW, in->mtime, in->mtimensec),
    };
    int sets_mtime = times[1].tv_nsec != UTIME_OMIT;
    note_last_change(self, SECOND);
    int failed = (valid & (FATTR_UID | FATTR_GID) &&
                  fchown(fd, valid & FATTR_UID ? in->uid : (uid_t)-1, valid & FATTR_GID ? in->gid : (gid_t)-1)) ||
                 (valid & FATTR_MODE && fchmod(fd, in->mode & 07777)) ||
                 ((sets_mtime || times[0].tv_nsec != UTIME_OMIT) && futimens(fd, times));
    int error = failed ? errno : 0;
    if (note_use(self, node, lease, fd, &info, S_ISDIR(info.st_mode) && sets_mtime) && !error)
        error = EIO;
    return error ? -error : attributes(self, header->nodeid, &info);
}

/* The loop */

/* One with further roots attached may hold our own mount point, where a stat would wait for this very thread. */
static int is_plain_directory(PyObject *node)
{
    return number(node, watch_) > 0 && borrowed(node, attached_roots_) == Py_None;
}

static long choose(Shortcuts *self, const struct fuse_in_header *header)
{
    const void *body = header + 1;
    if (header->opcode == FUSE_FORGET) {
        unsigned long long id = header->nodeid, count = ((const struct fuse_forget_in *)body)->nlookup;
        Py_XDECREF(PyObject_CallFunction(self->forget, "KK", id, count));
        return NO_ANSWER;
    }
    PyObject *node = by_number(self->nodes, header->nodeid);
    if (!node || number(node, is_reborn_) || header->pid == *(uint32_t *)self->bypassing_thread.buf)
        return DECLINED;
    switch (header->opcode) {
    case FUSE_LOOKUP:
        return is_plain_directory(node) ? lookup(self, node, body) : DECLINED;
    case FUSE_READDIRPLUS:
        return is_plain_directory(node) ? list(self, node, header->nodeid, body) : DECLINED;
    case FUSE_GETXATTR:
        return missing_xattr(node, (const char *)body + sizeof(struct fuse_getxattr_in));
    }
    /* What is served of a file that nothing watches must be noted, to be dropped from the cache soon. */
    PyObject *parent = borrowed(node, parent_);
    if (number(node, watch_) < 0 || (parent != Py_None && number(parent, watch_) < 0))
        return DECLINED;
    switch (header->opcode) {
    case FUSE_GETATTR:
        return get_attributes(self, node, parent, header->nodeid);
    case OPCODE_STATX:
        return get_extended_attributes(self, node, parent, header->nodeid);
    case FUSE_READ:
        return read_file(self, node, parent, body);
    case FUSE_WRITE:
        return write_file(self, node, header, body);
    default:
        return set_attributes(self, node, header, body);
    }
}

/* The errno for the Python error that is set, as a handler's would get. DECLINED if that raises too. */
static long failure(Shortcuts *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *code = PyObject_CallFunctionObjArgs(self->errno_of, error, NULL);
    long result = code ? -PyLong_AsLong(code) : DECLINED;
    Py_XDECREF(code);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return result;
}

static long answer(Shortcuts *self, const struct fuse_in_header *header)
{
    switch (header->opcode) {
    case FUSE_IOCTL: /* Unlike other refusals this is not remembered, and every isatty() sends one. */
        return -ENOTTY;
    case FUSE_LOOKUP: case FUSE_READDIRPLUS: case FUSE_GETATTR: case FUSE_READ: case FUSE_GETXATTR:
    case FUSE_WRITE: case FUSE_SETATTR: case FUSE_FORGET: case OPCODE_STATX:
        break;
    default:
        return DECLINED;
    }
    PyObject *locked = PyObject_CallNoArgs(self->acquire);
    if (!locked)
        return DECLINED;
    Py_DECREF(locked);
    long result = choose(self, header);
    if (PyErr_Occurred())
        result = failure(self);
    if (!PyErr_Occurred())
        Py_XDECREF(PyObject_CallNoArgs(self->release));
    return result;
}

static void normalise(Shortcuts *self, struct fuse_in_header *header)
{
    /* Write-back may name whichever thread set it off, even one of ours, and that is not who stored. */
    if (header->opcode == FUSE_WRITE && ((struct fuse_write_in *)(header + 1))->write_flags & FUSE_WRITE_CACHE)
        header->pid = 0;
    /* To the kernel, the top of any mount is 1. A rename names a second directory, at the start of its body. */
    uint64_t *second = (void *)(header + 1);
    if (header->nodeid == FUSE_ROOT_ID)
        header->nodeid = self->top;
    if ((header->opcode == FUSE_RENAME || header->opcode == FUSE_RENAME2) && *second == FUSE_ROOT_ID)
        *second = self->top;
}

static PyObject *next_declined(Shortcuts *self, PyObject *last_answer)
{
    const struct fuse_in_header *header = self->request.buf;
    char *data = NULL;
    Py_ssize_t result = NO_ANSWER;
    if (last_answer != Py_None && PyBytes_AsStringAndSize(last_answer, &data, &result))
        return NULL;
    for (;; data = self->answer) {
        ssize_t length;
        int error;
        Py_BEGIN_ALLOW_THREADS
        if (result != NO_ANSWER && header->opcode != FUSE_FORGET) {
            size_t size = result > 0 ? result : 0;
            struct fuse_out_header out = {sizeof out + size, result < 0 ? result : 0, header->unique};
            struct iovec parts[] = {{&out, sizeof out}, {data, size}};
            /* This fails only if the client was killed or the mount is going, and the read tells which. */
            length = writev(self->device, parts, 2);
        }
        do /* ENOENT: the request was withdrawn. */
            length = read(self->device, self->request.buf, self->request.len);
        while (length < 0 && (errno == EINTR || errno == ENOENT || errno == EAGAIN));
        error = errno;
        Py_END_ALLOW_THREADS
        if (length < (ssize_t)sizeof *header) {
            errno = length < 0 ? error : EIO;
            return PyErr_SetFromErrno(PyExc_OSError);
        }
        self->counts[header->opcode < COUNTED_OPCODES ? header->opcode : 0]++;
        normalise(self, self->request.buf);
        result = answer(self, header);
        if (PyErr_Occurred())
            return NULL;
        if (result == DECLINED)
            return PyLong_FromSsize_t(length);
    }
}

static PyObject *counts(Shortcuts *self, PyObject *Py_UNUSED(nothing))
{
    PyObject *list = PyList_New(COUNTED_OPCODES);
    for (int opcode = 0; list && opcode < COUNTED_OPCODES; opcode++)
        PyList_SetItem(list, opcode, PyLong_FromUnsignedLongLong(self->counts[opcode]));
    return list;
}

#define KEYWORD(name) #name,
#define FORMAT(name) "O"
#define ADDRESS(name) , &self->name
#define RETAIN(name) Py_INCREF(self->name);

/* One is made for each mount and lives as long as the process, so nothing is ever released. */
static int initialise(Shortcuts *self, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"device", "top", "request", "real_root", "has_stable_offsets", "ceiling",
                            "last_change", "bypassing_thread", PARTS(KEYWORD) NULL};
    struct stat root;
    int real_root;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "iKw*ipiw*y*" PARTS(FORMAT), names, &self->device, &self->top,
                                     &self->request, &real_root, &self->has_stable_offsets, &self->ceiling,
                                     &self->last_change, &self->bypassing_thread PARTS(ADDRESS)))
        return -1;
    PARTS(RETAIN)
    if (fstat(real_root, &root) || !(self->answer = malloc(ANSWER_BYTES))) {
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    self->real_device = root.st_dev;
    self->real_root = root.st_ino;
    return 0;
}

static PyMethodDef methods[] = {
    {"next_declined", (PyCFunction)next_declined, METH_O, NULL},
    {"counts", (PyCFunction)counts, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, PyType_GenericNew},
    {Py_tp_init, initialise},
    {Py_tp_methods, methods},
    {0},
};

static PyType_Spec specification = {"cowfs.fs._shortcuts.Shortcuts", sizeof(Shortcuts), 0, Py_TPFLAGS_DEFAULT, slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cowfs.fs._shortcuts", .m_size = -1};

#define INTERN(name) if (!(name##_ = PyUnicode_InternFromString(#name))) return NULL;

PyMODINIT_FUNC PyInit__shortcuts(void)
{
    NAMES(INTERN)
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&specification) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Shortcuts", type))
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
