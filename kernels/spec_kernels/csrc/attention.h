#include <stdint.h>

// Mirrors attention_c.py. Shapes are the twin's, and both widths are multiples of LANES.
struct attention {
    float *keys, *values;
    const int64_t *page_table, *contexts;
    const char *ancestors;  // NULL for a causal pass
    long request_stride, head_stride, token_stride;  // of the queries
    long batch, heads, new, speculative, table_width, page_size, kv_heads, key_width, value_width, threads;
    float scale;
};

// Returns 0 if there is no memory to work in.
long attend(const struct attention *pass, const float *queries, float *out);
