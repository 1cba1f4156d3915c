// Converts between float32 and the E4M3 numbers of an FP8 KV cache, as cache_dtype.py does.
#pragma once
#include "vector.h"

enum { FP8_NAN = 0x7F };  // also the mask of all bits but the sign

INLINE floats widen_fp8(const char *address) {
    // Each byte is widened with its sign.
#if defined(X86) && LANES == 16
    words code = (words)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)address));
#elif defined(X86)
    words code = (words)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)address));
#else
    typedef int8_t codes __attribute__((vector_size(LANES), aligned(1), may_alias));
    words code = (words)__builtin_convertvector(*(const codes *)address, integers);
#endif
    words fields = code & FP8_NAN;
    floats if_normal = (floats)((fields << 20) + (120 << 23));  // The exponent's bias goes from 7 to 127.
    floats if_subnormal = 2 * if_normal - 0x1p-6f;  // It is the smaller of the two just where it is the right one.
    return (floats)((words)minimum(if_normal, if_subnormal) | (code & 0x80000000) | (words)(fields == FP8_NAN));
}

// `count` is a multiple of LANES.
INLINE void round_to_fp8(const float *x, uint8_t *out, long count) {
    for (long first = 0; first < count; first += LANES) {
        floats value = *(const floats *)(x + first);
        floats magnitude = minimum((floats)((words)value & 0x7FFFFFFF), (floats){0} + 448.0f);
        words bits = (words)magnitude;
        // Twenty bits of the mantissa are rounded away, to even at a tie.
        words normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);
        // The last bit of 2 ** 14 is worth 2 ** -9, which is the step between subnormal numbers.
        words subnormal = (words)(magnitude + 0x1p14f) & 0xF;
        words is_subnormal = (words)(magnitude < 0x1p-6f);
        words code = (subnormal & is_subnormal) | (normal & ~is_subnormal) | ((words)(value != value) & FP8_NAN);
        code |= (words)value >> 24 & 0x80;
        UNROLLED for (int lane = 0; lane < LANES; lane++) out[first + lane] = code[lane];
    }
}
