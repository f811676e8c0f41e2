/* The activations, with no call of libm and no branch, so that the compiler vectorises their loops.
 * Each passes a NaN on, as torch's do. */

/* Returns e^x - 1, to about one unit in the last place, for x within 87 of zero. */
INLINE float
exp_minus_one(float x)
{
    const float rounder = 12582912.0f; /* 1.5 * 2^23. A sum with it has no fraction. */
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
    x = x > 87.0f ? 87.0f : x;
    x = x < -87.0f ? -87.0f : x;

    /* e^x = 2^n * e^r, for a whole n and an r of at most ln(2) / 2. */
    union { float number; uint32_t bits; } power = {x * 1.44269504f + rounder};
    float n = power.number - rounder;
    float r = x - n * ln2_high - n * ln2_low;
    power.bits = (power.bits + 127) << 23;

    float series = 1.0f / 720 + r * (1.0f / 5040);
    series = 1.0f / 2 + r * (1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * series)));
    return power.number * (r + r * r * series) + (power.number - 1);
}

/* Returns an activation at x, and gives its derivative there. */
INLINE float
activation_at(int activation, float parameter, float x, float *slope)
{
    float e, y;
    switch (activation) {
    case TANH:
        e = exp_minus_one(2 * x);
        y = e / (e + 2);
        *slope = 1 - y * y;
        return y;
    case RELU:
        *slope = x > 0 ? 1.0f : 0.0f;
        return x < 0 ? 0 : x;
    case LEAKY_RELU:
        *slope = x > 0 ? 1 : parameter;
        return x * *slope;
    case ELU:
        e = parameter * exp_minus_one(x);
        *slope = x > 0 ? 1 : e + parameter;
        return x > 0 ? x : e;
    case SIGMOID:
    case SILU:
        y = 1 / (2 + exp_minus_one(-x));
        y = x < -87.0f ? 0 : y;
        *slope = activation == SIGMOID ? y * (1 - y) : y * (1 + x * (1 - y));
        return activation == SIGMOID ? y : x * y;
    default:
        *slope = 1;
        return x;
    }
}

INLINE void
activate_each(int activation, float parameter, float *restrict values, float *restrict slopes,
              ptrdiff_t count)
{
    for (ptrdiff_t i = 0; i < count; i++) {
        values[i] = activation_at(activation, parameter, values[i], &slopes[i]);
    }
}

/* Applies a layer's activation to `values` in place, and writes its derivatives to `slopes`. */
TARGET static void
activate(const Layer *layer, float *values, float *slopes, ptrdiff_t count)
{
#define CASE(it)                                                                                   \
    case it:                                                                                       \
        activate_each(it, layer->parameter, values, slopes, count);                                \
        break;
    switch (layer->activation) {
        CASE(IDENTITY) CASE(TANH) CASE(RELU) CASE(LEAKY_RELU) CASE(ELU) CASE(SIGMOID) CASE(SILU)
    }
#undef CASE
}
