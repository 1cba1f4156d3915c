// out = x @ weight.T in fp32, for the few rows of a draft tree.
//
// One row is bound by reading the weights, and a library's product only catches up with that at
// hundreds of rows. Here the weights lie in panels of 2 * LANES outputs, in reading order, and the
// next panel is fetched while the rows work on this one. Each output is summed in the same order
// whatever the number of rows, so a tree gives the very bits that a single token does.
#include "linear.h"

enum {
    // 12 sums, 2 weights, an input and a mask fill AVX2's 16 registers. AVX-512 runs out of row pointers first.
    TILE_ROWS = LANES == 16 ? 8 : 6,
    BAND_ROWS = 72,  // the inputs of a band stay in the L2 cache while the panels pass
    LINE = 64,
    AHEAD = 8192,  // bytes: how far a lone tile fetches ahead of itself
};

INLINE long input_bytes(int storage) { return 2 * LANES * 4 >> storage; }

// The weights of input k for one half of a panel's outputs. A word holds a bf16 weight of each half.
INLINE floats unpack(int storage, const char *panel, long k, int half) {
    if (storage == INT8) return widen(panel + (2 * k + half) * LANES);
    if (storage == FLOAT32) return ((const floats *)panel)[2 * k + half];
    words both = ((const words *)panel)[k];
    return half ? (floats)(both & 0xFFFF0000u) : (floats)(both << 16);
}

// `rows` and `storage` are constants after inlining, which keeps the sums in registers.
INLINE void tile(int rows, int storage, const float *x, const char *panel, long inputs,
                 const char *ahead, long ahead_step, floats (*out)[2]) {
    floats low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    // Two inputs a turn, which is a cache line of a bf16 AVX2 panel. So `inputs` must be even.
    for (long pair = 0; pair < inputs; pair += 2, ahead += 2 * ahead_step) {
        UNROLLED for (int at = 0; at < 2 * input_bytes(storage); at += LINE) __builtin_prefetch(ahead + at, 0, 2);
        UNROLLED for (long k = pair; k < pair + 2; k++) {
            floats a = unpack(storage, panel, k, 0), b = unpack(storage, panel, k, 1);
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                if (r < rows) low[r] += a * x[r * inputs + k], high[r] += b * x[r * inputs + k];
            }
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        if (r < rows) out[r][0] = low[r], out[r][1] = high[r];
    }
}

#define TILE(n, storage) tile(MIN(n, TILE_ROWS), storage, x + row * inputs, panel, inputs, ahead, ahead_step, sums)
#define CASE(n) case n: \
    storage == INT8 ? TILE(n, INT8) : storage == BFLOAT16 ? TILE(n, BFLOAT16) : TILE(n, FLOAT32); break

long linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads) {
    if (weight->storage == AMX_BFLOAT16) return amx_linear(weight, x, out, rows, add, threads);
    long inputs = weight->inputs, outputs = weight->outputs, storage = weight->storage;
    long step = input_bytes(storage), panel_bytes = inputs * step, panel_count = CEIL(outputs, 2 * LANES);
#pragma omp parallel num_threads(threads)
    for (long band = 0; band < rows; band += BAND_ROWS) {
        long band_rows = MIN(rows - band, BAND_ROWS), tiles = CEIL(band_rows, TILE_ROWS), ahead_step = CEIL(step, tiles);
#pragma omp for schedule(static) nowait
        for (long p = 0; p < panel_count; p++) {
            const char *panel = weight->panels + p * panel_bytes;
            // Tiles are of even height, and each fetches its share of the next panel.
            for (long t = 0, row = band; t < tiles; t++) {
                long height = (band + band_rows - row) / (tiles - t), first = p * 2 * LANES;
                const char *ahead = panel + (tiles > 1 ? panel_bytes + t * inputs * ahead_step : AHEAD);
                floats sums[TILE_ROWS][2];
                switch (height) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); CASE(7); CASE(8); }
                for (long r = 0; r < height; r++, row++) finish(weight, first, sums[r], out + row * outputs + first, add);
            }
        }
    }
    return 1;
}
