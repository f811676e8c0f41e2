/* `writer[:] = value`, for a memoryview and for the classes of _buffers/row_writers.py. */

#include "extension.h"

/* Each of these three returns whether it has written the value, and never raises. */

static int
copy_to_memoryview(PyObject *target, PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)value;
    if (!PyArray_CheckExact(value) || PyArray_NDIM(array) != 1 || !PyArray_ISCARRAY_RO(array)) {
        return 0;
    }
    Py_buffer view;
    if (PyObject_GetBuffer(target, &view, PyBUF_CONTIG | PyBUF_FORMAT) < 0) {
        PyErr_Clear();
        return 0;
    }
    int fits = view.ndim == 1 && view.format[0] == PyArray_DESCR(array)->type &&
               view.format[1] == '\0' && view.len == PyArray_DIM(array, 0) * view.itemsize;
    if (fits) {
        memmove(view.buf, PyArray_DATA(array), view.len);
    }
    PyBuffer_Release(&view);
    return fits;
}

static int
copy_integer(PyArrayObject *target, PyObject *value)
{
    int overflows = 0;
    int64_t number;
    if (PyLong_CheckExact(value)) {
        number = PyLong_AsLongLongAndOverflow(value, &overflows);
    }
    else if (Py_IS_TYPE(value, &PyInt64ArrType_Type)) {
        number = PyArrayScalar_VAL(value, Int64);
    }
    else {
        return 0;
    }
    if (!overflows) {
        *(int64_t *)PyArray_DATA(target) = number;
    }
    return !overflows;
}

static int
copy_to_array(PyArrayObject *target, PyObject *value)
{
    if (!PyArray_ISCARRAY(target) || !PyArray_ISNUMBER(target)) {
        return 0;
    }
    if (!PyArray_CheckExact(value)) {
        int holds_index = PyArray_NDIM(target) == 0 && PyArray_TYPE(target) == NPY_INT64;
        return holds_index && copy_integer(target, value);
    }
    PyArrayObject *array = (PyArrayObject *)value;
    int fits = PyArray_ISCARRAY_RO(array) && PyArray_TYPE(array) == PyArray_TYPE(target) &&
               PyArray_SAMESHAPE(array, target);
    if (fits) {
        memmove(PyArray_DATA(target), PyArray_DATA(array), PyArray_NBYTES(target));
    }
    return fits;
}

static int
write_by_key(PyObject *writers, PyObject *value)
{
    int result = 0;
    for (Py_ssize_t index = 0; result == 0 && index < PyTuple_GET_SIZE(writers); index++) {
        PyObject *pair = PyTuple_GET_ITEM(writers, index);
        if (!is_tuple_of(pair, 2)) {
            PyErr_SetString(PyExc_TypeError, "each key must be paired with its writer");
            return -1;
        }
        PyObject *item = PyObject_GetItem(value, PyTuple_GET_ITEM(pair, 0));
        result = item ? write_value(PyTuple_GET_ITEM(pair, 1), item) : -1;
        Py_XDECREF(item);
    }
    return result;
}

int
write_value(PyObject *writer, PyObject *value)
{
    if (PyMemoryView_Check(writer) && copy_to_memoryview(writer, value)) {
        return 0;
    }
    if (PyTuple_Check(writer) && PyTuple_GET_SIZE(writer) > 0) {
        PyObject *first = PyTuple_GET_ITEM(writer, 0);
        if (PyTuple_CheckExact(first)) {
            return write_by_key(first, value);
        }
        if (PyArray_CheckExact(first) && copy_to_array((PyArrayObject *)first, value)) {
            return 0;
        }
    }
    PyObject *everything = PySlice_New(NULL, NULL, NULL);
    int result = everything ? PyObject_SetItem(writer, everything, value) : -1;
    Py_XDECREF(everything);
    return result;
}
