// Runs whole Llama layers in one call. From Python, their small operations would take as long as reading the weights.
#include "llama_layers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fp8.h"
#include "tree_ops.h"

// A job with fewer floats than this is done sooner than another thread can be told of it.
enum { FLOATS_WORTH_A_JOB = 8192 };

// Holds what the elementwise steps of a layer work on. Each of them is a job with one task for each row.
struct rows {
    const struct layer_stack *stack;
    const struct pass *pass;
    const struct layer *layer;
    const int64_t *slots;
    const float *beside;
    float *states;
    float *x, *y;  // Every product reads `x`, and those that are not added to `states` write `y`.
    float *turns;  // [rows, E]: a row's RoPE cosines, and then its sines
    long count, hidden, beside_width;
};

void normalise(const float *x, const float *weight, float *out, long width, float eps) {
    if (!weight) {
        memmove(out, x, width * sizeof(float));
        return;
    }
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long d = 0; d < width; d++) squares += x[d] * x[d];
    float factor = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (long d = 0; d < width; d++) out[d] = weight[d] * (x[d] * factor);
}

static void find_turns(const void *job, long row) {
    const struct rows *r = job;
    long half = r->stack->head_width / 2;
    float *turns = r->turns + 2 * half * row;
    for (long e = 0; e < half; e++) {
        float angle = r->pass->positions[row] * r->stack->frequencies[e];
        turns[e] = cosf(angle) * r->stack->rope_gain;
        turns[half + e] = sinf(angle) * r->stack->rope_gain;
    }
}

static void attention_input(const void *job, long row) {
    const struct rows *r = job;
    float *out = r->x + row * (r->beside_width + r->hidden);
    if (r->beside_width) memcpy(out, r->beside + row * r->beside_width, r->beside_width * sizeof(float));
    normalise(r->states + row * r->hidden, r->layer->input_norm, out + r->beside_width, r->hidden, r->stack->eps);
}

static void mlp_input(const void *job, long row) {
    const struct rows *r = job;
    normalise(r->states + row * r->hidden, r->layer->mlp_norm, r->x + row * r->hidden, r->hidden, r->stack->eps);
}

static void store(const struct layer_stack *stack, const float *x, char *cache, long slot) {
    long width = stack->kv_heads * stack->head_width;
    if (stack->cache_dtype == CACHE_FP8) round_to_fp8(x, (uint8_t *)cache + slot * width, width);
    else if (stack->cache_dtype == CACHE_BFLOAT16) round_to_bfloat16(x, (uint16_t *)cache + slot * width, width);
    else memcpy((float *)cache + slot * width, x, width * sizeof(float));
}

// Rotates a row's queries and keys where they lie, and writes its keys and values to the cache.
static void rope_and_cache(const void *job, long row) {
    const struct rows *r = job;
    const struct layer_stack *stack = r->stack;
    long width = stack->head_width, half = width / 2;
    const float *cos = r->turns + row * width, *sin = cos + half;
    float *queries = r->y + row * r->layer->qkv->outputs;
    for (long head = 0; head < stack->heads + stack->kv_heads; head++) {
        float *x = queries + head * width;
        if (r->layer->head_norms) normalise(x, r->layer->head_norms + (head >= stack->heads) * width, x, width, stack->eps);
#pragma omp simd
        for (long e = 0; e < half; e++) {
            float first = x[e], second = x[e + half];
            x[e] = first * cos[e] - second * sin[e];
            x[e + half] = second * cos[e] + first * sin[e];
        }
    }
    const float *keys = queries + stack->heads * width;
    store(stack, keys, r->layer->keys, r->slots[row]);
    store(stack, keys + stack->kv_heads * width, r->layer->values, r->slots[row]);
}

// The MLP's width is a multiple of LANES.
static void silu_and_mul(const void *job, long row) {
    const struct rows *r = job;
    long vectors = r->layer->down->inputs / LANES;
    const floats *gates = (const floats *)r->y + 2 * row * vectors, *ups = gates + vectors;
    floats *out = (floats *)r->x + row * vectors;
    for (long i = 0; i < vectors; i++) out[i] = silu(gates[i]) * ups[i];
}

static void for_each_row(struct team *team, task_function *function, const struct rows *rows, long width) {
    if (rows->count * width >= FLOATS_WORTH_A_JOB) parallel_for(team, rows->count, function, rows);
    else for (long row = 0; row < rows->count; row++) function(rows, row);
}

