/* Reads networks from Python, and divides their passes into tasks. See network.py. */

#include "module.h"

#define OUTPUTS_IN_A_TASK 24
#define ALIGNMENT 64
#define LONG_WORK 10000000 /* Multiplications, for which other threads of Python may run. */

enum { WEIGHTS, BIASES, ACTIVATION, PARAMETER, WEIGHT_GRADIENTS, BIAS_GRADIENTS, LAYER_FIELDS };

/* One pass of a batch through several networks. */
typedef struct {
    const Dense *dense;
    ptrdiff_t networks, rows, panels, widest, weights;
    Layer layers[MOST_LAYERS];
    ptrdiff_t starts[MOST_NETWORKS + 1]; /* Where each network's layers begin. */
    const float *inputs;
    float *results[MOST_NETWORKS]; /* The outputs, or their gradients. */
    float *of_inputs[MOST_NETWORKS]; /* The gradients of the last inputs. */
    ptrdiff_t last_inputs;
    float *scratch;
} Pass;

static float *
aligned(void *memory)
{
    return (float *)(((uintptr_t)memory + ALIGNMENT - 1) & ~(uintptr_t)(ALIGNMENT - 1));
}

static int
refuse(const char *message)
{
    if (!PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, message);
    }
    return -1;
}

static int
read_layer(PyObject *fields, npy_intp inputs, int is_training, Layer *layer)
{
    if (!PyTuple_Check(fields) || PyTuple_GET_SIZE(fields) != LAYER_FIELDS) {
        return refuse("expected a Layer");
    }
    npy_intp outputs = -1;
    *layer = (Layer){.weights = matrix_of(PyTuple_GET_ITEM(fields, WEIGHTS), &outputs, &inputs)};
    layer->inputs = inputs;
    layer->outputs = outputs;
    layer->biases = floats_of(PyTuple_GET_ITEM(fields, BIASES), outputs);
    PyObject *of_weights = PyTuple_GET_ITEM(fields, WEIGHT_GRADIENTS);
    if (is_training && of_weights != Py_None) {
        layer->weight_gradients = floats_to_write(of_weights, outputs * inputs);
        layer->bias_gradients = floats_to_write(PyTuple_GET_ITEM(fields, BIAS_GRADIENTS), outputs);
    }
    if (PyErr_Occurred()) {
        return -1;
    }
    long activation = PyLong_AsLong(PyTuple_GET_ITEM(fields, ACTIVATION));
    if (activation < 0 || activation >= ACTIVATIONS) {
        return refuse("expected an Activation");
    }
    layer->activation = (int)activation;
    layer->parameter = (float)PyFloat_AsDouble(PyTuple_GET_ITEM(fields, PARAMETER));
    return PyErr_Occurred() ? -1 : 0;
}

/* Reads a tuple of networks, whose first layers have this many inputs, or any if it is negative. */
static int
read_networks(PyObject *networks, npy_intp rows, npy_intp inputs, int is_training, Pass *pass)
{
    pass->dense = dense;
    pass->networks = PyTuple_GET_SIZE(networks);
    pass->rows = rows;
    pass->panels = parts_in(rows, dense->width);
    pass->widest = pass->weights = pass->starts[0] = 0;
    if (PyErr_Occurred() || pass->networks > MOST_NETWORKS || rows < 0) {
        return refuse("too many networks, or fewer rows than none");
    }
    for (ptrdiff_t network = 0; network < pass->networks; network++) {
        PyObject *layers = PyTuple_GET_ITEM(networks, network);
        ptrdiff_t depth = PyTuple_Check(layers) ? PyTuple_GET_SIZE(layers) : 0;
        if (depth == 0 || (pass->starts[network + 1] = pass->starts[network] + depth) > MOST_LAYERS) {
            return refuse("a network must be a tuple of layers, and not too many");
        }
        Layer *layer = pass->layers + pass->starts[network];
        for (ptrdiff_t at = 0; at < depth; at++, layer++) {
            npy_intp width = at ? layer[-1].outputs : network ? pass->layers->inputs : inputs;
            if (read_layer(PyTuple_GET_ITEM(layers, at), width, is_training, layer) < 0) {
                return -1;
            }
            layer->shares_inputs = network && !at && pass->layers->weight_gradients;
            ptrdiff_t copied = is_training ? layer->inputs : 0; /* `infer` reads them in place. */
            pass->widest = Py_MAX(pass->widest, padded(Py_MAX(copied, layer->outputs)));
            pass->weights += layer->inputs * layer->outputs;
        }
    }
    return 0;
}

