// What the kernels of recurrent layers share. The names are those of inference/recurrent/metadata.py.
#pragma once
#include "vector.h"

enum { NO_PARENT = -1, NO_SLOT = -1 };

// This mirrors `AcceptedPaths`.
struct paths {
    const int64_t *rows, *starts, *lengths, *sources, *destinations;
    long count;
};

// The sigmoid is computed from exp(-|x|), which cannot overflow.
INLINE floats silu(floats x) {
    floats small = power_of_two(maximum(x, -x) * -1.44269504f);
    floats one_if_positive = (floats)((words)(x > 0) & 0x3F800000);
    return x * maximum(small, one_if_positive) / (1 + small);
}
