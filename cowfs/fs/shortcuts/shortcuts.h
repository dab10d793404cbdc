/* The extension `cowfs.fs._shortcuts` reads FUSE requests, and answers the commonest without running their handlers.
 *
 * A shortcut is the plain case of a handler in fs/passthrough.py, over the same objects and under the same lock. At
 * anything unusual it declines, having changed nothing, and the request goes to that handler. It knows no policy:
 * it changes the real directory only under a lease that the gate has granted (see capture/leases.py).
 *
 *   module.c     the Python type and its constructor
 *   loop.c       reading a request, checking its layout, choosing a shortcut, and replying
 *   objects.c    access to Python objects
 *   nodes.c      making and dropping nodes, with their descriptors and watches
 *   reading.c    lookups, listings, attributes and reads
 *   writing.c    changes to one inode, under that inode's lease
 *   naming.c     create, mkdir, unlink, rmdir and rename, under a directory's lease
 *   recording.c  the journal records and edit runs of those five
 *   rebuilding.c the nodes of the previous daemon, during a takeover
 */
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fuse.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

#define SECOND 1000000000LL
#define LONG_SECONDS 86400 /* as in fs/passthrough.py */
#define DEVICE_SHIFT 52    /* as in tree/nodes.py */
#define UNCOUNTED (1LL << 40) /* as in tree/nodes.py */
#define NO_FD (-1)         /* as in tree/inode.py */
#define ANSWER_BYTES (1 << 20)
#define COUNTED_OPCODES 64
#define MOST_TEMPORARIES 256
#define OPCODE_STATX 52 /* FUSE_STATX, which headers before Linux 6.6 lack */
#define OPEN_FLAGS (O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)

/* A shortcut returns the length of its answer, a negative errno, or one of these. */
#define DECLINED (-100000)
#define NO_ANSWER (-100001)

enum { ACCESS_PATH, ACCESS_READ, ACCESS_WRITE }; /* as in tree/descriptors.py */

/* The attributes that are read or set, each as an `Attribute` with a trailing underscore. */
#define NAMES(X) \
    X(access) X(attached_roots) X(change) X(children) X(chowns) X(clock) X(continues) X(directories) \
    X(directory_mtimes) X(expires) X(fd) X(first) X(flush_limit) X(full) X(generation) X(gid) X(held) \
    X(holds_on_device) X(id) X(info) X(is_reborn) X(joined) X(kind) X(largest_held) X(last) X(lease) X(links) \
    X(lookups) X(name) X(name_table) X(node) X(oid) X(on_name) X(parent) X(record) X(reserve_spent) X(size) \
    X(st_ctime_ns) X(st_size) X(stamp) X(state) X(step) X(uid) X(unflushed) X(watch) X(wrote) X(xattrs)

#define TYPES_REMEMBERED 3
typedef struct {
    const char *text;
    PyObject *string;
    /* The types that it has been used on, each with the offset of its slot, or 0 where it is no slot. */
    PyTypeObject *types[TYPES_REMEMBERED];
    Py_ssize_t offsets[TYPES_REMEMBERED];
} Attribute;

#define DECLARE_NAME(name) extern Attribute name##_[1];
NAMES(DECLARE_NAME)

/* The constructor's keywords: Python objects, numbers and buffers. fs/_shortcuts.pyi says what each is. */
#define OBJECT_PARTS(X) \
    X(acquire) X(release) X(errno_of) X(tree) X(nodes) X(other_devices) X(node_type) X(blank_node) X(open_node) \
    X(retire) X(cached) X(writable) X(pinned) X(forget) X(enter_made) X(sorted_batch) X(start_watching) X(watched) \
    X(keep_scanning) X(leases) X(directory_leases) X(extend_lease) X(changed) X(edit_runs) X(is_special_name) \
    X(store) X(tables) X(commit) X(retract) X(directory_oid) X(oid_at) X(add_held) X(held_files) X(unholdable) \
    X(change_type) X(meta_type) X(extent_type) X(left_as_type) X(edit_run_type) X(lease_type)
