/* Tells whether namespaces still hold the same objects. See watch.py. */

#include "module.h"

static int
holds(PyObject *namespace, PyObject *expected)
{
    PyObject *dict = PyType_Check(namespace) ? ((PyTypeObject *)namespace)->tp_dict : namespace;
    if (dict == NULL || !PyDict_Check(dict) || !PyTuple_Check(expected) ||
        PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(expected)) {
        return 0;
    }
    PyObject *value;
    Py_ssize_t position = 0;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(expected); at++) {
        PyObject *wanted = PyTuple_GET_ITEM(expected, at);
        if (!PyDict_Next(dict, &position, NULL, &value) ||
            (value != wanted && wanted != Py_Ellipsis)) {
            return 0;
        }
    }
    return 1;
}

static PyObject *
still_hold(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *namespaces, *values;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyList_Type, &namespaces, &PyList_Type, &values)) {
        return NULL;
    }
    int same = PyList_GET_SIZE(namespaces) == PyList_GET_SIZE(values);
    for (Py_ssize_t at = 0; same && at < PyList_GET_SIZE(values); at++) {
        same = holds(PyList_GET_ITEM(namespaces, at), PyList_GET_ITEM(values, at));
    }
    return PyBool_FromLong(same);
}

PyMethodDef watch_functions[] = {FUNCTION(still_hold), NO_MORE_FUNCTIONS};
