/* The module `stepwell._training.kernels._extension`: its arrays, and its instruction set. */

#define IMPORTS_NUMPY
#include "module.h"

const Dense *dense;
static const Dense *usable[3];
static int usable_count;

void *
items_of(PyObject *object, int type, int is_written, npy_intp *count)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!PyArray_Check(object) || PyArray_TYPE(array) != type ||
        !(is_written ? PyArray_ISCARRAY(array) : PyArray_ISCARRAY_RO(array))) {
        return PyErr_Format(PyExc_TypeError, "expected a contiguous array of type number %d", type);
    }
    npy_intp size = 1;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        size *= PyArray_DIM(array, axis);
    }
    if (*count >= 0 && size != *count) {
        return PyErr_Format(PyExc_ValueError, "expected %zd items, not %zd", *count, size);
    }
    *count = size;
    return PyArray_DATA(array);
}

float *
matrix_of(PyObject *object, npy_intp *rows, npy_intp *columns)
{
    npy_intp count = -1;
    float *items = items_of(object, NPY_FLOAT32, 0, &count);
    if (items == NULL) {
        return NULL;
    }
    npy_intp *shape = PyArray_SHAPE((PyArrayObject *)object);
    if (PyArray_NDIM((PyArrayObject *)object) != 2 || (*rows >= 0 && shape[0] != *rows) ||
        (*columns >= 0 && shape[1] != *columns)) {
        PyErr_Format(PyExc_ValueError, "expected the shape (%zd, %zd), where -1 is any length: %R",
                     *rows, *columns, object);
        return NULL;
    }
    *rows = shape[0];
    *columns = shape[1];
    return items;
}

void *
new_array(PyObject **array, int type, npy_intp rows, npy_intp columns)
{
    npy_intp shape[] = {rows, columns};
    *array = PyErr_Occurred() ? NULL : PyArray_SimpleNew(columns < 0 ? 1 : 2, shape, type);
    return *array ? PyArray_DATA((PyArrayObject *)*array) : NULL;
}

PyObject *
tuple_of(PyObject *const *arrays, npy_intp count)
{
    PyObject *tuple = PyErr_Occurred() ? NULL : PyTuple_New(count);
    for (npy_intp at = 0; at < count; at++) {
        if (tuple) {
            PyTuple_SET_ITEM(tuple, at, arrays[at]);
        } else {
            Py_XDECREF(arrays[at]);
        }
    }
    return tuple;
}

static void
find_instruction_sets(void)
{
    usable_count = 0;
    usable[usable_count++] = &dense_baseline;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        usable[usable_count++] = &dense_avx2;
    }
#ifndef IMITATE_AVX512
    if (usable_count == 2 && __builtin_cpu_supports("avx512f"))
#endif
    {
        usable[usable_count++] = &dense_avx512;
    }
#endif
    dense = usable[usable_count - 1];
}

/* Returns the names of the instruction sets that this processor can run. The last is the best. */
static PyObject *
instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    PyObject *names = PyTuple_New(usable_count);
    for (int index = 0; names && index < usable_count; index++) {
        PyObject *name = PyUnicode_FromString(usable[index]->name);
        if (name == NULL || PyTuple_SetItem(names, index, name) < 0) {
            Py_CLEAR(names);
        }
    }
    return names;
}

/* Chooses one of those by its name, for tests and benchmarks, while nothing is being computed. */
static PyObject *
use_instruction_set(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) {
        return NULL;
    }
    for (int index = 0; index < usable_count; index++) {
        if (strcmp(usable[index]->name, name) == 0) {
            dense = usable[index];
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "this processor can't run %s", name);
}

static PyMethodDef functions[] = {
    FUNCTION(instruction_sets),
    FUNCTION(use_instruction_set),
    NO_MORE_FUNCTIONS,
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "stepwell._training.kernels._extension",
    .m_doc = "The arithmetic of acting and of updating, in C.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC
PyInit__extension(void)
{
    import_array();
    find_instruction_sets();
    PyMethodDef *parts[] = {
        network_functions,     optimizer_functions, distribution_functions, loss_functions,
        normalizing_functions, step_functions,      thread_functions,       watch_functions,
        off_policy_functions,
    };
    PyObject *module = intern_names() < 0 ? NULL : PyModule_Create(&definition);
    for (size_t index = 0; module && index < sizeof parts / sizeof *parts; index++) {
        if (PyModule_AddFunctions(module, parts[index]) < 0) {
            Py_CLEAR(module);
        }
    }
#ifdef Py_GIL_DISABLED
    if (module) {
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
    }
#endif
    return module;
}
