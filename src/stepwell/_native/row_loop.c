/* `step_rows`, which _worker/blocks/row_loop.py specifies.
 *
 * The usual values are copied directly. Any other takes the same calls as in the twin, so the two
 * accept the same values and raise the same errors. A function that returns an int gives -1 with
 * an exception set.
 */

#include "extension.h"

#define ACTIVITY 0 /* As in _protocol/status.py. */

#define NAMES(X)                                                                                   \
    X(end) X(has_record) X(keep_info) X(observations) X(plans) X(records) X(rewards)               \
    X(scalar_rewards) X(step_failed) X(unpacked) X(write) X(write_observation) X(write_reward)

static struct {
    NAMES(DECLARE_NAME)
} names;

/* The arguments of one call, and the attributes that it has read from them. */
typedef struct {
    PyObject *steps, *out, *record_writer, *handler;
    PyObject *observations, *rewards, *records, *has_record, *plans;
    Py_buffer words, scalar_rewards; /* The second has no `obj` if rewards are vectors. */
} Loop;

enum { OBSERVATION, REWARD, TERMINATED, TRUNCATED, INFO, TRANSITION_LENGTH };
#define PART PyTuple_GET_ITEM

/* Calls a method with two arguments, for its effect. */
static int
call_method(PyObject *object, PyObject *name, PyObject *first, PyObject *second)
{
    PyObject *arguments[] = {object, first, second};
    PyObject *result = PyObject_VectorcallMethod(name, arguments, 3, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

/* Passes on what the handler returned, if that is the tuple that it owes. */
static PyObject *
expect_tuple(PyObject *result, Py_ssize_t length)
{
    if (result && !is_tuple_of(result, length)) {
        Py_DECREF(result);
        return PyErr_Format(PyExc_TypeError, "the handler must return a tuple of %zd", length);
    }
    return result;
}

static int
has_ended(PyObject *transition)
{
    int terminated = PyObject_IsTrue(PART(transition, TERMINATED));
    return terminated ? terminated : PyObject_IsTrue(PART(transition, TRUNCATED));
}

/* Returns the tuple of a row's step, or NULL. */
static PyObject *
take_step(Loop *loop, PyObject *row, PyObject *action)
{
    /* A step that is itself written in C would not notice Ctrl-C. */
    PyObject *step = PyErr_CheckSignals() < 0 ? NULL : PyObject_GetItem(loop->steps, row);
    PyObject *result = step ? PyObject_CallOneArg(step, action) : NULL;
    Py_XDECREF(step);
    if (result && !is_tuple_of(result, TRANSITION_LENGTH)) {
        Py_SETREF(result, PyObject_CallMethodOneArg(loop->handler, names.unpacked, result));
    }
    return expect_tuple(result, TRANSITION_LENGTH);
}

/* Gives the handler the current exception, as an `except` clause would, and returns its tuple. */
static PyObject *
recover(Loop *loop, PyObject *row)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    PyErr_NormalizeException(&type, &raised, &traceback);
    if (traceback) {
        PyException_SetTraceback(raised, traceback);
    }
    PyObject *outer = PyErr_GetHandledException();
    PyErr_SetHandledException(raised);
    PyObject *arguments[] = {loop->handler, row, raised};
    PyObject *result = PyObject_VectorcallMethod(names.step_failed, arguments, 3, NULL);
    PyErr_SetHandledException(outer);
    Py_XDECREF(outer);
    Py_XDECREF(type);
    Py_XDECREF(raised);
    Py_XDECREF(traceback);
    return expect_tuple(result, TRANSITION_LENGTH);
}

/* After a write has raised: has the handler's method `name` convert the value, or report it. */
static int
write_checked(Loop *loop, PyObject *name, PyObject *row, PyObject *value)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception)) {
        return -1;
    }
    PyErr_Clear();
    return call_method(loop->handler, name, row, value);
}

/* `writers[row][:] = value`, and failing that the handler's method `name`. */
static int
write_row(Loop *loop, PyObject *writers, PyObject *name, PyObject *row, PyObject *value)
{
    PyObject *target = PyObject_GetItem(writers, row);
    int written = target && write_value(target, value) == 0;
    Py_XDECREF(target);
    return written ? 0 : write_checked(loop, name, row, value);
}

static int
write_reward(Loop *loop, PyObject *row, Py_ssize_t index, PyObject *reward)
{
    Py_buffer *view = &loop->scalar_rewards;
    if (view->obj == NULL) {
        return write_row(loop, loop->rewards, names.write_reward, row, reward);
    }
    if (PyFloat_Check(reward) && index >= 0 && index < view->len / (Py_ssize_t)sizeof(double)) {
        double number = PyFloat_AS_DOUBLE(reward);
        memcpy((char *)view->buf + index * sizeof number, &number, sizeof number);
        return 0;
    }
    int written = PyObject_SetItem(loop->rewards, row, reward) == 0;
    return written ? 0 : write_checked(loop, names.write_reward, row, reward);
}

/* Returns whether the info fitted a record. */
static int
write_record(Loop *loop, PyObject *row, PyObject *info)
{
    Py_buffer view;
    PyObject *record = PyObject_GetItem(loop->records, row);
    if (record == NULL || PyObject_GetBuffer(record, &view, PyBUF_WRITABLE) < 0) {
        Py_XDECREF(record);
        return -1;
    }
    int written = write_planned_record(loop->plans, info, view.buf, view.len);
    PyBuffer_Release(&view);
    if (!written) {
        PyObject *arguments[] = {loop->record_writer, record, info};
        PyObject *result = PyObject_VectorcallMethod(names.write, arguments, 3, NULL);
        written = result ? result == Py_True : -1;
        Py_XDECREF(result);
    }
    Py_DECREF(record);
    return written;
}

