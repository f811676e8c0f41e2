/* The functions of a `Dense`, for the file that includes this one and has defined:
 *
 *   DENSE, NAME  the names of the table, in C and for people
 *   TARGET       the attribute that allows the instructions, if they need one
 *   LANES        the floats in a vector
 *   VECTORS      the vectors across a panel
 *   TILE         the features whose sums fit in the registers at once
 */

#include "dense.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef TARGET
#define TARGET
#endif
#define INLINE TARGET static inline __attribute__((always_inline))
#ifdef __clang__ /* Given a count, it would unroll before it knows that the loop is shorter. */
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define WIDTH (LANES * VECTORS)
#define INFERRED_ROWS 2
#define LEAST(a, b) ((a) < (b) ? (a) : (b))

#include "activations.h"

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float Four __attribute__((vector_size(16), aligned(4)));

/* Runs `statement` for tiles of `height` features from `at` up to `stop`. As `height` is a constant
 * in each copy of the statement, the tile's sums stay in registers. */
#define TILES_OF(constant, at, stop, statement)                                                    \
    for (const int height = constant; at + height <= stop; at += height) {                         \
        statement;                                                                                 \
    }
#define FOR_TILES(at, start, stop, statement)                                                      \
    do {                                                                                           \
        ptrdiff_t at = start;                                                                      \
        TILES_OF(TILE, at, stop, statement)                                                        \
        TILES_OF(4, at, stop, statement)                                                           \
        TILES_OF(2, at, stop, statement)                                                           \
        TILES_OF(1, at, stop, statement)                                                           \
    } while (0)

/* sums[i] += a[i * a_down + k * a_along] * b[k], for a panel b and each k below `depth` in turn. */
INLINE void
accumulate(int height, int vectors, Vector sums[TILE][VECTORS], const float *a, ptrdiff_t a_down,
           ptrdiff_t a_along, const float *b, ptrdiff_t depth)
{
    _Pragma("GCC unroll 2") for (ptrdiff_t k = 0; k < depth; k++) {
        UNROLLED for (int i = 0; i < height; i++) {
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[i][v] += a[i * a_down + k * a_along] * ((const Vector *)(b + k * WIDTH))[v];
            }
        }
    }
}

INLINE void
fill(int height, int vectors, Vector sums[TILE][VECTORS], const float *values)
{
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            sums[i][v] = (Vector){0} + (values ? values[i] : 0);
        }
    }
}

/* to[j, i] = from[i, j], for i below `rows` and j below `columns`. */
TARGET static void
transpose(const float *from, ptrdiff_t from_down, float *to, ptrdiff_t to_down, ptrdiff_t rows,
          ptrdiff_t columns)
{
    ptrdiff_t whole_rows = rows & ~3, whole_columns = columns & ~3;
    for (ptrdiff_t i = 0; i < whole_rows; i += 4) {
        for (ptrdiff_t j = 0; j < whole_columns; j += 4) {
            Four in[4], pairs[4];
            UNROLLED for (int k = 0; k < 4; k++) {
                in[k] = *(const Four *)(from + (i + k) * from_down + j);
            }
            UNROLLED for (int k = 0; k < 4; k += 2) {
                pairs[k] = (Four){in[k][0], in[k + 1][0], in[k][1], in[k + 1][1]};
                pairs[k + 1] = (Four){in[k][2], in[k + 1][2], in[k][3], in[k + 1][3]};
            }
            UNROLLED for (int k = 0; k < 2; k++) {
                Four upper = pairs[k], lower = pairs[k + 2];
                float *out = to + (j + 2 * k) * to_down + i;
                *(Four *)out = (Four){upper[0], upper[1], lower[0], lower[1]};
                *(Four *)(out + to_down) = (Four){upper[2], upper[3], lower[2], lower[3]};
            }
        }
    }
    for (ptrdiff_t i = 0; i < rows; i++) {
        for (ptrdiff_t j = i < whole_rows ? whole_columns : 0; j < columns; j++) {
            to[j * to_down + i] = from[i * from_down + j];
        }
    }
}

