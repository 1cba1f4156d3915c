// Tree attention in fp32 that reads pages where they lie, which torch can only do by copying them.
//
// A tile of keys is transposed once for all the query rows that share its KV head. Scores and values
// are then the same small matrix product, which wastes no lane on a step of a single token.
#include "attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "vector.h"

enum {
    ROWS = 6, VECTORS = LANES / 4,  // the sums of a product, which fill three quarters of the registers
    TILE = VECTORS * LANES,  // entries
    TASK_ROWS = 8 * ROWS,
};
static const float HIDDEN = -1e30f;

// The softmax of one query row so far.
struct row {
    floats total;
    float top, *mixed;
    const float *query;
    long token;
};

INLINE void transpose(const float *const *keys, long first_dim, floats (*out)[VECTORS], int column) {
    floats now[LANES], next[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) now[i] = *(const floats *)(keys[i] + first_dim);
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        UNROLLED for (int i = 0; i < LANES; i++) next[i] = interleave(now[i / 2], now[i / 2 + LANES / 2], i % 2);
        UNROLLED for (int i = 0; i < LANES; i++) now[i] = next[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) out[first_dim + i][column] = now[i];
}

// out[r][first...] += a[r] @ b[...][first...]. `rows` and `vectors` are constants after inlining.
INLINE void multiply(int rows, int vectors, const float *const *a, const float *const *b, long depth,
                     float *const *out, long first) {
    floats sums[ROWS][VECTORS];
#define EACH UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
    EACH sums[r][v] = ((floats *)(out[r] + first))[v];
    for (long k = 0; k < depth; k++) EACH sums[r][v] += a[r][k] * ((const floats *)(b[k] + first))[v];
    EACH ((floats *)(out[r] + first))[v] = sums[r][v];
}

#define CASE(n) case n: \
    for (; first + TILE <= width; first += TILE) multiply(n, VECTORS, a, b, depth, out, first); \
    for (; first < width; first += LANES) multiply(n, 1, a, b, depth, out, first); \
    break

static void add_product(long rows, const float *const *a, const float *const *b, long depth, float *const *out,
                        long width) {
    long first = 0;
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
}

// Turns a tile's scores into weights. They are measured from a score that is raised only when it is left far behind.
INLINE void weigh(struct row *row, floats *scores, float scale, long value_width) {
    floats tops = scores[0];
    UNROLLED for (int v = 1; v < VECTORS; v++) tops = maximum(tops, scores[v]);
    if (any((words)((tops - row->top) * scale > 4))) {
        UNROLLED for (int round = 1; round < LANES; round *= 2)
            tops = maximum(interleave(tops, tops, 0), interleave(tops, tops, 1));
        floats decay = power_of_two((row->top - tops) * scale);
        row->top = tops[0], row->total *= decay;
        for (long e = 0; e < value_width; e += LANES) *(floats *)(row->mixed + e) *= decay;
    }
    floats total = row->total, top = (floats){0} + row->top;
    UNROLLED for (int v = 0; v < VECTORS; v++) total += scores[v] = power_of_two((scores[v] - top) * scale);
    row->total = total;
}

// Hides the entries of a tile that a token does not see. `first` counts from the end of the context.
INLINE void mask(const struct attention *p, long request, long token, long first, float *scores) {
    long end = (p->ancestors ? p->speculative : token + 1) - first;
    for (long i = first < 0 ? -first : 0; p->ancestors && i < MIN(end, TILE); i++) {
        if (!p->ancestors[(request * p->new + token) * p->speculative + first + i]) scores[i] = 2 * HIDDEN;
    }
    if (end >= TILE) return;
#pragma omp simd
    for (int i = 0; i < TILE; i++) scores[i] = i < (int)end ? scores[i] : 2 * HIDDEN;
}

INLINE void prefetch(const float *x, long width) {
    for (long e = 0; e < width; e += 16) __builtin_prefetch(x + e, 0, 2);
}

INLINE int is_finite(const float *x, long width) {
    floats zeros = {0};
    for (long e = 0; e < width; e += LANES) zeros += *(const floats *)(x + e) * 0.0f;
    return !any((words)(zeros != zeros));
}

