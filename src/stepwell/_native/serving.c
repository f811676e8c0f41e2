/* `serve_steps`, which _worker/plain_steps.py describes. It exists only on Linux. */

#ifdef __linux__

#include "channel.h"

enum { ACTIVITY, REQUEST, BACKED_UP, CLOSING, WORDS = 8, IDLE = -1 }; /* _protocol/status.py */

/* The fields of `_Loop`. The first seven are the arguments of `step_rows`. */
enum {
    ROWS, ACTION_SHAPE, STEPS, STATUS, OUT, RECORD_WRITER, HANDLER,
    LEFT_OVER, CLEAR, BEGUN, ADD_RESETS, TO_REPORT, BUSY_SECONDS, FIELDS
};

/* Returns whether any of a tuple's containers holds anything, or -1. */
static int
has_any(PyObject *containers)
{
    int found = 0;
    for (Py_ssize_t at = 0; !found && at < PyTuple_GET_SIZE(containers); at++) {
        found = PyObject_IsTrue(PyTuple_GET_ITEM(containers, at));
    }
    return found;
}

static int
call_if(int condition, PyObject *function)
{
    PyObject *result = condition > 0 ? PyObject_CallNoArgs(function) : NULL;
    Py_XDECREF(result);
    return condition && result == NULL ? -1 : 0;
}

/* Returns a message's actions as an array, or None if it is no step of the whole block. */
static PyObject *
actions_in(PyObject *message, const PyArray_Dims *shape)
{
    char code = PyBytes_Check(message) ? PyBytes_AS_STRING(message)[0] : 0;
    if (!code || !strchr(RAW_CODES, code)) {
        Py_RETURN_NONE;
    }
    PyObject *array = PyArray_SimpleNew(shape->len, shape->ptr, code);
    if (array && PyArray_NBYTES((PyArrayObject *)array) != PyBytes_GET_SIZE(message) - 1) {
        Py_SETREF(array, Py_NewRef(Py_None));
    }
    else if (array) {
        memcpy(PyArray_DATA((PyArrayObject *)array), PyBytes_AS_STRING(message) + 1,
               PyBytes_GET_SIZE(message) - 1);
    }
    return array;
}

static int
take_step(PyObject **loop, PyObject *actions, volatile int64_t *words, double *busy_seconds)
{
    int64_t start = now_ns();
    if (call_if(has_any(loop[LEFT_OVER]), loop[CLEAR]) < 0) {
        return -1;
    }
    PyObject *arguments[] = {loop[ROWS], actions,             loop[STEPS],  loop[STATUS],
                             loop[OUT],  loop[RECORD_WRITER], loop[HANDLER]};
    PyObject *result = step_rows(NULL, arguments, 7);
    if (result == NULL) {
        return -1;
    }
    Py_DECREF(result);
    words[ACTIVITY] = IDLE;
    int failed = call_if(PyObject_IsTrue(loop[BEGUN]), loop[ADD_RESETS]);
    *busy_seconds += (now_ns() - start) * 1e-9;
    return failed;
}

/* Returns whether the latest request still awaits its reply, or -1. */
static int
serve(Channel *channel, PyObject **loop, long most, const PyArray_Dims *shape,
      volatile int64_t *words, double *busy_seconds)
{
    for (int found; most > 0; most--) {
        if ((found = has_any(loop[TO_REPORT]))) {
            return found;
        }
        PyObject *nothing = PyBytes_FromStringAndSize("", 0);
        int failed = !nothing || write_message(channel, words[REQUEST], nothing) < 0;
        Py_XDECREF(nothing);
        PyObject *message = failed ? NULL : read_message(channel, words[REQUEST] + 1, 1);
        PyObject *actions = message ? actions_in(message, shape) : NULL;
        Py_XDECREF(message);
        if (actions == NULL || actions == Py_None || words[CLOSING]) {
            Py_XDECREF(actions);
            return actions ? 0 : -1;
        }
        words[REQUEST]++;
        failed = take_step(loop, actions, words, busy_seconds);
        Py_DECREF(actions);
        if (failed) {
            return -1;
        }
    }
    return 1;
}

static PyObject *
serve_steps(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *channel, *given;
    long most;
    if (!PyArg_ParseTuple(arguments, "O!O!l", &ChannelType, &channel, &PyTuple_Type, &given, &most)) {
        return NULL;
    }
    PyObject **loop = &PyTuple_GET_ITEM(given, 0);
    if (PyTuple_GET_SIZE(given) != FIELDS || !PyTuple_Check(loop[LEFT_OVER]) ||
        !PyTuple_Check(loop[TO_REPORT])) {
        return PyErr_Format(PyExc_TypeError, "the loop lacks one of its fields");
    }
    Py_buffer words = {0}, busy = {0};
    PyArray_Dims shape = {NULL, 0};
    int result = -1;
    if (PyObject_GetBuffer(loop[STATUS], &words, PyBUF_WRITABLE) == 0 &&
        PyObject_GetBuffer(loop[BUSY_SECONDS], &busy, PyBUF_WRITABLE) == 0 &&
        PyArray_IntpConverter(loop[ACTION_SHAPE], &shape)) {
        if (words.len < WORDS * 8 || busy.len < 8 || ((int64_t *)words.buf)[REQUEST] < 0) {
            PyErr_SetString(PyExc_ValueError, "the status or the table does not fit");
        }
        else {
            result = serve((Channel *)channel, loop, most, &shape, words.buf, busy.buf);
        }
    }
    PyDimMem_FREE(shape.ptr);
    PyBuffer_Release(&words);
    PyBuffer_Release(&busy);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyMethodDef functions[] = {
    {"serve_steps", serve_steps, METH_VARARGS,
     "Answer and take plain steps, and return whether the latest request awaits its reply."},
    {NULL, NULL, 0, NULL},
};

int
add_serving(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}

#else

#include "extension.h"

int
add_serving(PyObject *Py_UNUSED(module))
{
    return 0;
}

#endif