static Layer *
last_layer(Pass *pass, ptrdiff_t network)
{
    return pass->layers + pass->starts[network + 1] - 1;
}

/* Gives each layer its part of `memory`, if that is not NULL. Returns how many floats they need. */
static ptrdiff_t
divide_memory(Pass *pass, float *memory)
{
    ptrdiff_t width = pass->dense->width, capacity = pass->panels * width, used = 0;
    for (Layer *layer = pass->layers; layer < pass->layers + pass->starts[pass->networks]; layer++) {
        ptrdiff_t of_inputs = parts_in(layer->inputs, width) * width * capacity;
        of_inputs *= layer->weight_gradients && !layer->shares_inputs;
        if (memory) {
            layer->capacity = capacity;
            layer->kept_inputs = aligned(memory) + (layer->shares_inputs ? 0 : used);
            layer->deltas = aligned(memory) + used + of_inputs;
        }
        used += of_inputs + (layer->outputs + 1) * capacity;
    }
    return used + ALIGNMENT / sizeof(float);
}

static int
use_memory(Pass *pass, PyObject *array)
{
    npy_intp count = -1;
    float *memory = items_of(array, NPY_FLOAT32, 1, &count);
    if (memory == NULL || count < divide_memory(pass, NULL)) {
        return refuse("too little memory was reserved");
    }
    divide_memory(pass, memory);
    return 0;
}

static void
run_pass(Task *task, Pass *pass, ptrdiff_t count, int threads)
{
    PyThreadState *state = pass->rows * pass->weights > LONG_WORK ? PyEval_SaveThread() : NULL;
    run_tasks(task, pass, count, threads);
    if (state) {
        PyEval_RestoreThread(state);
    }
}

static PyObject *
reserve(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *networks;
    npy_intp rows;
    Pass pass;
    if (!PyArg_ParseTuple(arguments, "O!n", &PyTuple_Type, &networks, &rows) ||
        read_networks(networks, rows, -1, 1, &pass) < 0) {
        return NULL;
    }
    npy_intp count = divide_memory(&pass, NULL);
    return PyArray_ZEROS(1, &count, NPY_FLOAT32, 0);
}

static void
forward_task(void *context, ptrdiff_t index, int thread)
{
    Pass *pass = context;
    ptrdiff_t width = pass->dense->width, network = index / pass->panels;
    ptrdiff_t first = index % pass->panels * width, start = pass->starts[network];
    Forward *run = pass->layers->deltas ? pass->dense->forward : pass->dense->infer;
    run(pass->layers + start, pass->starts[network + 1] - start, first,
        Py_MIN(width, pass->rows - first), pass->inputs, pass->results[network],
        pass->scratch + thread * 2 * pass->widest * width, pass->widest);
}

static PyObject *
forward(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *networks, *inputs, *memory = Py_None;
    npy_intp rows = -1, features = -1;
    int threads = 1;
    Pass pass;
    if (!PyArg_ParseTuple(arguments, "O!O|Oi", &PyTuple_Type, &networks, &inputs, &memory,
                          &threads)) {
        return NULL;
    }
    pass.inputs = matrix_of(inputs, &rows, &features);
    if (read_networks(networks, rows, features, memory != Py_None, &pass) < 0 ||
        (memory != Py_None && use_memory(&pass, memory) < 0)) {
        return NULL;
    }
    threads = Py_MAX(1, Py_MIN(threads, MOST_THREADS));
    size_t floats = threads * 2 * pass.widest * pass.dense->width;
    void *scratch = PyMem_RawMalloc(floats * sizeof(float) + ALIGNMENT);
    PyObject *outputs = scratch ? PyTuple_New(pass.networks) : PyErr_NoMemory();
    for (ptrdiff_t network = 0; outputs && network < pass.networks; network++) {
        PyObject *array;
        npy_intp columns = last_layer(&pass, network)->outputs;
        pass.results[network] = new_array(&array, NPY_FLOAT32, rows, columns);
        if (array == NULL || PyTuple_SetItem(outputs, network, array) < 0) {
            Py_CLEAR(outputs);
        }
    }
    if (outputs) {
        pass.scratch = aligned(scratch);
        run_pass(forward_task, &pass, pass.networks * pass.panels, threads);
    }
    PyMem_RawFree(scratch);
    return outputs;
}

