/* `Switch`, which _worker/envs/generator_memory.py specifies. */

#include "extension.h"
#include <structmember.h>

#define END_BYTES 32
#define FEW_BYTES 64
#define PIECE_BYTES 1280

#define NAMES(X) X(gauss_next)

static struct {
    NAMES(DECLARE_NAME)
} names;

typedef struct {
    PyObject_HEAD
    PyObject *active, *python, *on_import, *regions, *awaited;
} Switch;

static PyObject *
create(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords))
{
    PyObject *active, *python, *on_import;
    int parsed = PyArg_ParseTuple(arguments, "OOO", &active, &python, &on_import);
    Switch *self = parsed ? (Switch *)type->tp_alloc(type, 0) : NULL;
    if (self) {
        self->active = Py_NewRef(active);
        self->python = Py_NewRef(python);
        self->on_import = Py_NewRef(on_import);
        self->awaited = Py_NewRef(Py_None);
        if ((self->regions = PyList_New(0)) == NULL) {
            Py_CLEAR(self);
        }
    }
    return (PyObject *)self;
}

static void
destroy(Switch *self)
{
    Py_XDECREF(self->active);
    Py_XDECREF(self->python);
    Py_XDECREF(self->on_import);
    Py_XDECREF(self->regions);
    Py_XDECREF(self->awaited);
    Py_TYPE(self)->tp_free(self);
}

/* Returns the bytes of a state from `start` on, or NULL if it has no room for `length` there. */
static char *
bytes_of(PyObject *state, Py_ssize_t start, Py_ssize_t length)
{
    int is_state = PyList_CheckExact(state) && PyList_GET_SIZE(state) == 2;
    PyObject *bytes = is_state ? PyList_GET_ITEM(state, 0) : Py_None;
    int fits = PyByteArray_CheckExact(bytes) && PyByteArray_GET_SIZE(bytes) >= start + length;
    return fits ? PyByteArray_AS_STRING(bytes) + start : NULL;
}

/* A twister's position, seed and spare numbers are at its ends, and the words between them change
 * only all together. So the ends show whether a region has been used. */
static int
was_used(const char *region, const char *saved, Py_ssize_t length)
{
    Py_ssize_t last = length - END_BYTES;
    return last < 0 || memcmp(region, saved, END_BYTES) ||
           memcmp(region + last, saved + last, END_BYTES);
}

/* Copies in pieces, as for a whole region libc takes a way that is several times slower on AMD. */
static void
copy(char *to, const char *from, Py_ssize_t length)
{
    for (Py_ssize_t done = 0; done < length; done += PIECE_BYTES) {
        memmove(to + done, from + done, Py_MIN(PIECE_BYTES, length - done));
    }
}

static void
exchange(char *region, char *old, const char *new, Py_ssize_t length)
{
    Py_ssize_t word = sizeof(void *);
    if (length <= FEW_BYTES && length % word == 0) { /* Pointers, not worth a call of libc. */
        for (Py_ssize_t at = 0; at < length; at += word) {
            memmove(old + at, region + at, word);
            memmove(region + at, new + at, word);
        }
        return;
    }
    if (was_used(region, old, length)) {
        copy(old, region, length);
    }
    copy(region, new, length);
}

static int
exchange_bytes(Switch *self, PyObject *state)
{
    int fits = bytes_of(self->active, 0, 0) && bytes_of(state, 0, 0);
    for (Py_ssize_t index = 0, start = 0; fits && index < PyList_GET_SIZE(self->regions); index++) {
        PyObject *region = PyList_GET_ITEM(self->regions, index);
        Py_buffer *view = PyMemoryView_Check(region) ? PyMemoryView_GET_BUFFER(region) : NULL;
        char *old = view ? bytes_of(self->active, start, view->len) : NULL;
        char *new = old ? bytes_of(state, start, view->len) : NULL;
        if ((fits = new != NULL)) {
            exchange(view->buf, old, new, view->len);
            start += view->len;
        }
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "a state does not fit the regions");
    }
    return fits - 1;
}

static PyObject *
activate(Switch *self, PyObject *state)
{
    if (state == self->active) {
        Py_RETURN_NONE;
    }
    PyObject *modules = PyImport_GetModuleDict();
    if (self->awaited && self->awaited != Py_None && PyDict_Contains(modules, self->awaited)) {
        PyObject *result = PyErr_Occurred() ? NULL : PyObject_CallNoArgs(self->on_import);
        if (result == NULL) {
            return NULL;
        }
        Py_DECREF(result);
    }
    PyObject *spare = PyObject_GetAttr(self->python, names.gauss_next);
    if (spare == NULL || exchange_bytes(self, state) < 0) {
        Py_XDECREF(spare);
        return NULL;
    }
    PyObject *own = PyList_GET_ITEM(state, 1);
    int failed = own != spare && PyObject_SetAttr(self->python, names.gauss_next, own) < 0;
    PyList_SetItem(self->active, 1, spare);
    Py_SETREF(self->active, Py_NewRef(state));
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyObject *
call(Switch *self, PyObject *const *arguments, Py_ssize_t count)
{
    if (count != 3) {
        return PyErr_Format(PyExc_TypeError, "call takes 3 arguments, not %zd", count);
    }
    PyObject *activated = activate(self, arguments[0]);
    Py_XDECREF(activated);
    return activated ? PyObject_CallOneArg(arguments[1], arguments[2]) : NULL;
}

static PyMethodDef methods[] = {
    {"activate", (PyCFunction)activate, METH_O, "Put this state in the generators."},
    {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, "Activate, and call a function."},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"active", T_OBJECT, offsetof(Switch, active), READONLY, NULL},
    {"regions", T_OBJECT, offsetof(Switch, regions), READONLY, NULL},
    {"awaited", T_OBJECT, offsetof(Switch, awaited), 0, NULL},
    {NULL, 0, 0, 0, NULL},
};

static PyTypeObject type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "stepwell._native._extension.Switch",
    .tp_basicsize = sizeof(Switch),
    .tp_new = create,
    .tp_dealloc = (destructor)destroy,
    .tp_methods = methods,
    .tp_members = members,
};

int
add_switch(PyObject *module)
{
    NAMES(INTERN_NAME)
    return PyModule_AddType(module, &type);
}
