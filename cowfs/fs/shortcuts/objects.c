/* Access to Python objects. shortcuts.h explains how errors and references are handled. */
#include "shortcuts.h"

#include <structmember.h>

PyObject *temporary(Shortcuts *self, PyObject *new_reference)
{
    if (!new_reference)
        return Py_None;
    if (self->temporary_count == MOST_TEMPORARIES) {
        Py_DECREF(new_reference);
        PyErr_SetString(PyExc_RuntimeError, "a shortcut made too many objects");
        return Py_None;
    }
    return self->temporaries[self->temporary_count++] = new_reference;
}

void release_temporaries(Shortcuts *self, int down_to)
{
    while (self->temporary_count > down_to) {
        PyObject *last = self->temporaries[--self->temporary_count];
        Py_DECREF(last);
    }
}

PyObject *integer(Shortcuts *self, long long value)
{
    return temporary(self, PyLong_FromLongLong(value));
}

PyObject *natural(Shortcuts *self, unsigned long long value)
{
    return temporary(self, PyLong_FromUnsignedLongLong(value));
}

PyObject *pair(Shortcuts *self, PyObject *first, PyObject *second)
{
    return temporary(self, PyTuple_Pack(2, first, second));
}

static PyObject **slot_at(PyObject *object, Py_ssize_t offset)
{
    return (PyObject **)((char *)object + offset);
}

static Py_ssize_t offset_in(PyTypeObject *type, const char *text)
{
    const PyMemberDef *member = PyType_GetSlot(type, Py_tp_members);
    for (; member && member->name; member++)
        if (member->type == T_OBJECT_EX && !member->flags && !strcmp(member->name, text))
            return member->offset;
    return 0;
}

/* Where the object stores this attribute, if it is one of its `__slots__`. A request reads dozens of attributes, and
 * going straight to a slot is several times quicker than looking it up by name. */
static PyObject **slot_of(PyObject *object, Attribute *name)
{
    PyTypeObject *type = Py_TYPE(object);
    for (int index = 0; index < TYPES_REMEMBERED; index++) {
        if (!name->types[index]) {
            name->types[index] = (PyTypeObject *)Py_NewRef((PyObject *)type);
            name->offsets[index] = offset_in(type, name->text);
        }
        if (name->types[index] == type)
            return name->offsets[index] ? slot_at(object, name->offsets[index]) : NULL;
    }
    return NULL;
}

/* The object's own reference keeps the value alive until the attribute is set again, which takes the lock. */
PyObject *borrowed(PyObject *object, Attribute *name)
{
    if (PyErr_Occurred())
        return Py_None;
    PyObject **slot = slot_of(object, name);
    if (slot && *slot)
        return *slot;
    PyObject *value = PyObject_GetAttr(object, name->string);
    Py_XDECREF(value);
    return value ? value : Py_None;
}

long long number(PyObject *object, Attribute *name)
{
    PyObject *value = borrowed(object, name);
    return value == Py_None && PyErr_Occurred() ? -1 : PyLong_AsLongLong(value);
}

int is_true(PyObject *object, Attribute *name)
{
    return PyObject_IsTrue(borrowed(object, name)) > 0;
}

void set(PyObject *object, Attribute *name, PyObject *value)
{
    if (PyErr_Occurred())
        return;
    PyObject **slot = slot_of(object, name);
    if (slot && PyType_GetSlot(Py_TYPE(object), Py_tp_setattro) == (void *)PyObject_GenericSetAttr) {
        PyObject *old = *slot;
        *slot = Py_NewRef(value);
        Py_XDECREF(old);
    } else {
        PyObject_SetAttr(object, name->string, value);
    }
}

/* A new object with the same `__slots__` as `original`, whose class must have no base with slots of its own. */
PyObject *copy_of(Shortcuts *self, PyObject *original)
{
    PyObject *copy = PyErr_Occurred() ? Py_None : temporary(self, PyType_GenericAlloc(Py_TYPE(original), 0));
    const PyMemberDef *member = PyErr_Occurred() ? NULL : PyType_GetSlot(Py_TYPE(original), Py_tp_members);
    for (; member && member->name; member++)
        if (member->type == T_OBJECT_EX)
            *slot_at(copy, member->offset) = Py_XNewRef(*slot_at(original, member->offset));
    return copy;
}

void set_number(PyObject *object, Attribute *name, long long value)
{
    PyObject *boxed = PyLong_FromLongLong(value);
    set(object, name, boxed);
    Py_XDECREF(boxed);
}

PyObject *item(PyObject *dict, PyObject *key)
{
    return PyErr_Occurred() ? NULL : PyDict_GetItemWithError(dict, key);
}

PyObject *by_number(PyObject *dict, uint64_t number)
{
    PyObject *key = PyLong_FromUnsignedLongLong(number);
    PyObject *value = item(dict, key);
    Py_XDECREF(key);
    return value;
}

/* This and `drop` use the mapping protocol, because the dict functions would corrupt an OrderedDict. */
void put(PyObject *mapping, PyObject *key, PyObject *value)
{
    if (!PyErr_Occurred())
        PyObject_SetItem(mapping, key, value);
}

void drop(PyObject *dict, PyObject *key)
{
    if (item(dict, key))
        PyObject_DelItem(dict, key);
}

int has(PyObject *set, PyObject *member)
{
    return !PyErr_Occurred() && PySet_Contains(set, member) > 0;
}

void add(PyObject *set, PyObject *member)
{
    if (!PyErr_Occurred())
        PySet_Add(set, member);
}

void discard(PyObject *set, PyObject *member)
{
    if (!PyErr_Occurred())
        PySet_Discard(set, member);
}