/* Makes a panel [features, width] of `from` [rows, features], with zeros in the unused lanes. */
INLINE void
load_panel(const float *from, ptrdiff_t rows, ptrdiff_t features, float *panel)
{
    if (rows < WIDTH) {
        memset(panel, 0, features * WIDTH * sizeof(float));
    }
    transpose(from, features, panel, WIDTH, rows, features);
}

INLINE float *
deltas_of(const Layer *layer, ptrdiff_t first)
{
    return layer->deltas + first * (layer->outputs + 1);
}

/* out[o] = biases[o] + sum over i of weights[o, i] * in[i], for a tile of outputs from `o` on. */
INLINE void
forward_tile(int height, const Layer *layer, ptrdiff_t o, const float *in, float *out)
{
    Vector sums[TILE][VECTORS];
    fill(height, VECTORS, sums, layer->biases + o);
    const float *weights = layer->weights + o * layer->inputs;
    accumulate(height, VECTORS, sums, weights, layer->inputs, 1, in, layer->inputs);
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            ((Vector *)out)[(o + i) * VECTORS + v] = sums[i][v];
        }
    }
}

TARGET static void
forward(const Layer *layers, ptrdiff_t depth, ptrdiff_t first, ptrdiff_t rows, const float *inputs,
        float *outputs, float *scratch, ptrdiff_t widest)
{
    float *in = scratch, *out = scratch + widest * WIDTH;
    load_panel(inputs + first * layers->inputs, rows, layers->inputs, in);
    for (const Layer *layer = layers; layer < layers + depth; layer++) {
        int keeps_inputs = layer->weight_gradients && !layer->shares_inputs;
        for (ptrdiff_t i = 0; keeps_inputs && i < layer->inputs; i += WIDTH) {
            float *kept = layer->kept_inputs + i * layer->capacity + first * WIDTH;
            transpose(in + i * WIDTH, WIDTH, kept, WIDTH, LEAST(WIDTH, layer->inputs - i), rows);
        }
        FOR_TILES(o, 0, layer->outputs, forward_tile(height, layer, o, in, out));
        activate(layer, out, deltas_of(layer, first), layer->outputs * WIDTH);
        float *spare = in;
        in = out;
        out = spare;
    }
    ptrdiff_t features = layers[depth - 1].outputs;
    transpose(in, WIDTH, outputs + first * features, features, features, rows);
}

/* below[i] *= sum over o of weights[o, i] * above[o], for a tile of inputs from `at` on. */
INLINE void
backward_tile(int height, const Layer *layer, ptrdiff_t at, const float *above, float *below)
{
    Vector sums[TILE][VECTORS];
    fill(height, VECTORS, sums, NULL);
    accumulate(height, VECTORS, sums, layer->weights + at, 1, layer->inputs, above, layer->outputs);
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            ((Vector *)below)[(at + i) * VECTORS + v] *= sums[i][v];
        }
    }
}

/* out[r, i] = sum over o of weights[o, at + i] * above[o, r], for a tile of inputs from `at` on. */
INLINE void
input_tile(int height, const Layer *layer, ptrdiff_t at, const float *above, ptrdiff_t rows,
           float *out, ptrdiff_t out_down)
{
    Vector sums[TILE][VECTORS], panel[TILE][VECTORS];
    fill(height, VECTORS, sums, NULL);
    accumulate(height, VECTORS, sums, layer->weights + at, 1, layer->inputs, above, layer->outputs);
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            panel[i][v] = sums[i][v];
        }
    }
    transpose((const float *)panel, WIDTH, out, out_down, height, rows);
}

TARGET static void
backward(const Layer *layers, ptrdiff_t depth, ptrdiff_t first, ptrdiff_t rows,
         const float *gradients, float *of_inputs, ptrdiff_t last_inputs)
{
    const Layer *layer = layers + depth - 1;
    float *last = deltas_of(layer, first);
    gradients += first * layer->outputs;
    if (layer->activation == IDENTITY) {
        load_panel(gradients, rows, layer->outputs, last);
    } else {
        for (ptrdiff_t o = 0; o < layer->outputs; o++) {
            for (ptrdiff_t r = 0; r < rows; r++) {
                last[o * WIDTH + r] *= gradients[r * layer->outputs + o];
            }
        }
    }
    for (; layer > layers; layer--) {
        float *above = deltas_of(layer, first), *below = deltas_of(layer - 1, first);
        FOR_TILES(i, 0, layer->inputs, backward_tile(height, layer, i, above, below));
    }
    FOR_TILES(i, 0, last_inputs,
              input_tile(height, layer, layer->inputs - last_inputs + i, deltas_of(layer, first),
                         rows, of_inputs + first * last_inputs + i, last_inputs));
}

