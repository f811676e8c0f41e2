/* What a rollout does at every step, besides acting. See steps.py.
 *
 * The usual values are copied directly. Any other takes the same call as in the twin.
 */

#include "module.h"

#define NAMES(X)                                                                                   \
    X(actions) X(buf_dones) X(buf_infos) X(buf_obs) X(buf_rews) X(envs) X(reset) X(reset_infos)    \
    X(step) X(terminal_observation)

#define DECLARE_NAME(name) PyObject *name;
static struct {
    NAMES(DECLARE_NAME)
    PyObject *truncated;
} names;

int
intern_names(void)
{
#define INTERN_NAME(name) (names.name = PyUnicode_InternFromString(#name)) &&
    return NAMES(INTERN_NAME)(names.truncated = PyUnicode_InternFromString("TimeLimit.truncated"))
               ? 0
               : -1;
}

/* Returns where `array[index]` lies, or NULL if it can't be written directly. */
static char *
row_to_write(PyObject *object, Py_ssize_t index)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (!is_plain_array(object) || !PyArray_ISWRITEABLE(array) || PyArray_NDIM(array) == 0 ||
        index < 0 || index >= PyArray_DIM(array, 0)) {
        return NULL;
    }
    return PyArray_BYTES(array) + index * (PyArray_NBYTES(array) / PyArray_DIM(array, 0));
}

/* Writes an array with as many items as `array[index]` there, and returns whether it could. */
static int
copy_items(PyObject *object, Py_ssize_t index, PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)object, *source = (PyArrayObject *)value;
    char *row = is_plain_array(value) ? row_to_write(object, index) : NULL;
    npy_intp count = row ? PyArray_SIZE(source) : 0;
    if (row == NULL || count * PyArray_DIM(array, 0) != PyArray_SIZE(array)) {
        return 0;
    }
    if (PyArray_TYPE(array) == PyArray_TYPE(source)) {
        memmove(row, PyArray_DATA(source), count * PyArray_ITEMSIZE(source));
        return 1;
    }
    int is_of_flags = PyArray_TYPE(array) == NPY_FLOAT32 && PyArray_TYPE(source) == NPY_BOOL;
    for (npy_intp at = 0; is_of_flags && at < count; at++) {
        ((float *)row)[at] = ((npy_bool *)PyArray_DATA(source))[at] != 0;
    }
    return is_of_flags;
}

/* `array[index] = value` */
static int
set_row(PyObject *object, Py_ssize_t index, PyObject *value)
{
    PyArrayObject *array = (PyArrayObject *)object, *source = (PyArrayObject *)value;
    char *row = row_to_write(object, index);
    int axes = row ? PyArray_NDIM(array) - 1 : -1;
    if (axes == 0 && PyArray_TYPE(array) == NPY_BOOL && PyBool_Check(value)) {
        *(npy_bool *)row = value == Py_True;
    } else if (axes == 0 && PyArray_TYPE(array) == NPY_FLOAT32 && PyFloat_Check(value) &&
               fabs(PyFloat_AS_DOUBLE(value)) < 1e38) {
        *(float *)row = (float)PyFloat_AS_DOUBLE(value);
    } else if (!(axes > 0 && PyArray_CheckExact(value) && PyArray_NDIM(source) == axes &&
                 PyArray_CompareLists(PyArray_SHAPE(source), PyArray_SHAPE(array) + 1, axes) &&
                 copy_items(object, index, value))) {
        return PySequence_SetItem(object, index, value);
    }
    return 0;
}

static int
store_one(PyObject *column, Py_ssize_t step, PyObject *value)
{
    if (copy_items(column, step, value)) {
        return 0;
    }
    if (PyDict_Check(column)) {
        PyObject *key, *array;
        for (Py_ssize_t position = 0; PyDict_Next(column, &position, &key, &array);) {
            PyObject *part = PyObject_GetItem(value, key);
            int failed = part == NULL || store_one(array, step, part) < 0;
            Py_XDECREF(part);
            if (failed) {
                return -1;
            }
        }
        return 0;
    }
    if (!PyArray_Check(column) || PyArray_NDIM((PyArrayObject *)column) == 0) {
        PyErr_SetString(PyExc_TypeError, "a column must be an array, or a dict of arrays");
        return -1;
    }
    PyArray_Dims shape = {PyArray_SHAPE((PyArrayObject *)column) + 1,
                          PyArray_NDIM((PyArrayObject *)column) - 1};
    PyObject *array = PyArray_FROM_O(value);
    PyObject *shaped = array ? PyArray_Newshape((PyArrayObject *)array, &shape, NPY_CORDER) : NULL;
    int result = shaped ? PySequence_SetItem(column, step, shaped) : -1;
    Py_XDECREF(array);
    Py_XDECREF(shaped);
    return result;
}

