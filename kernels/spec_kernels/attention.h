#include <stdint.h>

// Shapes are the twin's. `ancestors` is NULL for a causal pass, and `value_width` a multiple of 8.
void attend(const float *queries, const float *keys, const float *values, const int64_t *page_table,
            const int64_t *contexts, const char *ancestors, float *out,
            long request_stride, long head_stride, long token_stride, long batch, long heads, long new,
            long speculative, long table_width, long page_size, long kv_heads, long key_width,
            long value_width, long threads, float scale);
