/* Reads each request, checks its layout, chooses a shortcut, and sends the reply. */
#include "shortcuts.h"

#include <sys/uio.h>

/* The start of FUSE_SETXATTR. Newer headers define a longer struct, which is sent only if the daemon asks for it. */
struct setxattr_in {
    uint32_t size, flags;
};

/* What follows the header of a request that has a shortcut: a fixed part, and then some terminated strings. */
static const struct layout {
    unsigned char has_shortcut, fixed, strings;
} layouts[COUNTED_OPCODES] = {
    [FUSE_LOOKUP] = {1, 0, 1},
    [FUSE_FORGET] = {1, sizeof(struct fuse_forget_in), 0},
    [FUSE_BATCH_FORGET] = {1, sizeof(struct fuse_batch_forget_in), 0},
    [FUSE_GETATTR] = {1, 0, 0},
    [OPCODE_STATX] = {1, 0, 0},
    [FUSE_READ] = {1, sizeof(struct fuse_read_in), 0},
    [FUSE_READDIRPLUS] = {1, sizeof(struct fuse_read_in), 0},
    [FUSE_GETXATTR] = {1, sizeof(struct fuse_getxattr_in), 1},
    [FUSE_WRITE] = {1, sizeof(struct fuse_write_in), 0},
    [FUSE_SETATTR] = {1, sizeof(struct fuse_setattr_in), 0},
    [FUSE_SETXATTR] = {1, sizeof(struct setxattr_in), 1},
    [FUSE_MKNOD] = {1, sizeof(struct fuse_mknod_in), 1},
    [FUSE_MKDIR] = {1, sizeof(struct fuse_mkdir_in), 1},
    [FUSE_UNLINK] = {1, 0, 1},
    [FUSE_RMDIR] = {1, 0, 1},
    [FUSE_RENAME] = {1, sizeof(struct fuse_rename_in), 2},
    [FUSE_RENAME2] = {1, sizeof(struct fuse_rename2_in), 2},
};

struct request {
    struct fuse_in_header *header;
    void *body;
    const char *strings[2];
    const char *data; /* whatever follows the strings */
    size_t data_bytes;
};

static int is_one_name(const char *text)
{
    return *text && !strchr(text, '/') && strcmp(text, ".") && strcmp(text, "..");
}

/* Returns 0 if the request has no shortcut, or is not laid out as the kernel would lay it out. */
static int parse(struct fuse_in_header *header, size_t length, struct request *request)
{
    const struct layout *layout = &layouts[header->opcode < COUNTED_OPCODES ? header->opcode : 0];
    if (!layout->has_shortcut || length < sizeof *header + layout->fixed)
        return 0;
    const char *at = (char *)(header + 1) + layout->fixed, *end = (char *)header + length;
    int is_xattr = header->opcode == FUSE_GETXATTR || header->opcode == FUSE_SETXATTR;
    for (int index = 0; index < layout->strings; index++) {
        const char *terminator = memchr(at, 0, end - at);
        if (!terminator || (!is_xattr && !is_one_name(at)))
            return 0;
        request->strings[index] = at;
        at = terminator + 1;
    }
    request->header = header;
    request->body = header + 1;
    request->data = at;
    request->data_bytes = end - at;
    if (header->opcode != FUSE_WRITE)
        return 1;
    const struct fuse_write_in *in = request->body;
    return in->size == request->data_bytes && in->offset <= (uint64_t)INT64_MAX - in->size;
}

static long forget_many(Shortcuts *self, const struct request *request)
{
    const struct fuse_forget_one *each = (const void *)request->data;
    for (size_t left = request->data_bytes / sizeof *each; left; left--, each++) {
        forget(self, each->nodeid, each->nlookup);
        release_temporaries(self, 0);
    }
    return NO_ANSWER;
}

