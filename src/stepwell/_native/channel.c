/* `Channel`, which _backends/process/channel.py specifies. It exists only on Linux. */

#ifdef __linux__

#include "channel.h"

#include <structmember.h>

/* Returns a view of our own, which no one else can release. */
static PyObject *
view_of_ring(PyObject *memory)
{
    PyObject *view = PyMemoryView_FromObject(memory);
    Py_buffer *buffer = view ? PyMemoryView_GET_BUFFER(view) : NULL;
    if (buffer && (buffer->len != sizeof(Ring) || buffer->readonly ||
                   !PyBuffer_IsContiguous(buffer, 'C') || (uintptr_t)buffer->buf % 8)) {
        Py_DECREF(view);
        return PyErr_Format(PyExc_ValueError, "a ring is %zu aligned, writable bytes", sizeof(Ring));
    }
    return view;
}

/* Reads the arguments `(number, ...)`. Returns -1 with an exception set. */
static long long
number_among(PyObject *const *arguments, Py_ssize_t count, Py_ssize_t expected)
{
    if (count != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", expected, count);
        return -1;
    }
    long long number = PyLong_AsLongLong(arguments[0]);
    if (number < 0 || number == LLONG_MAX) {
        if (!PyErr_Occurred()) {
            PyErr_SetString(PyExc_ValueError, "messages are numbered from 0");
        }
        return -1;
    }
    return number;
}