/* weight_gradients[o, i] = sum over rows of deltas[o] * inputs[i], for a tile from `o` and `at`. */
INLINE void
gradient_tile(int height, int vectors, const Layer *layer, ptrdiff_t o, ptrdiff_t at, ptrdiff_t rows)
{
    Vector sums[TILE][VECTORS];
    fill(height, vectors, sums, NULL);
    const float *kept = layer->kept_inputs + at * layer->capacity;
    for (ptrdiff_t first = 0; first < rows; first += WIDTH) {
        accumulate(height, vectors, sums, deltas_of(layer, first) + o * WIDTH, WIDTH, 1,
                   kept + first * WIDTH, LEAST(WIDTH, rows - first));
    }
    ptrdiff_t left = layer->inputs - at;
    UNROLLED for (int i = 0; i < height; i++) {
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *out = layer->weight_gradients + (o + i) * layer->inputs + at + v * LANES;
            if (left >= (v + 1) * LANES) {
                *(Vector *)out = sums[i][v];
            } else if (left > v * LANES) {
                Vector last = sums[i][v];
                memcpy(out, &last, (left - v * LANES) * sizeof(float));
            }
        }
    }
}

INLINE Four
folded(const Vector *vector)
{
    union { Vector whole; Four parts[LANES / 4]; } lanes = {*vector};
    UNROLLED for (int part = 1; part < LANES / 4; part++) {
        lanes.parts[0] += lanes.parts[part];
    }
    return lanes.parts[0];
}

INLINE float
sum_of_lanes(const Vector *vector)
{
    Four sums = folded(vector);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

TARGET static void
sum_gradients(const Layer *layer, ptrdiff_t start, ptrdiff_t stop, ptrdiff_t rows)
{
    for (ptrdiff_t i = 0; i < layer->inputs; i += WIDTH) {
        if (layer->inputs - i > LANES) {
            FOR_TILES(o, start, stop, gradient_tile(height, VECTORS, layer, o, i, rows));
        } else {
            FOR_TILES(o, start, stop, gradient_tile(height, 1, layer, o, i, rows));
        }
    }
    ptrdiff_t whole = rows - rows % WIDTH;
    for (ptrdiff_t o = start; o < stop; o++) {
        Vector sums = {0};
        for (ptrdiff_t first = 0; first < whole; first += WIDTH) {
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                sums += ((const Vector *)deltas_of(layer, first))[o * VECTORS + v];
            }
        }
        float sum = sum_of_lanes(&sums);
        for (ptrdiff_t lane = 0; lane < rows - whole; lane++) {
            sum += deltas_of(layer, whole)[o * WIDTH + lane];
        }
        layer->bias_gradients[o] = sum;
    }
}

/* out[r, o] = biases[o] + weights[o] . in[r], for `height` rows and the four outputs from `o` on. */
INLINE void
infer_tile(int height, const Layer *layer, ptrdiff_t o, const float *in, float *out)
{
    const float *weights[4];
    Four biases = {0};
    ptrdiff_t inputs = layer->inputs, whole = inputs - inputs % LANES;
    UNROLLED for (int i = 0; i < 4; i++) {
        ptrdiff_t at = LEAST(o + i, layer->outputs - 1); /* The last may be computed again. */
        weights[i] = layer->weights + at * inputs;
        biases[i] = layer->biases[at];
    }
    Vector sums[INFERRED_ROWS][4] = {{{0}}};
    for (ptrdiff_t k = 0; k < whole; k += LANES) {
        UNROLLED for (int i = 0; i < 4; i++) {
            UNROLLED for (int r = 0; r < height; r++) {
                sums[r][i] += *(const Vector *)(weights[i] + k) * *(const Vector *)(in + r * inputs + k);
            }
        }
    }
    UNROLLED for (int r = 0; r < height; r++) {
        Four a = folded(&sums[r][0]), b = folded(&sums[r][1]);
        Four c = folded(&sums[r][2]), d = folded(&sums[r][3]);
        Four ab = (Four){a[0], b[0], a[1], b[1]} + (Four){a[2], b[2], a[3], b[3]};
        Four cd = (Four){c[0], d[0], c[1], d[1]} + (Four){c[2], d[2], c[3], d[3]};
        Four total = (Four){ab[0], ab[1], cd[0], cd[1]} + (Four){ab[2], ab[3], cd[2], cd[3]} + biases;
        for (ptrdiff_t k = whole; k < inputs; k++) {
            Four column = {weights[0][k], weights[1][k], weights[2][k], weights[3][k]};
            total += column * in[r * inputs + k];
        }
        *(Four *)(out + r * padded(layer->outputs) + o) = total;
    }
}

