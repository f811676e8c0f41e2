/* `fold_rows`, which _buffers/digest.py specifies. */

#include "extension.h"

/* Returns whether `value` is a contiguous array of this type, with `axes` axes. */
static int
is_array_of(PyObject *value, int type, int axes)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_TYPE(array) == type &&
           PyArray_NDIM(array) == axes && PyArray_IS_C_CONTIGUOUS(array) &&
           PyArray_ISALIGNED(array);
}

/* Returns the number of words in a row of all parts, or -1 if one is not `[count, words]`. */
static npy_intp
width_of(PyObject *parts, npy_intp count)
{
    npy_intp width = 0;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(parts); at++) {
        PyObject *part = PyTuple_GET_ITEM(parts, at);
        if (!(is_array_of(part, NPY_UINT32, 2) || is_array_of(part, NPY_UINT8, 2)) ||
            PyArray_DIM((PyArrayObject *)part, 0) != count) {
            return -1;
        }
        width += PyArray_DIM((PyArrayObject *)part, 1);
    }
    return width;
}

/* Returns the dot product of a row of the parts with `keys`. */
static uint64_t
dot(PyObject *parts, npy_intp row, const uint64_t *keys)
{
    uint64_t sum = 0;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(parts); at++) {
        PyArrayObject *part = (PyArrayObject *)PyTuple_GET_ITEM(parts, at);
        npy_intp width = PyArray_DIM(part, 1);
        const uint8_t *bytes = (uint8_t *)PyArray_DATA(part) + row * width * PyArray_ITEMSIZE(part);
        if (PyArray_TYPE(part) == NPY_UINT8) {
            for (npy_intp word = 0; word < width; word++) {
                sum += keys[word] * bytes[word];
            }
        }
        else {
            for (npy_intp word = 0; word < width; word++) {
                uint32_t value; /* One part is the digests themselves, so this may alias them. */
                memcpy(&value, bytes + sizeof value * word, sizeof value);
                sum += keys[word] * value;
            }
        }
        keys += width;
    }
    return sum;
}

static PyObject *
fold_rows(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t given)
{
    if (given != 7 || !is_array_of(arguments[0], NPY_UINT64, 1) ||
        !PyArray_ISWRITEABLE((PyArrayObject *)arguments[0]) || !PyTuple_CheckExact(arguments[1]) ||
        !PyTuple_CheckExact(arguments[2]) || !is_array_of(arguments[3], NPY_UINT64, 1) ||
        !is_array_of(arguments[6], NPY_INT64, 1) ||
        !PyArray_ISWRITEABLE((PyArrayObject *)arguments[6])) {
        return PyErr_Format(PyExc_TypeError, "fold_rows takes digests, tuples, keys, rows and counts");
    }
    PyArrayObject *values = (PyArrayObject *)arguments[0], *keys = (PyArrayObject *)arguments[3];
    PyObject *of_step = arguments[1], *observations = arguments[2], *rows = arguments[4];
    PyArrayObject *counts = (PyArrayObject *)arguments[6];
    npy_intp count = PyArray_DIM(values, 0);
    npy_intp first = width_of(of_step, count), second = width_of(observations, count);
    if (first < 0 || second < 0 || first + second != PyArray_DIM(keys, 0) ||
        PyArray_DIM(counts, 0) != count) {
        return PyErr_Format(PyExc_ValueError, "the parts do not fit the digests and the keys");
    }
    PyObject *each = PyObject_GetIter(rows), *row;
    while (each && (row = PyIter_Next(each))) {
        Py_ssize_t index = PyNumber_AsSsize_t(row, PyExc_IndexError);
        int has_begun = index < 0 || index >= count ? -1 : PySequence_Contains(arguments[5], row);
        Py_DECREF(row);
        if (has_begun < 0) {
            if (!PyErr_Occurred()) {
                PyErr_Format(PyExc_IndexError, "there is no row %zd", index);
            }
            break;
        }
        const uint64_t *own_keys = PyArray_DATA(keys);
        uint64_t sum = dot(observations, index, own_keys + first);
        sum += has_begun ? 0 : dot(of_step, index, own_keys);
        ((uint64_t *)PyArray_DATA(values))[index] = sum;
        ((int64_t *)PyArray_DATA(counts))[index]++;
    }
    Py_XDECREF(each);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"fold_rows", (PyCFunction)(void (*)(void))fold_rows, METH_FASTCALL,
     "Set each row's digest to the dot product of its words with the keys, and count that."},
    {NULL, NULL, 0, NULL},
};

int
add_digest(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
