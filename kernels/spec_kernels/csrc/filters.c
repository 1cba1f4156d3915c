// Applies top-k, top-p and min-p. It finds each row's floor by bisection, as inference/sampling/filters_triton.py does.
#include <math.h>
#include <string.h>

#include "vector.h"

struct row {
    float *logits;
    long size;
    float best, temperature;
};

// Describes a row's tokens on the two sides of a pivot.
struct split {
    float count, mass;   // of the tokens above the pivot. A token's mass is its probability over the best token's.
    float below, above;  // the highest logit up to the pivot, and the lowest one above it
};

enum measure { BY_COUNT, BY_MASS };

// Returns the vector of a row that begins at `first`. A partial last vector is padded with -inf.
INLINE floats vector_at(const struct row *row, long first) {
    if (__builtin_expect(first + LANES <= row->size, 1)) return *(const floats *)(row->logits + first);
    float tail[LANES];
    for (long i = 0; i < LANES; i++) tail[i] = first + i < row->size ? row->logits[first + i] : -INFINITY;
    return *(const floats *)tail;
}

INLINE floats blend(words mask, floats chosen, floats other) {
    return (floats)(((words)chosen & mask) | ((words)other & ~mask));
}

// Returns the row's highest logit, or NaN if it holds one.
static float best_of(const struct row *row) {
    floats maxima = (floats){0} - INFINITY;
    words has_nan = {0};
    for (long first = 0; first < row->size; first += LANES) {
        floats logits = vector_at(row, first);
        maxima = maximum(maxima, logits);
        has_nan |= (words)(logits != logits);
    }
    return any(has_nan) ? NAN : largest_lane(maxima)[0];
}

// The mass is summed only for BY_MASS.
static struct split split_row(const struct row *row, float pivot, enum measure measure) {
    const floats zeros = {0}, lowest = zeros - INFINITY;
    floats counts = zeros, masses = zeros, below = lowest, negated_above = lowest;
    for (long first = 0; first < row->size; first += LANES) {
        floats logits = vector_at(row, first);
        words is_above = (words)(logits > pivot);
        below = maximum(below, blend(is_above, lowest, logits));
        if (!any(is_above)) continue;
        negated_above = maximum(negated_above, blend(is_above, -logits, lowest));
        counts += blend(is_above, zeros + 1, zeros);
        if (measure == BY_COUNT) continue;
        floats exponents = (logits - row->best) / row->temperature * LOG2_E;
        masses += blend(is_above, power_of_two(maximum(exponents, zeros - 128)), zeros);
    }
    return (struct split){sum_of_lanes(counts), sum_of_lanes(masses), largest_lane(below)[0],
                          -largest_lane(negated_above)[0]};
}

// Returns an integer that sorts as the float does. Both zeros get the key 0.
static int64_t key_of(float logit) {
    int32_t bits;
    memcpy(&bits, &logit, sizeof bits);
    return bits < 0 ? -(bits & INT32_MAX) : bits;
}

static float logit_of(int64_t key) {
    int32_t bits = key < 0 ? -key : key;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    return key < 0 ? -magnitude : magnitude;
}

// Raises the floor `low` until the tokens above each kept one number, or weigh, less than `limit`.
static float bisect(const struct row *row, float low, float limit, enum measure measure) {
    float high = row->best;
    // Each pass at least halves the keys between the bounds.
    for (int pass = 0; pass < 32 && low < high; pass++) {
        struct split split = split_row(row, logit_of((key_of(low) + key_of(high)) >> 1), measure);
        if ((measure == BY_MASS ? split.mass : split.count) < limit) high = split.below;
        else low = split.above;
    }
    return low;
}

static float floor_of(const struct row *row, int64_t top_k, float top_p, float min_p) {
    float kth = top_k < row->size ? bisect(row, -INFINITY, top_k, BY_COUNT) : -INFINITY;
    float lowest_kept = MAX(kth, row->best + row->temperature * logf(min_p));
    if (top_p == 1) return lowest_kept;
    struct split split = split_row(row, kth, BY_MASS);
    // Top-p shares out the mass of exactly k tokens, however many tie with the last of them.
    float total = split.mass + (top_k - split.count) * expf((kth - row->best) / row->temperature);
    return bisect(row, lowest_kept, top_p * total, BY_MASS);
}

static void rule_out_below(const struct row *row, float lowest_kept) {
    long first = 0;
    for (; first + LANES <= row->size; first += LANES) {
        floats *logits = (floats *)(row->logits + first);
        *logits = blend((words)(*logits < lowest_kept), (floats){0} - INFINITY, *logits);
    }
    for (; first < row->size; first++) {
        if (row->logits[first] < lowest_kept) row->logits[first] = -INFINITY;
    }
}

// Implements `filter_logits`.
void filter_logits(float *logits, const float *temperatures, const int64_t *top_k, const float *top_p,
                   const float *min_p, long rows, long vocab_size, long threads) {
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (rows > 1)
    for (long i = 0; i < rows; i++) {
        if (temperatures[i] == 0 || (top_k[i] >= vocab_size && top_p[i] == 1 && min_p[i] == 0)) continue;
        struct row row = {.logits = logits + i * vocab_size, .size = vocab_size, .temperature = temperatures[i]};
        row.best = best_of(&row);
        if (isfinite(row.best)) rule_out_below(&row, floor_of(&row, top_k[i], top_p[i], min_p[i]));
    }
}
