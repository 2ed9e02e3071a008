#include "base/system.h"

#include "base/file.h"
#include "base/hash.h"
#include "base/memory.h"

#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
#include <sys/sysctl.h>

static uint64_t read_setting(const char *name) {
    uint64_t value = 0; /* narrower settings fill its low bytes */
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) == 0 ? value : 0;
}

/* The levels go from the fastest down. Some chips have two that are fast, and none that is slow. */
static uint64_t fast_cores(int level) {
    char setting[48], name[32] = "";
    snprintf(setting, sizeof setting, "hw.perflevel%d.name", level);
    bool is_fast =
        level == 0 || (sysctlbyname(setting, name, &(size_t){sizeof name - 1}, NULL, 0) == 0 &&
                       strcmp(name, "Efficiency") != 0);
    snprintf(setting, sizeof setting, "hw.perflevel%d.physicalcpu", level);
    return is_fast ? read_setting(setting) : 0;
}

int system_core_count(void) {
    uint64_t cores = 0;
    for (int level = 0; level < (int)read_setting("hw.nperflevels"); level++)
        cores += fast_cores(level);
    return (int)(cores ? cores : MAX(read_setting("hw.physicalcpu"), 1));
}

uint64_t system_memory_bytes(void) {
    return read_setting("hw.memsize");
}

uint64_t system_reservable_bytes(void) {
    return UINT64_MAX;
}

uint64_t system_available_bytes(void) {
    return system_memory_bytes();
}

uint64_t system_peak_rss_bytes(void) {
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? (uint64_t)usage.ru_maxrss : 0;
}

#else
#include <sched.h>

enum { LINE_BYTES = 512 };

/* Finds the first line of a file that starts with `prefix`, and copies the rest of it. */
static bool read_line(const char *path, const char *prefix, char rest[LINE_BYTES]) {
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    bool found = false;
    while (!found && fgets(rest, LINE_BYTES, file))
        found = strncmp(rest, prefix, strlen(prefix)) == 0;
    fclose(file);
    if (found) {
        rest[strcspn(rest, "\n")] = '\0';
        memmove(rest, rest + strlen(prefix), strlen(rest) - strlen(prefix) + 1);
    }
    return found;
}

/* A file's first number, divided by its second if it has one; 0 for "max" or no file. */
static double read_limit(const char *path) {
    char line[LINE_BYTES], *end;
    if (!read_line(path, "", line))
        return 0;
    double amount = (double)strtoll(line, &end, 10), period = (double)strtoll(end, NULL, 10);
    return amount <= 0 ? 0 : period > 0 ? amount / period : amount;
}

/* The path of this process's cgroup: of a version 1 controller, or for "" of version 2. */
static bool find_cgroup(const char *controller, char group[LINE_BYTES]) {
    enum { MAX_HIERARCHIES = 32 };
    for (int number = 0; number < (*controller ? MAX_HIERARCHIES : 1); number++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "%d:%s:", number, controller);
        if (read_line("/proc/self/cgroup", prefix, group))
            return true;
    }
    return false;
}

/* The tightest limit on this process's cgroup and its ancestors, or 0. */
static double cgroup_limit(const char *controller, const char *name) {
    char group[LINE_BYTES], path[2 * LINE_BYTES];
    if (!find_cgroup(controller, group))
        *group = '\0';
    double tightest = 0;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        *end = '\0';
        snprintf(path, sizeof path, "/sys/fs/cgroup/%s%s/%s", controller, group, name);
        double limit = read_limit(path);
        if (limit > 0 && (tightest == 0 || limit < tightest))
            tightest = limit;
    }
    return tightest;
}

static int allowed_cores(void) {
    cpu_set_t allowed, cores;
    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return (int)sysconf(_SC_NPROCESSORS_ONLN);
    CPU_ZERO(&cores);
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
        if (!CPU_ISSET(cpu, &allowed))
            continue;
        char path[96], siblings[LINE_BYTES];
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                 cpu);
        long first = read_line(path, "", siblings) ? strtol(siblings, NULL, 10) : cpu;
        CPU_SET(first, &cores);
    }
    return CPU_COUNT(&cores);
}

int system_core_count(void) {
    int cores = allowed_cores();
    double quota = cgroup_limit("", "cpu.max");
    double period = read_limit("/sys/fs/cgroup/cpu/cpu.cfs_period_us");
    if (quota == 0 && period > 0)
        quota = read_limit("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") / period;
    if (quota > 0 && quota < cores)
        cores = (int)quota;
    return MAX(cores, 1);
}

uint64_t system_memory_bytes(void) {
    double bytes = (double)sysconf(_SC_PHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    const double limits[] = {
        cgroup_limit("", "memory.max"), cgroup_limit("", "memory.high"),
        file_exists("/sys/fs/cgroup/memory") ? cgroup_limit("memory", "memory.limit_in_bytes") : 0};
    for (size_t i = 0; i < COUNT_OF(limits); i++)
        if (limits[i] > 0)
            bytes = MIN(bytes, limits[i]);
    return (uint64_t)bytes;
}

/* From a line such as "VmSize: 12 kB"; or 0. */
static uint64_t read_bytes(const char *path, const char *prefix) {
    char line[LINE_BYTES];
    return read_line(path, prefix, line) ? strtoull(line, NULL, 10) * 1024 : 0;
}

uint64_t system_available_bytes(void) {
    uint64_t most = system_memory_bytes(), available = read_bytes("/proc/meminfo", "MemAvailable:");
    return available ? MIN(available, most) : most;
}

static uint64_t left_under(int resource, const char *use) {
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return UINT64_MAX;
    uint64_t used = read_bytes("/proc/self/status", use);
    return limit.rlim_cur - MIN(limit.rlim_cur, used);
}

uint64_t system_reservable_bytes(void) {
    enum { STRICT_OVERCOMMIT = 2 };
    uint64_t addresses = left_under(RLIMIT_AS, "VmSize:");
    uint64_t data = left_under(RLIMIT_DATA, "VmData:"), left = MIN(addresses, data);
    if (read_limit("/proc/sys/vm/overcommit_memory") != STRICT_OVERCOMMIT)
        return left;
    uint64_t limit = read_bytes("/proc/meminfo", "CommitLimit:");
    uint64_t used = read_bytes("/proc/meminfo", "Committed_AS:");
    return limit ? MIN(left, limit - MIN(limit, used)) : left;
}

/* getrusage would count the parent's memory from before the exec. */
uint64_t system_peak_rss_bytes(void) {
    return read_bytes("/proc/self/status", "VmHWM:");
}
#endif

double system_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

uint64_t system_random(void) {
    uint64_t value;
    if (getentropy(&value, sizeof value) == 0)
        return value;
    return hash_add((uint64_t)(system_seconds() * 1e9), (uint64_t)getpid());
}
