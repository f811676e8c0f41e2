/* Writes an info as a record, by a plan that `RecordWriter` in _buffers/info_records.py has made.
 *
 * Whatever this declines goes to `RecordWriter.write`. No Python code runs in here.
 */

#include "extension.h"

#ifndef Py_BEGIN_CRITICAL_SECTION
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

#define STORE(type, expression)                                                                    \
    do {                                                                                           \
        type stored = (expression);                                                                \
        if ((Py_ssize_t)sizeof stored > room) {                                                    \
            return 0;                                                                              \
        }                                                                                          \
        memcpy(place, &stored, sizeof stored);                                                     \
        return 1;                                                                                  \
    } while (0)

/* Stores a number as its own C type. Returns whether it could. */
static int
store_number(PyObject *value, char *place, Py_ssize_t room)
{
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyDoubleArrType_Type || type == &PyFloat_Type) {
        STORE(double, PyFloat_AS_DOUBLE(value));
    }
    if (type == &PyBool_Type) {
        STORE(char, value == Py_True);
    }
    if (type == &PyLong_Type) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (overflow) {
            return 0;
        }
        STORE(int64_t, number);
    }
    if (type == &PyFloatArrType_Type) {
        STORE(float, PyArrayScalar_VAL(value, Float));
    }
    if (type == &PyInt64ArrType_Type) {
        STORE(int64_t, PyArrayScalar_VAL(value, Int64));
    }
    if (type == &PyInt32ArrType_Type) {
        STORE(int32_t, PyArrayScalar_VAL(value, Int32));
    }
    if (type == &PyUByteArrType_Type) {
        STORE(uint8_t, PyArrayScalar_VAL(value, UByte));
    }
    return 0;
}

static int
is_same_key(PyObject *key, PyObject *planned)
{
    return key == planned || (PyUnicode_CheckExact(key) && PyUnicode_Compare(key, planned) == 0);
}

/* A plan is `(blank record, ((key, type, offset), ...))`, with the keys in the info's order. */
static int
follow(PyObject *plan, PyObject *info, char *record, Py_ssize_t nbytes)
{
    PyObject *blank = PyTuple_GET_ITEM(plan, 0), *entries = PyTuple_GET_ITEM(plan, 1);
    if (PyTuple_GET_SIZE(entries) != PyDict_GET_SIZE(info) || PyBytes_GET_SIZE(blank) > nbytes) {
        return 0;
    }
    memcpy(record, PyBytes_AS_STRING(blank), PyBytes_GET_SIZE(blank));
    PyObject *key, *value;
    for (Py_ssize_t index = 0, position = 0; PyDict_Next(info, &position, &key, &value); index++) {
        PyObject *entry = PyTuple_GET_ITEM(entries, index);
        Py_ssize_t offset = PyLong_AsSsize_t(PyTuple_GET_ITEM(entry, 2));
        if ((PyObject *)Py_TYPE(value) != PyTuple_GET_ITEM(entry, 1) ||
            !is_same_key(key, PyTuple_GET_ITEM(entry, 0)) ||
            !store_number(value, record + offset, nbytes - offset)) {
            return 0;
        }
    }
    return 1;
}

int
write_planned_record(PyObject *plans, PyObject *info, char *record, Py_ssize_t nbytes)
{
    int written = 0;
    if (PyDict_CheckExact(info) && PyList_CheckExact(plans)) {
        Py_BEGIN_CRITICAL_SECTION(info);
        for (Py_ssize_t index = 0; !written && index < PyList_GET_SIZE(plans); index++) {
            written = follow(PyList_GET_ITEM(plans, index), info, record, nbytes);
        }
        Py_END_CRITICAL_SECTION();
    }
    return written;
}
