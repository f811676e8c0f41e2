/* `Plan`: a whole lock step as one call, which _pool/plan.py describes. It exists only on Linux.
 *
 * It has no twin. It sends the messages that the pool's general way would, with any mark, and leaves
 * to that way every step that is not plain. No Python runs between its first post and its last copy,
 * so no signal handler can split a step.
 */

#ifdef __linux__

#include "channel.h"

#include <poll.h>
#include <structmember.h>
#include <sys/eventfd.h>
#include <unistd.h>

#define SLEEP_MS 10
#define LONGEST_WAIT_NS 30000000

enum { OFF, READY, RUNNING, UNFINISHED };

typedef struct {
    Channel *channel;
    PyObject *outgoing, *incoming; /* Its own references, in case the channel is closed meanwhile. */
    int doorbell, socket;
    Py_ssize_t start, stop; /* Its environments. */
    long long number;       /* Of its first step since the plan was made. */
    PyObject *kept;         /* The packed actions of its steps since `begin`, for a journal. */
    int is_late, is_unwoken;
} Link;

typedef struct {
    PyObject_HEAD
    _Atomic int state;
    char is_in_call; /* Set by `step`, and cleared by its caller. */
    unsigned char mark; /* Bits for the first byte of each message. */
    unsigned long thread;
    long long steps, waited_ns;
    long long most_kept; /* How many steps' actions it keeps before it declines more; 0 for none. */
    PyObject *shape, *readers;
    Py_ssize_t count;
    Link *links;
} Plan;

static Slot *
slot_of(PyObject *view, const Link *link, long long steps)
{
    return &ring_of(view)->slots[(link->number + steps) % WINDOW];
}

/* Returns the letter of the actions' dtype, or 0 if they can't be sent as they lie. */
static char
code_of(Plan *self, PyObject *actions)
{
    PyArrayObject *array = (PyArrayObject *)actions;
    if (!PyArray_CheckExact(actions) || !PyArray_ISCARRAY_RO(array) ||
        PyArray_NDIM(array) != PyTuple_GET_SIZE(self->shape)) {
        return 0;
    }
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        if (PyArray_DIM(array, axis) != PyLong_AsSsize_t(PyTuple_GET_ITEM(self->shape, axis))) {
            return 0;
        }
    }
    char code = PyArray_DESCR(array)->type;
    if (!code || !strchr(RAW_CODES, code) || PyArray_SIZE(array) == 0) {
        return 0;
    }
    npy_intp size = PyArray_NBYTES(array) / PyArray_DIM(array, 0);
    for (Link *link = self->links; link < self->links + self->count; link++) {
        if (link->channel->owner == NULL || link->stop > PyArray_DIM(array, 0) ||
            (link->stop - link->start) * size >= PAYLOAD_BYTES) {
            return 0;
        }
    }
    return code;
}

/* Adds each link's share of the actions to those that it keeps, and returns -1 if it can't. */
static int
keep(Plan *self, PyArrayObject *actions, char code)
{
    npy_intp size = PyArray_NBYTES(actions) / PyArray_DIM(actions, 0);
    for (Link *link = self->links; link < self->links + self->count; link++) {
        const char *own = PyArray_BYTES(actions) + link->start * size;
        PyObject *packed = Py_BuildValue("(Cy#)", code, own, (link->stop - link->start) * size);
        if (packed == NULL || PyList_SetItem(link->kept, self->steps, packed) < 0) {
            return -1;
        }
    }
    return 0;
}

static void
post_all(Plan *self, PyArrayObject *actions, char code, int64_t time)
{
    npy_intp size = PyArray_NBYTES(actions) / PyArray_DIM(actions, 0);
    Link *end = self->links + self->count;
    for (Link *link = self->links; link < end; link++) {
        Slot *slot = slot_of(link->outgoing, link, self->steps);
        npy_intp nbytes = (link->stop - link->start) * size;
        slot->payload[0] = code | self->mark;
        memcpy(slot->payload + 1, PyArray_BYTES(actions) + link->start * size, nbytes);
        slot->length = 1 + nbytes;
        slot->time = time;
        atomic_store(&slot->count, link->number + self->steps + 1);
        int64_t mark = atomic_load(&ring_of(link->outgoing)->parked);
        /* Woken on this core, a worker would take it before the others had their actions. */
        link->is_unwoken = mark && link->channel->looks && mark == sched_getcpu() + 1;
        if (mark && !link->is_unwoken) {
            eventfd_write(link->doorbell, 1);
        }
    }
    for (Link *link = self->links; link < end; link++) {
        if (link->is_unwoken) {
            eventfd_write(link->doorbell, 1);
        }
    }
}

/* Sleeps briefly, until a reply may have come. */
static void
sleep_for(Link *link, Slot *slot, long long number)
{
    Ring *ring = ring_of(link->incoming);
    struct pollfd socket = {.fd = link->socket, .events = POLLIN};
    char wake_ups[64];
    atomic_store(&ring->parked, 1);
    int woken = atomic_load(&slot->count) <= number && poll(&socket, 1, SLEEP_MS) > 0;
    atomic_store_explicit(&ring->parked, 0, memory_order_relaxed);
    if (woken && read(link->socket, wake_ups, sizeof wake_ups) < 0) {
        return; /* The worker has died, which the general way will find. */
    }
}