// Of the entries from `start` to `end`.
static void attend_rows(const struct attention *p, long request, long kv_head, struct row *rows, long count,
                        long start, long end) {
    long key_width = p->key_width, value_width = p->value_width, context = p->contexts[request];
    long page = request * p->table_width + start / p->page_size, offset = start % p->page_size;
    floats transposed[key_width][VECTORS];
    const float *dims[key_width], *keys[2][TILE], *values[2][TILE];
    for (long e = 0; e < key_width; e++) dims[e] = (const float *)transposed[e];
    float nan_key[key_width], zero_value[value_width];
    for (long e = 0; e < key_width; e++) nan_key[e] = NAN;
    memset(zero_value, 0, sizeof zero_value);

    // Each turn fetches the next tile, and works on the one before.
    for (long first = start - TILE, now = 0; first < end; first += TILE, now ^= 1) {
        for (long i = 0; i < TILE && first + TILE < end; i++) {  // past the end, the last entry again
            long slot = (p->page_table[page] * p->page_size + offset) * p->kv_heads + kv_head;
            prefetch(keys[!now][i] = p->keys + slot * key_width, key_width);
            prefetch(values[!now][i] = p->values + slot * value_width, value_width);
            if (first + TILE + i + 1 < end && ++offset == p->page_size) page++, offset = 0;
        }
        if (first < start) continue;
        long entries = MIN(TILE, end - first);
        // A hidden entry has a weight of 0, and 0 * NaN is NaN. So a value that is not finite is replaced by zeros,
        // and its key by NaN, which the mask does remove. Every token sees the context, so that needs no check.
        for (long i = first < context ? context - first : 0; i < entries; i++) {
            if (!is_finite(values[now][i], value_width)) keys[now][i] = nan_key, values[now][i] = zero_value;
        }
        for (int v = 0; v < VECTORS; v++) {
            for (long e = 0; e < key_width; e += LANES) transpose(keys[now] + v * LANES, e, transposed, v);
        }
        for (struct row *block = rows; block < rows + count; block += ROWS) {
            long height = MIN(ROWS, rows + count - block);
            floats tile[ROWS][VECTORS];
            UNROLLED for (int r = 0; r < ROWS; r++) UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = (floats){0};
            const float *queries[ROWS];
            float *scores[ROWS], *mixed[ROWS];
            for (long r = 0; r < height; r++) queries[r] = block[r].query, scores[r] = (float *)tile[r];
            add_product(height, queries, dims, key_width, scores, TILE);
            for (long r = 0; r < height; r++) {
                mask(p, request, block[r].token, first - context, scores[r]);
                weigh(block + r, tile[r], p->scale * 1.44269504f, value_width);
                mixed[r] = block[r].mixed;
            }
            add_product(height, (const float *const *)scores, values[now], entries, mixed, value_width);
        }
    }
}

// A part is a row's mixed values, and then its `top` and the sum of its weights.
INLINE void merge(const float *parts, long splits, long width, float scale, float *out) {
    float top = HIDDEN, total = 0, weights[splits];
    for (long s = 0; s < splits; s++) top = fmaxf(top, parts[s * (width + LANES) + width]);
    for (long s = 0; s < splits; s++) {
        const float *ends = parts + s * (width + LANES) + width;
        total += ends[1] * (weights[s] = ends[0] == top ? 1 : expf((ends[0] - top) * scale));
    }
    for (long e = 0; e < width; e += LANES) {
        floats sum = {0};
        for (long s = 0; s < splits; s++) sum += weights[s] * *(const floats *)(parts + s * (width + LANES) + e);
        *(floats *)(out + e) = sum / total;
    }
}

long attend(const struct attention *p, const float *queries, float *out) {
    long group = p->heads / p->kv_heads, blocks = CEIL(p->new * group, TASK_ROWS), stride = p->value_width + LANES;
    long tasks = p->batch * p->kv_heads * blocks, all_rows = p->batch * p->new * p->heads;
    // A few tasks would not keep the threads evenly busy, so each context is shared out too.
    long splits = tasks % p->threads == 0 || tasks >= 4 * p->threads ? 1 : MIN(p->threads, 8);
    float *parts = aligned_alloc(4 * LANES, all_rows * splits * stride * sizeof(float));
    if (!parts) return 0;
#pragma omp parallel num_threads(p->threads)
    {
#pragma omp for schedule(dynamic)
        for (long task = 0; task < tasks * splits; task++) {
            long kv_head = task % p->kv_heads, block = blocks - 1 - task / p->kv_heads % blocks;  // the longest first
            long request = task % tasks / p->kv_heads / blocks, split = task / tasks;
            long count = MIN(TASK_ROWS, p->new * group - block * TASK_ROWS);
            struct row rows[TASK_ROWS];
            for (long r = 0; r < count; r++) {
                long token = (block * TASK_ROWS + r) / group, head = kv_head * group + (block * TASK_ROWS + r) % group;
                float *mixed = parts + (((request * p->new + token) * p->heads + head) * splits + split) * stride;
                long query = request * p->request_stride + head * p->head_stride + token * p->token_stride;
                rows[r] = (struct row){{0}, HIDDEN, memset(mixed, 0, stride * sizeof(float)), queries + query, token};
            }
            long end = p->contexts[request] + (p->ancestors ? p->speculative : rows[count - 1].token + 1);
            long share = CEIL(end, splits * TILE) * TILE;
            if (split * share < end)
                attend_rows(p, request, kv_head, rows, count, split * share, MIN(end, (split + 1) * share));
            for (struct row *row = rows; row < rows + count; row++) {
                row->mixed[p->value_width] = row->top;
                for (int lane = 0; lane < LANES; lane++) row->mixed[p->value_width + 1] += row->total[lane];
            }
        }
#pragma omp for nowait
        for (long r = 0; r < all_rows; r++)
            merge(parts + r * splits * stride, splits, p->value_width, p->scale, out + r * p->value_width);
    }
    free(parts);
    return 1;
}
