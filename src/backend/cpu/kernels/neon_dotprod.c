/* The kernels for NEON with dotprod: Apple's M1, Graviton 2 and the Raspberry Pi 5. */
#if defined(__aarch64__)
#define KERNELS cpu_kernels_neon_dotprod
#define KERNELS_NAME "neon-dotprod"
#include "backend/cpu/kernels/neon.h"

#include "backend/cpu/kernels/table.h"
#endif
