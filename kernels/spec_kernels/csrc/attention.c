// Tree attention in float32 that reads pages where they lie, which torch can only do by copying them.
//
// A tile of keys is read and transposed once for all the query rows that share its KV head: every node of the tree, and
// every grouped head. Scores and values are then the same small matrix product, which wastes no lane on a single token.
//
// A token's result has the same bits in a prefill, in a tree and alone, on any number of threads. That matters with
// int8 activations, whose rounding would magnify the smallest difference. Three things ensure it:
// - Softmax weights are measured from a whole power of two, so rescaling them is exact.
// - Values are summed in the order of their positions, in chunks that begin at fixed positions.
// - The weights themselves are summed in float64, because a tree puts them in other lanes.
#include "attention.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "fp8.h"
#include "tree_ops.h"

enum {
    ROWS = 6, VECTORS = LANES / 4,  // A product's sums fill three quarters of the registers.
    TILE = VECTORS * LANES,  // entries
    CHUNK = 256,  // positions
    TASK_ROWS = 16 * ROWS,
    MAX_PARTS_BYTES = 4 << 20,
    MAX_HEADROOM = 4,  // how many powers of two a weight may exceed 1 by, before the weights are rescaled
};
static const float HIDDEN = -1e30f, NO_TOP = -1e29f;

typedef double doubles __attribute__((vector_size(8 * LANES), aligned(8)));

// One query row's softmax over some entries. Its weights are 2 ** (score - top).
struct part {
    double total;  // the sum of the weights
    float top;  // a whole number
    _Alignas(4 * LANES) float mixed[];  // the weighted sum of the values
};

// One query row, while it goes through a chunk.
struct row {
    doubles totals;
    struct part *part;
    const float *query;  // It is scaled so that scores are in powers of two.
    long token;  // counted from its request's first
};

// One request's share of a job.
struct request {
    const int64_t *pages;
    const char *ancestors;  // It is NULL if the request is causal.
    long context, first_token, tokens;
    long first_new;  // the entry of its first token
    long first_task;
    long first_chunk;  // It is above 0 if a sliding window has left chunks behind.
    long splits;  // 1 if a task takes all the chunks, or else their number
    long first_part;  // With splits, it has [tokens, H, splits] of the job's parts.
};

struct job {
    const struct attention *attention;
    const float *queries;
    float *out;
    const struct request *requests;
    long group, part_bytes;
    char *parts;
};

// The entries of one KV head that a chunk reads.
struct span {
    const struct request *request;
    long kv_head;
    long first_position;  // of the chunk
    long start, end;
};

// ---- Reading a tile of the cache

// The sizes of the cache's entries. `stage_tile` makes the usual ones constants, which unrolls the loops over them.
struct entry_shape {
    long key_width, value_width, dtype;
};

INLINE long bytes_of(struct entry_shape shape, long elements) { return elements * shape.dtype; }

INLINE floats load(struct entry_shape shape, const char *entry, long element) {
    const char *address = entry + bytes_of(shape, element);
    if (shape.dtype == CACHE_FLOAT32) return *(const floats *)address;
    if (shape.dtype == CACHE_FP8) return widen_fp8(address);
#if defined(X86) && LANES == 16
    return (floats)((words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)address)) << 16);
#else
    return (floats)(__builtin_convertvector(*(const halves *)address, words) << 16);
#endif
}

// Finds the [slot, KV head] indices of the tile that begins at entry `first`. The last entry fills the rest of a tile.
static void locate(const struct attention *p, const struct span *span, long first, long *restrict indices) {
    long entries = MIN(TILE, span->end - first);
    long kv_heads = p->kv_heads;
    const int64_t *pages = span->request->pages;
    for (long i = 0; i < entries;) {
        long index = slot_of(pages, p->page_size, first + i) * kv_heads + span->kv_head;
        long page_end = MIN(entries, i + p->page_size - (first + i) % p->page_size);
        for (; i < page_end; i++, index += kv_heads) indices[i] = index;
    }
    for (long i = entries; i < TILE; i++) indices[i] = indices[entries - 1];
}

INLINE void prefetch(const char *entry, long bytes) {
    UNROLLED for (long offset = 0; offset < bytes; offset += CACHE_LINE) __builtin_prefetch(entry + offset, 0, 2);
}

INLINE void transpose(floats *x) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        floats next[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) next[i] = interleave(x[i / 2], x[i / 2 + LANES / 2], i % 2);
        UNROLLED for (int i = 0; i < LANES; i++) x[i] = next[i];
    }
}

