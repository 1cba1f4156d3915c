// What the kernels of recurrent layers share. The names are those of inference/recurrent/metadata.py.
#pragma once
#include "vector.h"

enum { NO_PARENT = -1, NO_SLOT = -1 };

// This mirrors `AcceptedPaths`.
struct paths {
    const int64_t *rows, *starts, *lengths, *sources, *destinations;
    long count;
};
