/* The shortcuts that change one inode, under the lease that the gate granted on that inode. */
#include "shortcuts.h"

/* Headers before Linux 5.11 lack these two. */
#define SETATTR_KILLS_PRIVILEGES (1 << 11)
#define WRITE_KILLS_PRIVILEGES (1 << 2)
#define PLAIN_ACL_BYTES 28 /* a version, and entries for the owner, the group and others */

/* After a crash, a file that changed later than this was changed by someone else. */
void note_last_change(Shortcuts *self, long long ahead)
{
    *(volatile int64_t *)self->last_change.buf = now(CLOCK_REALTIME) + ahead;
}

static int is_lease(PyObject *granted)
{
    return granted && PyByteArray_Check(granted) && PyByteArray_Size(granted) == sizeof(struct lease);
}

/* Copies the lease, because its bytes may move or be freed whenever the GIL is released. */
int read_lease(PyObject *granted, struct lease *lease)
{
    if (!is_lease(granted))
        return 0;
    memcpy(lease, PyByteArray_AsString(granted), sizeof *lease);
    return 1;
}

/* The caller's lease, if it still runs and the inode, open as `fd`, is as the lease last knew it. */
static PyObject *lease_for(Shortcuts *self, const struct fuse_in_header *header, int fd, struct lease *lease,
                           struct stat *info)
{
    PyObject *granted = by_number(self->leases, header->nodeid);
    if (!read_lease(granted, lease) || lease->thread != header->pid || lease->expires < now(CLOCK_MONOTONIC) ||
        fstat(fd, info) || (!S_ISDIR(info->st_mode) && lease->stamp != stamp(info)))
        return NULL;
    temporary(self, Py_NewRef(granted));
    return PyErr_Occurred() ? NULL : granted;
}

/* Leaves `info` as the inode now is. If that fails the stamps disagree, and the gate starts a new edit run. */
static int note_use(Shortcuts *self, PyObject *node, PyObject *granted, int fd, struct stat *info, int wrote)
{
    struct lease was;
    if (fstat(fd, info) || !is_countable_in_nanoseconds(info->st_mtim.tv_sec) || !read_lease(granted, &was))
        return -1;
    note_last_change(self, 0);
    const struct lease used = {
        was.thread, was.expires, stamp(info), was.free_first, was.free_end, was.free_from,
        .was_used = 1, .wrote = was.wrote || wrote,
        .mode = info->st_mode, .ino = info->st_ino, .dev = info->st_dev, .nlink = info->st_nlink,
        .uid = info->st_uid, .gid = info->st_gid, .size = info->st_size,
        .mtime = nanoseconds(info->st_mtim), .ctime = nanoseconds(info->st_ctim),
        .blocks = info->st_blocks, .rdev = info->st_rdev,
    };
    memcpy(PyByteArray_AsString(granted), &used, sizeof used);
    set_number(node, stamp_, used.stamp);
    add(self->changed, node);
    return PyErr_Occurred() ? -1 : 0;
}

/* A record lock taken underneath since the lease was granted ends it. */
int is_locked(int fd)
{
    struct flock lock = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    return !fcntl(fd, F_OFD_GETLK, &lock) && lock.l_type != F_UNLCK;
}

long write_file(Shortcuts *self, PyObject *node, const struct fuse_in_header *header,
                const struct fuse_write_in *in)
{
    struct stat info;
    struct lease lease;
    if (in->write_flags & FUSE_WRITE_CACHE || number(node, access_) != ACCESS_WRITE)
        return DECLINED;
    int fd = (int)number(node, fd_);
    PyObject *granted = lease_for(self, header, fd, &lease, &info);
    int64_t first = in->offset, end = in->offset + in->size;
    if (!granted || (first < lease.free_from && (first < lease.free_first || end > lease.free_end)) ||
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
    note_use(self, node, granted, fd, &info, 1);
    *(struct fuse_write_out *)self->answer = (struct fuse_write_out){.size = written};
    return written < 0 ? written : (long)sizeof(struct fuse_write_out);
}

static struct timespec requested_time(uint32_t valid, uint32_t given, uint32_t is_now, uint64_t seconds, uint32_t ns)
{
    return (struct timespec){seconds, valid & is_now ? UTIME_NOW : valid & given ? ns : UTIME_OMIT};
}

long set_attributes(Shortcuts *self, PyObject *node, const struct fuse_in_header *header,
                    const struct fuse_setattr_in *in)
{
    struct stat info;
    struct lease lease;
    uint32_t valid = in->valid;
    if (valid & FATTR_SIZE || !is_countable_in_nanoseconds(in->mtime) || number(node, access_) < ACCESS_READ)
        return DECLINED;
    if (valid & FATTR_MODE && in->mode & (S_ISUID | S_ISGID))
        return DECLINED; /* Python checks who may set these. */
    int fd = (int)number(node, fd_);
    PyObject *granted = lease_for(self, header, fd, &lease, &info);
    if (!granted || (valid & SETATTR_KILLS_PRIVILEGES && info.st_mode & (S_ISUID | S_ISGID)))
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
    if (note_use(self, node, granted, fd, &info, S_ISDIR(info.st_mode) && sets_mtime) && !error)
        error = EIO;
    return error ? -error : attributes(self, header->nodeid, &info);
}

/* `sed -i` and `cp -p` copy a file's mode by setting an ACL of three entries, which the filesystem stores as the
 * mode alone. The file then still has no xattrs, so there are none to read back for its edit run. */
long set_plain_acl(Shortcuts *self, PyObject *node, const struct fuse_in_header *header, const char *key,
                   const char *value, size_t size)
{
    struct stat info;
    struct lease lease;
    if (size != PLAIN_ACL_BYTES || strcmp(key, "system.posix_acl_access") || number(node, access_) != ACCESS_WRITE)
        return DECLINED;
    int fd = (int)number(node, fd_);
    PyObject *edit_run = item(self->edit_runs, borrowed(node, oid_));
    PyObject *granted = edit_run ? lease_for(self, header, fd, &lease, &info) : NULL;
    if (!granted || info.st_mode & (S_ISUID | S_ISGID) || is_locked(fd) || flistxattr(fd, NULL, 0))
        return DECLINED;
    note_last_change(self, SECOND);
    if (fsetxattr(fd, key, value, size, 0))
        return DECLINED;
    set(edit_run, xattrs_, temporary(self, PyDict_New()));
    return note_use(self, node, granted, fd, &info, 0) ? -EIO : 0;
}
