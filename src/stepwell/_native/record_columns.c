/* Turns records into Gymnasium's info columns. The twin, and the format, are in
 * _buffers/info_records.py.
 */

#include "extension.h"

enum { RECORD_BYTES = 160, FIRST_FLAG = 8 };

/* Adds to `columns` an array of what each record holds at `offset`. Steals `dtype`. */
static int
add_column(PyObject *columns, PyObject *name, PyArray_Descr *dtype, const char *records,
           npy_intp count, Py_ssize_t offset)
{
    PyObject *column = PyArray_NewFromDescr(&PyArray_Type, dtype, 1, &count, NULL, NULL, 0, NULL);
    if (column == NULL) {
        return -1;
    }
    char *to = PyArray_BYTES((PyArrayObject *)column);
    npy_intp size = PyArray_ITEMSIZE((PyArrayObject *)column);
    for (npy_intp row = 0; row < count; row++) {
        const char *from = records + row * RECORD_BYTES + offset;
        /* With a constant size, the compiler makes no call. */
        if (size == 8) {
            memcpy(to + 8 * row, from, 8);
        }
        else if (size == 4) {
            memcpy(to + 4 * row, from, 4);
        }
        else {
            to[row] = *from;
        }
    }
    int result = PyDict_SetItem(columns, name, column);
    Py_DECREF(column);
    return result;
}

/* Adds one key's values and mask, unless no record has it. `entry` is of `_Layout.columns`. */
static int
add_key(PyObject *columns, PyObject *entry, const char *records, npy_intp count, Py_ssize_t flag)
{
    npy_intp first = 0;
    while (first < count && !records[first * RECORD_BYTES + flag]) {
        first++;
    }
    if (first == count) {
        return 0;
    }
    PyObject *key = PyTuple_GET_ITEM(entry, 0), *mask_name = PyTuple_GET_ITEM(entry, 1);
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyTuple_GET_ITEM(entry, 2));
    Py_ssize_t offset = PyLong_AsSsize_t(PyTuple_GET_ITEM(entry, 3));
    if (add_column(columns, key, dtype, records, count, offset) < 0) {
        return -1;
    }
    return add_column(columns, mask_name, PyArray_DescrFromType(NPY_BOOL), records, count, flag);
}

static PyObject *
record_columns(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t given)
{
    if (given != 2 || !PyBytes_Check(arguments[0])) {
        return PyErr_Format(PyExc_TypeError, "record_columns takes bytes, and layouts by id");
    }
    const char *records = PyBytes_AS_STRING(arguments[0]);
    npy_intp count = PyBytes_GET_SIZE(arguments[0]) / RECORD_BYTES;
    int64_t shared_id = 0;
    for (npy_intp row = 0; row < count; row++) {
        int64_t id;
        memcpy(&id, records + row * RECORD_BYTES, sizeof id);
        if (id && shared_id && id != shared_id) {
            Py_RETURN_NONE;
        }
        shared_id = id ? id : shared_id;
    }
    if (!shared_id) {
        return PyDict_New();
    }
    PyObject *id = PyLong_FromLongLong(shared_id);
    PyObject *layout = id ? PyObject_GetItem(arguments[1], id) : NULL;
    PyObject *columns = layout ? PyDict_New() : NULL;
    PyObject *entries = layout ? PyTuple_GET_ITEM(layout, 0) : NULL;
    for (Py_ssize_t index = 0; columns && index < PyTuple_GET_SIZE(entries); index++) {
        PyObject *entry = PyTuple_GET_ITEM(entries, index);
        if (add_key(columns, entry, records, count, FIRST_FLAG + index) < 0) {
            Py_CLEAR(columns);
        }
    }
    Py_XDECREF(id);
    Py_XDECREF(layout);
    return columns;
}

static PyMethodDef functions[] = {
    {"record_columns", (PyCFunction)(void (*)(void))record_columns, METH_FASTCALL,
     "Return Gymnasium's info columns, or None if the records have different layouts."},
    {NULL, NULL, 0, NULL},
};

int
add_record_columns(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