static void
backward_task(void *context, ptrdiff_t index, int Py_UNUSED(thread))
{
    Pass *pass = context;
    ptrdiff_t width = pass->dense->width, network = index / pass->panels;
    ptrdiff_t first = index % pass->panels * width, start = pass->starts[network];
    pass->dense->backward(pass->layers + start, pass->starts[network + 1] - start, first,
                          Py_MIN(width, pass->rows - first), pass->results[network],
                          pass->of_inputs[network], pass->last_inputs);
}

static ptrdiff_t
gradient_tasks_of(const Layer *layer)
{
    return layer->weight_gradients ? parts_in(layer->outputs, OUTPUTS_IN_A_TASK) : 0;
}

static void
gradient_task(void *context, ptrdiff_t index, int Py_UNUSED(thread))
{
    Pass *pass = context;
    const Layer *layer = pass->layers;
    for (; index >= gradient_tasks_of(layer); layer++) {
        index -= gradient_tasks_of(layer);
    }
    ptrdiff_t start = index * OUTPUTS_IN_A_TASK;
    pass->dense->sum_gradients(layer, start, Py_MIN(start + OUTPUTS_IN_A_TASK, layer->outputs),
                               pass->rows);
}

static PyObject *
backward(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *networks, *gradients, *memory;
    npy_intp rows = -1, any = -1, last_inputs = 0;
    int threads = 1;
    Pass pass;
    if (!PyArg_ParseTuple(arguments, "O!O!O|in", &PyTuple_Type, &networks, &PyTuple_Type, &gradients,
                          &memory, &threads, &last_inputs)) {
        return NULL;
    }
    if (PyTuple_GET_SIZE(gradients) != PyTuple_GET_SIZE(networks) || !PyTuple_GET_SIZE(networks)) {
        return PyErr_Format(PyExc_ValueError, "expected gradients for each network");
    }
    matrix_of(PyTuple_GET_ITEM(gradients, 0), &rows, &any);
    if (read_networks(networks, rows, -1, 1, &pass) < 0 || use_memory(&pass, memory) < 0) {
        return NULL;
    }
    if (last_inputs < 0 || last_inputs > pass.layers->inputs) {
        return PyErr_Format(PyExc_ValueError, "there are not %zd inputs", last_inputs);
    }
    pass.last_inputs = last_inputs;
    PyObject *of_inputs = PyTuple_New(last_inputs ? pass.networks : 0);
    for (ptrdiff_t network = 0; of_inputs && network < pass.networks; network++) {
        npy_intp columns = last_layer(&pass, network)->outputs;
        pass.results[network] = matrix_of(PyTuple_GET_ITEM(gradients, network), &rows, &columns);
        pass.of_inputs[network] = NULL;
        if (last_inputs) {
            PyObject *array;
            pass.of_inputs[network] = new_array(&array, NPY_FLOAT32, rows, last_inputs);
            PyTuple_SET_ITEM(of_inputs, network, array);
        }
    }
    if (PyErr_Occurred()) {
        Py_XDECREF(of_inputs);
        return NULL;
    }
    ptrdiff_t tasks = 0;
    for (ptrdiff_t at = 0; at < pass.starts[pass.networks]; at++) {
        tasks += gradient_tasks_of(pass.layers + at);
    }
    run_pass(backward_task, &pass, pass.networks * pass.panels, threads);
    run_pass(gradient_task, &pass, tasks, threads);
    return of_inputs;
}

PyMethodDef network_functions[] = {
    FUNCTION(reserve),
    FUNCTION(forward),
    FUNCTION(backward),
    NO_MORE_FUNCTIONS,
};
