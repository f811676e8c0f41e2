/* For x86 with AVX-512. With IMITATE_AVX512, tests run the same shapes on any x86. */

#ifdef __x86_64__
#define DENSE dense_avx512
#define NAME "AVX-512"
#ifndef IMITATE_AVX512
#define TARGET __attribute__((target("avx512f,avx2,fma")))
#endif
#define LANES 16
#define VECTORS 2
#define TILE 8
#include "dense_template.h"
#endif
