/* What a step of SAC, TD3 or DQN computes between the passes of its networks. See off_policy.py. */

#include "module.h"

/* Returns these rows of an array of `[steps, envs, ...]`, which must have `count` rows in all. */
static PyObject *
rows_of(PyObject *object, npy_intp count, const npy_int64 *places, npy_intp rows)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!is_plain_array(object) || PyArray_NDIM(array) < 2 ||
        PyArray_DIM(array, 0) * PyArray_DIM(array, 1) != count) {
        return PyErr_Format(PyExc_ValueError, "expected a contiguous array of %zd rows", count);
    }
    npy_intp shape[NPY_MAXDIMS] = {rows}, size = PyArray_ITEMSIZE(array);
    for (int axis = 2; axis < PyArray_NDIM(array); axis++) {
        size *= shape[axis - 1] = PyArray_DIM(array, axis);
    }
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(array) - 1, shape, PyArray_TYPE(array));
    for (npy_intp row = 0; result && row < rows; row++) {
        memcpy(PyArray_BYTES((PyArrayObject *)result) + row * size,
               PyArray_BYTES(array) + places[row] * size, size);
    }
    return result;
}

static PyObject *
transitions(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_places, *arrays[3], *of_rewards, *of_dones, *of_timeouts, *results[5];
    float gamma;
    npy_intp rows = -1, count = -1;
    if (!PyArg_ParseTuple(arguments, "OOOOOOOf", &of_places, &arrays[0], &arrays[1], &arrays[2],
                          &of_rewards, &of_dones, &of_timeouts, &gamma)) {
        return NULL;
    }
    const npy_int64 *places = items_of(of_places, NPY_INT64, 0, &rows);
    const float *rewards = items_of(of_rewards, NPY_FLOAT32, 0, &count);
    const float *dones = floats_of(of_dones, count), *timeouts = floats_of(of_timeouts, count);
    for (npy_intp row = 0; timeouts && row < rows; row++) {
        if (places[row] < 0 || places[row] >= count) {
            return PyErr_Format(PyExc_ValueError, "a place is outside the buffer");
        }
    }
    for (int at = 0; at < 3; at++) {
        results[at] = rows_of(arrays[at], count, places, rows);
    }
    float *taken = new_array(&results[3], NPY_FLOAT32, rows, -1);
    float *discounts = new_array(&results[4], NPY_FLOAT32, rows, -1);
    for (npy_intp row = 0; discounts && row < rows; row++) {
        taken[row] = rewards[places[row]];
        discounts[row] = (1 - dones[places[row]] * (1 - timeouts[places[row]])) * gamma;
    }
    return tuple_of(results, 5);
}

static PyObject *
joined(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_inputs, *of_actions, *result;
    npy_intp rows = -1, features = -1, columns = -1;
    if (!PyArg_UnpackTuple(arguments, "joined", 2, 2, &of_inputs, &of_actions)) {
        return NULL;
    }
    const float *inputs = matrix_of(of_inputs, &rows, &features);
    const float *actions = matrix_of(of_actions, &rows, &columns);
    float *out = new_array(&result, NPY_FLOAT32, rows, features + columns);
    for (npy_intp row = 0; out && row < rows; row++) {
        for (npy_intp i = 0; i < features; i++) {
            *out++ = *inputs++;
        }
        for (npy_intp i = 0; i < columns; i++) {
            *out++ = *actions++;
        }
    }
    return result;
}

/* Returns the slope of tanh where it is `y`. The square is rounded first, as in torch. */
static float
slope_of_tanh(float y)
{
    volatile float square = y * y; /* This keeps the compiler from fusing the two operations. */
    return 1 - square;
}

