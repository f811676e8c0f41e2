/* `copy_frame`, which _buffers/frames.py specifies. */

#include "extension.h"

/* Some rows of an array: a range, or else a list of their indices. */
typedef struct {
    Py_ssize_t start, count;
    PyObject *list;
} Rows;

/* Reads a slice or a list, and checks it against `length`. Returns 0, or -1 with an exception. */
static int
read_rows(PyObject *given, Py_ssize_t length, Rows *rows)
{
    Py_ssize_t stop, step = 1;
    if (PySlice_Check(given)) {
        if (PySlice_Unpack(given, &rows->start, &stop, &step) < 0) {
            return -1;
        }
        rows->count = PySlice_AdjustIndices(length, &rows->start, &stop, step);
        rows->list = NULL;
    }
    else if (PyList_CheckExact(given)) {
        *rows = (Rows){0, PyList_GET_SIZE(given), given};
        for (Py_ssize_t at = 0; at < rows->count; at++) {
            Py_ssize_t row = PyLong_AsSsize_t(PyList_GET_ITEM(given, at));
            step = row < 0 || row >= length ? 0 : step;
        }
    }
    else {
        step = 0;
    }
    if (step != 1) {
        PyErr_SetString(PyExc_IndexError, "rows must be a plain slice, or a list of their indices");
    }
    return step == 1 ? 0 : -1;
}

static Py_ssize_t
row_at(const Rows *rows, Py_ssize_t at)
{
    return rows->list ? PyLong_AsSsize_t(PyList_GET_ITEM(rows->list, at)) : rows->start + at;
}

static int
is_plain(PyObject *value, int least_axes)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_NDIM(array) >= least_axes &&
           PyArray_ISNUMBER(array) && PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY) &&
           PyArray_DIM(array, 0) > 0;
}

/* Returns the bytes of one entry along the axis before `axis`. */
static npy_intp
bytes_from(PyArrayObject *array, int axis)
{
    npy_intp nbytes = PyArray_ITEMSIZE(array);
    for (; axis < PyArray_NDIM(array); axis++) {
        nbytes *= PyArray_DIM(array, axis);
    }
    return nbytes;
}

static int
is_open(PyArrayObject *gate, Py_ssize_t row)
{
    const char *value = PyArray_GETPTR1(gate, row);
    char any = 0;
    for (npy_intp at = 0; at < PyArray_ITEMSIZE(gate); at++) {
        any |= value[at];
    }
    return any != 0;
}

/* Returns whether `entry` is a column of `length` rows, its frames of `width`, and any gate. */
static int
fits(PyObject *entry, npy_intp length, npy_intp width)
{
    if (!is_tuple_of(entry, 3)) {
        return 0;
    }
    PyObject **parts = &PyTuple_GET_ITEM(entry, 0);
    PyArrayObject **arrays = (PyArrayObject **)parts;
    return is_plain(parts[0], 1) && is_plain(parts[1], 2) &&
           bytes_from(arrays[0], 1) == bytes_from(arrays[1], 2) &&
           (length < 0 || (PyArray_DIM(arrays[0], 0) == length && PyArray_DIM(arrays[1], 1) == width)) &&
           (parts[2] == Py_None || (PyArray_CheckExact(parts[2]) && PyArray_NDIM(arrays[2]) == 1 &&
                                    PyArray_DIM(arrays[2], 0) == PyArray_DIM(arrays[0], 0)));
}

static void
copy_column(PyArrayObject **arrays, const Rows *rows, const Rows *positions, Py_ssize_t frame)
{
    PyArrayObject *column = arrays[0], *frames = arrays[1];
    PyArrayObject *gate = (PyObject *)arrays[2] == Py_None ? NULL : arrays[2];
    npy_intp size = bytes_from(column, 1);
    const char *from = PyArray_BYTES(column);
    char *to = PyArray_BYTES(frames) + frame % PyArray_DIM(frames, 0) * bytes_from(frames, 1);
    if (!gate && !rows->list && !positions->list) {
        memmove(to + positions->start * size, from + rows->start * size, rows->count * size);
        return;
    }
    for (Py_ssize_t at = 0; at < rows->count; at++) {
        Py_ssize_t row = row_at(rows, at);
        if (!gate || is_open(gate, row)) {
            memmove(to + row_at(positions, at) * size, from + row * size, size);
        }
    }
}

static PyObject *
copy_frame(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 4 || !PyTuple_CheckExact(arguments[0])) {
        return PyErr_Format(PyExc_TypeError, "copy_frame takes a tuple and three more");
    }
    Py_ssize_t frame = PyLong_AsSsize_t(arguments[3]);
    if (frame < 0) {
        return PyErr_Format(PyExc_ValueError, "frames are numbered from 0");
    }
    Rows rows = {0, 0, NULL}, positions = {0, 0, NULL};
    npy_intp length = -1, width = -1;
    for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(arguments[0]); index++) {
        PyObject *entry = PyTuple_GET_ITEM(arguments[0], index);
        if (!fits(entry, length, width)) {
            return PyErr_Format(PyExc_ValueError, "column %zd does not fit its frames", index);
        }
        PyArrayObject **arrays = (PyArrayObject **)&PyTuple_GET_ITEM(entry, 0);
        if (index == 0) {
            length = PyArray_DIM(arrays[0], 0), width = PyArray_DIM(arrays[1], 1);
            if (read_rows(arguments[1], length, &rows) || read_rows(arguments[2], width, &positions)) {
                return NULL;
            }
            if (rows.count != positions.count) {
                return PyErr_Format(PyExc_ValueError, "each row needs one position");
            }
        }
        copy_column(arrays, &rows, &positions, frame);
    }
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"copy_frame", (PyCFunction)(void (*)(void))copy_frame, METH_FASTCALL,
     "Copy some rows of each column into a frame."},
    {NULL, NULL, 0, NULL},
};

int
add_frames(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
