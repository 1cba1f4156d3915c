// Chooses tokens from rows of logits. Vectors screen a block of tokens at a time, and only the few blocks that could
// hold a winner are looked at token by token.
#include "sampling.h"

#include <math.h>
#include <string.h>

enum { VECTORS = 4, BLOCK = VECTORS * LANES };
static const float LN_2 = 0.69314718f;
static const float BELOW_ONE = 1 - 0x1p-24f;
// The hash and its constants are those of inference/sampling/gumbel.py.
static const uint32_t GOLDEN = 0x9E3779B9;

INLINE words mix(words x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
}

static uint32_t key_of(int64_t seed, uint32_t position) {
    words low = {(uint32_t)seed};
    return mix(mix(mix(low + GOLDEN) ^ (uint32_t)(seed >> 32)) + position * GOLDEN)[0];
}

INLINE floats draw_uniform(uint32_t key, words tokens) {
    integers bits = (integers)(mix(key ^ tokens * GOLDEN) & 0x7FFFFFFF);
    return (__builtin_convertvector(bits, floats) + 0.5f) * 0x1p-31f;
}

// Computes log(x) = exponent * log(2) + log(rest), where rest lies between 1 / sqrt(2) and sqrt(2). With
// s = (rest - 1) / (rest + 1), log(rest) is the series 2 * (s + s^3 / 3 + ... + s^9 / 9).
INLINE floats logarithm(floats x) {
    integers exponent = ((integers)x - 0x3F3504F3) >> 23;
    floats rest = (floats)((words)x - ((words)exponent << 23));
    floats s = (rest - 1) / (rest + 1);
    floats sum = {0};
    UNROLLED for (int n = 9; n > 0; n -= 2) sum = sum * (s * s) + 2.0f / n;
    return __builtin_convertvector(exponent, floats) * LN_2 + s * sum;
}

// Returns the block of a row that begins at `first`. A partial last block is copied to `tail`, and padded with -inf.
INLINE const floats *block_at(const float *row, long first, long size, float *tail) {
    if (__builtin_expect(first + BLOCK <= size, 1)) return (const floats *)(row + first);
    for (long i = 0; i < BLOCK; i++) tail[i] = first + i < size ? row[first + i] : -INFINITY;
    return (const floats *)tail;
}

// Implements `gumbel_argmax`. Without `temperatures` every row is greedy, which implements `argmax`.
void choose(const float *logits, const float *temperatures, const int64_t *seeds, const int64_t *positions,
            int64_t *choices, long rows, long vocab_size, long threads) {
    words lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (long row = 0; row < rows; row++) {
        float temperature = temperatures ? temperatures[row] : 0;
        float best = -INFINITY;
        float tail[BLOCK];
        uint32_t key = temperatures ? key_of(seeds[row], positions[row]) : 0;
        choices[row] = 0;
        for (long first = 0; first < vocab_size; first += BLOCK) {
            const floats *block = block_at(logits + row * vocab_size, first, vocab_size, tail);
            floats uniforms[VECTORS], bounds[VECTORS];
            words may_win = {0};
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                bounds[v] = block[v];
                if (temperature > 0) {
                    // The noise is below -log(uniform), and a float's bits, as an integer, are just below its log2.
                    uniforms[v] = draw_uniform(key, lanes + (uint32_t)(first + v * LANES));
                    floats bits = __builtin_convertvector((integers)uniforms[v], floats);
                    bounds[v] += temperature * (127.01f * LN_2 - bits * (0x1p-23f * LN_2));
                }
                may_win |= (words)(bounds[v] > best);
            }
            if (!any(may_win)) continue;
            for (int i = 0; i < BLOCK; i++) {
                if (!(((float *)bounds)[i] > best)) continue;
                float score = ((const float *)block)[i];
                if (temperature > 0) score -= temperature * logf(-log1pf(-MIN(((float *)uniforms)[i], BELOW_ONE)));
                if (score > best) {
                    best = score;
                    choices[row] = first + i;
                }
            }
        }
    }
}

// Writes temperature * Gumbel noise for `count` tokens, and on to the end of the last vector.
static void fill_noise(float *noise, uint32_t key, float temperature, const int64_t *token_ids, long count) {
    typedef int64_t longs __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
    for (long first = 0; first < count; first += LANES) {
        longs tail = {0};
        if (first + LANES > count) memcpy(&tail, token_ids + first, (count - first) * sizeof *token_ids);
        words tokens = __builtin_convertvector(*(first + LANES > count ? &tail : (longs *)(token_ids + first)), words);
        floats uniform = -maximum(-draw_uniform(key, tokens), (floats){0} - BELOW_ONE);
        floats rest = 1 - uniform;
        // The first term gives back what rounding `rest` took from a small draw.
        *(floats *)(noise + first) = -temperature * logarithm((uniform - (1 - rest)) - logarithm(rest));
    }
}

