/* The module, and its one type. The type has no `__init__`, so an object is either complete or does not exist. */
#include "shortcuts.h"

#define LEAST_REQUEST_BYTES 8192 /* FUSE_MIN_READ_BUFFER, which is more than any fixed part of a request */

#define DEFINE_NAME(name) Attribute name##_[1] = {{#name}};
NAMES(DEFINE_NAME)

static PyObject *counts(Shortcuts *self, PyObject *Py_UNUSED(nothing))
{
    PyObject *list = PyList_New(COUNTED_OPCODES);
    for (int opcode = 0; list && opcode < COUNTED_OPCODES; opcode++) {
        PyObject *count = PyLong_FromUnsignedLongLong(self->counts[opcode]);
        if (!count || PyList_SetItem(list, opcode, count))
            Py_CLEAR(list);
    }
    return list;
}

/* A borrowed keyword argument, or NULL with an error set. */
static PyObject *part(PyObject *keywords, const char *name)
{
    PyObject *value = keywords ? PyDict_GetItemString(keywords, name) : NULL;
    return value ? value : PyErr_Format(PyExc_TypeError, "Shortcuts() needs the keyword argument %s", name);
}

#define TAKE_OBJECT(name) \
    if (!(self->name = Py_XNewRef(part(keywords, #name)))) \
        return -1;
#define TAKE_NUMBER(name) \
    if (!(value = part(keywords, #name)) || ((self->name = PyLong_AsLongLong(value)) == -1 && PyErr_Occurred())) \
        return -1;
#define TAKE_BUFFER(name) \
    if (!(value = part(keywords, #name)) || PyObject_GetBuffer(value, &self->name, PyBUF_WRITABLE)) \
        return -1;

static int is_subtype(PyObject *type, PyTypeObject *base)
{
    return PyType_Check(type) && PyType_IsSubtype((PyTypeObject *)type, base);
}

static int take_parts(Shortcuts *self, PyObject *keywords)
{
    PyObject *value;
    OBJECT_PARTS(TAKE_OBJECT)
    NUMBER_PARTS(TAKE_NUMBER)
    BUFFER_PARTS(TAKE_BUFFER)
    /* These are used without any further check by Python. */
    if (self->request.len < LEAST_REQUEST_BYTES || self->last_change.len < (Py_ssize_t)sizeof(int64_t) ||
        self->bypassing_thread.len < (Py_ssize_t)sizeof(uint32_t) || self->block <= 0 || self->special_size <= 0 ||
        self->node_type != (PyObject *)Py_TYPE(self->blank_node) || !is_subtype(self->left_as_type, &PyTuple_Type)) {
        PyErr_SetString(PyExc_ValueError, "Shortcuts() was given a short buffer, a size of zero or a wrong type");
        return -1;
    }
    if (fstat(self->real_root, &self->root) || !(self->answer = malloc(ANSWER_BYTES))) {
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    return 0;
}

static PyObject *construct(PyTypeObject *type, PyObject *Py_UNUSED(arguments), PyObject *keywords)
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && take_parts((Shortcuts *)self, keywords))
        Py_CLEAR(self);
    return self;
}

#define RELEASE_OBJECT(name) Py_XDECREF(self->name);
#define RELEASE_BUFFER(name) PyBuffer_Release(&self->name);

static void destroy(Shortcuts *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    OBJECT_PARTS(RELEASE_OBJECT)
    BUFFER_PARTS(RELEASE_BUFFER)
    free(self->answer);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"next_declined", (PyCFunction)next_declined, METH_O, NULL},
    {"counts", (PyCFunction)counts, METH_NOARGS, NULL},
    {"rebuild_unchanged", (PyCFunction)rebuild_unchanged, METH_VARARGS, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, construct},
    {Py_tp_dealloc, destroy},
    {Py_tp_methods, methods},
    {0},
};

static PyType_Spec specification = {"cowfs.fs._shortcuts.Shortcuts", sizeof(Shortcuts), 0, Py_TPFLAGS_DEFAULT, slots};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "cowfs.fs._shortcuts", .m_size = -1};

#define INTERN(name) if (!(name##_->string = PyUnicode_InternFromString(#name))) return NULL;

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
