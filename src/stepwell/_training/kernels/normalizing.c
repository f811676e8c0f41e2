/* Running statistics, and values scaled by them. See normalizing.py. */

#include "module.h"

/* Returns `value` as a contiguous array of float64, or NULL if an exception is or gets set. */
static PyArrayObject *
as_doubles(PyObject *value)
{
    int flags = NPY_ARRAY_IN_ARRAY | NPY_ARRAY_FORCECAST;
    return PyErr_Occurred() ? NULL : (PyArrayObject *)PyArray_FROM_OTF(value, NPY_FLOAT64, flags);
}

/* The arguments of both functions. `values` has `rows` times as many items as the statistics. */
typedef struct {
    PyArrayObject *values, *means, *variances;
    npy_intp rows, size;
} Scaled;

static int
read_scaled(PyObject *values, PyObject *means, PyObject *variances, Scaled *it)
{
    it->values = as_doubles(values);
    it->means = as_doubles(means);
    it->variances = as_doubles(variances);
    if (PyErr_Occurred()) {
        return 0;
    }
    int axes = PyArray_NDIM(it->means), leading = PyArray_NDIM(it->values) - axes;
    it->size = PyArray_SIZE(it->means);
    it->rows = it->size ? PyArray_SIZE(it->values) / it->size : 0;
    if (leading < 0 || !PyArray_SAMESHAPE(it->means, it->variances) ||
        (axes && !PyArray_CompareLists(PyArray_SHAPE(it->values) + leading,
                                       PyArray_SHAPE(it->means), axes))) {
        PyErr_SetString(PyExc_ValueError, "the values do not have the shape of their statistics");
        return 0;
    }
    return 1;
}

static void
release(Scaled *it)
{
    Py_XDECREF(it->values);
    Py_XDECREF(it->means);
    Py_XDECREF(it->variances);
}

static PyArrayObject *
new_like(PyArrayObject *other, int type)
{
    return (PyArrayObject *)PyArray_ZEROS(PyArray_NDIM(other), PyArray_SHAPE(other), type, 0);
}

static void
merge(const Scaled *it, double count, double *means, double *variances)
{
    const double *values = PyArray_DATA(it->values), *old_means = PyArray_DATA(it->means);
    const double *old_variances = PyArray_DATA(it->variances);
    double rows = (double)it->rows, total = count + rows;
    for (npy_intp row = 0; row < it->rows; row++) {
        for (npy_intp i = 0; i < it->size; i++) {
            means[i] += values[row * it->size + i];
        }
    }
    for (npy_intp i = 0; i < it->size; i++) {
        means[i] /= rows;
    }
    for (npy_intp row = 0; row < it->rows; row++) {
        for (npy_intp i = 0; i < it->size; i++) {
            double difference = values[row * it->size + i] - means[i];
            variances[i] += difference * difference;
        }
    }
    for (npy_intp i = 0; i < it->size; i++) {
        double shift = means[i] - old_means[i], between = shift * shift * count * rows / total;
        means[i] = old_means[i] + shift * rows / total;
        variances[i] = (old_variances[i] * count + variances[i] + between) / total;
    }
}

static PyObject *
merged_moments(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *values, *old_means, *old_variances;
    double count;
    Scaled it;
    if (!PyArg_ParseTuple(arguments, "OOOd", &values, &old_means, &old_variances, &count)) {
        return NULL;
    }
    int fits = read_scaled(values, old_means, old_variances, &it);
    PyArrayObject *means = fits ? new_like(it.means, NPY_FLOAT64) : NULL;
    PyArrayObject *variances = means ? new_like(it.means, NPY_FLOAT64) : NULL;
    if (variances) {
        merge(&it, count, PyArray_DATA(means), PyArray_DATA(variances));
    }
    release(&it);
    return pair_of(means ? PyArray_Return(means) : NULL,
                   variances ? PyArray_Return(variances) : NULL);
}

static PyObject *
normalized(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *given, *of_means, *of_variances;
    double epsilon, limit;
    Scaled it;
    if (!PyArg_ParseTuple(arguments, "OOOdd", &given, &of_means, &of_variances, &epsilon, &limit)) {
        return NULL;
    }
    int fits = read_scaled(given, of_means, of_variances, &it);
    PyArrayObject *result = fits ? new_like(it.values, NPY_FLOAT32) : NULL;
    for (npy_intp row = 0; result && row < it.rows; row++) {
        const double *values = (double *)PyArray_DATA(it.values) + row * it.size;
        const double *means = PyArray_DATA(it.means), *variances = PyArray_DATA(it.variances);
        float *out = (float *)PyArray_DATA(result) + row * it.size;
        for (npy_intp i = 0; i < it.size; i++) {
            double scaled = (values[i] - means[i]) / sqrt(variances[i] + epsilon);
            scaled = scaled < -limit ? -limit : scaled;
            out[i] = (float)(scaled > limit ? limit : scaled);
        }
    }
    release(&it);
    return (PyObject *)result;
}

PyMethodDef normalizing_functions[] = {
    FUNCTION(merged_moments),
    FUNCTION(normalized),
    NO_MORE_FUNCTIONS,
};
