// The product of linear.h on vector instructions.
//
// A few rows are bound by reading the weights, so the aim is that memory never rests. The weights are read once, in
// the order in which they lie. While the rows work on a block in the L1 cache, they prefetch a later one.
#include "linear.h"

#include <stdlib.h>
#include <string.h>

enum {
    // A tile's sums stay in registers, two for each row. AVX-512 has 32 registers, and AVX2 has 16.
    MAX_TILE_ROWS = LANES == 16 ? 8 : 6,
    MAX_INT8_TILE_ROWS = LANES == 16 ? 8 : 4,
    // A band is the rows that pass over the weights together. Their inputs stay in the L2 cache.
    MAX_BAND_ROWS = 96,
    BAND_BYTES = (LANES == 16 ? 600 : 300) << 10,
    PREFETCH_DISTANCE = 8 << 10,
    TASK_BYTES = 32 << 10,  // the weights that a task reads, if a panel has fewer
    GROUPS_WORTH_A_JOB = 96,  // fewer are converted sooner than another thread can be told of them
    MIN_AMX_INT8_ROWS = 8,
};

#if defined(X86) && LANES == 16 && defined(__AVX512BF16__)
#define HAS_BFLOAT16_DOT 1
#else
#define HAS_BFLOAT16_DOT 0
#endif

long has_bfloat16_dot(void) { return HAS_BFLOAT16_DOT && !uses_amx(); }

INLINE words broadcast_word(const void *address) {
    uint32_t word;
    memcpy(&word, address, sizeof word);
    return (words){0} + word;
}

#ifdef WIDENS_BYTES
typedef long long vector __attribute__((vector_size(4 * LANES)));

// Each lane adds two products of 16-bit values. With a plain `+`, GCC reorders the sums and runs out of registers.
INLINE integers dot_pairs(integers sum, words weights, words inputs) {
    vector products = X86(madd_epi16)((vector)weights, (vector)inputs);
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(products));
    return sum;
}
#else
// Each lane adds four products of an unsigned weight and a signed input.
INLINE integers dot_bytes(integers sum, words weights, words inputs) {
#if defined(HAS_BYTE_DOT) && LANES == 16
    return (integers)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
#elif defined(HAS_BYTE_DOT)
    return (integers)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#else
    UNROLLED for (int byte = 0; byte < 4; byte++)
        sum += (integers)(weights >> 8 * byte & 0xFF) * ((integers)(inputs << (24 - 8 * byte)) >> 24);
    return sum;
#endif
}
#endif

// Each lane adds two products of bfloat16 values.
INLINE floats dot_bfloat16(floats sum, words weights, words inputs) {
#if HAS_BFLOAT16_DOT
    return _mm512_dpbf16_ps(sum, (__m512bh)weights, (__m512bh)inputs);
#else
    sum += high_bfloat16(weights) * high_bfloat16(inputs);
    return sum + low_bfloat16(weights) * low_bfloat16(inputs);
#endif
}

// A tile's share of the prefetching. Each of its steps asks for two vectors, `stride` bytes after the last ones.
struct prefetch {
    const char *address;
    long stride;
};

INLINE void prefetch_step(struct prefetch *prefetch) {
    UNROLLED for (int offset = 0; offset < 8 * LANES; offset += CACHE_LINE)
        __builtin_prefetch(prefetch->address + offset, 0, 2);
    prefetch->address += prefetch->stride;
}

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_SUM EACH_ROW UNROLLED for (int half = 0; half < 2; half++)

// In both tiles, `rows` and `format` are constants after inlining, which keeps the sums in registers.
INLINE void int8_tile(int rows, const char *block, const struct quantised_group *x, struct sums *sums,
                      struct prefetch prefetch) {
    integers products[MAX_TILE_ROWS][2];
    EACH_SUM products[r][half] = (integers){0} + x[r].offset;
#pragma GCC unroll 4
    for (long step = 0; step < GROUP / 4; step++) {
        const words *weights = (const words *)block + 2 * step;
        prefetch_step(&prefetch);
#ifdef WIDENS_BYTES
        words even[2] = {weights[0] & 0x00FF00FF, weights[1] & 0x00FF00FF};
        EACH_SUM products[r][half] = dot_pairs(products[r][half], even[half], broadcast_word(x[r].even_values + 2 * step));
        words odd[2] = {(words)X86(srli_epi16)((vector)weights[0], 8), (words)X86(srli_epi16)((vector)weights[1], 8)};
        EACH_SUM products[r][half] = dot_pairs(products[r][half], odd[half], broadcast_word(x[r].odd_values + 2 * step));
#else
        EACH_SUM products[r][half] = dot_bytes(products[r][half], weights[half], broadcast_word(x[r].values + 4 * step));
#endif
    }
    EACH_SUM add_scaled(&sums[r].halves[half], products[r][half], block, half, x[r].scale);
}

