// Runs whole Llama layers over a paged KV cache.
#pragma once
#include "attention.h"
#include "linear.h"

// These two mirror llama_layers_c.py.
struct layer {
    const struct matrix *qkv, *out, *gate_up, *down;
    const float *input_norm, *head_norms, *mlp_norm;  // The first two may be NULL.
    char *keys, *values;
};

struct layer_stack {
    const struct layer *layers;
    const float *frequencies;  // [E / 2]
    long count, heads, page_size, kv_heads, head_width, cache_dtype;
    float scale, rope_gain, eps;
};

// Updates `states` [rows, D] in place. Attention reads `beside` [rows, any] before the normed states, if it is not NULL.
// Returns 0 if there is no memory to work in.
long apply_layers(struct team *team, const struct layer_stack *stack, const struct pass *pass, float *states,
                  const float *beside);

// Writes the RMS norm of `x`, or with no weight a copy of it. `out` may be `x`.
void normalise(const float *x, const float *weight, float *out, long width, float eps);
