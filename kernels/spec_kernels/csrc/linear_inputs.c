// Converts a product's inputs, a group at a time, to the form that its weights are multiplied with.
#include "linear.h"

enum { VECTORS = GROUP / LANES };

// Multiplies a group by the Hadamard matrix of its size, as `quantise` in packed_matrix.py has done to the weights.
// This spreads an outlier over its whole group, so that the other values do not lose their precision to it.
INLINE void rotate(floats *x) {
    UNROLLED for (int round = 1; round < GROUP; round *= 2) {
        floats next[VECTORS];
        UNROLLED for (int v = 0; v < VECTORS / 2; v++) {
            floats sum = x[v] + x[v + VECTORS / 2];
            floats difference = x[v] - x[v + VECTORS / 2];
            next[2 * v] = interleave(sum, difference, 0);
            next[2 * v + 1] = interleave(sum, difference, 1);
        }
        UNROLLED for (int v = 0; v < VECTORS; v++) x[v] = next[v];
    }
}

// A value that is not finite spreads over its group in the rotation, and so reaches the product through the scale.
void quantise_group(const float *x, struct quantised_group *out) {
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1), may_alias));
    floats values[VECTORS];
    UNROLLED for (int v = 0; v < VECTORS; v++) values[v] = ((const floats *)x)[v];
    rotate(values);

    floats largest = (floats){0} + 1e-30f;
    UNROLLED for (int v = 0; v < VECTORS; v++) largest = maximum(largest, (floats)((words)values[v] & 0x7FFFFFFF));
    largest = largest_lane(largest);
    floats factor = 127 / largest;
    floats total = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        floats rounded = nearest_integer(values[v] * factor);
        total += rounded;
        ((bytes *)out->values)[v] = __builtin_convertvector(__builtin_convertvector(rounded, integers), bytes);
    }
#ifdef WIDENS_BYTES
    for (int pair = 0; pair < GROUP / 2; pair++) {
        out->even_values[pair] = out->values[2 * pair];
        out->odd_values[pair] = out->values[2 * pair + 1];
    }
#endif
    float sum = sum_of_lanes(total);
    out->scale = sum == sum ? largest[0] / 127 : sum;
    out->offset = sum == sum ? -128 * (int32_t)sum : 0;
}

// Rounds to the nearest bfloat16, and a tie to the even one.
void round_to_bfloat16(const float *x, uint16_t *out, long count) {
    for (long v = 0; v < count / LANES; v++) {
        floats values = ((const floats *)x)[v];
        words bits = (words)values;
        words rounded = (bits + 0x7FFF + (bits >> 16 & 1)) | (words)(values != values);
        ((halves *)out)[v] = __builtin_convertvector(rounded >> 16, halves);
    }
}
