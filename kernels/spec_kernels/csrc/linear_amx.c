// The products of linear.h on Intel's AMX tiles, where 16 rows cost little more than one.
//
// The tiles multiply bfloat16 or int8 values. A float32 input is exactly the sum of three bfloat16 parts, so with
// bfloat16 weights three products lose nothing.
#include "linear.h"

// AMX_EMULATED is for the tests, which supply the tile instructions in plain C on CPUs that lack them.
#if defined(AMX_EMULATED) || (defined(__AMX_BF16__) && defined(__AMX_INT8__) && defined(__linux__) && defined(X86) && LANES == 16)
#include <sys/syscall.h>
#include <unistd.h>

enum {
    TILE_BYTES = 64,  // in a row of a tile
    WEIGHT_STRIDE = 2 * TILE_BYTES,  // The two halves of a panel alternate.
    PREFETCH_DISTANCE = 4 << 10,
    PREFETCH_SHARES = 2 * (AMX_PARTS + 1),  // In one burst, a block's prefetches would hold up the tiles' own loads.
};

// Tiles 0 and 1 hold sums, 2 to 4 inputs, and 5 and 6 weights.
struct tile_shapes {
    uint8_t palette, unused[15];
    uint16_t bytes[16];
    uint8_t rows[16];
};

// GCC's tile intrinsics do not say that they read or write memory.
#define FENCE() __asm__ volatile("" ::: "memory")

static long is_enabled;

long uses_amx(void) { return is_enabled; }

// Linux lends the tiles only to a process that asks.
__attribute__((constructor)) static void enable_amx(void) {
#ifdef AMX_EMULATED
    is_enabled = 1;
#else
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    is_enabled = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#endif
}

// Shapes the tiles so that the fewest of them cover `rows`, and returns their height. The last may have spare rows.
// Those read whatever follows the inputs, but rows do not mix, and their sums are not used.
static long shape_tiles(long rows) {
    long height = CEIL(rows, CEIL(rows, AMX_ROWS));
    struct tile_shapes shapes = {.palette = 1};
    for (int tile = 0; tile < 7; tile++) {
        shapes.bytes[tile] = TILE_BYTES;
        shapes.rows[tile] = tile < 5 ? height : AMX_ROWS;
    }
#ifdef AMX_EMULATED
    _tile_loadconfig(&shapes);
#else
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
#endif
    return height;
}

INLINE const char *prefetch(const char *address, long bytes) {
    for (const char *end = address + bytes; address < end; address += CACHE_LINE) __builtin_prefetch(address);
    return address;
}

// Writes [AMX_PARTS, GROUP] bfloat16 values whose sum is x.
void amx_split_group(const float *x, uint16_t *parts) {
    for (long first = 0; first < GROUP; first += LANES) {
        floats rest = *(const floats *)(x + first);
        UNROLLED for (int part = 0; part < AMX_PARTS; part++) {
            *(halves *)(parts + part * GROUP + first) = __builtin_convertvector((words)rest >> 16, halves);
            rest -= high_bfloat16((words)rest);
        }
    }
}

#define MULTIPLY_PART(tile, part) \
    _tile_loadd(tile, x + part * GROUP * sizeof(uint16_t), row_bytes); \
    _tile_dpbf16ps(0, tile, 5); \
    _tile_dpbf16ps(1, tile, 6); \
    ahead = prefetch(ahead, share)

void amx_bfloat16_panel(const char *panel, const char *inputs, long groups, long rows, struct sums *sums) {
    const long row_bytes = AMX_PARTS * GROUP * sizeof(uint16_t);
    long height = shape_tiles(rows);
    long tiles = CEIL(rows, height);
    // A lone tile prefetches just ahead of itself. Several share the prefetching of the next panel.
    const char *ahead = panel + (tiles > 1 ? groups * block_bytes(BFLOAT16) : PREFETCH_DISTANCE);
    long share = CEIL(block_bytes(BFLOAT16), PREFETCH_SHARES * tiles);
    for (long first_row = 0; first_row < rows; first_row += height) {
        FENCE();
        _tile_zero(0);
        _tile_zero(1);
        // A tile of weights covers half a group.
        for (long step = 0; step < 2 * groups; step++) {
            const char *weights = panel + step * AMX_ROWS * WEIGHT_STRIDE;
            const char *x = inputs + (step / 2 * rows + first_row) * row_bytes + step % 2 * TILE_BYTES;
            ahead = prefetch(ahead, share);
            _tile_loadd(5, weights, WEIGHT_STRIDE);
            _tile_loadd(6, weights + TILE_BYTES, WEIGHT_STRIDE);
            MULTIPLY_PART(2, 0);
            MULTIPLY_PART(3, 1);
            MULTIPLY_PART(4, 2);
        }
        struct sums totals[AMX_ROWS];
        _tile_stored(0, &totals[0].halves[0], sizeof *totals);
        _tile_stored(1, &totals[0].halves[1], sizeof *totals);
        FENCE();
        for (long row = 0; row < MIN(height, rows - first_row); row++) sums[first_row + row] = totals[row];
    }
    _tile_release();
}

// A group is one tile of inputs. Its integer sums leave the tiles to be scaled.
void amx_int8_panel(const char *block, const char *inputs, long groups, long rows, struct sums *sums) {
    const struct quantised_group *x = (const void *)inputs;
    long height = shape_tiles(rows);
    for (long group = 0; group < groups; group++, block += block_bytes(INT8), x += rows) {
        FENCE();
        _tile_loadd(5, block, WEIGHT_STRIDE);
        _tile_loadd(6, block + TILE_BYTES, WEIGHT_STRIDE);
        prefetch(block + PREFETCH_DISTANCE, block_bytes(INT8));
        for (long first_row = 0; first_row < rows; first_row += height) {
            _Alignas(CACHE_LINE) integers products[AMX_ROWS][2];
            FENCE();
            _tile_zero(0);
            _tile_zero(1);
            _tile_loadd(2, x[first_row].values, sizeof *x);
            _tile_dpbsud(0, 2, 5);
            _tile_dpbsud(1, 2, 6);
            _tile_stored(0, &products[0][0], sizeof *products);
            _tile_stored(1, &products[0][1], sizeof *products);
            FENCE();
            for (long row = first_row; row < MIN(first_row + height, rows); row++) {
                for (int half = 0; half < 2; half++) {
                    integers sum = products[row - first_row][half] + x[row].offset;
                    add_scaled(&sums[row].halves[half], sum, block, half, x[row].scale);
                }
            }
        }
    }
    _tile_release();
}
#else
// Without the tiles, `uses_amx` keeps every caller away from the other functions.
long uses_amx(void) { return 0; }
void amx_split_group(const float *x, uint16_t *parts) { __builtin_trap(); }
void amx_bfloat16_panel(const char *panel, const char *x, long groups, long rows, struct sums *sums) { __builtin_trap(); }
void amx_int8_panel(const char *panel, const char *x, long groups, long rows, struct sums *sums) { __builtin_trap(); }
#endif
