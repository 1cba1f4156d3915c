// AMX's tile instructions in plain C, after Intel's description of them, so that any CPU can test linear_amx.c.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbsud
#define AMX_EMULATED

static __thread struct { uint8_t palette, unused[15]; uint16_t bytes[16]; uint8_t rows[16]; } emulated_shapes;
static __thread union { uint8_t bytes[64]; uint16_t halves[32]; int32_t sums[16]; float totals[16]; } emulated_tiles[8][16];

// Real tiles fault when they are used without a configuration, or with shapes that do not fit each other.
static inline void emulated_check(int holds) { if (!holds || emulated_shapes.palette != 1) abort(); }

static inline void emulated_check_product(int c, int a, int b) {
    emulated_check(emulated_shapes.rows[c] == emulated_shapes.rows[a] && emulated_shapes.rows[c] <= 16);
    emulated_check(emulated_shapes.bytes[a] == 4 * emulated_shapes.rows[b] && emulated_shapes.bytes[c] == 64);
}

static inline float emulated_widen(uint16_t half) {
    float value;
    memcpy(&value, &(uint32_t){(uint32_t)half << 16}, 4);
    return value;
}

#define EACH_TILE_ROW(tile) emulated_check(1); for (int m_ = 0; m_ < emulated_shapes.rows[tile]; m_++)
#define EACH_PRODUCT(c, a, b, per_word) \
    emulated_check_product(c, a, b); \
    EACH_TILE_ROW(c) for (int k_ = 0; k_ < 16; k_++) for (int n_ = 0; n_ < 16; n_++) for (int i_ = 0; i_ < per_word; i_++)

#define _tile_loadconfig(shapes) memcpy(&emulated_shapes, shapes, 64)
#define _tile_release() (emulated_shapes.palette = 0)
#define _tile_zero(tile) memset(emulated_tiles[tile], 0, sizeof emulated_tiles[tile])
#define _tile_loadd(tile, base, stride) \
    do { EACH_TILE_ROW(tile) memcpy(&emulated_tiles[tile][m_], (const char *)(base) + m_ * (stride), 64); } while (0)
#define _tile_stored(tile, base, stride) \
    do { EACH_TILE_ROW(tile) memcpy((char *)(base) + m_ * (stride), &emulated_tiles[tile][m_], 64); } while (0)
#define _tile_dpbf16ps(c, a, b) do { EACH_PRODUCT(c, a, b, 2) emulated_tiles[c][m_].totals[n_] += \
    emulated_widen(emulated_tiles[a][m_].halves[2 * k_ + i_]) * emulated_widen(emulated_tiles[b][k_].halves[2 * n_ + i_]); \
} while (0)
#define _tile_dpbsud(c, a, b) do { EACH_PRODUCT(c, a, b, 4) emulated_tiles[c][m_].sums[n_] += \
    (int8_t)emulated_tiles[a][m_].bytes[4 * k_ + i_] * emulated_tiles[b][k_].bytes[4 * n_ + i_]; \
} while (0)