#define NUMBER_PARTS(X) \
    X(device) X(top) X(real_root) X(has_stable_offsets) X(is_plain_disk) X(ceiling) X(most_cached) X(most_pinned) \
    X(inotify) X(watched_events) X(most_watches) X(has_casefold_flag) X(held_directory) X(most_held) X(block) \
    X(special_size)
#define BUFFER_PARTS(X) X(request) X(last_change) X(bypassing_thread)

#define OBJECT_FIELD(name) PyObject *name;
#define NUMBER_FIELD(name) long long name;
#define BUFFER_FIELD(name) Py_buffer name;

typedef struct {
    PyObject_HEAD
    OBJECT_PARTS(OBJECT_FIELD)
    NUMBER_PARTS(NUMBER_FIELD)
    BUFFER_PARTS(BUFFER_FIELD)
    struct stat root;
    char *answer;
    int is_serving;            /* a thread is inside `next_declined` */
    long long scanning_due;    /* when `keep_scanning` should next be called */
    PyObject *temporaries[MOST_TEMPORARIES];
    int temporary_count;
    unsigned long long counts[COUNTED_OPCODES];
} Shortcuts;

/* The bytes of a `Lease` in capture/leases.py. */
struct lease {
    int64_t thread, expires, stamp, free_first, free_end, free_from;
    int64_t was_used, wrote;
    uint64_t mode, ino, dev, nlink, uid, gid;
    int64_t size, mtime, ctime;
    uint64_t blocks, rdev;
};

static inline long long now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

static inline int is_countable_in_nanoseconds(int64_t seconds)
{
    return -INT64_MAX / SECOND < seconds && seconds < INT64_MAX / SECOND;
}

/* This wraps around for a time that is not countable. */
static inline long long nanoseconds(struct timespec time)
{
    return (long long)(time.tv_sec * (uint64_t)SECOND + time.tv_nsec);
}

/* `stamp_of` in tree/inode.py. */
static inline long long stamp(const struct stat *info)
{
    return (long long)((uint64_t)nanoseconds(info->st_ctim) + info->st_size);
}

/* The link through which calls that reject an O_PATH descriptor can reach its inode. */
struct fd_link {
    char path[32];
};

static inline struct fd_link link_to(int fd)
{
    struct fd_link link;
    snprintf(link.path, sizeof link.path, "/proc/self/fd/%d", fd);
    return link;
}

/* objects.c. Once a Python error is set, these do nothing and return None, NULL or -1, so a shortcut need only check
 * for an error before it changes the disk. Results are borrowed: new objects live until the request is answered. */
PyObject *temporary(Shortcuts *self, PyObject *new_reference);
void release_temporaries(Shortcuts *self, int down_to);
PyObject *integer(Shortcuts *self, long long value);
PyObject *natural(Shortcuts *self, unsigned long long value);
PyObject *pair(Shortcuts *self, PyObject *first, PyObject *second);
PyObject *borrowed(PyObject *object, Attribute *name);
long long number(PyObject *object, Attribute *name);
int is_true(PyObject *object, Attribute *name);
void set(PyObject *object, Attribute *name, PyObject *value);
PyObject *copy_of(Shortcuts *self, PyObject *original);
void set_number(PyObject *object, Attribute *name, long long value);
PyObject *item(PyObject *dict, PyObject *key);
PyObject *by_number(PyObject *dict, uint64_t number);
void put(PyObject *mapping, PyObject *key, PyObject *value);
void drop(PyObject *dict, PyObject *key);
int has(PyObject *set, PyObject *member);
void add(PyObject *set, PyObject *member);
void discard(PyObject *set, PyObject *member);
#define BUILD(...) (PyErr_Occurred() ? Py_None : temporary(self, Py_BuildValue(__VA_ARGS__)))
#define CALL(...) (PyErr_Occurred() ? Py_None : temporary(self, PyObject_CallFunctionObjArgs(__VA_ARGS__, NULL)))

