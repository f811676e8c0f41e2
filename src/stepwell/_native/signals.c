/* Swaps Python's signal handlers. Its twin is in `_backends/signals.py`. */

#include "extension.h"

#include <signal.h>

#ifdef SA_RESTART
static PyObject *get_handler, *set_handler;
static struct sigaction pythons; /* What `signal.signal` installs. Learnt from the first swap. */
static struct sigaction actions[NSIG];

/* Does `signal.getsignal`, which also checks the number. A direct call takes half the time. */
static inline PyObject *
handler_of(PyObject *number)
{
    if (PyCFunction_CheckExact(get_handler) && PyCFunction_GET_FLAGS(get_handler) == METH_O) {
        return PyCFunction_GET_FUNCTION(get_handler)(PyCFunction_GET_SELF(get_handler), number);
    }
    return PyObject_CallOneArg(get_handler, number);
}

static PyObject *
swap_handlers(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyTuple_CheckExact(args[0])) {
        return PyErr_Format(PyExc_TypeError, "swap_handlers takes a tuple and two flags");
    }
    PyObject *swaps = args[0];
    int back = args[1] == Py_True, reads = args[2] == Py_True;
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(swaps); at++) {
        if (!is_tuple_of(PyTuple_GET_ITEM(swaps, at), 3)) {
            return PyErr_Format(PyExc_TypeError, "a swap must be a triple");
        }
        PyObject **swap = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(swaps, at), 0);
        if (back && swap[2] == Py_None) {
            continue;
        }
        PyObject *present = handler_of(swap[0]);
        if (present == NULL) {
            return NULL;
        }
        Py_DECREF(present);
        if (!back && present != swap[1] && present != swap[2]) {
            Py_RETURN_FALSE;
        }
        if (swap[2] == Py_None) {
            continue;
        }
        int number = (int)PyLong_AsLong(swap[0]);
        if (reads) {
            sigaction(number, NULL, &actions[number]);
        }
        struct sigaction action = actions[number];
        if (present != swap[1 + back] || (back && action.sa_handler != pythons.sa_handler)) {
            continue;
        }
        PyObject *arguments[] = {swap[0], swap[2 - back]};
        PyObject *former = PyObject_Vectorcall(set_handler, arguments, 2, NULL);
        if (former == NULL) {
            return NULL;
        }
        Py_DECREF(former);
        if (pythons.sa_handler == SIG_DFL) {
            sigaction(number, NULL, &pythons);
        }
        if (action.sa_handler != pythons.sa_handler || action.sa_flags != pythons.sa_flags) {
            sigaction(number, &action, NULL);
        }
    }
    Py_RETURN_TRUE;
}

static PyMethodDef methods[] = {
    {"swap_handlers", (PyCFunction)(void (*)(void))swap_handlers, METH_FASTCALL, NULL},
    {NULL},
};
#endif

int
add_signals(PyObject *module)
{
#ifdef SA_RESTART
    PyObject *signals = PyImport_ImportModule("_signal");
    get_handler = signals ? PyObject_GetAttrString(signals, "getsignal") : NULL;
    set_handler = get_handler ? PyObject_GetAttrString(signals, "signal") : NULL;
    Py_XDECREF(signals);
    return set_handler ? PyModule_AddFunctions(module, methods) : -1;
#else
    return 0;
#endif
}