/* Calls a method of the owner with one number, for its effect. */
static int
tell(PyObject *owner, const char *method, long long number)
{
    PyObject *result = PyObject_CallMethod(owner, method, "L", number);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int
write_slot(Slot *slot, PyObject *owner, long long number, PyObject *message)
{
    int spills = PyBytes_Check(message) && PyBytes_GET_SIZE(message) > PAYLOAD_BYTES;
    PyObject *payload = spills ? PyObject_CallMethod(owner, "spill", "LO", number, message)
                               : Py_NewRef(message);
    if (payload == NULL) {
        return -1;
    }
    int fits = PyBytes_Check(payload) && PyBytes_GET_SIZE(payload) <= PAYLOAD_BYTES;
    if (fits) {
        Py_ssize_t length = PyBytes_GET_SIZE(payload);
        memcpy(slot->payload, PyBytes_AS_STRING(payload), length);
        slot->length = spills ? -length : length;
        slot->time = now_ns();
        atomic_store(&slot->count, number + 1);
    }
    else {
        PyErr_SetString(PyExc_TypeError, "a message must be bytes");
    }
    Py_DECREF(payload);
    return fits ? 0 : -1;
}

int
write_message(Channel *self, long long number, PyObject *message)
{
    if (self->owner == NULL) {
        return 0;
    }
    /* The owner's code may close the channel. */
    PyObject *view = Py_NewRef(self->outgoing), *owner = Py_NewRef(self->owner);
    Ring *ring = ring_of(view);
    Slot *slot = &ring->slots[number % WINDOW];
    int result = 0;
    if (atomic_load_explicit(&slot->count, memory_order_relaxed) <= number) {
        result = write_slot(slot, owner, number, message);
    }
    int64_t parked = atomic_load(&ring->parked);
    if (result == 0 && parked) {
        result = tell(owner, "wake", parked);
    }
    Py_DECREF(view);
    Py_DECREF(owner);
    return result;
}

static PyObject *
Channel_write(Channel *self, PyObject *const *arguments, Py_ssize_t count)
{
    long long number = number_among(arguments, count, 2);
    return number < 0 || write_message(self, number, arguments[1]) < 0 ? NULL : Py_NewRef(Py_None);
}

static int
wait_for(Channel *self, Slot *slot, PyObject *owner, long long number)
{
    if (self->looks > 0 && number >= self->spins_from) {
        int is_away = self->home_core >= 0 && sched_getcpu() != self->home_core;
        if (is_away && tell(owner, "go_home", number) < 0) {
            return -1;
        }
        int has_come;
        Py_ssize_t looks = self->looks;
        Py_BEGIN_ALLOW_THREADS
        has_come = spin(slot, number, looks);
        Py_END_ALLOW_THREADS
        if (has_come) {
            return now_ns() - slot->time > LATE_NS ? tell(owner, "was_late", number) : 0;
        }
    }
    return tell(owner, "sleep", number);
}

static PyObject *
read_slot(Slot *slot, PyObject *owner, long long number)
{
    int64_t length = slot->length;
    if (length < -PAYLOAD_BYTES || length > PAYLOAD_BYTES) {
        return PyErr_Format(PyExc_ValueError, "a slot has the length %lld", (long long)length);
    }
    PyObject *payload = PyBytes_FromStringAndSize(slot->payload, length < 0 ? -length : length);
    if (payload && length < 0) {
        Py_SETREF(payload, PyObject_CallMethod(owner, "read_spill", "LO", number, payload));
    }
    return payload;
}

PyObject *
read_message(Channel *self, long long number, int waits)
{
    if (self->owner == NULL) {
        Py_RETURN_NONE;
    }
    PyObject *view = Py_NewRef(self->incoming), *owner = Py_NewRef(self->owner), *message = NULL;
    Slot *slot = &ring_of(view)->slots[number % WINDOW];
    if (!waits || holds(slot, number) || wait_for(self, slot, owner, number) == 0) {
        message = holds(slot, number) ? read_slot(slot, owner, number) : Py_NewRef(Py_None);
    }
    Py_DECREF(view);
    Py_DECREF(owner);
    return message;
}

static PyObject *
Channel_read(Channel *self, PyObject *const *arguments, Py_ssize_t count)
{
    long long number = number_among(arguments, count, 2);
    int waits = number < 0 ? -1 : PyObject_IsTrue(arguments[1]);
    return waits < 0 ? NULL : read_message(self, number, waits);
}

static PyObject *
Channel_park(Channel *self, PyObject *const *arguments, Py_ssize_t count)
{
    long long number = number_among(arguments, count, 2);
    long long mark = number < 0 ? -1 : PyLong_AsLongLong(arguments[1]);
    if (mark == -1 && PyErr_Occurred()) {
        return NULL;
    }
    if (self->owner == NULL) {
        Py_RETURN_TRUE;
    }
    Ring *ring = ring_of(self->incoming);
    atomic_store(&ring->parked, mark);
    return PyBool_FromLong(atomic_load(&ring->slots[number % WINDOW].count) <= number);
}

static PyObject *
Channel_unpark(Channel *self, PyObject *Py_UNUSED(ignored))
{
    if (self->owner) {
        atomic_store_explicit(&ring_of(self->incoming)->parked, 0, memory_order_relaxed);
    }
    Py_RETURN_NONE;
}

static int
Channel_traverse(Channel *self, visitproc visit, void *arg)
{
    Py_VISIT(self->outgoing);
    Py_VISIT(self->incoming);
    Py_VISIT(self->owner);
    return 0;
}

static int
Channel_clear(Channel *self)
{
    Py_CLEAR(self->owner); /* First, since it says whether the others may be used. */
    Py_CLEAR(self->outgoing);
    Py_CLEAR(self->incoming);
    return 0;
}

static PyObject *
Channel_close(Channel *self, PyObject *Py_UNUSED(ignored))
{
    Channel_clear(self);
    Py_RETURN_NONE;
}

static void
Channel_dealloc(Channel *self)
{
    PyObject_GC_UnTrack(self);
    Channel_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *
Channel_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    static char *parameters[] = {"outgoing", "incoming", "owner", NULL};
    PyObject *outgoing, *incoming, *owner;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OOO", parameters, &outgoing, &incoming,
                                     &owner)) {
        return NULL;
    }
    Channel *self = (Channel *)type->tp_alloc(type, 0);
    if (self == NULL || !(self->outgoing = view_of_ring(outgoing)) ||
        !(self->incoming = view_of_ring(incoming))) {
        Py_XDECREF(self);
        return NULL;
    }
    self->owner = Py_NewRef(owner);
    self->home_core = -1;
    return (PyObject *)self;
}

#define METHOD(name, flags) {#name, (PyCFunction)(void (*)(void))Channel_##name, flags, NULL}

static PyMethodDef methods[] = {
    METHOD(write, METH_FASTCALL), METHOD(read, METH_FASTCALL), METHOD(park, METH_FASTCALL),
    METHOD(unpark, METH_NOARGS),  METHOD(close, METH_NOARGS),  {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"looks", T_PYSSIZET, offsetof(Channel, looks), 0, NULL},
    {"spins_from", T_LONGLONG, offsetof(Channel, spins_from), 0, NULL},
    {"home_core", T_INT, offsetof(Channel, home_core), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

PyTypeObject ChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stepwell._native._extension.Channel",
    .tp_doc = "Writes numbered messages to one ring, and reads them from another.",
    .tp_basicsize = sizeof(Channel),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Channel_new,
    .tp_dealloc = (destructor)Channel_dealloc,
    .tp_traverse = (traverseproc)Channel_traverse,
    .tp_clear = (inquiry)Channel_clear,
    .tp_methods = methods,
    .tp_members = members,
};

int
add_channel(PyObject *module)
{
    return PyModule_AddType(module, &ChannelType);
}

#else

#include "extension.h"

int
add_channel(PyObject *Py_UNUSED(module))
{
    return 0;
}

#endif
