// Chooses tokens from rows of logits. Vectors screen a block of tokens at a time, and only the few blocks that could
// hold a winner are looked at token by token.
#include <math.h>
#include <string.h>

#include "vector.h"

typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

enum { VECTORS = 4, BLOCK = VECTORS * LANES };
static const float LN_2 = 0.69314718f, BELOW_ONE = 1 - 0x1p-24f;
// The hash and its constants are those of sampling.py.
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

INLINE floats draw(uint32_t key, words tokens) {
    integers bits = (integers)(mix(key ^ tokens * GOLDEN) & 0x7FFFFFFF);
    return (__builtin_convertvector(bits, floats) + 0.5f) * 0x1p-31f;
}

// The exponent, and a series for the rest, which is taken between 1 / sqrt(2) and sqrt(2).
INLINE floats logarithm(floats x) {
    integers exponent = ((integers)x - 0x3F3504F3) >> 23;
    floats rest = (floats)((words)x - ((words)exponent << 23)), s = (rest - 1) / (rest + 1), sum = {0};
    UNROLLED for (int n = 9; n > 0; n -= 2) sum = sum * (s * s) + 2.0f / n;
    return __builtin_convertvector(exponent, floats) * LN_2 + s * sum;
}

// The block of a row that begins at `first`. The last one is copied to `spare`, and filled up with -inf.
INLINE const floats *block_at(const float *row, long first, long size, float *spare) {
    if (__builtin_expect(first + BLOCK <= size, 1)) return (const floats *)(row + first);
    for (long i = 0; i < BLOCK; i++) spare[i] = first + i < size ? row[first + i] : -INFINITY;
    return (const floats *)spare;
}

// Without `temperatures`, every row is greedy.
void choose(const float *logits, const float *temperatures, const int64_t *seeds, const int64_t *positions,
            int64_t *choices, long rows, long vocab_size, long threads) {
    words lanes;
    for (int lane = 0; lane < LANES; lane++) lanes[lane] = lane;
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (long row = 0; row < rows; row++) {
        float temperature = temperatures ? temperatures[row] : 0, best = -INFINITY, spare[BLOCK];
        uint32_t key = temperatures ? key_of(seeds[row], positions[row]) : 0;
        choices[row] = 0;
        for (long first = 0; first < vocab_size; first += BLOCK) {
            const floats *block = block_at(logits + row * vocab_size, first, vocab_size, spare);
            floats uniforms[VECTORS], bounds[VECTORS];
            words hopeful = {0};
            UNROLLED for (int v = 0; v < VECTORS; v++) {
                bounds[v] = block[v];
                if (temperature > 0) {
                    // The noise is below -log(uniform), and a float's bits, as an integer, are just below its log2.
                    uniforms[v] = draw(key, lanes + (uint32_t)(first + v * LANES));
                    floats bits = __builtin_convertvector((integers)uniforms[v], floats);
                    bounds[v] += temperature * (127.01f * LN_2 - bits * (0x1p-23f * LN_2));
                }
                hopeful |= (words)(bounds[v] > best);
            }
            if (!any(hopeful)) continue;
            for (int i = 0; i < BLOCK; i++) {
                if (!(((float *)bounds)[i] > best)) continue;
                float score = ((const float *)block)[i];
                if (temperature > 0) score -= temperature * logf(-log1pf(-MIN(((float *)uniforms)[i], BELOW_ONE)));
                if (score > best) best = score, choices[row] = first + i;
            }
        }
    }
}

// Up to the end of the last vector.
static void fill_noise(float *noise, uint32_t key, float temperature, const int64_t *token_ids, long count) {
    typedef int64_t longs __attribute__((vector_size(8 * LANES), aligned(8), may_alias));
    for (long first = 0; first < count; first += LANES) {
        longs spare = {0};
        if (first + LANES > count) memcpy(&spare, token_ids + first, (count - first) * sizeof *token_ids);
        words tokens = __builtin_convertvector(*(first + LANES > count ? &spare : (longs *)(token_ids + first)), words);
        floats uniform = -maximum(-draw(key, tokens), (floats){0} - BELOW_ONE), rest = 1 - uniform;
        // The first term gives back what rounding `rest` took from a small draw.
        *(floats *)(noise + first) = -temperature * logarithm((uniform - (1 - rest)) - logarithm(rest));
    }
}

