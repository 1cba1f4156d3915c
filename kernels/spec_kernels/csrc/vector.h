// GCC's portable vectors. LANES comes from the command line: 8 for AVX2 and NEON, 16 for AVX-512.
#pragma once
#include <stdint.h>

// X86(name) is the intrinsic for this width. It stands in where GCC 12 would take several instructions for one.
#if LANES == 16 && defined(__AVX512F__) && defined(__AVX512BW__)
#define X86(name) _mm512_##name
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#endif
#ifdef X86
#include <immintrin.h>
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

enum { CACHE_LINE = 64 };
static const float LOG2_E = 1.44269504f;

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define SWAP(a, b) do { __typeof__(a) swapped = a; a = b; b = swapped; } while (0)
#define CEIL(a, b) (((a) + (b) - 1) / (b))

INLINE floats maximum(floats a, floats b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    words larger = (words)(a > b);
    return (floats)(((words)a & larger) | ((words)b & ~larger));
#endif
}

INLINE floats minimum(floats a, floats b) {
#ifdef X86
    return X86(min_ps)(a, b);
#else
    return -maximum(-a, -b);
#endif
}

INLINE int any(words mask) {
#if defined(X86) && LANES == 16
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(X86)
    return _mm256_movemask_ps((__m256)mask) != 0;
#else
    uint32_t all = 0;
    UNROLLED for (int lane = 0; lane < LANES; lane++) all |= mask[lane];
    return all != 0;
#endif
}

#define PAIRS(n) n, n + LANES, n + 1, n + 1 + LANES, n + 2, n + 2 + LANES, n + 3, n + 3 + LANES
#if LANES == 16
#define ZIP(n) PAIRS(n), PAIRS(n + 4)
#else
#define ZIP(n) PAIRS(n)
#endif

// One half of a[0], b[0], a[1], b[1] and so on.
INLINE floats interleave(floats a, floats b, int half) {
#ifdef __clang__
    return half ? __builtin_shufflevector(a, b, ZIP(LANES / 2)) : __builtin_shufflevector(a, b, ZIP(0));
#else
    return __builtin_shuffle(a, b, (words){ZIP(0)} + half * LANES / 2);
#endif
}

// Returns the largest lane in every lane.
INLINE floats largest_lane(floats x) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) x = maximum(interleave(x, x, 0), interleave(x, x, 1));
    return x;
}

INLINE float sum_of_lanes(floats x) {
    UNROLLED for (int round = 1; round < LANES; round *= 2) x = interleave(x, x, 0) + interleave(x, x, 1);
    return x[0];
}

// Rounds to the nearest integer, for |x| below 2 ** 22. Adding 1.5 * 2 ** 23 pushes the fraction out of the mantissa.
INLINE floats nearest_integer(floats x) {
    const float shift = 12582912.0f;
    return (x + shift) - shift;
}

// Returns 2 ** (x - whole) for an integer `whole`, if that is below 2 ** 100. Results below 2 ** -100 become 0.
// The fraction of x goes through Taylor's series and the rest into the exponent, so `whole` changes no bit of the
// mantissa.
INLINE floats power_of_two_over(floats x, float whole) {
    const float terms[] = {1.5252734e-5f, 1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 0.05550411f, 0.24022651f,
                           0.69314718f, 1};  // log(2) ** n / n!
    floats rounded = nearest_integer(x);
    floats fraction = x - rounded;
    floats exponent = rounded - whole;
    floats sum = fraction * terms[0] + terms[1];
    UNROLLED for (int n = 2; n < 8; n++) sum = sum * fraction + terms[n];
    words is_tiny = (words)(exponent < -100.0f);
    words is_nan = (words)(exponent != exponent);
    words result = (words)sum + ((words)__builtin_convertvector(exponent, integers) << 23);
    return (floats)((result & ~is_tiny) | is_nan);
}

INLINE floats power_of_two(floats x) { return power_of_two_over(x, 0); }

// The sigmoid is computed from exp(-|x|), which cannot overflow.
INLINE floats silu(floats x) {
    floats small = power_of_two(maximum(x, -x) * -LOG2_E);
    floats one_if_positive = (floats)((words)(x > 0) & 0x3F800000);
    return x * maximum(small, one_if_positive) / (1 + small);
}
