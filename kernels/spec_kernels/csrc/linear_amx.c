// linear.c's product on Intel's AMX tiles, where a tree costs little more than a single row.
//
// The tiles multiply only bf16, and sum in fp32. But an fp32 input is exactly the sum of three bf16
// parts, so with bf16 weights three products lose nothing, and many rows take under half the vectors' time.
#include "linear.h"

#if defined(__AMX_BF16__) && defined(__linux__) && defined(X86) && LANES == 16
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    TILE_ROWS = 16,
    LINE = 64,  // bytes in a row of a tile
    BLOCK = 32,  // the inputs that it holds
    BLOCK_BYTES = 2 * TILE_ROWS * LINE,  // their weights: a tile for each half of a panel's outputs
    PARTS = 3,
    SHARES = PARTS + 1,
    BAND_BYTES = 1 << 20,  // the inputs of a band stay in the L2 cache while the panels pass
    AHEAD = 4096,  // bytes: how far a lone tile fetches ahead of itself
};

// GCC's tile intrinsics do not say that they read or write memory.
#define FENCE() __asm__ volatile("" ::: "memory")

// Linux lends the tiles only to a process that asks.
long enable_amx(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

// Tiles 0 and 1 hold sums, 2 to 4 the parts of the inputs, and 5 and 6 weights.
static void shape_tiles(long height) {
    struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } shapes = {.palette = 1};
    for (int t = 0; t < 7; t++) shapes.bytes[t] = LINE, shapes.rows[t] = t < 5 ? height : TILE_ROWS;
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}

// Writes one row of each of its tiles, which lie in reading order.
static void split(const float *x, char *parts, long inputs, long height) {
    for (long k = 0; k < inputs; k += LANES) {
        floats rest = *(const floats *)(x + k);
        UNROLLED for (int part = 0; part < PARTS; part++) {
            char *to = parts + (k / BLOCK * PARTS + part) * height * LINE + k % BLOCK * 2;
            _mm256_store_si256((__m256i *)to, _mm512_cvtepi32_epi16((__m512i)((words)rest >> 16)));
            rest -= (floats)((words)rest & 0xFFFF0000u);
        }
    }
}

// In one burst, a block's fetches would hold up the tiles' own loads.
#define FETCH_A_SHARE() \
    for (long at = 0; at < ahead_step; at += SHARES * LINE, ahead += LINE) __builtin_prefetch(ahead)
#define PART(tile, n) \
    _tile_loadd(tile, parts + n * size, LINE); _tile_dpbf16ps(0, tile, 5); _tile_dpbf16ps(1, tile, 6); FETCH_A_SHARE()

INLINE void multiply(const char *parts, const char *panel, long blocks, long height,
                     const char *ahead, long ahead_step, floats (*sums)[2]) {
    FENCE();
    _tile_zero(0);
    _tile_zero(1);
    for (long b = 0, size = height * LINE; b < blocks; b++, parts += PARTS * size, panel += BLOCK_BYTES) {
        FETCH_A_SHARE();
        _tile_loadd(5, panel, LINE);
        _tile_loadd(6, panel + BLOCK_BYTES / 2, LINE);
        PART(2, 0);
        PART(3, 1);
        PART(4, 2);
    }
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    FENCE();
}

long amx_linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads) {
    if (!rows) return 1;
    long inputs = weight->inputs, outputs = weight->outputs, blocks = inputs / BLOCK, panel_bytes = blocks * BLOCK_BYTES;
    long tiles = CEIL(rows, TILE_ROWS), height = CEIL(rows, tiles), tile_bytes = blocks * PARTS * height * LINE;
    long band_tiles = CEIL(tiles, CEIL(tiles * tile_bytes, BAND_BYTES));
    long ahead_step = CEIL(BLOCK_BYTES / (SHARES * LINE), band_tiles) * SHARES * LINE;
    char *parts = aligned_alloc(LINE, band_tiles * tile_bytes);
    if (!parts) return 0;
#pragma omp parallel num_threads(threads)
    {
        shape_tiles(height);
        for (long band = 0; band < rows; band += band_tiles * height) {
            long band_rows = MIN(rows - band, band_tiles * height);
            if (band) {
#pragma omp barrier
            }
#pragma omp for schedule(static)
            for (long r = 0; r < band_rows; r++)
                split(x + (band + r) * inputs, parts + r / height * tile_bytes + r % height * LINE, inputs, height);
#pragma omp for schedule(static) nowait
            for (long p = 0; p < CEIL(outputs, 2 * LANES); p++) {
                const char *panel = weight->panels + p * panel_bytes;
                // A last tile's spare rows hold anything. Rows do not mix, and their sums are not read.
                for (long t = 0, row = band, first = p * 2 * LANES; row < band + band_rows; t++) {
                    const char *ahead = panel + (band_tiles > 1 ? panel_bytes + t * blocks * ahead_step : AHEAD);
                    floats sums[TILE_ROWS][2] __attribute__((aligned(LINE)));
                    multiply(parts + t * tile_bytes, panel, blocks, height, ahead, ahead_step, sums);
                    for (long r = 0; r < height && row < band + band_rows; r++, row++)
                        finish(weight, first, sums[r], out + row * outputs + first, add);
                }
            }
        }
        _tile_release();
    }
    free(parts);
    return 1;
}
#else
long enable_amx(void) { return 0; }

long amx_linear(const struct matrix *weight, const float *x, float *out, long rows, long add, long threads) { return 0; }
#endif