TARGET static void
infer(const Layer *layers, ptrdiff_t depth, ptrdiff_t first, ptrdiff_t rows, const float *inputs,
      float *outputs, float *scratch, ptrdiff_t widest)
{
    float *results = scratch, *sums = scratch + widest * WIDTH;
    const float *in = inputs + first * layers->inputs;
    for (const Layer *layer = layers; layer < layers + depth; layer++, in = results) {
        ptrdiff_t down = padded(layer->outputs);
        for (ptrdiff_t o = 0; o < layer->outputs; o += 4) {
            ptrdiff_t r = 0;
#define INFER_TILE infer_tile(height, layer, o, in + r * layer->inputs, sums + r * down)
            TILES_OF(INFERRED_ROWS, r, rows, INFER_TILE)
            TILES_OF(1, r, rows, INFER_TILE)
        }
        /* Whole panels' widths, so that every value takes the same instructions. */
        ptrdiff_t count = (rows * down + WIDTH - 1) / WIDTH * WIDTH;
        memset(sums + rows * down, 0, (count - rows * down) * sizeof(float));
        activate(layer, sums, results, count);
        float *out = layer == layers + depth - 1 ? outputs + first * layer->outputs : results;
        for (ptrdiff_t r = 0; r < rows; r++) {
            memcpy(out + r * layer->outputs, sums + r * down, layer->outputs * sizeof(float));
        }
    }
}

TARGET static double
sum_squares(const float *values, ptrdiff_t count)
{
    Vector sums[4] = {{0}};
    ptrdiff_t i = 0;
    for (; i + 4 * LANES <= count; i += 4 * LANES) {
        UNROLLED for (int v = 0; v < 4; v++) {
            Vector some = ((const Vector *)(values + i))[v];
            sums[v] += some * some;
        }
    }
    sums[0] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double sum = sum_of_lanes(&sums[0]);
    for (; i < count; i++) {
        sum += values[i] * values[i];
    }
    return sum;
}

INLINE void
descend_each(int has_averages, const Slice *slice, Rates rates)
{
    float *restrict parameters = slice->parameters, *restrict gradients = slice->gradients;
    float *restrict averages = slice->averages, *restrict squares = slice->squares;
    float step_size = slice->step_size, root_correction = slice->root_correction;
    for (ptrdiff_t i = 0, count = slice->count; i < count; i++) {
        float direction = gradients[i] *= rates.scale;
        direction += rates.weight_decay != 0 ? rates.weight_decay * parameters[i] : 0;
        squares[i] = squares[i] * rates.square_decay + rates.square_rate * direction * direction;
        if (has_averages) {
            direction = averages[i] += rates.average_rate * (direction - averages[i]);
        }
        parameters[i] -=
            step_size * direction / (sqrtf(squares[i]) * root_correction + rates.epsilon);
    }
}

TARGET static void
descend(const Slice *slice, const Rates *rates)
{
    if (slice->averages) {
        descend_each(1, slice, *rates);
    } else {
        descend_each(0, slice, *rates);
    }
}

TARGET static void
blend(float *targets, const float *sources, ptrdiff_t count, float kept, float taken)
{
    for (ptrdiff_t i = 0; i < count; i++) {
        targets[i] = targets[i] * kept + taken * sources[i];
    }
}

const Dense DENSE = {
    NAME, WIDTH, infer, forward, backward, sum_gradients, sum_squares, descend, blend,
};