INLINE void stage_shaped(struct entry_shape shape, const char *cached_keys, const char *cached_values, const long *indices,
                         const long *next_indices, floats (*keys)[VECTORS], floats *values) {
    long key_bytes = bytes_of(shape, shape.key_width);
    long value_bytes = bytes_of(shape, shape.value_width);
    for (int column = 0; column < VECTORS; column++, indices += LANES, next_indices += LANES) {
        for (long e = 0; e < shape.key_width; e += LANES) {
            floats block[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) block[i] = load(shape, cached_keys + indices[i] * key_bytes, e);
            transpose(block);
            UNROLLED for (int i = 0; i < LANES; i++) keys[e + i][column] = block[i];
        }
        for (int i = 0; i < LANES; i++) {
            prefetch(cached_keys + next_indices[i] * key_bytes, key_bytes);
            prefetch(cached_values + next_indices[i] * value_bytes, value_bytes);
            const char *value = cached_values + indices[i] * value_bytes;
            UNROLLED for (long e = 0; e < shape.value_width; e += LANES) *values++ = load(shape, value, e);
        }
    }
}

// Copies a tile out of the cache in float32, as keys [key_width, TILE] and values [TILE, value_width], and prefetches
// the next one.
static void stage_tile(const struct attention *p, const long *indices, const long *next, floats (*keys)[VECTORS],
                       float *values) {
#define STAGE(...) stage_shaped((struct entry_shape){__VA_ARGS__}, p->keys, p->values, indices, next, keys, (floats *)values)
    long width = p->key_width == p->value_width ? p->key_width : 0;
#define STAGE_DTYPE(dtype) case dtype: \
    if (width == 64) STAGE(64, 64, dtype); \
    else if (width == 128) STAGE(128, 128, dtype); \
    else break; \
    return
    switch (p->cache_dtype) { STAGE_DTYPE(CACHE_FP8); STAGE_DTYPE(CACHE_BFLOAT16); STAGE_DTYPE(CACHE_FLOAT32); }
    STAGE(p->key_width, p->value_width, p->cache_dtype);
}

INLINE int is_finite(const float *x, long width) {
    floats zeros = {0};
    for (long e = 0; e < width; e += LANES) zeros += *(const floats *)(x + e) * 0.0f;
    return !any((words)(zeros != zeros));
}

// ---- The two products

// Adds a[r] @ b to out[r], for `vectors` vectors from column `first` on. With constant `rows` and `vectors`, as they are
// after inlining, the sums stay in registers.
INLINE void multiply_block(int rows, int vectors, const float *const *a, const float *b, long depth, long width,
                           float *const *out, long first) {
    floats sums[ROWS][VECTORS];
#define EACH UNROLLED for (int r = 0; r < rows; r++) UNROLLED for (int v = 0; v < vectors; v++)
    EACH sums[r][v] = ((floats *)(out[r] + first))[v];
    for (long k = 0; k < depth; k++) EACH sums[r][v] += a[r][k] * ((const floats *)(b + k * width + first))[v];
    EACH ((floats *)(out[r] + first))[v] = sums[r][v];
}

// Adds a [rows, depth] @ b [depth, width] to out.
static void add_product(long rows, const float *const *a, const float *b, long depth, long width, float *const *out) {
    long first = 0;
#define CASE(n) case n: \
    for (; first + TILE <= width; first += TILE) multiply_block(n, VECTORS, a, b, depth, width, out, first); \
    for (; first < width; first += LANES) multiply_block(n, 1, a, b, depth, width, out, first); \
    break
    switch (rows) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
}

// ---- Softmax

// Returns the first position that a token's window holds.
static long oldest_position(const struct attention *p, const struct request *request, long token) {
    return p->window ? MAX(0, p->pass.positions[request->first_token + token] - p->window + 1) : 0;
}

// Returns an entry before which neither this token nor a later one of its request sees any.
static long first_entry(const struct attention *p, const struct request *request, long token) {
    if (!p->window) return 0;
    return MAX(0, (request->ancestors ? request->context : request->first_new + token) - p->window + 1);
}

