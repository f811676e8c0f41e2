/* Gaussian and categorical distributions of actions. See distributions.py for the shapes. */

#include "module.h"

#define MASKED_LOGIT -1e8f

typedef struct {
    npy_intp rows, size, std_rows;
    const float *means, *log_std;
} Gaussian;

static void
read_gaussian(PyObject *means, PyObject *log_std, Gaussian *it)
{
    it->rows = it->size = it->std_rows = -1;
    it->means = matrix_of(means, &it->rows, &it->size);
    it->log_std = matrix_of(log_std, &it->std_rows, &it->size);
    if (!PyErr_Occurred() && (!it->size || (it->std_rows != 1 && it->std_rows != it->rows))) {
        PyErr_SetString(PyExc_ValueError, "log_std must have columns, and one row or one for each");
    }
}

/* Returns the deviation at `[row, i]`. Called row after row, it computes a shared one only once. */
static float
std_at(const Gaussian *it, npy_intp row, npy_intp i, float before)
{
    return row < it->std_rows ? expf(it->log_std[row * it->size + i]) : before;
}

static void
evaluate_gaussian(const Gaussian *it, const float *actions, float *log_probs, float *entropies)
{
    float std = 0;
    for (npy_intp i = 0; i < it->size; i++) {
        for (npy_intp row = 0, at = i; row < it->rows; row++, at += it->size) {
            std = std_at(it, row, i, std);
            float z = (actions[at] - it->means[at]) / std;
            float spread = it->log_std[it->std_rows == 1 ? i : at] + LOG_ROOT_TWO_PI;
            log_probs[row] = (i ? log_probs[row] : 0) - (0.5f * z * z + spread);
            if (entropies) {
                entropies[row] = (i ? entropies[row] : 0) + (0.5f + spread);
            }
        }
    }
}

/* Returns the pair, or None if a log-probability is NaN. */
static PyObject *
sampled(PyObject *actions, PyObject *log_probs)
{
    PyObject *pair = pair_of(actions, log_probs);
    for (npy_intp row = 0; pair && row < PyArray_DIM((PyArrayObject *)log_probs, 0); row++) {
        if (isnan(((float *)PyArray_DATA((PyArrayObject *)log_probs))[row])) {
            Py_DECREF(pair);
            Py_RETURN_NONE;
        }
    }
    return pair;
}

static PyObject *
gaussian_sample(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *means, *log_std, *of_noise, *first, *second;
    Gaussian it;
    if (!PyArg_UnpackTuple(arguments, "gaussian_sample", 3, 3, &means, &log_std, &of_noise)) {
        return NULL;
    }
    read_gaussian(means, log_std, &it);
    const float *noise = of_noise == Py_None ? NULL : floats_of(of_noise, it.rows * it.size);
    float *actions = new_array(&first, NPY_FLOAT32, it.rows, it.size), std = 0;
    float *log_probs = new_array(&second, NPY_FLOAT32, it.rows, -1);
    if (log_probs) {
        for (npy_intp i = 0; i < it.size; i++) {
            for (npy_intp row = 0, at = i; row < it.rows; row++, at += it.size) {
                std = std_at(&it, row, i, std);
                actions[at] = noise ? it.means[at] + std * noise[at] : it.means[at];
            }
        }
        evaluate_gaussian(&it, actions, log_probs, NULL);
    }
    return sampled(first, second);
}

static PyObject *
gaussian_evaluate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *means, *log_std, *taken, *first, *second;
    Gaussian it;
    if (!PyArg_ParseTuple(arguments, "OOO", &means, &log_std, &taken)) {
        return NULL;
    }
    read_gaussian(means, log_std, &it);
    const float *actions = floats_of(taken, it.rows * it.size);
    float *log_probs = new_array(&first, NPY_FLOAT32, it.rows, -1);
    float *entropies = new_array(&second, NPY_FLOAT32, it.rows, -1);
    if (entropies) {
        evaluate_gaussian(&it, actions, log_probs, entropies);
    }
    return pair_of(first, second);
}