static struct attention attention_of(const struct layer_stack *stack, const struct pass *pass, const struct layer *layer) {
    return (struct attention){
        .pass = *pass, .keys = layer->keys, .values = layer->values,
        .token_stride = layer->qkv->outputs, .head_stride = stack->head_width,
        .heads = stack->heads, .page_size = stack->page_size, .kv_heads = stack->kv_heads,
        .key_width = stack->head_width, .value_width = stack->head_width,
        .cache_dtype = stack->cache_dtype, .scale = stack->scale,
    };
}

// A layer has two blocks, attention and the MLP, and each adds its output to the hidden states.
struct blocks {
    long start, end;
    float *update;  // If it is not NULL, the last block's output goes here instead, to be summed with other ranks'.
};

// Where `taps` and `taps[i]` are not NULL, the input of layer i is copied there.
static long apply_blocks(struct team *team, const struct layer_stack *stack, const struct pass *pass, float *states,
                         const float *beside, float *const *taps, struct blocks blocks) {
    const struct layer *first = stack->layers;
    struct rows rows = {.stack = stack, .pass = pass, .beside = beside, .states = states};
    rows.count = pass->rows;
    rows.hidden = first->out->outputs;
    rows.beside_width = first->qkv->inputs - rows.hidden;
    long x_width = CEIL(MAX(first->qkv->inputs, MAX(first->out->inputs, first->down->inputs)), 16) * 16;
    long y_width = MAX(first->qkv->outputs, first->gate_up->outputs);
    long float_bytes = CEIL(rows.count * (x_width + y_width + stack->head_width), 16) * CACHE_LINE;
    rows.x = aligned_alloc(CACHE_LINE, float_bytes + CEIL(2 * rows.count * sizeof(int64_t), CACHE_LINE) * CACHE_LINE);
    if (!rows.x) return 0;
    rows.y = rows.x + rows.count * x_width;
    rows.turns = rows.y + rows.count * y_width;
    int64_t *owners = (int64_t *)((char *)rows.x + float_bytes), *slots = owners + rows.count;
    locate_rows(pass->page_table, pass->context_lens, pass->query_starts, owners, slots, pass->batch, pass->table_width,
                stack->page_size, pass->earlier_nodes, rows.count);
    rows.slots = slots;
    long has_attention = blocks.start % 2 == 0 || blocks.end - blocks.start > 1;
    if (has_attention) for_each_row(team, find_turns, &rows, 8 * stack->head_width);

    long ok = 1;
    for (long block = blocks.start; ok && block < blocks.end; block++) {
        long index = block / 2;
        const struct layer *layer = rows.layer = &stack->layers[index];
        long adds = !blocks.update || block + 1 < blocks.end;
        float *output = adds ? states : blocks.update;
        if (block % 2 == 0) {
            if (taps && taps[index]) memcpy(taps[index], states, rows.count * rows.hidden * sizeof(float));
            for_each_row(team, attention_input, &rows, rows.hidden);
            ok &= multiply(team, layer->qkv, rows.x, rows.y, rows.count, 0);
            for_each_row(team, rope_and_cache, &rows, layer->qkv->outputs);
            struct attention attention = attention_of(stack, pass, layer);
            ok &= attend(team, &attention, rows.y, rows.x);
            ok &= multiply(team, layer->out, rows.x, output, rows.count, adds);
        } else {
            for_each_row(team, mlp_input, &rows, rows.hidden);
            ok &= multiply(team, layer->gate_up, rows.x, rows.y, rows.count, 0);
            for_each_row(team, silu_and_mul, &rows, layer->gate_up->outputs);
            ok &= multiply(team, layer->down, rows.x, output, rows.count, adds);
        }
    }
    free(rows.x);
    return ok;
}

long apply_layers(struct team *team, const struct layer_stack *stack, const struct pass *pass, float *states,
                  const float *beside) {
    return apply_blocks(team, stack, pass, states, beside, NULL, (struct blocks){0, 2 * stack->count, NULL});
}

// ---- The entry points for Python

struct call {
    const struct layer_stack *stack;
    const struct pass *pass;
    float *states;
    const float *beside;
    float *const *taps;
    struct blocks blocks;
};

static long apply_call(struct team *team, const void *arguments) {
    const struct call *call = arguments;
    return apply_blocks(team, call->stack, call->pass, call->states, call->beside, call->taps, call->blocks);
}

long run_blocks(const struct layer_stack *stack, const struct pass *pass, float *states, const float *beside,
                float *const *taps, float *update, long start, long end, long threads) {
    return run_with_team(threads, apply_call, &(struct call){stack, pass, states, beside, taps, {start, end, update}});
}

void norm_rows(const float *x, const float *weight, float *out, long rows, long width, float eps) {
    for (long row = 0; row < rows; row++) normalise(x + row * width, weight, out + row * width, width, eps);
}
