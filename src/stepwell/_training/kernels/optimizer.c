/* Takes a step of Adam or RMSprop, and of a target network. See optimizer.py. */

#include "module.h"

#define PARAMETERS_IN_A_TASK 8192

enum { PARAMETERS, GRADIENTS, AVERAGES, SQUARES, STEPS, TRAINED_FIELDS };

typedef struct {
    Slice slice;
    double sum_of_squares;
} Part;

typedef struct {
    Part *parts;
    Rates rates;
} Descent;

static void
measure_task(void *context, ptrdiff_t index, int Py_UNUSED(thread))
{
    Part *part = ((Descent *)context)->parts + index;
    part->sum_of_squares = dense->sum_squares(part->slice.gradients, part->slice.count);
}

static void
descend_task(void *context, ptrdiff_t index, int Py_UNUSED(thread))
{
    Descent *descent = context;
    dense->descend(&descent->parts[index].slice, &descent->rates);
}

/* Reads a `Trained` as one slice, and returns its count of steps, or NULL with an exception set. */
static float *
read_trained(PyObject *fields, Slice *whole)
{
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != TRAINED_FIELDS) {
        PyErr_SetString(PyExc_TypeError, "expected a Trained");
        return NULL;
    }
    npy_intp count = -1;
    PyObject *averages = PyTuple_GET_ITEM(fields, AVERAGES);
    whole->parameters = items_of(PyTuple_GET_ITEM(fields, PARAMETERS), NPY_FLOAT32, 1, &count);
    whole->gradients = floats_to_write(PyTuple_GET_ITEM(fields, GRADIENTS), count);
    whole->averages = averages == Py_None ? NULL : floats_to_write(averages, count);
    whole->squares = floats_to_write(PyTuple_GET_ITEM(fields, SQUARES), count);
    whole->count = count;
    return floats_to_write(PyTuple_GET_ITEM(fields, STEPS), 1);
}

static Slice
slice_of(Slice whole, ptrdiff_t start)
{
    whole.count = Py_MIN(PARAMETERS_IN_A_TASK, whole.count - start);
    whole.parameters += start;
    whole.gradients += start;
    whole.averages = whole.averages ? whole.averages + start : NULL;
    whole.squares += start;
    return whole;
}

static PyObject *
descend(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *trained, *limit;
    double learning_rate, beta1, beta2, epsilon, weight_decay;
    int threads = 1;
    if (!PyArg_ParseTuple(arguments, "O!(dddddO)|i", &PyTuple_Type, &trained, &learning_rate, &beta1,
                          &beta2, &epsilon, &weight_decay, &limit, &threads)) {
        return NULL;
    }
    double max_norm = limit == Py_None ? 0 : PyFloat_AsDouble(limit);
    if (PyErr_Occurred()) {
        return NULL;
    }
    Slice whole;
    ptrdiff_t count = 0;
    for (ptrdiff_t at = 0; at < PyTuple_GET_SIZE(trained); at++) {
        if (read_trained(PyTuple_GET_ITEM(trained, at), &whole) == NULL) {
            return NULL;
        }
        count += parts_in(whole.count, PARAMETERS_IN_A_TASK);
    }
    Part *parts = PyMem_Malloc(count * sizeof(Part)), *part = parts;
    if (parts == NULL) {
        return PyErr_NoMemory();
    }
    double corrected_for = -1, step_size = 0, root_correction = 0;
    for (ptrdiff_t at = 0; at < PyTuple_GET_SIZE(trained); at++) {
        double steps = ++*read_trained(PyTuple_GET_ITEM(trained, at), &whole);
        if (steps != corrected_for) {
            step_size = learning_rate / (1 - pow(beta1, corrected_for = steps));
            root_correction = 1 / sqrt(1 - pow(beta2, steps));
        }
        whole.step_size = (float)(whole.averages ? step_size : learning_rate);
        whole.root_correction = (float)(whole.averages ? root_correction : 1);
        for (ptrdiff_t start = 0; start < whole.count; start += PARAMETERS_IN_A_TASK) {
            part++->slice = slice_of(whole, start);
        }
    }
    Descent descent = {parts, {1, weight_decay, 1 - beta1, beta2, 1 - beta2, epsilon}};
    if (limit != Py_None) {
        run_tasks(measure_task, &descent, count, threads);
        double sum = 0;
        for (ptrdiff_t index = 0; index < count; index++) {
            sum += parts[index].sum_of_squares;
        }
        float scale = (float)max_norm / (sqrtf((float)sum) + 1e-6f);
        descent.rates.scale = scale > 1 ? 1 : scale;
    }
    run_tasks(descend_task, &descent, count, threads);
    PyMem_Free(parts);
    Py_RETURN_NONE;
}

typedef struct {
    float *targets;
    const float *sources;
    npy_intp count;
} Pair;

typedef struct {
    Pair *pairs;
    float kept, taken;
} Blending;

static void
blend_task(void *context, ptrdiff_t index, int Py_UNUSED(thread))
{
    Blending *blending = context;
    Pair *pair = blending->pairs;
    for (; index >= parts_in(pair->count, PARAMETERS_IN_A_TASK); pair++) {
        index -= parts_in(pair->count, PARAMETERS_IN_A_TASK);
    }
    ptrdiff_t start = index * PARAMETERS_IN_A_TASK;
    dense->blend(pair->targets + start, pair->sources + start,
                 Py_MIN(PARAMETERS_IN_A_TASK, pair->count - start), blending->kept, blending->taken);
}

static PyObject *
blend(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given, *targets, *sources;
    double share;
    int threads = 1;
    if (!PyArg_ParseTuple(arguments, "O!d|i", &PyTuple_Type, &given, &share, &threads)) {
        return NULL;
    }
    Pair *pairs = PyMem_Malloc(PyTuple_GET_SIZE(given) * sizeof(Pair));
    if (pairs == NULL) {
        return PyErr_NoMemory();
    }
    ptrdiff_t tasks = 0;
    for (ptrdiff_t at = 0; at < PyTuple_GET_SIZE(given) && !PyErr_Occurred(); at++) {
        if (PyArg_UnpackTuple(PyTuple_GET_ITEM(given, at), "a pair", 2, 2, &targets, &sources)) {
            pairs[at].count = -1;
            pairs[at].targets = items_of(targets, NPY_FLOAT32, 1, &pairs[at].count);
            pairs[at].sources = floats_of(sources, pairs[at].count);
            tasks += parts_in(pairs[at].count, PARAMETERS_IN_A_TASK);
        }
    }
    if (!PyErr_Occurred()) {
        run_tasks(blend_task, &(Blending){pairs, 1 - share, share}, tasks, threads);
    }
    PyMem_Free(pairs);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef optimizer_functions[] = {FUNCTION(descend), FUNCTION(blend), NO_MORE_FUNCTIONS};