INLINE floats add_noise(floats logits, const float *noise, long first) {
    if (noise) logits += *(const floats *)(noise + first);
    return logits;
}

// Keeps a row's top k scores by insertion sort, and then turns them into logprobs in a second pass over the row.
static void top_drafts_of_row(const float *logits, const float *noise, float sharpness, float *logprobs,
                              int64_t *drafts, long vocab_size, long top_k, float min_logprob) {
    float tail[BLOCK];
    // Any score displaces a NaN in the comparisons below, so the first k tokens always fill the list.
    for (long rank = 0; rank < top_k; rank++) logprobs[rank] = NAN;
    for (long first = 0; first < vocab_size; first += BLOCK) {
        const floats *block = block_at(logits, first, vocab_size, tail);
        floats scores[VECTORS];
        words beaten = ~(words){0};
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            scores[v] = add_noise(block[v], noise, first + v * LANES);
            beaten &= (words)(scores[v] <= logprobs[top_k - 1]);
        }
        if (!any(~beaten)) continue;
        for (long i = 0; i < MIN(BLOCK, vocab_size - first); i++) {
            float score = ((float *)scores)[i];
            long rank = top_k - 1;
            if (score <= logprobs[rank]) continue;
            for (; rank && !(score <= logprobs[rank - 1]); rank--) {
                logprobs[rank] = logprobs[rank - 1];
                drafts[rank] = drafts[rank - 1];
            }
            logprobs[rank] = score;
            drafts[rank] = first + i;
        }
    }

    float row_max = logprobs[0];
    float total = 0;
    floats sums = {0};
    words has_nan = {0};
    for (long first = 0; first < vocab_size; first += BLOCK) {
        const floats *block = block_at(logits, first, vocab_size, tail);
        for (int v = 0; v < VECTORS; v++) {
            floats gaps = add_noise(block[v], noise, first + v * LANES) - row_max;
            has_nan |= (words)(gaps != gaps);
            sums += power_of_two(gaps * (sharpness / LN_2));
        }
    }
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    float log_total = any(has_nan) ? NAN : logf(total);
    for (long rank = 0; rank < top_k; rank++) {
        float logprob = (logprobs[rank] - row_max) * sharpness - log_total;
        logprobs[rank] = logprob > min_logprob ? logprob : min_logprob;
    }
}

enum { NOISE_CHUNK = 16 * BLOCK };  // tokens

static long noise_stride(const struct top_drafts_call *call) { return CEIL(call->vocab_size, BLOCK) * BLOCK; }

static void fill_noise_chunk(const void *job, long task) {
    const struct top_drafts_call *call = job;
    long chunks = CEIL(call->vocab_size, NOISE_CHUNK);
    long request = task / chunks;
    long first = task % chunks * NOISE_CHUNK;
    long count = MIN(NOISE_CHUNK, call->vocab_size - first);
    float *chunk = call->noise + request * noise_stride(call) + first;
    if (count < NOISE_CHUNK) memset(chunk + count, 0, (noise_stride(call) - call->vocab_size) * sizeof *chunk);
    uint32_t key = key_of(call->seeds[request], call->positions[request]);
    fill_noise(chunk, key, call->temperatures[request], call->token_ids + first, count);
}

static void rank_row(const void *job, long row) {
    const struct top_drafts_call *call = job;
    long request = row / call->nodes;
    const float *noise = call->noise ? call->noise + request * noise_stride(call) : NULL;
    float sharpness = noise ? 1 + MIN(call->temperatures[request], 1) : 1;
    top_drafts_of_row(call->logits + row * call->vocab_size, noise, sharpness, call->logprobs + row * call->top_k,
                      call->drafts + row * call->top_k, call->vocab_size, call->top_k, call->min_logprob);
}

void find_top_drafts(struct team *team, const struct top_drafts_call *call) {
    // The nodes of a request share their noise, so it is made once.
    if (call->noise) parallel_for(team, call->batch * CEIL(call->vocab_size, NOISE_CHUNK), fill_noise_chunk, call);
    parallel_for(team, call->batch * call->nodes, rank_row, call);
}

static long find_top_drafts_alone(struct team *team, const void *call) {
    find_top_drafts(team, call);
    return 1;
}

// Implements `top_drafts`, as the entry point for Python.
void top_drafts(const float *logits, const float *temperatures, const int64_t *seeds, const int64_t *positions,
                const int64_t *token_ids, float *noise, float *logprobs, int64_t *drafts,
                long batch, long nodes, long vocab_size, long top_k, long threads, float min_logprob) {
    struct top_drafts_call call = {logits, temperatures, seeds, positions, token_ids, noise, logprobs, drafts,
                                   batch, nodes, vocab_size, top_k, min_logprob};
    run_with_team(noise || batch * nodes > 1 ? threads : 1, find_top_drafts_alone, &call);
}
