/* Access to Python objects. shortcuts.h explains how errors and references are handled. */
#include "shortcuts.h"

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

/* The object's own reference keeps the value alive until the attribute is set again, which takes the lock. */
PyObject *borrowed(PyObject *object, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    Py_XDECREF(value);
    return value ? value : Py_None;
}

long long number(PyObject *object, PyObject *name)
{
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttr(object, name);
    long long result = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return result;
}

int is_true(PyObject *object, PyObject *name)
{
    return PyObject_IsTrue(borrowed(object, name)) > 0;
}

void set(PyObject *object, PyObject *name, PyObject *value)
{
    if (!PyErr_Occurred())
        PyObject_SetAttr(object, name, value);
}

void set_number(PyObject *object, PyObject *name, long long value)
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