static PyObject *
store_step(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Py_ssize_t count = PyTuple_GET_SIZE(arguments);
    if (count % 2 == 0) {
        return PyErr_Format(PyExc_TypeError, "expected a step, and then columns with their values");
    }
    Py_ssize_t step = PyLong_AsSsize_t(PyTuple_GET_ITEM(arguments, 0));
    for (Py_ssize_t at = 1; at < count && !PyErr_Occurred(); at += 2) {
        store_one(PyTuple_GET_ITEM(arguments, at), step, PyTuple_GET_ITEM(arguments, at + 1));
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* As `copy_of` in the twin, which is `otherwise`. */
static PyObject *
copy_of(PyObject *value, PyObject *otherwise)
{
    if (is_plain_array(value)) {
        PyArrayObject *array = (PyArrayObject *)value;
        PyObject *copy = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_SHAPE(array),
                                           PyArray_TYPE(array));
        if (copy) {
            memcpy(PyArray_DATA((PyArrayObject *)copy), PyArray_DATA(array), PyArray_NBYTES(array));
        }
        return copy;
    }
    int is_flat = PyDict_CheckExact(value);
    PyObject *item;
    for (Py_ssize_t position = 0; is_flat && PyDict_Next(value, &position, NULL, &item);) {
        is_flat = PyBool_Check(item) || PyFloat_CheckExact(item) || PyLong_CheckExact(item) ||
                  PyArray_IsScalar(item, Number);
    }
    return is_flat ? PyDict_Copy(value) : PyObject_CallOneArg(otherwise, value);
}

/* The attributes of a `DummyVecEnv`. */
typedef struct {
    PyObject *self, *envs, *actions, *observations, *rewards, *dones, *infos;
} Dummy;

/* Returns a call's result as a tuple of this length, and releases the result. */
static PyObject *
unpacked(PyObject *result, Py_ssize_t length)
{
    PyObject *tuple = result ? PySequence_Tuple(result) : NULL;
    Py_XDECREF(result);
    if (tuple && PyTuple_GET_SIZE(tuple) != length) {
        const char *fault = PyTuple_GET_SIZE(tuple) < length ? "not enough" : "too many";
        PyErr_Format(PyExc_ValueError, "%s values to unpack (expected %zd, got %zd)", fault, length,
                     PyTuple_GET_SIZE(tuple));
        Py_CLEAR(tuple);
    }
    return tuple;
}

static int
save_observation(Dummy *dummy, Py_ssize_t row, PyObject *obs)
{
    PyObject *key, *array;
    for (Py_ssize_t position = 0; PyDict_Next(dummy->observations, &position, &key, &array);) {
        PyObject *part = key == Py_None ? Py_NewRef(obs) : PyObject_GetItem(obs, key);
        int failed = part == NULL || set_row(array, row, part) < 0;
        Py_XDECREF(part);
        if (failed) {
            return -1;
        }
    }
    return 0;
}

static int
reset_one(Dummy *dummy, Py_ssize_t row, PyObject *env)
{
    PyObject *first = unpacked(PyObject_CallMethodNoArgs(env, names.reset), 2);
    PyObject *infos = first ? PyObject_GetAttr(dummy->self, names.reset_infos) : NULL;
    int failed = infos == NULL || PySequence_SetItem(infos, row, PyTuple_GET_ITEM(first, 1)) < 0 ||
                 save_observation(dummy, row, PyTuple_GET_ITEM(first, 0)) < 0;
    Py_XDECREF(first);
    Py_XDECREF(infos);
    return -failed;
}

static int
keep_results(Dummy *dummy, Py_ssize_t row, PyObject *env, PyObject *const *results)
{
    PyObject *obs = results[0], *info = results[4];
    int terminated, truncated;
    if (set_row(dummy->rewards, row, results[1]) < 0 ||
        PySequence_SetItem(dummy->infos, row, info) < 0 ||
        (terminated = PyObject_IsTrue(results[2])) < 0 ||
        (truncated = PyObject_IsTrue(results[3])) < 0) {
        return -1;
    }
    PyObject *is_cut_off = !truncated ? results[3] : terminated ? Py_False : Py_True;
    if (set_row(dummy->dones, row, terminated || truncated ? Py_True : Py_False) < 0 ||
        PyObject_SetItem(info, names.truncated, is_cut_off) < 0) {
        return -1;
    }
    if (!terminated && !truncated) {
        return save_observation(dummy, row, obs);
    }
    int failed = PyObject_SetItem(info, names.terminal_observation, obs) < 0;
    return failed ? -1 : reset_one(dummy, row, env);
}

static int
step_one(Dummy *dummy, Py_ssize_t row)
{
    PyObject *env = PySequence_GetItem(dummy->envs, row);
    PyObject *action = env ? PySequence_GetItem(dummy->actions, row) : NULL;
    PyObject *results = action ? PyObject_CallMethodOneArg(env, names.step, action) : NULL;
    results = unpacked(results, 5);
    int result = results ? keep_results(dummy, row, env, &PyTuple_GET_ITEM(results, 0)) : -1;
    Py_XDECREF(env);
    Py_XDECREF(action);
    Py_XDECREF(results);
    return result;
}

static PyObject *
copy_results(Dummy *dummy, PyObject *otherwise)
{
    PyObject *infos = PySequence_List(dummy->infos);
    for (Py_ssize_t row = 0; infos && row < PyList_GET_SIZE(infos); row++) {
        PyObject *copy = copy_of(PyList_GET_ITEM(infos, row), otherwise);
        if (copy == NULL || PyList_SetItem(infos, row, copy) < 0) {
            Py_CLEAR(infos);
        }
    }
    PyObject *only = PyDict_GetItem(dummy->observations, Py_None);
    PyObject *obs = infos ? copy_of(only ? only : dummy->observations, otherwise) : NULL;
    PyObject *rewards = obs ? copy_of(dummy->rewards, otherwise) : NULL;
    PyObject *dones = rewards ? copy_of(dummy->dones, otherwise) : NULL;
    PyObject *results = dones ? PyTuple_Pack(4, obs, rewards, dones, infos) : NULL;
    Py_XDECREF(obs);
    Py_XDECREF(rewards);
    Py_XDECREF(dones);
    Py_XDECREF(infos);
    return results;
}

static PyObject *
step_each(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    Dummy it = {0};
    PyObject *otherwise;
    if (!PyArg_UnpackTuple(arguments, "step_each", 2, 2, &it.self, &otherwise)) {
        return NULL;
    }
    int goes_on = (it.envs = PyObject_GetAttr(it.self, names.envs)) &&
                  (it.actions = PyObject_GetAttr(it.self, names.actions)) &&
                  (it.observations = PyObject_GetAttr(it.self, names.buf_obs)) &&
                  (it.rewards = PyObject_GetAttr(it.self, names.buf_rews)) &&
                  (it.dones = PyObject_GetAttr(it.self, names.buf_dones)) &&
                  (it.infos = PyObject_GetAttr(it.self, names.buf_infos));
    if (goes_on && !PyDict_Check(it.observations)) {
        PyErr_SetString(PyExc_TypeError, "buf_obs must be a dict");
    }
    Py_ssize_t count = PyErr_Occurred() ? 0 : PyObject_Length(it.infos);
    for (Py_ssize_t row = 0; row < count && step_one(&it, row) == 0;) {
        row++;
    }
    PyObject *results = PyErr_Occurred() ? NULL : copy_results(&it, otherwise);
    Py_XDECREF(it.envs);
    Py_XDECREF(it.actions);
    Py_XDECREF(it.observations);
    Py_XDECREF(it.rewards);
    Py_XDECREF(it.dones);
    Py_XDECREF(it.infos);
    return results;
}

static PyObject *
has_nan(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *array;
    npy_intp count = -1;
    if (!PyArg_UnpackTuple(arguments, "has_nan", 1, 1, &array)) {
        return NULL;
    }
    const float *values = items_of(array, NPY_FLOAT32, 0, &count);
    for (npy_intp at = 0; values && at < count; at++) {
        if (isnan(values[at])) {
            Py_RETURN_TRUE;
        }
    }
    return values ? Py_NewRef(Py_False) : NULL;
}

static PyObject *
clipped(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_actions, *of_low, *of_high;
    if (!PyArg_UnpackTuple(arguments, "clipped", 3, 3, &of_actions, &of_low, &of_high)) {
        return NULL;
    }
    npy_intp count = -1, size = -1;
    const float *actions = items_of(of_actions, NPY_FLOAT32, 0, &count);
    const float *low = items_of(of_low, NPY_FLOAT32, 0, &size), *high = floats_of(of_high, size);
    PyArrayObject *like = (PyArrayObject *)of_actions;
    if (high == NULL || PyArray_NDIM(like) == 0 || count != PyArray_DIM(like, 0) * size) {
        return high ? PyErr_Format(PyExc_ValueError, "the bounds do not fit the actions") : NULL;
    }
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(like), PyArray_SHAPE(like), NPY_FLOAT32);
    float *out = result ? PyArray_DATA((PyArrayObject *)result) : NULL;
    for (npy_intp start = 0; out && start < count; start += size) {
        for (npy_intp i = 0; i < size; i++) {
            out[start + i] = clamp(actions[start + i], low[i], high[i]);
        }
    }
    return result;
}

PyMethodDef step_functions[] = {
    FUNCTION(store_step),
    FUNCTION(step_each),
    FUNCTION(has_nan),
    FUNCTION(clipped),
    NO_MORE_FUNCTIONS,
};
