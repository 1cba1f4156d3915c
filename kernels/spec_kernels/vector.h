// GCC's portable vectors. LANES comes from the command line: 8 for AVX2 and NEON, 16 for AVX-512.
#include <stdint.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL(a, b) (((a) + (b) - 1) / (b))

INLINE floats maximum(floats a, floats b) {
    words larger = (words)(a > b);
    return (floats)(((words)a & larger) | ((words)b & ~larger));
}

#if LANES == 16
#define ZIP(n) n, n + 16, n + 1, n + 17, n + 2, n + 18, n + 3, n + 19, \
               n + 4, n + 20, n + 5, n + 21, n + 6, n + 22, n + 7, n + 23
#else
#define ZIP(n) n, n + 8, n + 1, n + 9, n + 2, n + 10, n + 3, n + 11
#endif

// One half of a[0], b[0], a[1], b[1] and so on.
INLINE floats interleave(floats a, floats b, int half) {
#ifdef __clang__
    return half ? __builtin_shufflevector(a, b, ZIP(LANES / 2)) : __builtin_shufflevector(a, b, ZIP(0));
#else
    return __builtin_shuffle(a, b, (words){ZIP(0)} + half * LANES / 2);
#endif
}

// 2 ** x for x <= 0: the integer part goes into the exponent, and the rest through Taylor's series.
INLINE floats power_of_two(floats x) {
    const float round = 12582912.0f;  // adding 1.5 * 2 ** 23 leaves the nearest integer in the low bits
    words tiny = (words)(x < -100.0f);
    x = (floats)((words)x & ~tiny);
    floats shifted = x + round, y = (x - (shifted - round)) * 0.69314718f, sum = y * (1.0f / 7) + 1;
    UNROLLED for (int n = 6; n > 0; n--) sum = sum * y * (1.0f / n) + 1;
    return (floats)(((words)sum + ((words)shifted << 23)) & ~tiny);
}

// LANES signed bytes. GCC 12 would convert them in halves, or one by one.
INLINE floats widen(const char *bytes) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
#else
    typedef signed char narrow __attribute__((vector_size(LANES), aligned(1), may_alias));
    return __builtin_convertvector(*(const narrow *)bytes, floats);
#endif
}
