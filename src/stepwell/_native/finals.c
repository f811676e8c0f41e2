/* `read_endings` and `add_final_columns`, which _buffers/finals.py specifies. */

#include "extension.h"

#define NAMES(X) X(_final_info) X(_final_obs) X(final_info) X(final_obs)

static struct {
    NAMES(DECLARE_NAME)
} names;

static int
is_plain_array(PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_NDIM(array) > 0 && PyArray_ISNUMBER(array) &&
           PyArray_IS_C_CONTIGUOUS(array);
}

/* Returns `array[row].copy()`. */
static PyObject *
copy_of_row(PyArrayObject *array, npy_intp row)
{
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array));
    PyArrayObject *copy = (PyArrayObject *)PyArray_NewFromDescr(
        &PyArray_Type, dtype, PyArray_NDIM(array) - 1, PyArray_DIMS(array) + 1, NULL, NULL, 0, NULL);
    if (copy == NULL) {
        return NULL;
    }
    npy_intp nbytes = PyArray_NBYTES(copy);
    memcpy(PyArray_DATA(copy), PyArray_BYTES(array) + row * nbytes, nbytes);
    return PyArray_Return(copy);
}

static PyObject *
read_endings(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 2 || !is_plain_array(arguments[0]) || !is_plain_array(arguments[1])) {
        return PyErr_Format(PyExc_TypeError, "read_endings takes two contiguous arrays");
    }
    PyArrayObject *array = (PyArrayObject *)arguments[0], *present = (PyArrayObject *)arguments[1];
    if (PyArray_NBYTES(present) != PyArray_DIM(array, 0)) {
        return PyErr_Format(PyExc_ValueError, "each row needs a flag of one byte");
    }
    PyObject *endings = PyList_New(0);
    for (npy_intp row = 0; endings && row < PyArray_DIM(array, 0); row++) {
        if (PyArray_BYTES(present)[row]) {
            PyObject *ending = Py_BuildValue("nN", (Py_ssize_t)row, copy_of_row(array, row));
            if (ending == NULL || PyList_Append(endings, ending) < 0) {
                Py_CLEAR(endings);
            }
            Py_XDECREF(ending);
        }
    }
    return endings;
}

/* Puts each ending in its place among the observations, and marks that place. */
static int
place_endings(PyObject *endings, PyArrayObject *observations, PyArrayObject *mask)
{
    PyObject **places = PyArray_DATA(observations);
    for (Py_ssize_t index = 0; index < PyList_GET_SIZE(endings); index++) {
        PyObject *ending = PyList_GET_ITEM(endings, index);
        if (!is_tuple_of(ending, 2)) {
            PyErr_SetString(PyExc_TypeError, "an ending is a position and an observation");
            return -1;
        }
        Py_ssize_t position = PyNumber_AsSsize_t(PyTuple_GET_ITEM(ending, 0), PyExc_IndexError);
        if (position < 0 || position >= PyArray_DIM(mask, 0)) {
            if (!PyErr_Occurred()) {
                PyErr_Format(PyExc_IndexError, "the batch has no position %zd", position);
            }
            return -1;
        }
        Py_XSETREF(places[position], Py_NewRef(PyTuple_GET_ITEM(ending, 1)));
        PyArray_BYTES(mask)[position] = 1;
    }
    return 0;
}

static PyObject *
add_final_columns(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t given)
{
    if (given != 4 || !PyDict_Check(arguments[0]) || !PyList_Check(arguments[1])) {
        return PyErr_Format(PyExc_TypeError, "add_final_columns takes a dict, a list and two more");
    }
    npy_intp count = PyLong_AsSsize_t(arguments[3]);
    if (count == -1 && PyErr_Occurred()) {
        return NULL;
    }
    PyObject *infos = arguments[0], *observations = PyArray_EMPTY(1, &count, NPY_OBJECT, 0);
    PyObject *mask = observations ? PyArray_ZEROS(1, &count, NPY_BOOL, 0) : NULL;
    PyObject *second_mask = NULL;
    int added =
        mask &&
        place_endings(arguments[1], (PyArrayObject *)observations, (PyArrayObject *)mask) == 0 &&
        (second_mask = PyArray_NewCopy((PyArrayObject *)mask, NPY_CORDER)) &&
        PyDict_SetItem(infos, names.final_obs, observations) == 0 &&
        PyDict_SetItem(infos, names._final_obs, mask) == 0 &&
        PyDict_SetItem(infos, names.final_info, arguments[2]) == 0 &&
        PyDict_SetItem(infos, names._final_info, second_mask) == 0;
    Py_XDECREF(observations);
    Py_XDECREF(mask);
    Py_XDECREF(second_mask);
    return added ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef functions[] = {
    {"read_endings", (PyCFunction)(void (*)(void))read_endings, METH_FASTCALL,
     "Return the position and a copy of each row that is present."},
    {"add_final_columns", (PyCFunction)(void (*)(void))add_final_columns, METH_FASTCALL,
     "Add final_obs and final_info, with their masks, to a batch's infos."},
    {NULL, NULL, 0, NULL},
};

int
add_finals(PyObject *module)
{
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
