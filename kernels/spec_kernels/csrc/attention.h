// Tree attention over a paged KV cache.
#pragma once
#include "team.h"
#include "vector.h"

// This mirrors `describe_pass` in tree_attention_c.py. It says where the rows of one pass lie, as `AttentionMetadata` does.
struct pass {
    const int64_t *page_table, *context_lens, *query_starts, *positions;
    const char *ancestors;  // [rows, max_tree_size]
    long batch, table_width, rows, max_tree_size, earlier_nodes;
};

// The dtypes of a cache. The value of each is its size in bytes.
enum { CACHE_FP8 = 1, CACHE_BFLOAT16 = 2, CACHE_FLOAT32 = 4 };

// This mirrors the description in tree_attention_c.py. The shapes are those of the reference implementation, and both widths
// are multiples of LANES.
struct attention {
    struct pass pass;
    char *keys, *values;
    const float *sinks;  // [heads], or NULL
    long token_stride, head_stride;  // of the queries
    long heads, page_size, kv_heads, key_width, value_width;
    long cache_dtype;
    long window;  // 0 for none
    float scale;
};

// Returns 0 if there is no memory to work in.
long attend(struct team *team, const struct attention *attention, const float *queries, float *out);
