/* Clips the gradients and takes a step of Adam or RMSprop. See optimizer.py. */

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
    PyObject *trained;
    double learning_rate, beta1, beta2, epsilon, weight_decay, most_norm;
    int threads = 1;
    if (!PyArg_ParseTuple(arguments, "O!(dddddd)|i", &PyTuple_Type, &trained, &learning_rate, &beta1,
                          &beta2, &epsilon, &weight_decay, &most_norm, &threads)) {
        return NULL;
    }
    Slice whole;
    ptrdiff_t count = 0;
    for (ptrdiff_t at = 0; at < PyTuple_GET_SIZE(trained); at++) {
        if (read_trained(PyTuple_GET_ITEM(trained, at), &whole) == NULL) {
            return NULL;
        }
        count += (whole.count + PARAMETERS_IN_A_TASK - 1) / PARAMETERS_IN_A_TASK;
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
    run_tasks(measure_task, &descent, count, threads);
    double sum = 0;
    for (ptrdiff_t index = 0; index < count; index++) {
        sum += parts[index].sum_of_squares;
    }
    float scale = (float)most_norm / (sqrtf((float)sum) + 1e-6f);
    descent.rates.scale = scale > 1 ? 1 : scale;
    run_tasks(descend_task, &descent, count, threads);
    PyMem_Free(parts);
    Py_RETURN_NONE;
}

PyMethodDef optimizer_functions[] = {FUNCTION(descend), NO_MORE_FUNCTIONS};
