/* Records an operation that runs under a directory's lease, as `Gate.admit` in capture/gate.py would.
 *
 * The records are the gate's own types, and go through the same `commit`. As there, the record comes first, then the
 * system call, and then either `finish` or `retract`.
 */
#include "shortcuts.h"

/* A `LeftAs`, which Python accepts in place of an `os.stat_result`. */
PyObject *left_as(Shortcuts *self, const struct stat *info)
{
    typedef unsigned long long U;
    PyObject *arguments = BUILD("((IKKKIILLLKK))", info->st_mode, (U)info->st_ino, (U)info->st_dev, (U)info->st_nlink,
                                info->st_uid, info->st_gid, (long long)info->st_size, nanoseconds(info->st_mtim),
                                nanoseconds(info->st_ctim), (U)info->st_blocks, (U)info->st_rdev);
    newfunc new_tuple = PyType_GetSlot(&PyTuple_Type, Py_tp_new);
    return PyErr_Occurred() ? Py_None : temporary(self, new_tuple((PyTypeObject *)self->left_as_type, arguments, NULL));
}

/* `meta_of` in store/records.py. */
static PyObject *meta_of(Shortcuts *self, const struct stat *info, PyObject *xattrs)
{
    typedef unsigned long long U;
    PyObject *arguments = BUILD("IIILLLKKKOOy", info->st_mode, info->st_uid, info->st_gid, (long long)info->st_size,
                                nanoseconds(info->st_mtim), nanoseconds(info->st_ctim), (U)info->st_ino,
                                (U)info->st_nlink, (U)info->st_rdev,
                                info->st_blocks * 512 < info->st_size ? Py_True : Py_False, xattrs, "");
    return PyErr_Occurred() ? Py_None : temporary(self, PyObject_CallObject(self->meta_type, arguments));
}

/* `Catalog.tick`. */
static PyObject *tick(Shortcuts *self)
{
    PyObject *state = borrowed(self->store, state_);
    long long clock = number(state, clock_);
    set_number(state, clock_, clock + 1);
    return integer(self, clock);
}

/* Notes the node's open edit run in the intent. Returns 0 if there is one that this operation does not continue,
 * which the gate must seal. This is `EditRuns.continues`, except that it leaves the inode's lease in place. */
int find_edit_run(Shortcuts *self, const struct operation *operation, struct intent *intent)
{
    PyObject *edit_run = item(self->edit_runs, borrowed(intent->node, oid_));
    if (!edit_run)
        return 1;
    PyObject *known = borrowed(edit_run, info_);
    if (borrowed(edit_run, node_) != intent->node || known == Py_None ||
        borrowed(edit_run, step_) != borrowed(operation->step, id_))
        return 0;
    struct lease lease = {.wrote = 0};
    if (!read_lease(borrowed(edit_run, lease_), &lease))
        lease.stamp = (long long)((uint64_t)number(known, st_ctime_ns_) + number(known, st_size_));
    intent->edit_run = temporary(self, Py_NewRef(edit_run));
    intent->wrote = lease.wrote || is_true(edit_run, wrote_);
    return intent->kind == S_IFDIR || lease.stamp == stamp(&intent->info);
}

static PyObject *place_of(Shortcuts *self, struct name *name)
{
    if (name && !name->place) {
        if (!number(name->directory, oid_))
            CALL(self->directory_oid, name->directory);
        name->place = pair(self, borrowed(name->directory, oid_), name->bytes);
    }
    return name ? name->place : Py_None;
}

/* `Gate._identify`. Returns 0 if the object has an edit run under another node. */
static int identify(Shortcuts *self, struct intent *intent)
{
    PyObject *unlinked = place_of(self, intent->unlinked);
    place_of(self, intent->linked);
    if (!intent->node)
        intent->oid = tick(self);
    else if (number(intent->node, oid_))
        intent->oid = temporary(self, Py_NewRef(borrowed(intent->node, oid_)));
    else
        intent->oid = CALL(self->oid_at, unlinked, intent->node, left_as(self, &intent->info));
    return intent->edit_run || !item(self->edit_runs, intent->oid);
}

/* `Gate._describe`. */
static PyObject *describe(Shortcuts *self, const struct operation *operation, struct intent *intent)
{
    PyObject *before = Py_None, *blocks = Py_None, *zero = integer(self, 0);
    if (intent->node)
        before = meta_of(self, &intent->info, intent->edit_run ? Py_None : temporary(self, PyDict_New()));
    if (intent->is_held) {
        PyObject *end = integer(self, (intent->info.st_size - 1) / self->block + 1);
        blocks = CALL(self->extent_type, zero, end, temporary(self, PyList_New(0)), Py_True);
    }
    intent->seq = tick(self);
    PyObject *change = CALL(self->change_type, intent->seq, borrowed(operation->step, id_), intent->oid, zero,
                            integer(self, intent->kind), before, place_of(self, intent->unlinked),
                            place_of(self, intent->linked), blocks);
    if (intent->edit_run) {
        set(change, continues_, Py_True);
        set(change, wrote_, intent->wrote ? Py_True : Py_False);
    }
    if (intent != operation->intents)
        set(change, joined_, Py_True);
    return change;
}

