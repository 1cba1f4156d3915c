// out = x @ weight.T in fp32, for the few rows of a draft tree.
//
// One row is bound by reading the weights, and a library's product only catches up with that at
// hundreds of rows. Here the weights lie in panels of 2 * LANES outputs, in reading order, and the
// next panel is fetched while the rows work on this one. Each output is summed in the same order
// whatever the number of rows, so a tree gives the very bits that a single token does.
#include <string.h>

#include "vector.h"

enum {
    TILE_ROWS = 6,   // 12 sums, 2 weights, an input and a mask fill AVX2's 16 registers
    BAND_ROWS = 72,  // the inputs of a band stay in the L2 cache while the panels pass
};

// `rows` and `narrow` are constants after inlining, which keeps the sums in registers.
// A narrow panel holds two bf16 weights in each word, and a wide one a single fp32.
INLINE void tile(
    int rows, int narrow, const float *x, const words *panel, float *out,
    long inputs, long outputs, long columns, const char *ahead, long ahead_step) {
    floats low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    int lines = narrow ? LANES / 8 : LANES / 4;
    // Two inputs a turn, which is a cache line of a narrow AVX2 panel. So `inputs` must be even.
    for (long pair = 0; pair < inputs; pair += 2, ahead += 2 * ahead_step) {
        UNROLLED for (int line = 0; line < lines; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
        UNROLLED for (long k = pair; k < pair + 2; k++) {
            floats a = narrow ? (floats)(panel[k] << 16) : (floats)panel[2 * k];
            floats b = narrow ? (floats)(panel[k] & 0xFFFF0000u) : (floats)panel[2 * k + 1];
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
                if (r < rows) low[r] += a * x[r * inputs + k], high[r] += b * x[r * inputs + k];
            }
        }
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++) {
        floats sums[2] = {low[r], high[r]};
        if (r >= rows) continue;
        if (columns == 2 * LANES) memcpy(out + r * outputs, sums, sizeof sums);
        else memcpy(out + r * outputs, sums, columns * sizeof(float));
    }
}

#define TILE(n, narrow) tile(n, narrow, x + row * inputs, (const words *)panel, \
    out + row * outputs + first, inputs, outputs, columns, ahead, ahead_step)
#define CASE(n) case n: narrow ? TILE(n, 1) : TILE(n, 0); break

void linear(const float *x, const char *panels, float *out,
            long rows, long inputs, long outputs, long narrow, long threads) {
    long step = sizeof(words) * (narrow ? 1 : 2), panel_bytes = inputs * step;
    long panel_count = (outputs + 2 * LANES - 1) / (2 * LANES);
#pragma omp parallel num_threads(threads)
    for (long band = 0; band < rows; band += BAND_ROWS) {
        long band_rows = MIN(rows - band, BAND_ROWS);
        long tiles = (band_rows + TILE_ROWS - 1) / TILE_ROWS, ahead_step = (step + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
        for (long p = 0; p < panel_count; p++) {
            const char *panel = panels + p * panel_bytes;
            long first = p * 2 * LANES, columns = MIN(outputs - first, 2 * LANES);
            // Tiles are of even height, and each fetches its share of the next panel.
            for (long t = 0, row = band; t < tiles; t++) {
                long height = (band + band_rows - row) / (tiles - t);
                const char *ahead = panel + panel_bytes + t * inputs * ahead_step;
                switch (height) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); }
                row += height;
            }
        }
    }
}