static PyObject *
gaussian_gradients(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *means, *log_std, *taken, *weights, *first, *second;
    float of_entropy;
    Gaussian it;
    if (!PyArg_ParseTuple(arguments, "OOOOf", &means, &log_std, &taken, &weights, &of_entropy)) {
        return NULL;
    }
    read_gaussian(means, log_std, &it);
    const float *actions = floats_of(taken, it.rows * it.size);
    const float *of_log_probs = floats_of(weights, it.rows);
    float *of_means = new_array(&first, NPY_FLOAT32, it.rows, it.size);
    float *of_log_std = new_array(&second, NPY_FLOAT32, it.std_rows, it.size), std = 0;
    for (npy_intp i = 0; of_log_std && i < it.size; i++) {
        double sum = 0;
        for (npy_intp row = 0, at = i; row < it.rows; row++, at += it.size) {
            std = std_at(&it, row, i, std);
            float z = (actions[at] - it.means[at]) / std;
            float own = of_log_probs[row] * (z * z - 1) + of_entropy;
            of_means[at] = of_log_probs[row] * z / std;
            sum += own;
            if (it.std_rows != 1) {
                of_log_std[at] = own;
            }
        }
        if (it.std_rows == 1) {
            of_log_std[i] = (float)sum;
        }
    }
    return pair_of(first, second);
}

static PyObject *
state_dependent(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *of_means, *of_features, *of_std, *of_matrices, *first, *second;
    float epsilon;
    if (!PyArg_ParseTuple(arguments, "OOOOf", &of_means, &of_features, &of_std, &of_matrices,
                          &epsilon)) {
        return NULL;
    }
    npy_intp rows = -1, size = -1, width = -1, std_columns = -1, entries = -1;
    const float *means = matrix_of(of_means, &rows, &size);
    const float *features = matrix_of(of_features, &rows, &width);
    const float *std = matrix_of(of_std, &width, &std_columns), *matrices = NULL;
    if (of_matrices != Py_None) {
        matrices = items_of(of_matrices, NPY_FLOAT32, 0, &entries);
    }
    npy_intp between = entries == width * size ? 0 : width * size;
    int matrices_fit = !matrices || !between || entries == rows * between;
    if (!PyErr_Occurred() && !(matrices_fit && (std_columns == 1 || std_columns == size))) {
        PyErr_SetString(PyExc_ValueError, "the deviations or the matrices do not fit the means");
    }
    float *actions = new_array(&first, NPY_FLOAT32, rows, size);
    float *log_std = new_array(&second, NPY_FLOAT32, rows, size);
    for (npy_intp row = 0; log_std && row < rows; row++, features += width) {
        float *restrict noise = actions + row * size, *restrict variances = log_std + row * size;
        memset(noise, 0, size * sizeof(float));
        memset(variances, 0, size * sizeof(float));
        for (npy_intp k = 0; k < width; k++) {
            for (npy_intp i = 0; i < std_columns; i++) {
                float spread = features[k] * std[k * std_columns + i];
                variances[i] += spread * spread;
            }
            for (npy_intp i = 0; matrices && i < size; i++) {
                noise[i] += features[k] * matrices[row * between + k * size + i];
            }
        }
        for (npy_intp i = size - 1; i >= 0; i--) {
            noise[i] += means[row * size + i];
            variances[i] = 0.5f * logf(variances[std_columns == 1 ? 0 : i] + epsilon);
        }
    }
    return pair_of(first, second);
}

typedef struct {
    npy_intp rows, size, choices;
    const int64_t *edges;
    const npy_bool *masks;
    const float *log_p, *p;
} Categorical;