static long choose(Shortcuts *self, const struct request *request)
{
    const struct fuse_in_header *header = request->header;
    const void *body = request->body;
    const char *name = request->strings[0];
    if (header->opcode == FUSE_BATCH_FORGET)
        return forget_many(self, request);
    if (header->opcode == FUSE_FORGET) {
        forget(self, header->nodeid, ((const struct fuse_forget_in *)body)->nlookup);
        return NO_ANSWER;
    }
    PyObject *node = by_number(self->nodes, header->nodeid);
    if (!node || number(node, is_reborn_) || header->pid == *(uint32_t *)self->bypassing_thread.buf)
        return DECLINED;
    temporary(self, Py_NewRef(node));
    switch (header->opcode) {
    case FUSE_LOOKUP:
        return is_plain_directory(node) ? lookup(self, node, name) : DECLINED;
    case FUSE_READDIRPLUS:
        return is_plain_directory(node) ? list(self, node, header->nodeid, body) : DECLINED;
    case FUSE_GETXATTR:
        return missing_xattr(node, name);
    case FUSE_MKNOD: {
        const struct fuse_mknod_in *in = body;
        return S_ISREG(in->mode) ? make(self, node, header, name, in->mode, in->umask) : DECLINED;
    }
    case FUSE_MKDIR: {
        const struct fuse_mkdir_in *in = body;
        return make(self, node, header, name, in->mode | S_IFDIR, in->umask);
    }
    case FUSE_UNLINK:
        return remove_name(self, node, header, name, S_IFREG);
    case FUSE_RMDIR:
        return remove_name(self, node, header, name, S_IFDIR);
    case FUSE_RENAME:
    case FUSE_RENAME2: {
        const struct fuse_rename2_in *in = body; /* FUSE_RENAME has only the first field. */
        unsigned flags = header->opcode == FUSE_RENAME2 ? in->flags : 0;
        return rename_file(self, node, header, name, in->newdir, request->strings[1], flags);
    }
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
    case FUSE_SETATTR:
        return set_attributes(self, node, header, body);
    case FUSE_SETXATTR:
        if (((const struct setxattr_in *)body)->flags)
            return DECLINED;
        return set_plain_acl(self, node, header, name, request->data, request->data_bytes);
    }
    return DECLINED;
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

/* Releases the lock even if a Python error is set, and leaves that error set. */
static void unlock(Shortcuts *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    release_temporaries(self, 0);
    Py_XDECREF(PyObject_CallNoArgs(self->release));
    if (type)
        PyErr_Restore(type, error, traceback);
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

static long answer(Shortcuts *self, struct fuse_in_header *header, size_t length)
{
    struct request request = {NULL};
    normalise(self, header);
    if (header->opcode == FUSE_IOCTL) /* Unlike other refusals this is not remembered, and every isatty() sends one. */
        return -ENOTTY;
    PyObject *locked = parse(header, length, &request) ? PyObject_CallNoArgs(self->acquire) : NULL;
    if (!locked)
        return DECLINED;
    Py_DECREF(locked);
    long result = choose(self, &request);
    if (PyErr_Occurred())
        result = failure(self);
    unlock(self);
    return result;
}

static void reply(Shortcuts *self, const struct fuse_in_header *header, Py_ssize_t result, char *data)
{
    if (result == NO_ANSWER || header->opcode == FUSE_FORGET || header->opcode == FUSE_BATCH_FORGET)
        return;
    size_t size = result > 0 ? result : 0;
    struct fuse_out_header out = {sizeof out + size, result < 0 ? result : 0, header->unique};
    struct iovec parts[] = {{&out, sizeof out}, {data, size}};
    /* This fails only if the client was killed or the mount is going, and the next read tells which. */
    ssize_t written = writev(self->device, parts, 2);
    (void)written;
}

static ssize_t read_request(Shortcuts *self)
{
    ssize_t length;
    do /* ENOENT: the request was withdrawn. */
        length = read(self->device, self->request.buf, self->request.len);
    while (length < 0 && (errno == EINTR || errno == ENOENT || errno == EAGAIN));
    return length;
}

static PyObject *serve(Shortcuts *self, Py_ssize_t result, char *data)
{
    struct fuse_in_header *header = self->request.buf;
    for (;; data = self->answer) {
        ssize_t length;
        int error;
        Py_BEGIN_ALLOW_THREADS
        reply(self, header, result, data);
        length = read_request(self);
        error = errno;
        Py_END_ALLOW_THREADS
        if (length < (ssize_t)sizeof *header) {
            errno = length < 0 ? error : EIO;
            return PyErr_SetFromErrno(PyExc_OSError);
        }
        self->counts[header->opcode < COUNTED_OPCODES ? header->opcode : 0]++;
        result = answer(self, header, length);
        if (PyErr_Occurred())
            return NULL;
        if (result == DECLINED)
            return PyLong_FromSsize_t(length);
    }
}

PyObject *next_declined(Shortcuts *self, PyObject *last_answer)
{
    char *data = NULL;
    Py_ssize_t result = NO_ANSWER;
    if (last_answer != Py_None && PyBytes_AsStringAndSize(last_answer, &data, &result))
        return NULL;
    if (self->is_serving)
        return PyErr_Format(PyExc_RuntimeError, "another thread is serving this connection");
    self->is_serving = 1;
    PyObject *length = serve(self, result, data);
    self->is_serving = 0;
    return length;
}
