// Noise and argmax in one sweep. The logarithms are taken only for the few tokens that could still win.
#include <math.h>
#include <stdint.h>

// The hash and its constants are those of sampling.py.
static const uint32_t GOLDEN = 0x9E3779B9;

static inline uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x7FEB352D;
    x = (x ^ x >> 15) * 0x846CA68B;
    return x ^ x >> 16;
}

void choose(const float *logits, const float *temperatures, const int64_t *seeds, const int64_t *positions,
            int64_t *choices, long rows, long vocab_size, long threads) {
#pragma omp parallel for num_threads(threads)
    for (long row = 0; row < rows; row++) {
        uint32_t low = seeds[row], high = seeds[row] >> 32, position = positions[row];
        uint32_t key = mix(mix(mix(low + GOLDEN) ^ high) + position * GOLDEN);
        float temperature = temperatures[row], best = -INFINITY;
        choices[row] = 0;
        for (uint32_t token = 0; token < vocab_size; token++) {
            uint32_t bits = mix(key ^ token * GOLDEN) & 0x7FFFFFFF;
            // The noise is below -log(uniform), which the leading zeros bound; 0.7 is just over log 2.
            float logit = logits[row * vocab_size + token], most = 0.7f * (__builtin_clz(bits | 1) + 1);
            if (logit + temperature * most <= best) continue;
            float uniform = fminf(((float)bits + 0.5f) * 0x1p-31f, 1 - 0x1p-24f);
            float score = logit - temperature * logf(-log1pf(-uniform));
            if (score > best) best = score, choices[row] = token;
        }
    }
}
