/* For x86 with AVX2 and FMA, whose 16 registers hold 12 sums. */

#ifdef __x86_64__
#define DENSE dense_avx2
#define NAME "AVX2"
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define VECTORS 2
#define TILE 6
#include "dense_template.h"
#endif
