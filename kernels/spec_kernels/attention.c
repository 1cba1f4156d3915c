// Tree attention in fp32 that reads pages where they lie, which torch can only do by copying them.
//
// The lanes of a vector are query rows that share a KV head. Keys and values are broadcast, so there
// are no sums across lanes, and a row's result does not depend on which rows it shares a vector with.
#include "attention.h"

#include <string.h>

#include "vector.h"

enum { BLOCK = 8, TILE = 32 };  // independent sums that keep the FMA units busy; entries of a softmax step
static const float HIDDEN = -1e30f;

void attend(const float *queries, const float *keys, const float *values, const int64_t *page_table,
            const int64_t *contexts, const char *ancestors, float *out,
            long request_stride, long head_stride, long token_stride, long batch, long heads, long new,
            long speculative, long table_width, long page_size, long kv_heads, long key_width,
            long value_width, long threads, float scale) {
    long group = heads / kv_heads, vectors = (new * group + LANES - 1) / LANES;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long task = 0; task < batch * kv_heads * vectors; task++) {
        long request = task / vectors / kv_heads, kv_head = task / vectors % kv_heads;
        long token[LANES], head[LANES], context = contexts[request];
        floats query[key_width], mixed[value_width], total = {0}, top = total + HIDDEN;
        memset(mixed, 0, sizeof mixed);
        for (int lane = 0; lane < LANES; lane++) {
            long row = MIN(task % vectors * LANES + lane, new * group - 1);  // spare lanes repeat the last
            token[lane] = row / group, head[lane] = kv_head * group + row % group;
            const float *q = queries + request * request_stride + head[lane] * head_stride + token[lane] * token_stride;
            for (long e = 0; e < key_width; e++) query[e][lane] = q[e] * (scale * 1.44269504f);
        }

        long end = context + (ancestors ? speculative : token[LANES - 1] + 1);
        for (long first = 0; first < end; first += TILE) {
            long count = MIN(TILE, end - first), page = first / page_size, offset = first % page_size;
            const float *key[TILE], *value[TILE];
            for (long i = 0; i < TILE; i++) {  // past the end, the last entry again
                long slot = (page_table[request * table_width + page] * page_size + offset) * kv_heads + kv_head;
                key[i] = keys + slot * key_width, value[i] = values + slot * value_width;
                for (long e = 0; e < key_width; e += 16) __builtin_prefetch(key[i] + e);
                if (i + 1 < count && ++offset == page_size) page++, offset = 0;
            }

            floats scores[TILE], new_top = top;
            for (long i = 0; i < count; i += BLOCK) {
                floats sums[BLOCK] = {0};
                for (long e = 0; e < key_width; e++) {
                    UNROLLED for (int j = 0; j < BLOCK; j++) sums[j] += query[e] * key[i + j][e];
                }
                UNROLLED for (int j = 0; j < BLOCK; j++) {
                    scores[i + j] = sums[j];
                    for (long e = 0; e < value_width; e += 16) __builtin_prefetch(value[i + j] + e);
                }
            }
            for (long i = 0; i < count; i++) {
                long entry = first + i - context;
                for (int lane = 0; entry >= 0 && lane < LANES; lane++) {
                    long row = request * new + token[lane];
                    if (ancestors ? !ancestors[row * speculative + entry] : entry > token[lane])
                        scores[i][lane] = 2 * HIDDEN;
                }
                new_top = maximum(new_top, scores[i]);
            }

            floats decay = power_of_two(top - new_top);
            top = new_top, total *= decay;
            for (long i = 0; i < count; i++) total += scores[i] = power_of_two(scores[i] - top);
            for (long e = 0; e < value_width; e += BLOCK) {
                floats sums[BLOCK];
                UNROLLED for (int j = 0; j < BLOCK; j++) sums[j] = mixed[e + j] * decay;
                for (long i = 0; i < count; i++) {
                    UNROLLED for (int j = 0; j < BLOCK; j++) sums[j] += scores[i] * value[i][e + j];
                }
                UNROLLED for (int j = 0; j < BLOCK; j++) mixed[e + j] = sums[j];
            }
        }

        for (long e = 0; e < value_width; e++) mixed[e] /= total;
        for (int lane = 0; lane < LANES; lane++) {
            float *row = out + ((request * new + token[lane]) * heads + head[lane]) * value_width;
            for (long e = 0; e < value_width; e++) row[e] = mixed[e][lane];
        }
    }
}
