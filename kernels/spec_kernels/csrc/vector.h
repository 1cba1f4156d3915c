// GCC's portable vectors. LANES comes from the command line: 8 for AVX2 and NEON, 16 for AVX-512.
#include <stdint.h>

// X86(name) is the intrinsic for this width. It stands in where GCC 12 would take several instructions for one.
#if LANES == 16 && defined(__AVX512F__)
#define X86(name) _mm512_##name
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
#endif
#ifdef X86
#include <immintrin.h>
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

INLINE floats maximum(floats a, floats b) {
#ifdef X86
    return X86(max_ps)(a, b);
#else
    words larger = (words)(a > b);
    return (floats)(((words)a & larger) | ((words)b & ~larger));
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

// 2 ** x for x below 100: the integer part goes into the exponent, and the rest through Taylor's series.
INLINE floats power_of_two(floats x) {
    const float round = 12582912.0f;  // adding 1.5 * 2 ** 23 leaves the nearest integer in the low bits
    const float terms[] = {1.5252734e-5f, 1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 0.05550411f, 0.24022651f,
                           0.69314718f, 1};  // log(2) ** n / n!
    words tiny = (words)(x < -100.0f);
    x = (floats)((words)x & ~tiny);
    floats shifted = x + round, rest = x - (shifted - round), sum = rest * terms[0] + terms[1];
    UNROLLED for (int n = 2; n < 8; n++) sum = sum * rest + terms[n];
    return (floats)(((words)sum + ((words)shifted << 23)) & ~tiny);
}

// LANES signed bytes.
INLINE floats widen(const char *bytes) {
#ifdef X86
    __m128i narrow = LANES == 16 ? _mm_loadu_si128((const __m128i *)bytes) : _mm_loadl_epi64((const __m128i *)bytes);
    return X86(cvtepi32_ps)(X86(cvtepi8_epi32)(narrow));
#else
    typedef signed char narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const narrow *)bytes, floats);
#endif
}