static PyObject *
squashed_sample(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_outputs, *of_noise, *results[4];
    float low, high, epsilon;
    npy_intp rows = -1, width = -1;
    if (!PyArg_ParseTuple(arguments, "OOfff", &of_outputs, &of_noise, &low, &high, &epsilon)) {
        return NULL;
    }
    const float *outputs = matrix_of(of_outputs, &rows, &width);
    if (outputs && width % 2) {
        return PyErr_Format(PyExc_ValueError, "expected as many deviations as means");
    }
    npy_intp columns = width / 2;
    const float *noise = of_noise == Py_None ? NULL : matrix_of(of_noise, &rows, &columns);
    float *actions = new_array(&results[0], NPY_FLOAT32, rows, columns);
    float *log_probs = new_array(&results[1], NPY_FLOAT32, rows, -1);
    float *offsets = new_array(&results[2], NPY_FLOAT32, rows, columns);
    float *log_std = new_array(&results[3], NPY_FLOAT32, rows, columns);
    for (npy_intp row = 0, at = 0; log_std && row < rows; row++, outputs += width) {
        float sum = 0;
        for (npy_intp i = 0; i < columns; i++, at++) {
            float z = noise ? noise[at] : 0;
            log_std[at] = clamp(outputs[columns + i], low, high);
            offsets[at] = expf(log_std[at]) * z;
            actions[at] = (float)(1 - 2 / (exp(2 * (outputs[i] + offsets[at])) + 1)); /* tanh */
            sum += 0.5f * z * z + log_std[at] + logf(slope_of_tanh(actions[at]) + epsilon);
        }
        log_probs[row] = -columns * LOG_ROOT_TWO_PI - sum;
    }
    return tuple_of(results, 4);
}

static PyObject *
squashed_gradients(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given, *sample[4], *given_gradients, *result;
    float of_log_prob, epsilon;
    npy_intp rows = -1, columns = -1;
    if (!PyArg_ParseTuple(arguments, "O(OOOO)Off", &given, &sample[0], &sample[1], &sample[2],
                          &sample[3], &given_gradients, &of_log_prob, &epsilon)) {
        return NULL;
    }
    const float *actions = matrix_of(sample[0], &rows, &columns);
    const float *offsets = matrix_of(sample[2], &rows, &columns);
    const float *log_std = matrix_of(sample[3], &rows, &columns);
    const float *of_actions = matrix_of(given_gradients, &rows, &columns);
    npy_intp width = 2 * columns;
    const float *outputs = matrix_of(given, &rows, &width);
    float *out = new_array(&result, NPY_FLOAT32, rows, width);
    for (npy_intp row = 0, at = 0; out && row < rows; row++, outputs += width, out += width) {
        for (npy_intp i = 0; i < columns; i++, at++) {
            float slope = slope_of_tanh(actions[at]);
            int is_within_limits = log_std[at] == outputs[columns + i];
            out[i] = (2 * of_log_prob * actions[at] / (slope + epsilon) + of_actions[at]) * slope;
            out[columns + i] = (out[i] * offsets[at] - of_log_prob) * is_within_limits;
        }
    }
    return result;
}

static PyObject *
q_loss(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_values, *of_actions, *of_next, *of_rewards, *of_discounts, *result;
    npy_intp rows = -1, choices = -1;
    if (!PyArg_UnpackTuple(arguments, "q_loss", 5, 5, &of_values, &of_actions, &of_next,
                           &of_rewards, &of_discounts)) {
        return NULL;
    }
    const float *values = matrix_of(of_values, &rows, &choices);
    const float *next_values = matrix_of(of_next, &rows, &choices);
    const npy_int64 *actions = items_of(of_actions, NPY_INT64, 0, &rows);
    const float *rewards = floats_of(of_rewards, rows), *discounts = floats_of(of_discounts, rows);
    float *gradients = new_array(&result, NPY_FLOAT32, rows, choices);
    if (gradients == NULL) {
        return NULL;
    }
    double sum = 0;
    for (npy_intp row = 0, start = 0; row < rows; row++, start += choices) {
        if (actions[row] < 0 || actions[row] >= choices) {
            Py_DECREF(result);
            return PyErr_Format(PyExc_ValueError, "an action is outside its space");
        }
        float most = next_values[start];
        for (npy_intp at = start; at < start + choices; at++) {
            most = next_values[at] > most || isnan(next_values[at]) ? next_values[at] : most;
            gradients[at] = 0;
        }
        float error = values[start + actions[row]] - (rewards[row] + discounts[row] * most);
        float slope = clamp(error, -1, 1);
        gradients[start + actions[row]] = slope / rows;
        sum += slope * (error - 0.5f * slope);
    }
    return Py_BuildValue("Nd", result, sum / rows);
}