INLINE void float_tile(int rows, int format, const char *block, const char *inputs, struct sums *sums,
                       struct prefetch prefetch) {
    const float (*x)[GROUP] = (const void *)inputs;
    const uint16_t (*rounded)[GROUP] = (const void *)inputs;
    floats totals[MAX_TILE_ROWS][2];
    EACH_SUM totals[r][half] = sums[r].halves[half];
    for (long step = 0; step < (format == FLOAT32 ? GROUP : GROUP / 2); step++) {
        const words *weights = (const words *)block + 2 * step;
        prefetch_step(&prefetch);
        if (format == FLOAT32) {
            EACH_SUM totals[r][half] += (floats)weights[half] * x[r][step];
        } else if (format == BFLOAT16) {
            EACH_SUM totals[r][half] += low_bfloat16(weights[half]) * x[r][2 * step];
            EACH_SUM totals[r][half] += high_bfloat16(weights[half]) * x[r][2 * step + 1];
        } else {
            EACH_SUM totals[r][half] = dot_bfloat16(totals[r][half], weights[half], broadcast_word(&rounded[r][2 * step]));
        }
    }
    EACH_SUM sums[r].halves[half] = totals[r][half];
}

INLINE long input_bytes(long format) {
    if (format == INT8) return sizeof(struct quantised_group);
    return GROUP * (format == BFLOAT16_DOT ? sizeof(uint16_t) : sizeof(float));
}

INLINE void tile(int rows, int format, const char *block, const char *inputs, struct sums *sums,
                 struct prefetch prefetch) {
    if (format == INT8) int8_tile(MIN(rows, MAX_INT8_TILE_ROWS), block, (const void *)inputs, sums, prefetch);
    else float_tile(MIN(rows, MAX_TILE_ROWS), format, block, inputs, sums, prefetch);
}

// Adds a panel's product with a band's inputs, which are laid out as [groups, rows, input bytes].
INLINE void vector_panel(int format, const char *block, const char *inputs, long groups, long rows, struct sums *sums) {
    long tiles = CEIL(rows, format == INT8 ? MAX_INT8_TILE_ROWS : MAX_TILE_ROWS);
    long short_height = rows / tiles;
    long tall_tiles = rows % tiles;
    long steps = block_bytes(format) / (8 * LANES);
    long stride = CEIL(block_bytes(format), steps * tiles);
    for (long group = 0; group < groups; group++, block += block_bytes(format)) {
        struct prefetch prefetch = {block + PREFETCH_DISTANCE, stride};
        struct sums *tile_sums = sums;
        for (long index = 0; index < tiles; index++) {
            long height = short_height + (index < tall_tiles);
#define CASE(n) case n: tile(n, format, block, inputs, tile_sums, prefetch); break
            switch (height) { CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6); CASE(7); CASE(8); }
            inputs += height * input_bytes(format);
            tile_sums += height;
            prefetch.address += steps * stride;
        }
    }
}

struct product {
    const struct matrix *weight;
    const float *x;
    float *out;
    long rows, add;
    long on_amx;
    char *inputs;  // the converted inputs: for each band, [groups, the band's rows, input_bytes]
    long input_bytes, groups, band_rows;
    long panels, panels_per_task, tasks_per_band;
};

static void convert_row(const void *job, long row) {
    const struct product *p = job;
    long format = p->weight->format;
    long band_start = row - row % p->band_rows;
    long rows_in_band = MIN(p->band_rows, p->rows - band_start);
    char *out = p->inputs + (band_start * p->groups + row - band_start) * p->input_bytes;
    for (long first = 0; first < p->weight->inputs; first += GROUP, out += rows_in_band * p->input_bytes) {
        const float *x = p->x + row * p->weight->inputs + first;
        float padded[GROUP];
        if (first + GROUP > p->weight->inputs) {
            memset(padded, 0, sizeof padded);
            x = memcpy(padded, x, (p->weight->inputs - first) * sizeof(float));
        }
        if (format == INT8) quantise_group(x, (struct quantised_group *)out);
        else if (p->on_amx) amx_split_group(x, (uint16_t *)out);
        else if (format == BFLOAT16_DOT) round_to_bfloat16(x, (uint16_t *)out, GROUP);
        else memcpy(out, x, GROUP * sizeof(float));
    }
}