/* `Gate._directory_mtimes`, for one name. Returns 0 if the mtime cannot be read or does not fit. */
static int note_directory_mtime(Shortcuts *self, const struct operation *operation, const struct name *name)
{
    struct stat info;
    PyObject *change = operation->intents[0].change, *oid = name ? borrowed(name->directory, oid_) : NULL;
    if (!name || has(borrowed(operation->step, directories_), oid))
        return 1;
    if (fstat((int)number(name->directory, fd_), &info) || !is_countable_in_nanoseconds(info.st_mtim.tv_sec))
        return 0;
    if (borrowed(change, directory_mtimes_) == Py_None)
        set(change, directory_mtimes_, temporary(self, PyDict_New()));
    put(borrowed(change, directory_mtimes_), oid, integer(self, nanoseconds(info.st_mtim)));
    return 1;
}

static int has_room(Shortcuts *self)
{
    return number(self->tables, unflushed_) <= number(self->tables, flush_limit_) &&
           !is_true(self->store, reserve_spent_) && !is_true(self->store, full_);
}

/* Appends the operation's changes to the journal. Returns 0, with nothing recorded, if the gate must decide. */
int record(Shortcuts *self, struct operation *operation)
{
    struct intent *first = operation->intents, *end = first + operation->count;
    int is_plain = has_room(self);
    /* Objects get their ids first, since the changes of one operation must have consecutive seqs. */
    for (struct intent *intent = first; is_plain && intent < end; intent++)
        is_plain = identify(self, intent);
    for (struct intent *intent = first; is_plain && intent < end; intent++) {
        intent->change = describe(self, operation, intent);
        is_plain = note_directory_mtime(self, operation, intent->unlinked) &&
                   note_directory_mtime(self, operation, intent->linked);
    }
    if (is_plain) {
        operation->changes = BUILD(operation->count == 1 ? "[O]" : "[OO]", first->change, end[-1].change);
        CALL(self->commit, operation->changes);
    }
    if (!is_plain || PyErr_Occurred()) {
        PyErr_Clear(); /* The handler meets the same failure, such as a full disk, and knows what to do. */
        return 0;
    }
    note_last_change(self, SECOND);
    return 1;
}

/* Takes back the record of an operation whose system call failed, and declines, so that the handler tries it. */
long retract(Shortcuts *self, const struct operation *operation)
{
    const struct intent *first = operation->intents;
    CALL(self->retract, operation->changes, first->node ? first->node : Py_None, left_as(self, &first->info));
    note_last_change(self, 0);
    return DECLINED;
}

static void revoke_inode_lease(Shortcuts *self, const struct intent *intent)
{
    drop(self->leases, borrowed(intent->node, id_));
    set(intent->edit_run, lease_, Py_None);
}

/* The part of `Gate._done` that is about names, the step, and objects that are now gone. */
void finish(Shortcuts *self, const struct operation *operation)
{
    const struct intent *first = operation->intents, *end = first + operation->count;
    for (const struct intent *intent = first; intent < end; intent++) {
        if (intent->unlinked)
            add(self->changed, pair(self, intent->unlinked->directory, intent->unlinked->bytes));
        if (intent->linked) {
            add(self->changed, pair(self, intent->linked->directory, intent->linked->bytes));
            continue;
        }
        if (intent->edit_run) {
            revoke_inode_lease(self, intent);
            drop(self->edit_runs, intent->oid);
        }
        set(intent->node, oid_, intent->oid);
    }
    PyObject *step_record = borrowed(operation->step, record_), *oid, *mtime;
    if (!number(step_record, first_))
        set(step_record, first_, first->seq);
    set(step_record, last_, end[-1].seq);
    PyObject *mtimes = borrowed(first->change, directory_mtimes_);
    for (Py_ssize_t at = 0; mtimes != Py_None && PyDict_Next(mtimes, &at, &oid, &mtime);)
        add(borrowed(operation->step, directories_), oid);
    note_last_change(self, 0);
}

/* Starts the edit run of a new object, and gives its maker a lease on it that ends with the directory's. */
void begin_edit_run(Shortcuts *self, const struct operation *operation, PyObject *node, const struct stat *info,
                    uint32_t thread)
{
    const struct intent *intent = operation->intents;
    const struct lease terms = {.thread = thread, .expires = number(operation->lease, expires_), .stamp = stamp(info)};
    PyObject *edit_run = CALL(self->edit_run_type, borrowed(operation->step, id_), intent->change, node,
                              left_as(self, info), Py_True);
    PyObject *lease = CALL(self->lease_type, BUILD("y#", (const char *)&terms, (Py_ssize_t)sizeof terms));
    set(edit_run, wrote_, Py_True);
    set(edit_run, lease_, lease);
    put(self->edit_runs, intent->oid, edit_run);
    put(self->leases, borrowed(node, id_), lease);
    if (intent->kind == S_IFDIR) /* A new directory has no earlier mtime to restore. */
        add(borrowed(operation->step, directories_), intent->oid);
    set(node, oid_, intent->oid);
    set_number(node, stamp_, stamp(info));
    add(self->changed, node);
}

/* Makes a rename the newest change of its file's edit run. `info` is the file after the rename. */
void extend_edit_run(Shortcuts *self, const struct intent *intent, const struct stat *info)
{
    revoke_inode_lease(self, intent);
    set(intent->edit_run, change_, intent->change);
    set(intent->edit_run, info_, left_as(self, info));
    set(intent->edit_run, wrote_, intent->wrote ? Py_True : Py_False);
    set_number(intent->node, stamp_, stamp(info));
    add(self->changed, intent->node);
}