/* Returns whether every worker has soon answered, and had nothing to say. */
static int
wait_for_all(Plan *self, int64_t start)
{
    for (Link *link = self->links; link < self->links + self->count; link++) {
        Channel *channel = link->channel;
        Slot *slot = slot_of(link->incoming, link, self->steps);
        long long number = link->number + self->steps;
        if (!holds(slot, number)) {
            if (link > self->links && now_ns() - start > LONGEST_WAIT_NS) {
                return 0;
            }
            if (channel->looks > 0 && number >= channel->spins_from &&
                spin(slot, number, channel->looks)) {
                link->is_late = now_ns() - slot->time > LATE_NS;
            }
            else {
                sleep_for(link, slot, number);
            }
        }
        if (!holds(slot, number) || slot->length) {
            return 0;
        }
    }
    return 1;
}

static PyObject *
read_all(Plan *self)
{
    PyObject *results = PyTuple_New(PyTuple_GET_SIZE(self->readers));
    for (Py_ssize_t at = 0; results && at < PyTuple_GET_SIZE(self->readers); at++) {
        PyObject *result = PyObject_CallNoArgs(PyTuple_GET_ITEM(self->readers, at));
        if (result == NULL) {
            Py_CLEAR(results);
        }
        else {
            PyTuple_SET_ITEM(results, at, result);
        }
    }
    return results;
}

/* Tells each channel's owner of a reply that came late. Python runs here, so it comes last. */
static int
report_lateness(Plan *self, long long steps)
{
    for (Link *link = self->links; link < self->links + self->count; link++) {
        PyObject *owner = link->channel->owner;
        if (link->is_late && owner) {
            link->is_late = 0;
            PyObject *result = PyObject_CallMethod(owner, "was_late", "L", link->number + steps);
            if (result == NULL) {
                return -1;
            }
            Py_DECREF(result);
        }
    }
    return 0;
}

static PyObject *
Plan_step(Plan *self, PyObject *actions)
{
    int expected = READY;
    if (!atomic_compare_exchange_strong(&self->state, &expected, RUNNING)) {
        Py_RETURN_NONE;
    }
    char code = self->most_kept && self->steps == self->most_kept ? 0 : code_of(self, actions);
    if (!code || (self->most_kept && keep(self, (PyArrayObject *)actions, code) < 0)) {
        atomic_store(&self->state, READY);
        return code ? NULL : Py_NewRef(Py_None);
    }
    self->thread = PyThread_get_thread_ident();
    self->is_in_call = 1;
    long long steps = self->steps;
    int64_t start = now_ns();
    post_all(self, (PyArrayObject *)actions, code, start);
    int is_plain;
    Py_BEGIN_ALLOW_THREADS
    is_plain = wait_for_all(self, start);
    Py_END_ALLOW_THREADS
    self->waited_ns += now_ns() - start;
    PyObject *results = is_plain ? read_all(self) : Py_NewRef(Py_False);
    self->steps += is_plain;
    atomic_store(&self->state, is_plain ? READY : UNFINISHED);
    if (results && report_lateness(self, steps) < 0) {
        Py_CLEAR(results);
    }
    return results;
}

static PyObject *
Plan_begin(Plan *self, PyObject *numbers)
{
    if (!PyList_CheckExact(numbers) || PyList_GET_SIZE(numbers) != self->count ||
        atomic_load(&self->state) != OFF) {
        return PyErr_Format(PyExc_ValueError, "a plan that is off needs a number for each link");
    }
    for (Py_ssize_t at = 0; at < self->count; at++) {
        long long number = PyLong_AsLongLong(PyList_GET_ITEM(numbers, at));
        if (number < 0 || number > LLONG_MAX / 2) {
            return PyErr_Format(PyExc_ValueError, "messages are numbered from 0");
        }
        self->links[at].number = number;
    }
    self->steps = 0;
    atomic_store(&self->state, READY);
    Py_RETURN_NONE;
}

/* Returns the message that each worker has been sent for the unfinished step. */
static PyObject *
messages(Plan *self)
{
    PyObject *each = PyList_New(self->count);
    for (Py_ssize_t at = 0; each && at < self->count; at++) {
        Link *link = &self->links[at];
        Slot *slot = slot_of(link->outgoing, link, self->steps);
        Py_ssize_t length = Py_MAX(Py_MIN(slot->length, PAYLOAD_BYTES), 0);
        PyObject *message = PyBytes_FromStringAndSize(slot->payload, length);
        if (message == NULL) {
            Py_CLEAR(each);
        }
        else {
            PyList_SET_ITEM(each, at, message);
        }
    }
    return each;
}

