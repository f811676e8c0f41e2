/* What the files of the extension share. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL stepwell_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

/* Each adds its part to the module, and returns 0, or -1 with an exception set. */
int add_row_loop(PyObject *module);
int add_record_columns(PyObject *module);
int add_digest(PyObject *module);
int add_finals(PyObject *module);
int add_frames(PyObject *module);
int add_channel(PyObject *module);
int add_plan(PyObject *module);
int add_serving(PyObject *module);
int add_signals(PyObject *module);
int add_switch(PyObject *module);

/* For a file's struct `names`, which holds the strings that it uses as keys or attributes. */
#define DECLARE_NAME(name) PyObject *name;
#define INTERN_NAME(name)                                                                          \
    if ((names.name = PyUnicode_InternFromString(#name)) == NULL) {                                \
        return -1;                                                                                 \
    }

static inline int
is_tuple_of(PyObject *value, Py_ssize_t length)
{
    return PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) == length;
}

/* The loop of _worker/blocks/row_loop.py, with its seven arguments. */
PyObject *step_rows(PyObject *module, PyObject *const *arguments, Py_ssize_t count);

/* Does `writer[:] = value`, for any writer of a row. Returns 0, or -1 with an exception set. */
int write_value(PyObject *writer, PyObject *value);

/* Writes `info` to `record` by one of a `RecordWriter`'s plans. Returns whether one fitted. */
int write_planned_record(PyObject *plans, PyObject *info, char *record, Py_ssize_t nbytes);