// Marks the entries of a tile that a token does not see in this chunk. Entries count from the start of the request.
static void find_hidden(const struct attention *p, const struct span *span, long token, long first, uint32_t *hidden) {
    const struct request *request = span->request;
    long context = request->context;
    int end = MIN(TILE, (request->ancestors ? span->end : MIN(span->end, request->first_new + token + 1)) - first);
    long oldest = oldest_position(p, request, token);
    int start = (request->ancestors ? MIN(oldest, context) : oldest) - first;
#pragma omp simd
    for (int i = 0; i < TILE; i++) hidden[i] = i >= start && i < end ? 0 : ~0u;
    if (!request->ancestors) return;
    // A token has one ancestor at each position after the context, in order.
    const char *ancestors = request->ancestors + token * p->pass.max_tree_size;
    long position = context;
    for (long entry = context; entry < first + end; entry++) {
        long is_ancestor = ancestors[entry - context];
        long in_chunk = position >= MAX(span->first_position, oldest) && position < span->first_position + CHUNK;
        if (entry >= first && !(is_ancestor && in_chunk)) hidden[entry - first] = ~0u;
        position += is_ancestor;
    }
}

INLINE void scale_values(float *values, long width, float factor) {
    for (long e = 0; e < width; e += LANES) *(floats *)(values + e) *= factor;
}

// Turns a tile's scores into weights.
INLINE void weigh(struct row *row, floats *scores, long value_width) {
    struct part *part = row->part;
    floats tops = scores[0];
    UNROLLED for (int v = 1; v < VECTORS; v++) tops = maximum(tops, scores[v]);
    if (any((words)(tops > part->top + MAX_HEADROOM))) {
        floats top = nearest_integer(largest_lane(tops));
        float decay = power_of_two(part->top - top)[0];
        part->top = top[0];
        row->totals *= decay;
        scale_values(part->mixed, value_width, decay);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        scores[v] = power_of_two_over(scores[v], part->top);
        row->totals += __builtin_convertvector(scores[v], doubles);
    }
}

static void clear(struct part *part, long value_width) {
    part->total = 0;
    part->top = NO_TOP;
    memset(part->mixed, 0, value_width * sizeof(float));
}

// Adds a later chunk's part to `sum`.
static void fold(struct part *sum, const struct part *part, long value_width) {
    float top = MAX(sum->top, part->top);
    float old_factor = power_of_two((floats){sum->top - top})[0];
    float new_factor = power_of_two((floats){part->top - top})[0];
    sum->top = top;
    sum->total = sum->total * old_factor + part->total * new_factor;
    for (long e = 0; e < value_width; e += LANES) {
        floats *mixed = (floats *)(sum->mixed + e);
        *mixed = *mixed * old_factor + *(const floats *)(part->mixed + e) * new_factor;
    }
}

static void write_result(const struct attention *p, const struct part *part, long head, float *out) {
    double total = part->total;
    if (p->sinks) total += exp2((double)p->sinks[head] * LOG2_E - part->top);
    for (long e = 0; e < p->value_width; e += LANES) *(floats *)(out + e) = *(const floats *)(part->mixed + e) / (float)total;
}

// ---- One chunk

static void attend_tile(const struct attention *p, const struct span *span, long first, const float *keys,
                        const float *values, struct row *rows, long count) {
    long entries = MIN(TILE, span->end - first);
    const struct request *request = span->request;
    long needs_mask = first + TILE > MIN(span->end, request->ancestors ? request->context : request->first_new + rows->token);
    needs_mask |= p->window != 0;
    words hidden[VECTORS];
    long masked_token = -1;
    for (struct row *block = rows; block < rows + count; block += ROWS) {
        long height = MIN(ROWS, rows + count - block);
        _Alignas(CACHE_LINE) floats tile[ROWS][VECTORS];
        const float *queries[ROWS];
        float *scores[ROWS], *mixed[ROWS];
        for (long r = 0; r < height; r++) {
            UNROLLED for (int v = 0; v < VECTORS; v++) tile[r][v] = (floats){0};
            queries[r] = block[r].query;
            scores[r] = (float *)tile[r];
            mixed[r] = block[r].part->mixed;
        }
        add_product(height, queries, keys, p->key_width, TILE, scores);
        for (long r = 0; r < height; r++) {
            if (needs_mask && block[r].token != masked_token) {
                masked_token = block[r].token;
                find_hidden(p, span, masked_token, first, (uint32_t *)hidden);
            }
            for (int v = 0; needs_mask && v < VECTORS; v++)
                tile[r][v] = (floats)(((words)tile[r][v] & ~hidden[v]) | ((words)((floats){0} + HIDDEN) & hidden[v]));
            weigh(block + r, tile[r], p->value_width);
        }
        add_product(height, (const float *const *)scores, values, entries, p->value_width, mixed);
    }
}

