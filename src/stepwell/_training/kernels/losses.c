/* Advantages, and the losses of PPO and A2C. See losses.py for the formulas and shapes. */

#include "module.h"

typedef struct {
    float value, log_prob, advantage, total_return;
} Target;

static PyObject *
advantages(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_rewards, *of_values, *of_starts, *of_last, *of_dones, *result;
    double gamma, lambda;
    npy_intp steps = -1, envs = -1;
    if (!PyArg_ParseTuple(arguments, "OOOOOdd", &of_rewards, &of_values, &of_starts, &of_last,
                          &of_dones, &gamma, &lambda)) {
        return NULL;
    }
    const float *rewards = matrix_of(of_rewards, &steps, &envs);
    const float *values = floats_of(of_values, steps * envs), *last = floats_of(of_last, envs);
    const float *starts = floats_of(of_starts, steps * envs), *dones = floats_of(of_dones, envs);
    float *out = new_array(&result, NPY_FLOAT32, steps, envs);
    for (npy_intp step = steps - 1; out && step >= 0; step--) {
        for (npy_intp env = 0, at = step * envs; env < envs; env++, at++) {
            int is_last = step == steps - 1;
            float goes_on = 1 - (is_last ? dones[env] : starts[at + envs]);
            float next_value = is_last ? last[env] : values[at + envs];
            float error = rewards[at] + (float)gamma * next_value * goes_on - values[at];
            out[at] = error + (float)(gamma * lambda) * goes_on * (is_last ? 0 : out[at + envs]);
        }
    }
    return result;
}

static PyObject *
policy_loss(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_log_probs, *of_entropies, *of_targets, *clip_range, *result;
    int normalizes;
    npy_intp rows = -1, fields = 4;
    if (!PyArg_ParseTuple(arguments, "OOOpO", &of_log_probs, &of_entropies, &of_targets,
                          &normalizes, &clip_range)) {
        return NULL;
    }
    double limit = clip_range == Py_None ? 0 : PyFloat_AsDouble(clip_range);
    const Target *targets = (const Target *)matrix_of(of_targets, &rows, &fields);
    const float *log_probs = floats_of(of_log_probs, rows);
    const float *entropies = floats_of(of_entropies, rows);
    float *gradients = new_array(&result, NPY_FLOAT32, rows, -1);
    if (gradients == NULL) {
        return NULL;
    }
    double sum = 0, squares = 0, gain = 0, entropy = 0, clipped = 0, divergence = 0;
    for (npy_intp row = 0; normalizes && row < rows; row++) {
        sum += targets[row].advantage;
    }
    float mean = (float)(sum / rows);
    for (npy_intp row = 0; normalizes && row < rows; row++) {
        squares += (double)(targets[row].advantage - mean) * (targets[row].advantage - mean);
    }
    float deviation = normalizes ? (float)sqrt(squares / (rows - 1)) + 1e-8f : 1;
    for (npy_intp row = 0; row < rows; row++) {
        float advantage = (targets[row].advantage - mean) / deviation;
        entropy += entropies[row];
        if (clip_range == Py_None) {
            gain += advantage * log_probs[row];
            gradients[row] = -advantage / rows;
            continue;
        }
        float log_ratio = log_probs[row] - targets[row].log_prob, ratio = expf(log_ratio);
        float plain = advantage * ratio;
        float limited = advantage * clamp(ratio, (float)(1 - limit), (float)(1 + limit));
        gain += limited < plain ? limited : plain;
        gradients[row] = (limited < plain ? 0 : -advantage / rows) * ratio;
        clipped += fabsf(ratio - 1) > (float)limit;
        divergence += ratio - 1 - log_ratio;
    }
    return Py_BuildValue("Ndddd", result, -gain / rows, -entropy / rows, clipped / rows,
                         divergence / rows);
}

static PyObject *
value_loss(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_values, *of_targets, *clip_range, *result;
    float weight;
    npy_intp rows = -1, fields = 4;
    if (!PyArg_ParseTuple(arguments, "OOOf", &of_values, &of_targets, &clip_range, &weight)) {
        return NULL;
    }
    float limit = clip_range == Py_None ? 0 : (float)PyFloat_AsDouble(clip_range);
    const Target *targets = (const Target *)matrix_of(of_targets, &rows, &fields);
    const float *values = floats_of(of_values, rows);
    float *gradients = new_array(&result, NPY_FLOAT32, rows, 1);
    if (gradients == NULL) {
        return NULL;
    }
    double squares = 0;
    for (npy_intp row = 0; row < rows; row++) {
        float value = values[row], change = value - targets[row].value;
        int is_free = clip_range == Py_None || fabsf(change) <= limit;
        if (clip_range != Py_None) {
            value = targets[row].value + clamp(change, -limit, limit);
        }
        float error = value - targets[row].total_return;
        squares += error * error;
        gradients[row] = is_free ? 2 * weight / rows * error : 0;
    }
    return Py_BuildValue("Nd", result, squares / rows);
}

PyMethodDef loss_functions[] = {
    FUNCTION(advantages),
    FUNCTION(policy_loss),
    FUNCTION(value_loss),
    NO_MORE_FUNCTIONS,
};
