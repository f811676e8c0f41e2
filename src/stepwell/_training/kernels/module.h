/* What the files of the module share. Each function is specified by its twin, which has its name. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL stepwell_training_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include "dense.h"

#define MOST_THREADS 16
#define MOST_NETWORKS 32 /* These two are as in network.py. */
#define MOST_LAYERS 128
#define LOG_ROOT_TWO_PI 0.918938533f

extern const Dense *dense; /* The best that this processor can run. */

extern PyMethodDef network_functions[], optimizer_functions[], distribution_functions[],
    loss_functions[], normalizing_functions[], step_functions[], thread_functions[],
    watch_functions[], off_policy_functions[];

int intern_names(void); /* For steps.c. */

#define FUNCTION(name) {#name, name, METH_VARARGS, NULL}
#define NO_MORE_FUNCTIONS {NULL, NULL, 0, NULL}

/* Calls `task` once for each index below `count`, on up to `threads` threads, in any order.
 * `thread` is below `threads`, and no two calls at a time have the same. */
typedef void Task(void *context, ptrdiff_t index, int thread);
void run_tasks(Task *task, void *context, ptrdiff_t count, int threads);

/* These do nothing but return NULL if an exception is set, so one check serves for several calls. */

/* Returns the items of a contiguous array of this type. `*count` is checked, or set if negative. */
void *items_of(PyObject *array, int type, int is_written, npy_intp *count);
/* The same for an array of float32 with two axes. */
float *matrix_of(PyObject *array, npy_intp *rows, npy_intp *columns);
/* Makes an array of `[rows, columns]`, or of `[rows]` if `columns` is negative. */
void *new_array(PyObject **array, int type, npy_intp rows, npy_intp columns);

static inline const float *
floats_of(PyObject *array, npy_intp count)
{
    return items_of(array, NPY_FLOAT32, 0, &count);
}

static inline float *
floats_to_write(PyObject *array, npy_intp count)
{
    return items_of(array, NPY_FLOAT32, 1, &count);
}

static inline int
is_plain_array(PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)value;
    return PyArray_CheckExact(value) && PyArray_ISCARRAY_RO(array) && PyArray_ISNUMBER(array);
}

static inline ptrdiff_t
parts_in(ptrdiff_t count, ptrdiff_t part)
{
    return (count + part - 1) / part;
}

/* Passes a NaN on. */
static inline float
clamp(float x, float low, float high)
{
    return x < low ? low : x > high ? high : x;
}

/* Returns the tuple of new arrays, or releases them and returns NULL if an exception is set. */
PyObject *tuple_of(PyObject *const *arrays, npy_intp count);

static inline PyObject *
pair_of(PyObject *first, PyObject *second)
{
    return tuple_of((PyObject *[]){first, second}, 2);
}