// Writes one row's sums for the panel that begins at output `first`.
INLINE void write_sums(const struct product *p, long first, struct sums *sums, float *out) {
    long columns = MIN(p->weight->outputs - first, PANEL);
    for (int half = 0; half < 2 && p->weight->bias; half++)
        sums->halves[half] += ((const floats *)(p->weight->bias + first))[half];
    if (columns < PANEL) {
        for (long c = 0; c < columns; c++) out[c] = (p->add ? out[c] : 0) + ((float *)sums)[c];
        return;
    }
    for (int half = 0; half < 2; half++) {
        if (p->add) sums->halves[half] += ((floats *)out)[half];
        ((floats *)out)[half] = sums->halves[half];
    }
}

static void multiply_panels(const void *job, long task) {
    const struct product *p = job;
    long format = p->weight->format;
    long band_start = task / p->tasks_per_band * p->band_rows;
    long rows = MIN(p->band_rows, p->rows - band_start);
    const char *inputs = p->inputs + band_start * p->groups * p->input_bytes;
    long first_panel = task % p->tasks_per_band * p->panels_per_task;
    for (long index = first_panel; index < MIN(first_panel + p->panels_per_task, p->panels); index++) {
        const char *panel = p->weight->panels + index * p->groups * block_bytes(format);
        struct sums sums[MAX_BAND_ROWS];
        memset(sums, 0, rows * sizeof *sums);
        if (p->on_amx && format == INT8) amx_int8_panel(panel, inputs, p->groups, rows, sums);
        else if (p->on_amx) amx_bfloat16_panel(panel, inputs, p->groups, rows, sums);
        else if (format == INT8) vector_panel(INT8, panel, inputs, p->groups, rows, sums);
        else if (format == BFLOAT16) vector_panel(BFLOAT16, panel, inputs, p->groups, rows, sums);
        else if (format == BFLOAT16_DOT) vector_panel(BFLOAT16_DOT, panel, inputs, p->groups, rows, sums);
        else vector_panel(FLOAT32, panel, inputs, p->groups, rows, sums);
        for (long row = 0; row < rows; row++)
            write_sums(p, index * PANEL, &sums[row], p->out + (band_start + row) * p->weight->outputs + index * PANEL);
    }
}

long multiply(struct team *team, const struct matrix *weight, const float *x, float *out, long rows, long add) {
    if (!rows) return 1;
    long format = weight->format;
    struct product p = {.weight = weight, .x = x, .out = out, .rows = rows, .add = add};
    // Integer sums are exact, so INT8 gives the same bits on tiles and on vectors, and takes whichever is faster.
    p.on_amx = uses_amx() && (format == BFLOAT16 || (format == INT8 && rows >= MIN_AMX_INT8_ROWS));
    p.input_bytes = p.on_amx && format == BFLOAT16 ? AMX_PARTS * GROUP * sizeof(uint16_t) : input_bytes(format);
    p.groups = CEIL(weight->inputs, GROUP);
    long rows_that_fit = MAX(AMX_ROWS, MIN(MAX_BAND_ROWS, BAND_BYTES / (p.groups * p.input_bytes)));
    long bands = CEIL(rows, rows_that_fit - rows_that_fit % 8);
    p.band_rows = CEIL(CEIL(rows, bands), 8) * 8;
    p.panels = CEIL(weight->outputs, PANEL);
    p.panels_per_task = MAX(1, TASK_BYTES / (p.groups * block_bytes(format)));
    p.tasks_per_band = CEIL(p.panels, p.panels_per_task);

    // An AMX tile may read a few rows past the last one.
    long bytes = (rows * p.groups + AMX_ROWS) * p.input_bytes;
    p.inputs = aligned_alloc(CACHE_LINE, CEIL(bytes, CACHE_LINE) * CACHE_LINE);
    if (!p.inputs) return 0;
    if (rows * p.groups >= GROUPS_WORTH_A_JOB) parallel_for(team, rows, convert_row, &p);
    else for (long row = 0; row < rows; row++) convert_row(&p, row);
    parallel_for(team, CEIL(rows, p.band_rows) * p.tasks_per_band, multiply_panels, &p);
    free(p.inputs);
    return 1;
}

static long multiply_alone(struct team *team, const void *arguments) {
    const struct product *p = arguments;
    return multiply(team, p->weight, p->x, p->out, p->rows, 0);
}

// This is the entry point for Python. Returns 0 if there is no memory to work in.
long linear(const struct matrix *weight, const float *x, float *out, long rows, long threads) {
    return run_with_team(threads, multiply_alone, &(struct product){.weight = weight, .x = x, .out = out, .rows = rows});
}