INLINE floats noisy(floats logits, const float *noise, long first) {
    if (noise) logits += *(const floats *)(noise + first);
    return logits;
}

static void guess_row(const float *logits, const float *noise, float sharpness, float *chances, int64_t *drafts,
                      long vocab_size, long top_k, float hopeless) {
    float spare[BLOCK];
    // Every comparison lets a NaN give way, so the first tokens take these places whatever their scores.
    for (long rank = 0; rank < top_k; rank++) chances[rank] = NAN;
    for (long first = 0; first < vocab_size; first += BLOCK) {
        const floats *block = block_at(logits, first, vocab_size, spare);
        floats scores[VECTORS];
        words beaten = ~(words){0};
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            scores[v] = noisy(block[v], noise, first + v * LANES);
            beaten &= (words)(scores[v] <= chances[top_k - 1]);
        }
        if (!any(~beaten)) continue;
        for (long i = 0; i < MIN(BLOCK, vocab_size - first); i++) {
            float score = ((float *)scores)[i];
            long rank = top_k - 1;
            if (score <= chances[rank]) continue;
            for (; rank && !(score <= chances[rank - 1]); rank--)
                chances[rank] = chances[rank - 1], drafts[rank] = drafts[rank - 1];
            chances[rank] = score, drafts[rank] = first + i;
        }
    }

    float top = chances[0], total = 0;
    floats sums = {0};
    words broken = {0};
    for (long first = 0; first < vocab_size; first += BLOCK) {
        const floats *block = block_at(logits, first, vocab_size, spare);
        for (int v = 0; v < VECTORS; v++) {
            floats gaps = noisy(block[v], noise, first + v * LANES) - top;
            broken |= (words)(gaps != gaps);
            sums += power_of_two(gaps * (sharpness / LN_2));
        }
    }
    for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    float log_total = any(broken) ? NAN : logf(total);
    for (long rank = 0; rank < top_k; rank++) {
        float chance = (chances[rank] - top) * sharpness - log_total;
        chances[rank] = chance > hopeless ? chance : hopeless;
    }
}

// Shapes are the twin's. `noise` is room for a row of whole blocks for each request, or NULL for none.
void guess(const float *logits, const float *temperatures, const int64_t *seeds, const int64_t *positions,
           const int64_t *token_ids, float *noise, float *chances, int64_t *drafts,
           long batch, long nodes, long vocab_size, long top_k, long threads, float hopeless) {
    enum { PIECE = 16 * BLOCK };
    long padded = CEIL(vocab_size, BLOCK) * BLOCK, pieces = CEIL(vocab_size, PIECE);
#pragma omp parallel num_threads(threads) if (noise || batch * nodes > 1)
    {
        // The nodes of a request share their noise, so it is made once.
        if (noise) {
#pragma omp for
            for (long task = 0; task < batch * pieces; task++) {
                long request = task / pieces, first = task % pieces * PIECE, count = MIN(PIECE, vocab_size - first);
                float *piece = noise + request * padded + first;
                if (count < PIECE) memset(piece + count, 0, (padded - vocab_size) * sizeof *noise);
                uint32_t key = key_of(seeds[request], positions[request]);
                fill_noise(piece, key, temperatures[request], token_ids + first, count);
            }
        }
#pragma omp for nowait
        for (long row = 0; row < batch * nodes; row++) {
            long request = row / nodes;
            guess_row(logits + row * vocab_size, noise ? noise + request * padded : NULL,
                      noise ? 1 + MIN(temperatures[request], 1) : 1, chances + row * top_k, drafts + row * top_k,
                      vocab_size, top_k, hopeless);
        }
    }
}