/* Returns the actions that each link has kept of the finished steps. */
static PyObject *
kept_actions(Plan *self)
{
    PyObject *each = PyList_New(self->count);
    for (Py_ssize_t at = 0; each && at < self->count; at++) {
        PyObject *own = PyList_GetSlice(self->links[at].kept, 0, self->steps);
        if (own == NULL) {
            Py_CLEAR(each);
        }
        else {
            PyList_SET_ITEM(each, at, own);
        }
    }
    return each;
}

static PyObject *
Plan_end(Plan *self, PyObject *Py_UNUSED(ignored))
{
    int state = atomic_load(&self->state);
    while (state != RUNNING && !atomic_compare_exchange_weak(&self->state, &state, OFF)) {
    }
    if (state == RUNNING) {
        Py_RETURN_NONE;
    }
    long long steps = self->steps;
    PyObject *unfinished = state == UNFINISHED ? messages(self) : PyList_New(0);
    PyObject *kept = kept_actions(self);
    self->steps = 0;
    return Py_BuildValue("LNN", steps, kept, unfinished);
}

static int
read_link(PyObject *given, Link *link, Py_ssize_t most_kept)
{
    PyObject *channel;
    if (!PyTuple_Check(given)) {
        PyErr_SetString(PyExc_TypeError, "a link must be a tuple");
        return -1;
    }
    if (!PyArg_ParseTuple(given, "O!iinn", &ChannelType, &channel, &link->doorbell, &link->socket,
                          &link->start, &link->stop)) {
        return -1;
    }
    if (link->start < 0 || link->stop <= link->start) {
        PyErr_SetString(PyExc_ValueError, "a link needs a range of environments");
        return -1;
    }
    if (((Channel *)channel)->owner == NULL) {
        PyErr_SetString(PyExc_ValueError, "a channel is closed");
        return -1;
    }
    link->channel = (Channel *)Py_NewRef(channel);
    link->outgoing = Py_NewRef(link->channel->outgoing);
    link->incoming = Py_NewRef(link->channel->incoming);
    if ((link->kept = PyList_New(most_kept)) == NULL) {
        return -1;
    }
    for (Py_ssize_t at = 0; at < most_kept; at++) {
        PyList_SET_ITEM(link->kept, at, Py_NewRef(Py_None));
    }
    return 0;
}

static void
Plan_dealloc(Plan *self)
{
    Py_XDECREF(self->shape);
    Py_XDECREF(self->readers);
    for (Link *link = self->links; link && link < self->links + self->count; link++) {
        Py_XDECREF(link->channel);
        Py_XDECREF(link->outgoing);
        Py_XDECREF(link->incoming);
        Py_XDECREF(link->kept);
    }
    PyMem_Free(self->links);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
Plan_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *links, *shape, *readers;
    unsigned char mark = 0;
    unsigned short most_kept = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!O!|bH", &PyTuple_Type, &links, &PyTuple_Type, &shape,
                          &PyTuple_Type, &readers, &mark, &most_kept)) {
        return NULL;
    }
    int is_shape = PyTuple_GET_SIZE(shape) > 0;
    for (Py_ssize_t axis = 0; is_shape && axis < PyTuple_GET_SIZE(shape); axis++) {
        is_shape = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) >= 0;
    }
    Plan *self = is_shape ? (Plan *)type->tp_alloc(type, 0) : NULL;
    if (self == NULL) {
        return is_shape ? NULL : PyErr_Format(PyExc_ValueError, "actions need a shape");
    }
    self->mark = mark;
    self->most_kept = most_kept;
    self->shape = Py_NewRef(shape);
    self->readers = Py_NewRef(readers);
    self->count = PyTuple_GET_SIZE(links);
    int failed = (self->links = PyMem_Calloc(self->count + 1, sizeof(Link))) == NULL;
    for (Py_ssize_t at = 0; !failed && at < self->count; at++) {
        failed = read_link(PyTuple_GET_ITEM(links, at), &self->links[at], most_kept) < 0;
    }
    if (failed) {
        Py_DECREF(self);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"begin", (PyCFunction)Plan_begin, METH_O, "Be ready, with each link's next number."},
    {"step", (PyCFunction)Plan_step, METH_O,
     "Return what the readers give after a step, False if it is unfinished, or None if not begun."},
    {"end", (PyCFunction)Plan_end, METH_NOARGS,
     "Return the count and the actions of finished steps, and any other's messages; None during one."},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"is_in_call", T_BOOL, offsetof(Plan, is_in_call), 0, NULL},
    {"thread", T_ULONG, offsetof(Plan, thread), READONLY, NULL},
    {"waited_ns", T_LONGLONG, offsetof(Plan, waited_ns), READONLY, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyTypeObject PlanType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stepwell._native._extension.Plan",
    .tp_doc = "Posts a step to every worker, waits for them, and copies the results.",
    .tp_basicsize = sizeof(Plan),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = Plan_new,
    .tp_dealloc = (destructor)Plan_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};

int
add_plan(PyObject *module)
{
    return PyModule_AddType(module, &PlanType);
}

#else

#include "extension.h"

int
add_plan(PyObject *Py_UNUSED(module))
{
    return 0;
}

#endif
