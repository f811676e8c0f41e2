/* Layers, and the arithmetic on them that is compiled once for each instruction set.
 *
 * In training, a batch is worked on in panels. A panel is `[features, width]`, for `width` rows of
 * the batch, so each lane of a vector holds one row. Acting often has a single row, so there the
 * lanes hold inputs. Either way the weights are read where torch keeps them, and a row's result does
 * not depend on which other rows, or how many threads, there are.
 */

#ifndef STEPWELL_DENSE_H
#define STEPWELL_DENSE_H

#include <stddef.h>

/* As `Activation` in network.py. */
enum { IDENTITY, TANH, RELU, LEAKY_RELU, ELU, SIGMOID, SILU, ACTIVATIONS };

typedef struct {
    ptrdiff_t inputs, outputs;
    const float *weights, *biases; /* [outputs, inputs] and [outputs] */
    int activation;
    float parameter; /* The slope of LEAKY_RELU, or the alpha of ELU. */

    /* The rest is set only in training. `capacity` is the rows of all panels. */
    float *weight_gradients, *bias_gradients; /* NULL for a layer that does not learn. */
    ptrdiff_t capacity;
    float *kept_inputs; /* [inputs / width, capacity, width] */
    int shares_inputs;  /* Whether those are another network's, which writes them. */
    /* [capacity / width, outputs + 1, width]. The forward pass leaves the activation's slopes here,
     * and the backward pass the gradients before it. The spare row keeps panels of a power of two
     * from competing for the same places in the cache. */
    float *deltas;
} Layer;

/* One step of Adam, or of RMSprop if there are no `averages`, for `count` parameters. */
typedef struct {
    ptrdiff_t count;
    float *parameters, *gradients, *averages, *squares;
    float step_size, root_correction; /* With Adam's corrections for the number of steps. */
} Slice;

typedef struct {
    float scale, weight_decay, average_rate, square_decay, square_rate, epsilon;
} Rates;

/* Takes up to `width` rows of `inputs` [all rows, inputs], from `first` on, to those of `outputs`.
 * `scratch` has room for two panels of `widest` features, which is `padded`. */
typedef void Forward(const Layer *layers, ptrdiff_t depth, ptrdiff_t first, ptrdiff_t rows,
                     const float *inputs, float *outputs, float *scratch, ptrdiff_t widest);

static inline ptrdiff_t
padded(ptrdiff_t features)
{
    return (features + 3) & ~(ptrdiff_t)3;
}

typedef struct {
    const char *name;
    ptrdiff_t width;
    Forward *infer, *forward; /* The second keeps what `backward` needs. */
    /* Takes those rows of `gradients` [all rows, outputs] back to every layer's deltas, and to those
     * of `of_inputs` [all rows, last_inputs]. */
    void (*backward)(const Layer *layers, ptrdiff_t depth, ptrdiff_t first, ptrdiff_t rows,
                     const float *gradients, float *of_inputs, ptrdiff_t last_inputs);
    /* Sums over all `rows` the gradients of the weights and biases of outputs `start` to `stop`. */
    void (*sum_gradients)(const Layer *layer, ptrdiff_t start, ptrdiff_t stop, ptrdiff_t rows);
    double (*sum_squares)(const float *values, ptrdiff_t count);
    void (*descend)(const Slice *slice, const Rates *rates);
    void (*blend)(float *targets, const float *sources, ptrdiff_t count, float kept, float taken);
} Dense;

extern const Dense dense_baseline, dense_avx2, dense_avx512;

#endif
