// Whole Llama layers in one call. From Python, their small operations took as long as reading the weights.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "attention.h"
#include "linear.h"

// Both mirror stack_c.py.
struct layer {
    const struct matrix *qkv, *out, *gate_up, *down;
    const float *input_norm, *head_norms, *mlp_norm;  // the first two may be NULL
    float *keys, *values;
    float *tap;  // where to copy its input, or NULL
};

struct pass {
    struct attention attention;  // but for its keys and values
    const int64_t *positions;
    const float *frequencies, *beside;
    long beside_width;
    float rope_gain, eps;
};

static void normalise(const float *x, const float *weight, float *out, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long d = 0; d < width; d++) squares += x[d] * x[d];
    float factor = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (long d = 0; d < width; d++) out[d] = weight[d] * (x[d] * factor);
}

// A row of `out` is `out_width` long. With no weight, the rows are only copied.
void norm_rows(const float *x, const float *weight, float *out, long rows, long width, long out_width,
               long threads, float eps) {
#pragma omp parallel for num_threads(threads) if (rows > 16)
    for (long r = 0; r < rows; r++) {
        if (weight) normalise(x + r * width, weight, out + r * out_width, width, eps);
        else memcpy(out + r * out_width, x + r * width, width * sizeof(float));
    }
}

// `turns` holds a row's cosines, and then its sines. Queries are rotated where they lie.
static void rotate_and_store(const struct attention *p, const struct layer *layer, float *qkv, const float *turns,
                             float eps) {
    long rows = p->batch * p->new, width = p->key_width, half = width / 2, kv_width = p->kv_heads * width;
#pragma omp parallel for num_threads(p->threads) if (rows > 16)
    for (long r = 0; r < rows; r++) {
        const float *cos = turns + r * width, *sin = cos + half;
        float *row = qkv + r * layer->qkv->outputs, *keys = row + p->heads * width;
        for (long head = 0; head < p->heads + p->kv_heads; head++) {
            float *x = row + head * width;
            if (layer->head_norms) normalise(x, layer->head_norms + (head >= p->heads) * width, x, width, eps);
#pragma omp simd
            for (long e = 0; e < half; e++) {
                float first = x[e], second = x[e + half];
                x[e] = first * cos[e] - second * sin[e], x[e + half] = second * cos[e] + first * sin[e];
            }
        }
        long request = r / p->new, entry = p->contexts[request] + p->speculative - p->new + r % p->new;
        long slot = p->page_table[request * p->table_width + entry / p->page_size] * p->page_size + entry % p->page_size;
        memcpy(layer->keys + slot * kv_width, keys, kv_width * sizeof(float));
        memcpy(layer->values + slot * kv_width, keys + kv_width, kv_width * sizeof(float));
    }
}

// `width` is a multiple of LANES.
static void gated(const float *gate_up, float *out, long rows, long width, long threads) {
#pragma omp parallel for num_threads(threads) if (rows > 2)
    for (long r = 0; r < rows; r++) {
        const floats *gates = (const floats *)(gate_up + 2 * r * width), *ups = gates + width / LANES;
        for (long i = 0; i < width / LANES; i++) {
            // The sigmoid from exp(-|gate|), which cannot overflow.
            floats gate = gates[i], small = power_of_two(maximum(gate, -gate) * -1.44269504f);
            floats above = maximum(small, (floats)((words)(gate > 0) & 0x3F800000));
            ((floats *)(out + r * width))[i] = gate * above / (1 + small) * ups[i];
        }
    }
}

// Updates `states` in place. Returns 0 if there is no memory to work in.
long run_layers(const struct pass *p, const struct layer *layers, float *states, long count) {
    struct attention attention = p->attention;
    long rows = attention.batch * attention.new, width = attention.key_width, threads = attention.threads;
    long hidden = layers->out->outputs, ok = 1;
    long joined = p->beside_width + hidden, inner = layers->down->inputs, qkv_width = layers->qkv->outputs;
    long widest = joined + qkv_width + 2 * inner;
    // Every product reads `x`; those that do not end in `states` write `y`.
    float *x = aligned_alloc(64, CEIL(rows * (2 * widest + width), 16) * 64);
    if (!x) return 0;
    float *y = x + rows * widest, *turns = y + rows * widest;
    for (long r = 0; r < rows; r++) {
        for (long e = 0; e < width / 2; e++) {
            float angle = p->positions[r] * p->frequencies[e];
            turns[r * width + e] = cosf(angle) * p->rope_gain;
            turns[r * width + width / 2 + e] = sinf(angle) * p->rope_gain;
        }
    }
    for (const struct layer *layer = layers; ok && layer < layers + count; layer++) {
        if (layer->tap) memcpy(layer->tap, states, rows * hidden * sizeof(float));
        if (p->beside) norm_rows(p->beside, NULL, x, rows, p->beside_width, joined, threads, 0);
        norm_rows(states, layer->input_norm, x + p->beside_width, rows, hidden, joined, threads, p->eps);
        ok &= linear(layer->qkv, x, y, rows, 0, threads);
        rotate_and_store(&attention, layer, y, turns, p->eps);
        attention.keys = layer->keys, attention.values = layer->values;
        ok &= attend(&attention, y, x);
        ok &= linear(layer->out, x, states, rows, 1, threads);

        norm_rows(states, layer->mlp_norm, x, rows, hidden, hidden, threads, p->eps);
        ok &= linear(layer->gate_up, x, y, rows, 0, threads);
        gated(y, x, rows, inner, threads);
        ok &= linear(layer->down, x, states, rows, 1, threads);
    }
    free(x);
    return ok;
}