/* Reads all but `p`. `log_p` may be the logits. */
static void
read_choices(PyObject *log_p, PyObject *edges, PyObject *masks, Categorical *it)
{
    npy_intp count = it->rows = it->size = -1;
    it->log_p = matrix_of(log_p, &it->rows, &it->size);
    it->edges = items_of(edges, NPY_INT64, 0, &count);
    it->choices = count - 1;
    count = it->rows * it->size;
    it->masks = masks == Py_None ? NULL : items_of(masks, NPY_BOOL, 0, &count);
    if (PyErr_Occurred()) {
        return;
    }
    int fits = it->choices > 0 && it->edges[0] == 0 && it->edges[it->choices] == it->size;
    for (npy_intp choice = 0; fits && choice < it->choices; choice++) {
        fits = it->edges[choice] < it->edges[choice + 1];
    }
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "the edges must rise from 0 to the number of logits");
    }
}

/* For PyArg_ParseTuple: reads a `Softmax`. */
static int
read_softmax(PyObject *fields, void *address)
{
    Categorical *it = address;
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != 4) {
        PyErr_SetString(PyExc_TypeError, "expected a Softmax");
        return 0;
    }
    PyObject **each = &PyTuple_GET_ITEM(fields, 0);
    read_choices(each[0], each[2], each[3], it);
    it->p = floats_of(each[1], it->rows * it->size);
    return it->p != NULL;
}

/* Runs a block for each choice of each row, whose logits lie from `start` to `stop`. */
#define FOR_CHOICES(it)                                                                            \
    for (npy_intp row = 0; row < (it).rows; row++)                                                 \
        for (npy_intp choice = 0, start = row * (it).size, stop;                                   \
             choice < (it).choices && (stop = row * (it).size + (it).edges[choice + 1]);           \
             choice++, start = stop)

static int
is_allowed(const Categorical *it, npy_intp at)
{
    return !it->masks || it->masks[at];
}

static const int64_t *
read_actions(PyObject *array, const Categorical *it)
{
    npy_intp count = it->rows * it->choices;
    const int64_t *actions = items_of(array, NPY_INT64, 0, &count);
    if (actions == NULL) {
        return NULL;
    }
    FOR_CHOICES(*it) {
        int64_t action = actions[row * it->choices + choice];
        if (action < 0 || action >= stop - start) {
            PyErr_SetString(PyExc_ValueError, "an action is outside its space");
            return NULL;
        }
    }
    return actions;
}

/* Returns log(p), or 0 where that counts for nothing in the entropy and might be infinite. */
static float
counted_log_p(const Categorical *it, npy_intp at)
{
    return is_allowed(it, at) && it->p[at] != 0 ? it->log_p[at] : 0;
}

static float
entropy_of(const Categorical *it, npy_intp start, npy_intp stop)
{
    double entropy = 0;
    for (npy_intp at = start; at < stop; at++) {
        entropy -= it->p[at] * counted_log_p(it, at);
    }
    return (float)entropy;
}

/* Computes `log_p` and `p` from the logits that `it` has in place of the first, and gives it both. */
static void
fill_softmax(Categorical *it, float *log_p, float *p)
{
    const float *logits = it->log_p;
    FOR_CHOICES(*it) {
        float most = -INFINITY;
        for (npy_intp at = start; at < stop; at++) {
            log_p[at] = is_allowed(it, at) || isnan(logits[at]) ? logits[at] : MASKED_LOGIT;
            most = log_p[at] > most ? log_p[at] : most;
        }
        double sum = 0;
        for (npy_intp at = start; at < stop; at++) {
            float below = log_p[at] - most;
            sum += p[at] = below < -104 ? 0 : expf(below); /* libm is slow to underflow. */
        }
        float log_total = most + logf((float)sum), share = (float)(1 / sum);
        for (npy_intp at = start; at < stop; at++) {
            log_p[at] -= log_total;
            p[at] *= share;
        }
    }
    it->log_p = log_p;
    it->p = p;
}

