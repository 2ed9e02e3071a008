/* Numbers within bounds, as decimals with no exponent. A value is counted in units of its last
 * possible place, so all the arithmetic is exact. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { NUMBER_WHOLE_DIGITS = 20, NUMBER_PLACES = 17 };

__extension__ typedef __int128 number_units;

/* The multiples of `step` from `low` to `high`, but for those of `avoided`, unless that is 0. */
typedef struct number_range {
    number_units low, high, step, avoided;
} number_range;

/* The beginning of a number. It has no padding, so that its bytes can be a key. */
typedef struct number_prefix {
    number_range range; /* of the magnitude, once the sign is known */
    number_units magnitude;
    int32_t is_integer; /* it may have no point */
    int32_t has_sign;
    int32_t has_digits;
    int32_t places; /* after the point, or -1 before it */
} number_prefix;

number_range number_any(bool is_integer);
/* Narrows the range by a bound in JSON's notation. An exclusive bound stays excluded when a reader
 * rounds the number to a double. */
void number_bound(number_range *range, const char *text, bool is_upper, bool is_exclusive);
/* False unless the text is a positive number that the units can hold. */
bool number_step(number_range *range, const char *text);
/* Takes out the multiples of the number, and those that a reader might round to one. */
void number_avoid(number_range *range, const char *text);
/* Whether the units hold the number exactly. */
bool number_is_exact(const char *text);
/* At least so many numbers of the range differ as doubles; it stops counting at `most`. */
int32_t number_count(const number_range *range, int32_t most);
bool number_is_in(const number_range *range, const char *text);
bool number_is_empty(const number_range *range);

number_prefix number_start(const number_range *range, bool is_integer);
/* Adds a byte, and returns whether some number in the range begins so. */
bool number_extend(number_prefix *prefix, char byte);
bool number_is_whole(const number_prefix *prefix);
/* Replaces the prefix with one that the same bytes may follow, so that there are few to keep. */
void number_blur(number_prefix *prefix);
