#include "vector.h"

// A frozen weight, as `Panels` in linear.py lays it out.
enum storage { FLOAT32, BFLOAT16, INT8, AMX_BFLOAT16 };

struct matrix {
    const char *panels;
    const float *scales, *bias;  // one for each output, padded to whole panels; either may be NULL
    long inputs, outputs, storage;
};

// With `add`, the product is added to what `out` holds. Both return 0 if there is no memory to work in.
long linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads);
long amx_linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads);

// Writes one row's sums for the panel that begins at output `first`.
INLINE void finish(const struct matrix *weight, long first, floats *sums, float *out, long add) {
    long columns = MIN(weight->outputs - first, 2 * LANES);
    for (int half = 0; half < 2; half++) {
        if (weight->scales) sums[half] *= ((const floats *)(weight->scales + first))[half];
        if (weight->bias) sums[half] += ((const floats *)(weight->bias + first))[half];
        if (columns < 2 * LANES) continue;
        if (add) sums[half] += ((floats *)out)[half];
        ((floats *)out)[half] = sums[half];
    }
    for (long c = 0; c < columns % (2 * LANES); c++) out[c] = (add ? out[c] : 0) + ((float *)sums)[c];
}