// Fills each row's part from the entries of a span.
static void attend_chunk(const struct attention *p, const struct span *span, struct row *rows, long count) {
    long key_width = p->key_width, value_width = p->value_width;
    _Alignas(CACHE_LINE) floats keys[key_width][VECTORS];
    _Alignas(CACHE_LINE) float values[TILE][value_width];
    for (struct row *row = rows; row < rows + count; row++) {
        row->totals = (doubles){0};
        clear(row->part, value_width);
    }
    long context = span->request->context;
    long indices[TILE], next[TILE];
    if (span->start < span->end) locate(p, span, span->start, next);
    for (long first = span->start; first < span->end; first += TILE) {
        memcpy(indices, next, sizeof next);
        if (first + TILE < span->end) {
            locate(p, span, first + TILE, next);
        } else if (span->kv_head + 1 < p->kv_heads) {  // This thread's next task is most likely the next head's.
            locate(p, span, span->start, next);
            for (long i = 0; i < TILE; i++) next[i]++;
        }
        stage_tile(p, indices, next, keys, values[0]);
        // A hidden entry has a weight of 0, and 0 * NaN is NaN. So a value that is not finite is replaced by zeros, and
        // its key by NaN, which the mask does remove. Without a window, every token sees the whole context.
        for (long i = p->window ? 0 : MAX(context - first, 0); i < MIN(TILE, span->end - first); i++) {
            if (is_finite(values[i], value_width)) continue;
            memset(values[i], 0, sizeof values[i]);
            keys[0][i / LANES][i % LANES] = NAN;
        }
        attend_tile(p, span, first, (const float *)keys, values[0], rows, count);
    }
    for (struct row *row = rows; row < rows + count; row++)
        for (int lane = 0; lane < LANES; lane++) row->part->total += row->totals[lane];
}

// A speculative entry's position depends on the token that looks at it. So every chunk that reaches past the context
// reads all of those entries, and `find_hidden` keeps the ones whose position lies in that chunk.
static struct span span_of(const struct request *request, long kv_head, long chunk, long start, long end) {
    long context = request->context;
    struct span span = {request, kv_head, chunk * CHUNK, chunk * CHUNK, MIN(end, (chunk + 1) * CHUNK)};
    if (request->ancestors && span.end > context && span.start < end) {
        span.start = MIN(span.start, context);
        span.end = end;
    }
    span.start = MAX(span.start, start);
    return span;
}

// ---- Tasks

// Returns the last request that begins at or before a task, or a token. That passes over the requests without tokens.
static const struct request *find_request(const struct job *job, long index, int is_task) {
    long low = 0, high = job->attention->pass.batch;
    while (high - low > 1) {
        long middle = (low + high) / 2;
        const struct request *request = job->requests + middle;
        if ((is_task ? request->first_task : request->first_token) <= index) low = middle;
        else high = middle;
    }
    return job->requests + low;
}

// Returns the first of a query row's parts. `place` counts in the request's [tokens, H].
static char *parts_of(const struct job *job, const struct request *request, long place) {
    return job->parts + (request->first_part + place * request->splits) * job->part_bytes;
}

// A task is a block of one request's query rows that share a KV head, with either one chunk or all of them.
static void attend_block(const void *arguments, long task) {
    const struct job *job = arguments;
    const struct attention *p = job->attention;
    const struct request *request = find_request(job, task, 1);
    task -= request->first_task;
    long kv_head = task % p->kv_heads;
    long split = task / p->kv_heads % request->splits;
    long first_row = task / p->kv_heads / request->splits * TASK_ROWS;
    long count = MIN(TASK_ROWS, request->tokens * job->group - first_row);

    _Alignas(CACHE_LINE) float queries[count][p->key_width];
    _Alignas(CACHE_LINE) char own_parts[2][count][job->part_bytes];  // one chunk's, and the sums of all so far
    struct row rows[count];
    long places[count];  // in the request's [tokens, H]
    for (long r = 0; r < count; r++) {
        long token = (first_row + r) / job->group;
        long head = kv_head * job->group + (first_row + r) % job->group;
        const float *query = job->queries + (request->first_token + token) * p->token_stride + head * p->head_stride;
        memcpy(queries[r], query, sizeof queries[r]);
        scale_values(queries[r], p->key_width, p->scale * LOG2_E);
        places[r] = token * p->heads + head;
        char *part = request->splits > 1 ? parts_of(job, request, places[r]) + split * job->part_bytes : own_parts[0][r];
        rows[r] = (struct row){.part = (struct part *)part, .query = queries[r], .token = token};
    }
    long start = first_entry(p, request, rows[0].token);
    long end = request->first_new + (request->ancestors ? request->tokens : rows[count - 1].token + 1);
    if (request->splits > 1) {
        struct span span = span_of(request, kv_head, request->first_chunk + split, start, end);
        attend_chunk(p, &span, rows, count);
        return;
    }
    for (long r = 0; r < count; r++) clear((struct part *)own_parts[1][r], p->value_width);
    for (long chunk = start / CHUNK; chunk < CEIL(end, CHUNK); chunk++) {
        struct span span = span_of(request, kv_head, chunk, start, end);
        attend_chunk(p, &span, rows, count);
        for (long r = 0; r < count; r++) fold((struct part *)own_parts[1][r], rows[r].part, p->value_width);
    }
    float *out = job->out + request->first_token * p->heads * p->value_width;
    for (long r = 0; r < count; r++)
        write_result(p, (struct part *)own_parts[1][r], places[r] % p->heads, out + places[r] * p->value_width);
}