static int
write_info(Loop *loop, PyObject *row, PyObject *info)
{
    int has_items = PyObject_IsTrue(info);
    int recorded = has_items > 0 ? write_record(loop, row, info) : has_items;
    if (recorded) {
        return recorded < 0 ? -1 : PyObject_SetItem(loop->has_record, row, Py_True);
    }
    if (!has_items) {
        PyObject *has_record = PyObject_GetItem(loop->has_record, row);
        if (has_record == NULL) {
            return -1;
        }
        int is_clear = has_record == Py_False;
        Py_DECREF(has_record);
        if (is_clear) {
            return 0;
        }
    }
    return call_method(loop->out, names.keep_info, row, info);
}

static int
write_transition(Loop *loop, PyObject *row, Py_ssize_t index, PyObject *transition, int ended)
{
    PyObject *observation = PART(transition, OBSERVATION), *info = PART(transition, INFO);
    PyObject *shown = NULL;
    if (write_reward(loop, row, index, PART(transition, REWARD)) < 0) {
        return -1;
    }
    if (ended) {
        PyObject *arguments[] = {loop->handler, row, observation, PART(transition, TERMINATED),
                                 PART(transition, TRUNCATED), info};
        shown = expect_tuple(PyObject_VectorcallMethod(names.end, arguments, 6, NULL), 2);
        if (shown == NULL) {
            return -1;
        }
        observation = PART(shown, 0);
        info = PART(shown, 1);
    }
    int failed = write_row(loop, loop->observations, names.write_observation, row, observation) ||
                 write_info(loop, row, info);
    Py_XDECREF(shown);
    return -failed;
}

static int
step_row(Loop *loop, PyObject *row, PyObject *action)
{
    Py_ssize_t index = PyNumber_AsSsize_t(row, PyExc_IndexError);
    if (index == -1 && PyErr_Occurred()) {
        return -1;
    }
    ((volatile int64_t *)loop->words.buf)[ACTIVITY] = index;
    PyObject *transition = take_step(loop, row, action);
    int ended = transition ? has_ended(transition) : -1;
    if (ended < 0) {
        Py_XSETREF(transition, recover(loop, row));
        ended = transition ? has_ended(transition) : -1;
    }
    int result = ended < 0 ? -1 : write_transition(loop, row, index, transition, ended);
    Py_XDECREF(transition);
    return result;
}

static int
open_loop(Loop *loop, PyObject *words)
{
    if (!(loop->observations = PyObject_GetAttr(loop->out, names.observations)) ||
        !(loop->rewards = PyObject_GetAttr(loop->out, names.rewards)) ||
        !(loop->records = PyObject_GetAttr(loop->out, names.records)) ||
        !(loop->has_record = PyObject_GetAttr(loop->out, names.has_record)) ||
        !(loop->plans = PyObject_GetAttr(loop->record_writer, names.plans)) ||
        PyObject_GetBuffer(words, &loop->words, PyBUF_WRITABLE) < 0) {
        return -1;
    }
    if (loop->words.len < (ACTIVITY + 1) * (Py_ssize_t)sizeof(int64_t)) {
        PyErr_SetString(PyExc_IndexError, "the status has too few words");
        return -1;
    }
    PyObject *scalar = PyObject_GetAttr(loop->out, names.scalar_rewards);
    if (scalar == NULL) {
        return -1;
    }
    int is_scalar = scalar == Py_True;
    Py_DECREF(scalar);
    return is_scalar ? PyObject_GetBuffer(loop->rewards, &loop->scalar_rewards, PyBUF_WRITABLE) : 0;
}

static void
close_loop(Loop *loop)
{
    PyBuffer_Release(&loop->words);
    PyBuffer_Release(&loop->scalar_rewards);
    Py_XDECREF(loop->observations);
    Py_XDECREF(loop->rewards);
    Py_XDECREF(loop->records);
    Py_XDECREF(loop->has_record);
    Py_XDECREF(loop->plans);
}

PyObject *
step_rows(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 7) {
        return PyErr_Format(PyExc_TypeError, "step_rows takes 7 arguments, not %zd", count);
    }
    Loop loop = {.steps = arguments[2], .out = arguments[4], .record_writer = arguments[5],
                 .handler = arguments[6]};
    PyObject *rows = PyObject_GetIter(arguments[0]);
    PyObject *actions = rows ? PyObject_GetIter(arguments[1]) : NULL;
    int goes_on = actions && open_loop(&loop, arguments[3]) == 0;
    while (goes_on) {
        PyObject *row = PyIter_Next(rows);
        PyObject *action = row ? PyIter_Next(actions) : NULL;
        goes_on = action && step_row(&loop, row, action) == 0;
        Py_XDECREF(row);
        Py_XDECREF(action);
    }
    close_loop(&loop);
    Py_XDECREF(rows);
    Py_XDECREF(actions);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"step_rows", (PyCFunction)(void (*)(void))step_rows, METH_FASTCALL,
     "Step each row with its action, and write the results."},
    {NULL, NULL, 0, NULL},
};

int
add_row_loop(PyObject *module)
{
    NAMES(INTERN_NAME)
    return PyModule_AddFunctions(module, functions);
}
