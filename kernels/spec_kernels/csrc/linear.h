// The product out = x @ weight.T, with a weight that was packed beforehand.
//
// The weight lies in panels of PANEL outputs. A panel is a run of blocks, one for each GROUP inputs, in the order in
// which they are read. Each output is summed in the same order whatever the number of rows, and each row is rounded
// on its own. So a node of a tree gives the very bits that a single token does.
#pragma once
#include "team.h"
#include "vector.h"

enum { PANEL = 2 * LANES, GROUP = 64 };

// These mirror `WeightFormat` in packed_matrix.py, which also shows the layout of each one's blocks.
enum format {
    FLOAT32,
    BFLOAT16,  // The inputs stay in float32, so the product is exact.
    BFLOAT16_DOT,  // The inputs are rounded to bfloat16 too.
    INT8,  // The weights and the inputs are both quantised, with a scale for each group.
};

struct matrix {
    const char *panels;
    const float *bias;  // It is padded to whole panels, or NULL.
    long inputs, outputs, format;
};

#if defined(X86) && ((LANES == 16 && defined(__AVX512VNNI__)) || (LANES == 8 && defined(__AVXVNNI__)))
#define HAS_BYTE_DOT
#elif defined(X86)
// Without VNNI, the only product of bytes is vpmaddubsw, which would saturate. So 16-bit values are multiplied.
#define WIDENS_BYTES
#endif

// One row's inputs of one group, in the INT8 format.
struct quantised_group {
    int8_t values[GROUP];
#ifdef WIDENS_BYTES
    int16_t even_values[GROUP / 2], odd_values[GROUP / 2];
#endif
    float scale;
    int32_t offset;  // The weights are stored as w + 128, so each sum starts at -128 times the sum of the values.
};

// The float32 sums of one row for one panel.
struct sums {
    _Alignas(4 * LANES) floats halves[2];
};

// With `add`, the product is added to what `out` holds. Returns 0 if there is no memory to work in.
long multiply(struct team *team, const struct matrix *weight, const float *x, float *out, long rows, long add);

INLINE long block_bytes(long format) {
    if (format == FLOAT32) return GROUP * PANEL * sizeof(float);
    if (format == INT8) return GROUP * PANEL + PANEL * sizeof(uint16_t);
    return GROUP * PANEL * sizeof(uint16_t);
}

// A word holds two bfloat16 values. These widen the one in its low half, and the one in its high half.
INLINE floats low_bfloat16(words pairs) { return (floats)(pairs << 16); }
INLINE floats high_bfloat16(words pairs) { return (floats)(pairs & 0xFFFF0000u); }

// Adds one group's integer sums for one half of a panel. The scales of the weights end the block.
INLINE void add_scaled(floats *sum, integers products, const char *block, int half, float input_scale) {
    words pairs = *(const words *)(block + GROUP * PANEL);
    floats weight_scales = half ? high_bfloat16(pairs) : low_bfloat16(pairs);
    *sum += __builtin_convertvector(products, floats) * (weight_scales * input_scale);
}

// These are in linear_inputs.c. `count` is a multiple of LANES.
void quantise_group(const float *x, struct quantised_group *out);
void round_to_bfloat16(const float *x, uint16_t *out, long count);

// linear_amx.c has the same products for Intel's AMX tiles. `inputs` are laid out as [groups, rows, input bytes].
enum { AMX_ROWS = 16, AMX_PARTS = 3 };
long uses_amx(void);
void amx_split_group(const float *x, uint16_t *parts);
void amx_bfloat16_panel(const char *panel, const char *inputs, long groups, long rows, struct sums *sums);
void amx_int8_panel(const char *panel, const char *inputs, long groups, long rows, struct sums *sums);
