/* Stands in for the C library's time(). The time is where the symbolic link $FAKE_CLOCK points. */
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

/* NOLINTNEXTLINE(*-inconsistent-declaration-parameter-name): the header's is reserved */
time_t time(time_t *copy) {
    char digits[32] = "";
    const char *link = getenv("FAKE_CLOCK");
    if (!link || readlink(link, digits, sizeof digits - 1) < 0)
        abort();
    time_t now = (time_t)strtoll(digits, NULL, 10);
    if (copy)
        *copy = now;
    return now;
}