// A task is one token's heads.
static void merge_splits(const void *arguments, long token) {
    const struct job *job = arguments;
    const struct attention *p = job->attention;
    const struct request *request = find_request(job, token, 0);
    for (long head = 0; request->splits > 1 && head < p->heads; head++) {
        char *parts = parts_of(job, request, (token - request->first_token) * p->heads + head);
        for (long split = 1; split < request->splits; split++)
            fold((struct part *)parts, (struct part *)(parts + split * job->part_bytes), p->value_width);
        write_result(p, (struct part *)parts, head, job->out + (token * p->heads + head) * p->value_width);
    }
}

static struct request describe_request(const struct pass *pass, long index) {
    struct request request = {.pages = pass->page_table + index * pass->table_width, .splits = 1};
    request.context = pass->context_lens[index];
    request.first_token = pass->query_starts[index];
    request.tokens = pass->query_starts[index + 1] - request.first_token;
    request.first_new = request.context + pass->earlier_nodes;
    if (pass->ancestors && pass->earlier_nodes + request.tokens <= pass->max_tree_size)
        request.ancestors = pass->ancestors + request.first_token * pass->max_tree_size;
    return request;
}

long attend(struct team *team, const struct attention *p, const float *queries, float *out) {
    struct request requests[p->pass.batch];
    struct job job = {.attention = p, .queries = queries, .out = out, .requests = requests};
    job.group = p->heads / p->kv_heads;
    job.part_bytes = sizeof(struct part) + p->value_width * sizeof(float);
    long tasks = 0, parts = 0;
    for (long index = 0; index < p->pass.batch; index++) {
        struct request *request = requests + index;
        *request = describe_request(&p->pass, index);
        // With few rows, each chunk is a task. The threads then share a long context evenly, and read it in order.
        long blocks = CEIL(request->tokens * job.group, TASK_ROWS);
        request->first_chunk = first_entry(p, request, 0) / CHUNK;
        long chunks = CEIL(request->first_new + request->tokens, CHUNK) - request->first_chunk;
        long own_parts = request->tokens * p->heads * chunks;
        if (chunks > 1 && blocks == 1 && (parts + own_parts) * job.part_bytes <= MAX_PARTS_BYTES) {
            request->splits = chunks;
            request->first_part = parts;
            parts += own_parts;
        }
        request->first_task = tasks;
        tasks += blocks * request->splits * p->kv_heads;
    }
    if (parts && !(job.parts = aligned_alloc(4 * LANES, parts * job.part_bytes))) return 0;

    long tokens = p->pass.query_starts[p->pass.batch], out_width = p->heads * p->value_width;
    parallel_for(team, tasks, attend_block, &job);
    if (parts) parallel_for(team, tokens, merge_splits, &job);
    memset(out + tokens * out_width, 0, (p->pass.rows - tokens) * out_width * sizeof(float));
    free(job.parts);
    return 1;
}

static long attend_alone(struct team *team, const void *arguments) {
    const struct job *job = arguments;
    return attend(team, job->attention, job->queries, job->out);
}

// This is the entry point for Python. Returns 0 if there is no memory to work in.
long tree_attention(const struct attention *attention, const float *queries, float *out, long threads) {
    return run_with_team(threads, attend_alone, &(struct job){.attention = attention, .queries = queries, .out = out});
}
