/* `serve_steps` and `take_step`, which _worker/plain_steps.py describes. They exist only on Linux. */

#ifdef __linux__

#include "channel.h"

enum { ACTIVITY, REQUEST, BACKED_UP, CLOSING, WORDS = 8, IDLE = -1 }; /* _protocol/status.py */

/* The fields of `_Loop`. The first seven are the arguments of `step_rows`. */
enum {
    ROWS, ACTION_SHAPE, STEPS, STATUS, OUT, RECORD_WRITER, HANDLER,
    LEFT_OVER, CLEAR, BEGUN, ADD_RESETS, TO_REPORT, BUSY_SECONDS, MARK, BEGIN, FINISH, FIELDS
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

/* The fields of a `_Loop`, and the memory that they refer to. */
typedef struct {
    PyObject **fields;
    Py_buffer status, busy_seconds;
    volatile int64_t *words;
    PyArray_Dims shape;
    long mark;
} Loop;

/* Returns 0, or -1 with an exception set. Either way the loop must be closed. */
static int
open_loop(Loop *loop, PyObject *given)
{
    PyObject **fields = loop->fields = &PyTuple_GET_ITEM(given, 0);
    if (PyTuple_GET_SIZE(given) != FIELDS || !PyTuple_Check(fields[LEFT_OVER]) ||
        !PyTuple_Check(fields[TO_REPORT])) {
        PyErr_SetString(PyExc_TypeError, "the loop lacks one of its fields");
        return -1;
    }
    if (PyObject_GetBuffer(fields[STATUS], &loop->status, PyBUF_WRITABLE) < 0 ||
        PyObject_GetBuffer(fields[BUSY_SECONDS], &loop->busy_seconds, PyBUF_WRITABLE) < 0 ||
        !PyArray_IntpConverter(fields[ACTION_SHAPE], &loop->shape) ||
        ((loop->mark = PyLong_AsLong(fields[MARK])) == -1 && PyErr_Occurred())) {
        return -1;
    }
    loop->words = loop->status.buf;
    if (loop->status.len < WORDS * 8 || loop->busy_seconds.len < 8 || loop->words[REQUEST] < 0) {
        PyErr_SetString(PyExc_ValueError, "the status or the table does not fit");
        return -1;
    }
    return 0;
}

static void
close_loop(Loop *loop)
{
    PyDimMem_FREE(loop->shape.ptr);
    PyBuffer_Release(&loop->status);
    PyBuffer_Release(&loop->busy_seconds);
}

/* Returns these bytes as the whole block's actions, or None if they are not. */
static PyObject *
actions_of(Loop *loop, int code, const char *data, Py_ssize_t nbytes)
{
    if (code <= 0 || code > SCHAR_MAX || !strchr(RAW_CODES, code)) {
        Py_RETURN_NONE;
    }
    PyObject *array = PyArray_SimpleNew(loop->shape.len, loop->shape.ptr, code);
    if (array && PyArray_NBYTES((PyArrayObject *)array) != nbytes) {
        Py_SETREF(array, Py_NewRef(Py_None));
    }
    else if (array) {
        memcpy(PyArray_DATA((PyArrayObject *)array), data, nbytes);
    }
    return array;
}

/* Gives the block's features the actions, packed, before an environment can change them. */
static int
begin_features(PyObject *begin, PyArrayObject *actions)
{
    PyObject *result = PyObject_CallFunction(begin, "((Cy#))", PyArray_DESCR(actions)->type,
                                             PyArray_DATA(actions), PyArray_NBYTES(actions));
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Returns whether the step has left anything to report, or -1. */
static int
step_block(Loop *loop, PyObject *actions)
{
    PyObject **fields = loop->fields;
    int64_t start = now_ns();
    if ((fields[BEGIN] != Py_None && begin_features(fields[BEGIN], (PyArrayObject *)actions) < 0) ||
        call_if(has_any(fields[LEFT_OVER]), fields[CLEAR]) < 0) {
        return -1;
    }
    PyObject *arguments[] = {fields[ROWS], actions, fields[STEPS], fields[STATUS],
                             fields[OUT], fields[RECORD_WRITER], fields[HANDLER]};
    PyObject *result = step_rows(NULL, arguments, 7);
    if (result == NULL) {
        return -1;
    }
    Py_DECREF(result);
    loop->words[ACTIVITY] = IDLE;
    int failed = call_if(PyObject_IsTrue(fields[BEGUN]), fields[ADD_RESETS]) ||
                 call_if(fields[FINISH] != Py_None, fields[FINISH]);
    *(double *)loop->busy_seconds.buf += (now_ns() - start) * 1e-9;
    return failed ? -1 : has_any(fields[TO_REPORT]);
}

/* Answers the latest request, and returns the actions of the next, or None if it is no plain step. */
static PyObject *
next_actions(Loop *loop, Channel *channel)
{
    PyObject *nothing = PyBytes_FromStringAndSize("", 0);
    int failed = !nothing || write_message(channel, loop->words[REQUEST], nothing) < 0;
    Py_XDECREF(nothing);
    PyObject *message = failed ? NULL : read_message(channel, loop->words[REQUEST] + 1, 1);
    if (message && PyBytes_Check(message) && !loop->words[CLOSING]) {
        const char *bytes = PyBytes_AS_STRING(message);
        int code = (unsigned char)bytes[0] ^ loop->mark;
        Py_SETREF(message, actions_of(loop, code, bytes + 1, PyBytes_GET_SIZE(message) - 1));
    }
    else if (message) {
        Py_SETREF(message, Py_NewRef(Py_None));
    }
    return message;
}

/* Returns whether the latest request still awaits its reply, or -1. */
static int
serve(Loop *loop, Channel *channel, long most)
{
    int reports = has_any(loop->fields[TO_REPORT]);
    for (; !reports && most > 0; most--) {
        PyObject *actions = next_actions(loop, channel);
        if (actions == NULL || actions == Py_None) {
            Py_XDECREF(actions);
            return actions ? 0 : -1;
        }
        loop->words[REQUEST]++;
        reports = step_block(loop, actions);
        Py_DECREF(actions);
    }
    return reports < 0 ? -1 : 1;
}

static PyObject *
serve_steps(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given, *channel;
    long most;
    if (!PyArg_ParseTuple(arguments, "O!O!l", &PyTuple_Type, &given, &ChannelType, &channel, &most)) {
        return NULL;
    }
    Loop loop = {0};
    int result = open_loop(&loop, given) < 0 ? -1 : serve(&loop, (Channel *)channel, most);
    close_loop(&loop);
    return result < 0 ? NULL : PyBool_FromLong(result);
}

static PyObject *
take_step(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given, *data;
    int code;
    if (!PyArg_ParseTuple(arguments, "O!(CS)", &PyTuple_Type, &given, &code, &data)) {
        return NULL;
    }
    Loop loop = {0};
    PyObject *result = NULL;
    if (open_loop(&loop, given) == 0) {
        result = actions_of(&loop, code, PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data));
    }
    if (result && result != Py_None) {
        int reports = step_block(&loop, result);
        Py_SETREF(result, reports < 0 ? NULL : PyBool_FromLong(reports));
    }
    close_loop(&loop);
    return result;
}

static PyMethodDef functions[] = {
    {"serve_steps", serve_steps, METH_VARARGS,
     "Answer and take plain steps, and return whether the latest request awaits its reply."},
    {"take_step", take_step, METH_VARARGS,
     "Take one step, and return whether it has anything to report, or None if it is not plain."},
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
