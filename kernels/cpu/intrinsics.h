// <immintrin.h> takes GCC as long to read as the rest takes to compile. These are the parts of it that are used.
#if !defined(__clang__) && __GNUC__ >= 11 && __GNUC__ <= 15
#include <smmintrin.h>
#define _IMMINTRIN_H_INCLUDED
#include <avxintrin.h>
#include <avx2intrin.h>
#include <fmaintrin.h>
#ifdef __AVX512F__
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512vnniintrin.h>
#endif
#else
#include <immintrin.h>
#endif
