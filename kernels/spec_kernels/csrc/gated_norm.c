// The gated RMS norm that follows a scan. The width of a group is a multiple of LANES.
#include <math.h>

#include "recurrent.h"

void gated_rms_norm(const floats *x, const float *gates, const floats *weight, floats *out, long rows, long gate_stride,
                    long groups, long width, long gates_first, float eps) {
    long vectors = width / LANES;
    for (long row = 0; row < rows; row++) {
        for (long group = 0; group < groups; group++, x += vectors, out += vectors) {
            const floats *gate = (const floats *)(gates + row * gate_stride) + group * vectors;
            floats squares = {0};
            for (long i = 0; i < vectors; i++) {
                out[i] = x[i] * silu(gate[i]);
                floats measured = gates_first ? out[i] : x[i];
                squares += measured * measured;
            }
            float factor = 1 / sqrtf(sum_of_lanes(squares) / width + eps);
            for (long i = 0; i < vectors; i++) out[i] *= factor * weight[group * vectors + i];
        }
    }
}