/* The values of several critics, each `[rows, 1]`. */
typedef struct {
    npy_intp count;
    const float *values[MOST_NETWORKS];
    float *gradients[MOST_NETWORKS];
} Critics;

static void
read_critics(PyObject *each, npy_intp *rows, Critics *critics)
{
    npy_intp one = 1;
    critics->count = PyTuple_GET_SIZE(each);
    if (critics->count < 1 || critics->count > MOST_NETWORKS) {
        PyErr_SetString(PyExc_ValueError, "there are no critics, or too many");
        critics->count = 0;
    }
    for (npy_intp at = 0; at < critics->count; at++) {
        critics->values[at] = matrix_of(PyTuple_GET_ITEM(each, at), rows, &one);
    }
}

/* Returns a tuple of new arrays for the critics' gradients, or NULL if an exception is set. */
static PyObject *
new_gradients(Critics *critics, npy_intp rows)
{
    PyObject *arrays[MOST_NETWORKS] = {NULL};
    for (npy_intp at = 0; at < critics->count; at++) {
        critics->gradients[at] = new_array(&arrays[at], NPY_FLOAT32, rows, 1);
    }
    return tuple_of(arrays, critics->count);
}

/* Returns a row's least value, or NaN if one is. */
static float
least_of(const Critics *critics, npy_intp row)
{
    float least = critics->values[0][row];
    for (npy_intp at = 1; at < critics->count; at++) {
        float value = critics->values[at][row];
        least = isnan(value) ? value : value < least ? value : least;
    }
    return least;
}

static PyObject *
critic_loss(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_values, *of_next, *of_penalties, *of_rewards, *of_discounts;
    double weight;
    npy_intp rows = -1;
    Critics critics, next;
    if (!PyArg_ParseTuple(arguments, "O!O!OOOd", &PyTuple_Type, &of_values, &PyTuple_Type, &of_next,
                          &of_penalties, &of_rewards, &of_discounts, &weight)) {
        return NULL;
    }
    read_critics(of_values, &rows, &critics);
    read_critics(of_next, &rows, &next);
    const float *penalties = of_penalties == Py_None ? NULL : floats_of(of_penalties, rows);
    const float *rewards = floats_of(of_rewards, rows), *discounts = floats_of(of_discounts, rows);
    PyObject *result = new_gradients(&critics, rows);
    if (result == NULL) {
        return NULL;
    }
    double squares = 0, scale = weight / rows;
    for (npy_intp row = 0; row < rows; row++) {
        float next_value = least_of(&next, row) - (penalties ? penalties[row] : 0);
        float target = rewards[row] + discounts[row] * next_value;
        for (npy_intp at = 0; at < critics.count; at++) {
            float error = critics.values[at][row] - target;
            critics.gradients[at][row] = (float)(2 * scale) * error;
            squares += error * error;
        }
    }
    return Py_BuildValue("Nd", result, squares * scale);
}

static PyObject *
actor_loss(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_values;
    npy_intp rows = -1;
    Critics critics;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &of_values)) {
        return NULL;
    }
    read_critics(of_values, &rows, &critics);
    PyObject *result = new_gradients(&critics, rows);
    if (result == NULL) {
        return NULL;
    }
    double sum = 0;
    for (npy_intp row = 0; row < rows; row++) {
        float least = least_of(&critics, row);
        int is_found = 0;
        for (npy_intp at = 0; at < critics.count; at++) {
            float value = critics.values[at][row];
            int is_least = (value == least || isnan(value)) && !is_found;
            critics.gradients[at][row] = is_least * (float)(-1.0 / rows);
            is_found |= is_least;
        }
        sum += least;
    }
    return Py_BuildValue("Nd", result, -sum / rows);
}

PyMethodDef off_policy_functions[] = {
    FUNCTION(transitions),
    FUNCTION(joined),
    FUNCTION(squashed_sample),
    FUNCTION(squashed_gradients),
    FUNCTION(q_loss),
    FUNCTION(critic_loss),
    FUNCTION(actor_loss),
    NO_MORE_FUNCTIONS,
};