/* nodes.c */
uint64_t id_of(Shortcuts *self, const struct stat *info);
uint64_t node_id(PyObject *node);
int is_same_file(Shortcuts *self, PyObject *node, const struct stat *info);
int is_plain_directory(PyObject *node);
int descriptor(Shortcuts *self, PyObject *node, int access);
void keep(Shortcuts *self, PyObject *node, int fd, int access);
void pin(Shortcuts *self, PyObject *node);
PyObject *new_node(Shortcuts *self, uint64_t id, const struct stat *info, PyObject *parent, PyObject *name, int fd);
void attach(Shortcuts *self, PyObject *node, PyObject *parent, PyObject *name);
void detach(PyObject *node);
int add_watch(Shortcuts *self, int fd, const struct stat *info, int is_new);
void note_watch(Shortcuts *self, PyObject *node, int watch);
long long start_watching(Shortcuts *self, PyObject *node, const struct stat *info, int is_new);
void forget(Shortcuts *self, uint64_t id, uint64_t count);

/* reading.c */
long attributes(Shortcuts *self, uint64_t id, const struct stat *info);
void describe_entry(struct fuse_entry_out *out, PyObject *node, const struct stat *info, long long seconds);
long lookup(Shortcuts *self, PyObject *parent, const char *text);
long list(Shortcuts *self, PyObject *directory, uint64_t id, const struct fuse_read_in *in);
long get_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id);
long get_extended_attributes(Shortcuts *self, PyObject *node, PyObject *parent, uint64_t id);
long read_file(Shortcuts *self, PyObject *node, PyObject *parent, const struct fuse_read_in *in);
long missing_xattr(PyObject *node, const char *key);

/* writing.c */
void note_last_change(Shortcuts *self, long long ahead);
int is_locked(int fd);
int read_lease(PyObject *granted, struct lease *lease);
long write_file(Shortcuts *self, PyObject *node, const struct fuse_in_header *header, const struct fuse_write_in *in);
long set_attributes(Shortcuts *self, PyObject *node, const struct fuse_in_header *header,
                    const struct fuse_setattr_in *in);
long set_plain_acl(Shortcuts *self, PyObject *node, const struct fuse_in_header *header, const char *key,
                   const char *value, size_t size);

/* naming.c */
long make(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text, mode_t mode,
          mode_t umask);
long remove_name(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text,
                 mode_t kind);
long rename_file(Shortcuts *self, PyObject *parent, const struct fuse_in_header *header, const char *text,
                 uint64_t new_parent_id, const char *new_text, unsigned flags);

/* recording.c */

/* A name in a leased directory. */
struct name {
    PyObject *directory, *bytes;
    const char *text;
    PyObject *place; /* the directory's object id and the name, once `identify` has run */
};

/* What an operation is about to do to one object, as `Intent` in capture/intents.py. */
struct intent {
    mode_t kind;
    struct name *unlinked, *linked;
    PyObject *node;     /* NULL where the operation makes the object */
    struct stat info;   /* before the operation */
    PyObject *edit_run; /* the run that the operation continues, or NULL */
    int wrote;          /* that run has changed the contents */
    int is_held;        /* the inode goes into the store */
    PyObject *oid, *seq, *change;
};

/* One system call, with an intent for each object that it changes. */
struct operation {
    PyObject *lease, *step;
    struct intent intents[2];
    int count;
    PyObject *changes;
};

PyObject *left_as(Shortcuts *self, const struct stat *info);
int find_edit_run(Shortcuts *self, const struct operation *operation, struct intent *intent);
int record(Shortcuts *self, struct operation *operation);
long retract(Shortcuts *self, const struct operation *operation);
void finish(Shortcuts *self, const struct operation *operation);
void begin_edit_run(Shortcuts *self, const struct operation *operation, PyObject *node, const struct stat *info,
                    uint32_t thread);
void extend_edit_run(Shortcuts *self, const struct intent *intent, const struct stat *info);

/* rebuilding.c */
PyObject *rebuild_unchanged(Shortcuts *self, PyObject *arguments);

/* loop.c */
PyObject *next_declined(Shortcuts *self, PyObject *last_answer);

#pragma GCC visibility pop
