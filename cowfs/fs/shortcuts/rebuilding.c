/* Rebuilds the previous daemon's nodes during a takeover, while every caller of the mount waits.
 *
 * This is the plain case of `NodeTable.rebuild` in fs/handover/node_table.py: a name that still leads to the same,
 * unchanged inode. Every other name stays in the table for that method.
 */
#include "shortcuts.h"

#define DEEPEST 32 /* Each level holds a descriptor and a few temporaries. */

struct table {
    PyObject *names, *known, *descriptors, *hashes; /* the arguments of `rebuild_unchanged` in fs/_shortcuts.pyi */
    PyObject *unfinished;                           /* its result */
    PyObject *uncounted;                            /* one int for the `lookups` of every node */
};

static int rebuild_directory(Shortcuts *self, const struct table *table, PyObject *directory, int fd, int depth);

/* The text of a name that stays inside its directory, or NULL. A further root has a name such as "../lib". */
static const char *plain_text(PyObject *name)
{
    const char *text = PyBytes_Check(name) ? PyBytes_AsString(name) : NULL;
    int is_plain = text && (Py_ssize_t)strlen(text) == PyBytes_Size(name) && !strchr(text, '/') &&
                   strcmp(text, ".") && strcmp(text, "..");
    return is_plain ? text : NULL;
}

/* The access of an inherited descriptor, or -1 for one that belongs in the cache, where it could displace another. */
static int lasting_access(Shortcuts *self, int fd, const struct stat *info)
{
    int flags = fd < self->ceiling ? fcntl(fd, F_GETFL) : -1;
    return flags < 0 ? -1 : flags & O_PATH ? ACCESS_PATH : S_ISDIR(info->st_mode) ? ACCESS_READ : -1;
}

/* `NodeTable._rebuild_name`, and then all that lies below it. Returns 0, having made no node, for any other case. */
static int rebuild_name(Shortcuts *self, const struct table *table, PyObject *parent, int parent_fd, PyObject *name,
                        PyObject *id, int depth)
{
    const char *text = plain_text(name);
    PyObject *was = item(table->known, id);
    long long old_stamp, generation;
    int is_reborn;
    struct stat info;
    if (!text || !was || item(self->nodes, id) || item(borrowed(parent, children_), name) || PyErr_Occurred() ||
        !PyArg_ParseTuple(was, "LLp", &old_stamp, &generation, &is_reborn) || is_reborn ||
        fstatat(parent_fd, text, &info, AT_SYMLINK_NOFOLLOW) || info.st_dev != self->root.st_dev ||
        !id_of(self, &info) || id_of(self, &info) != PyLong_AsUnsignedLongLong(id) || stamp(&info) != old_stamp)
        return 0;
    int is_directory = S_ISDIR(info.st_mode);
    if (is_directory ? depth == DEEPEST : info.st_nlink != 1)
        return 0;

    PyObject *inherited = item(table->descriptors, id), *hash = item(table->hashes, id);
    int held = inherited || hash ? (int)PyLong_AsLong(inherited ? inherited : hash) : NO_FD;
    int access = inherited ? lasting_access(self, held, &info) : -1;
    if (PyErr_Occurred() || (inherited ? access < 0 : held >= NO_FD))
        return 0;

    /* The watch comes first, so that nothing can change unseen after the directory's names were checked. */
    int fd = !is_directory ? -1 : inherited ? held : openat(parent_fd, text, O_RDONLY | O_DIRECTORY | OPEN_FLAGS);
    int watch = fd < 0 ? 0 : add_watch(self, fd, &info, 0), is_rebuilt = watch || !is_directory;
    if (is_rebuilt) {
        PyObject *node = new_node(self, info.st_ino, &info, parent, name, held);
        set_number(node, access_, access);
        set_number(node, generation_, generation);
        set(node, lookups_, table->uncounted);
        drop(table->descriptors, id);
        drop(table->hashes, id);
        if (is_directory) {
            note_watch(self, node, watch);
            if (!rebuild_directory(self, table, node, fd, depth + 1) && !PyErr_Occurred())
                PyList_Append(table->unfinished, node);
        }
    }
    if (fd >= 0 && !inherited)
        close(fd);
    return is_rebuilt;
}

/* Takes the names that it rebuilds out of the table, and returns whether that was all of the directory's. */
static int rebuild_directory(Shortcuts *self, const struct table *table, PyObject *directory, int fd, int depth)
{
    PyObject *key = borrowed(directory, id_), *names = item(table->names, key), *name, *id;
    if (!names)
        return 1;
    temporary(self, Py_NewRef(names));
    PyObject *left = temporary(self, PyDict_New());
    int kept = self->temporary_count;
    for (Py_ssize_t at = 0; !PyErr_Occurred() && PyDict_Next(names, &at, &name, &id);) {
        if (!rebuild_name(self, table, directory, fd, name, id, depth))
            put(left, name, id);
        release_temporaries(self, kept);
    }
    put(table->names, key, left);
    return !PyErr_Occurred() && !PyDict_Size(left);
}

PyObject *rebuild_unchanged(Shortcuts *self, PyObject *arguments)
{
    struct table table;
    PyObject *directory;
    if (!PyArg_ParseTuple(arguments, "O!O!O!O!O!", self->node_type, &directory, &PyDict_Type, &table.names,
                          &PyDict_Type, &table.known, &PyDict_Type, &table.descriptors, &PyDict_Type, &table.hashes))
        return NULL;
    if (self->is_serving)
        return PyErr_Format(PyExc_RuntimeError, "this connection is being served already");
    table.unfinished = PyList_New(0);
    table.uncounted = PyLong_FromLongLong(UNCOUNTED);
    if (!PyErr_Occurred() && self->is_plain_disk && is_plain_directory(directory) && number(directory, fd_) >= 0)
        rebuild_directory(self, &table, directory, (int)number(directory, fd_), 0);
    release_temporaries(self, 0);
    Py_XDECREF(table.uncounted);
    if (PyErr_Occurred())
        Py_CLEAR(table.unfinished);
    return table.unfinished;
}