static PyObject *
softmax(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *logits, *edges, *masks, *first, *second;
    Categorical it;
    if (!PyArg_ParseTuple(arguments, "OOO", &logits, &edges, &masks)) {
        return NULL;
    }
    read_choices(logits, edges, masks, &it);
    float *log_p = new_array(&first, NPY_FLOAT32, it.rows, it.size);
    float *p = new_array(&second, NPY_FLOAT32, it.rows, it.size);
    if (p == NULL) {
        return pair_of(first, second);
    }
    fill_softmax(&it, log_p, p);
    return Py_BuildValue("NNOO", first, second, edges, masks);
}

static PyObject *
categorical_sample(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *logits, *edges, *masks, *of_noise, *first, *second;
    Categorical it;
    if (!PyArg_UnpackTuple(arguments, "categorical_sample", 4, 4, &logits, &edges, &masks,
                           &of_noise)) {
        return NULL;
    }
    read_choices(logits, edges, masks, &it);
    npy_intp count = it.rows * it.size;
    const float *noise = of_noise == Py_None ? NULL : floats_of(of_noise, count);
    int64_t *actions = new_array(&first, NPY_INT64, it.rows, it.choices == 1 ? -1 : it.choices);
    float *log_probs = new_array(&second, NPY_FLOAT32, it.rows, -1);
    float *scratch = log_probs ? PyMem_Malloc(2 * count * sizeof(float)) : NULL;
    if (scratch) {
        fill_softmax(&it, scratch, scratch + count);
        FOR_CHOICES(it) {
            npy_intp best = start;
            float most = -1;
            for (npy_intp at = start; at < stop; at++) {
                float score = noise ? it.p[at] / noise[at] : it.p[at];
                best = score > most ? at : best;
                most = score > most ? score : most;
            }
            *actions++ = best - start;
            log_probs[row] = (choice ? log_probs[row] : 0) + it.log_p[best];
        }
        PyMem_Free(scratch);
    } else if (log_probs) {
        PyErr_NoMemory();
    }
    return sampled(first, second);
}

static PyObject *
categorical_evaluate(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *taken, *first, *second;
    Categorical it;
    if (!PyArg_ParseTuple(arguments, "O&O", read_softmax, &it, &taken)) {
        return NULL;
    }
    const int64_t *actions = read_actions(taken, &it);
    float *log_probs = new_array(&first, NPY_FLOAT32, it.rows, -1);
    float *entropies = new_array(&second, NPY_FLOAT32, it.rows, -1);
    if (entropies) {
        FOR_CHOICES(it) {
            log_probs[row] = (choice ? log_probs[row] : 0) + it.log_p[start + *actions++];
            entropies[row] = (choice ? entropies[row] : 0) + entropy_of(&it, start, stop);
        }
    }
    return pair_of(first, second);
}

static PyObject *
categorical_gradients(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *taken, *weights, *result;
    float of_entropy;
    Categorical it;
    if (!PyArg_ParseTuple(arguments, "O&OOf", read_softmax, &it, &taken, &weights, &of_entropy)) {
        return NULL;
    }
    const int64_t *actions = read_actions(taken, &it);
    const float *of_log_probs = floats_of(weights, it.rows);
    float *of_logits = new_array(&result, NPY_FLOAT32, it.rows, it.size);
    if (of_logits == NULL) {
        return NULL;
    }
    FOR_CHOICES(it) {
        npy_intp chosen = start + *actions++;
        float entropy = entropy_of(&it, start, stop);
        for (npy_intp at = start; at < stop; at++) {
            float gradient = of_log_probs[row] * ((at == chosen) - it.p[at]) -
                             of_entropy * it.p[at] * (counted_log_p(&it, at) + entropy);
            of_logits[at] = is_allowed(&it, at) ? gradient : 0;
        }
    }
    return result;
}

PyMethodDef distribution_functions[] = {
    FUNCTION(gaussian_sample),       FUNCTION(gaussian_evaluate),
    FUNCTION(gaussian_gradients),    FUNCTION(softmax),
    FUNCTION(categorical_sample),    FUNCTION(categorical_evaluate),
    FUNCTION(categorical_gradients), FUNCTION(state_dependent),
    NO_MORE_FUNCTIONS,
};
