/* For the vectors that every processor of its kind has: NEON on Arm, and SSE2 on x86. */

#define DENSE dense_baseline
#define LANES 4
#define TILE 4

#ifdef __aarch64__
#define NAME "NEON"
#define VECTORS 4
#else
#define NAME "baseline"
#define VECTORS 2
#endif

#include "dense_template.h"
