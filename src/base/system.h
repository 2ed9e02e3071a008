/* What this process may use, and the time. */
#pragma once

#include <stdint.h>

/* Cores within the affinity mask and the cgroup's quota, a core's hardware threads counting once.
 * On Apple chips, all but the efficiency cores. */
int system_core_count(void);
/* Physical memory, or the cgroup's limit if that is lower. */
uint64_t system_memory_bytes(void);
/* What Linux could give without swapping, its file cache included. Elsewhere, all memory. */
uint64_t system_available_bytes(void);
/* How much more memory this process may reserve, touched or not, under `ulimit -v`, `ulimit -d` and
 * strict overcommit. UINT64_MAX if none of them applies. */
uint64_t system_reservable_bytes(void);
uint64_t system_peak_rss_bytes(void);
/* A monotonic clock. */
double system_seconds(void);
/* Unpredictable, from the operating system. */
uint64_t system_random(void);
