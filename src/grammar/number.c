#include "grammar/number.h"

#include "base/memory.h"

#include <string.h>

static const number_units ONE = 100000000000000000;
static const number_units BEYOND = (number_units)100000000000000000 * 100000000000000000 * 1000;

static number_units power_of_ten(int exponent) {
    number_units power = 1;
    while (exponent-- > 0)
        power *= 10;
    return power;
}

/* Rounds towards zero, and stops at BEYOND. */
static number_units read_units(const char *text, bool *is_exact) {
    const char *digits = text + (*text == '-'), *end = digits + strcspn(digits, "eE");
    long exponent = *end ? strtol(end + 1, NULL, 10) : 0;
    long place = (long)strspn(digits, "0123456789") + NUMBER_PLACES +
                 MAX(MIN(exponent, INT32_MAX / 2), -INT32_MAX / 2);
    number_units units = 0;
    *is_exact = true;
    for (; digits < end; digits++) {
        if (*digits == '.')
            continue;
        if (place-- > 0)
            units = MIN(units * 10 + (*digits - '0'), BEYOND);
        else
            *is_exact &= *digits == '0';
    }
    for (; place > 0 && units > 0 && units < BEYOND; place--)
        units = MIN(units * 10, BEYOND);
    return *text == '-' ? -units : units;
}

number_range number_any(bool is_integer) {
    return (number_range){1 - BEYOND, BEYOND - 1, is_integer ? ONE : 1};
}

void number_bound(number_range *range, const char *text, bool is_upper, bool is_exclusive) {
    bool is_exact, is_negative = *text == '-';
    number_units units = read_units(text, &is_exact);
    number_units inwards = !is_exact && is_negative == is_upper;
    /* Doubles lie no further apart than this share of their size; integers are read exactly. */
    number_units spacing = range->step % ONE ? (units < 0 ? -units : units) >> 51 : 0;
    if (is_exclusive)
        inwards = 1 + spacing;
    if (is_upper)
        range->high = MIN(range->high, units - inwards);
    else
        range->low = MAX(range->low, units + inwards);
}

bool number_step(number_range *range, const char *text) {
    bool is_exact;
    number_units step = read_units(text, &is_exact), divisor = range->step;
    if (!is_exact || step <= 0 || step >= BEYOND)
        return false;
    for (number_units rest = step; rest;) {
        number_units next = divisor % rest;
        divisor = rest;
        rest = next;
    }
    if (step / divisor > BEYOND / range->step)
        return false;
    range->step *= step / divisor;
    return true;
}

void number_avoid(number_range *range, const char *text) {
    number_range avoided = number_any(false);
    if (!number_step(&avoided, text) ||
        (range->avoided && range->avoided % avoided.step && avoided.step % range->avoided)) {
        range->high = range->low - 1;
        return;
    }
    range->avoided = range->avoided ? MIN(range->avoided, avoided.step) : avoided.step;
    bool is_integer = range->step % ONE == 0 && range->avoided % ONE == 0;
    if (is_integer || !number_step(range, "1e-6"))
        return;
    number_bound(range, "-1e9", false, false);
    number_bound(range, "1e9", true, false);
}

static number_units first_multiple(const number_range *range, number_units low) {
    number_units below = low - low % range->step;
    return below < low ? below + range->step : below;
}

/* Whether the range has a number from `low` to `high`. */
static bool meets(const number_range *range, number_units low, number_units high) {
    low = MAX(low, range->low);
    high = MIN(high, range->high);
    if (low > high || (high - low >= range->step - 1 && !range->avoided))
        return low <= high;
    number_units first = first_multiple(range, low);
    if (range->avoided && first % range->avoided == 0)
        return range->step % range->avoided != 0 && first + range->step <= high;
    return first <= high;
}

bool number_is_exact(const char *text) {
    bool is_exact;
    number_units units = read_units(text, &is_exact);
    return is_exact && units > -BEYOND && units < BEYOND;
}

int32_t number_count(const number_range *range, int32_t most) {
    if (number_is_empty(range))
        return 0;
    number_units spacing = MAX(range->step, MAX(range->high, -range->low) >> 49);
    number_units count = (range->high - first_multiple(range, range->low)) / spacing + 1;
    return (int32_t)MIN(range->avoided ? MAX(count / 2, 1) : count, most);
}

bool number_is_in(const number_range *range, const char *text) {
    bool is_exact;
    number_units units = read_units(text, &is_exact);
    return is_exact && meets(range, units, units);
}

bool number_is_empty(const number_range *range) {
    return !meets(range, -BEYOND, BEYOND);
}

number_prefix number_start(const number_range *range, bool is_integer) {
    return (number_prefix){*range, .is_integer = is_integer, .places = -1};
}

static bool add_whole_digit(number_prefix *prefix, int digit) {
    if ((prefix->has_digits && prefix->magnitude == 0) || prefix->magnitude >= BEYOND / 10)
        return false;
    prefix->has_digits = true;
    prefix->magnitude = prefix->magnitude * 10 + digit * ONE;
    for (number_units low = prefix->magnitude, span = ONE; low <= prefix->range.high;
         low *= 10, span *= 10) {
        if (meets(&prefix->range, low, low + span - 1))
            return true;
        if (low == 0)
            break;
    }
    return false;
}

bool number_extend(number_prefix *prefix, char byte) {
    number_range *range = &prefix->range;
    if (byte == '-') {
        if (prefix->has_sign || prefix->has_digits)
            return false;
        prefix->has_sign = true;
        *range = (number_range){MAX(-range->high, 1), -range->low, range->step, range->avoided};
        return !number_is_empty(range);
    }
    if (byte == '.') {
        if (prefix->is_integer || !prefix->has_digits || prefix->places >= 0)
            return false;
        /* With a point, it would be read as the nearest double, which may be no multiple. */
        if (range->step % ONE == 0 && prefix->magnitude > ONE << 53)
            return false;
    } else if (prefix->places < 0) {
        return add_whole_digit(prefix, byte - '0');
    } else if (prefix->places == NUMBER_PLACES) {
        return false;
    }
    number_units span = power_of_ten(NUMBER_PLACES - ++prefix->places);
    prefix->magnitude += byte == '.' ? 0 : (byte - '0') * span;
    return meets(range, prefix->magnitude, prefix->magnitude + span - 1);
}

bool number_is_whole(const number_prefix *prefix) {
    return prefix->has_digits && prefix->places != 0 &&
           meets(&prefix->range, prefix->magnitude, prefix->magnitude);
}

/* Once the digits have parted from those of both bounds, only their count matters: then the same
 * lengths are wholly in the range, whichever the digits were. */
void number_blur(number_prefix *prefix) {
    number_range *range = &prefix->range;
    if (!prefix->has_digits || ONE % range->step != 0 || range->avoided)
        return;
    if (prefix->places >= 0) {
        number_units span = power_of_ten(NUMBER_PLACES - prefix->places);
        if (range->step == 1 && prefix->magnitude >= range->low &&
            prefix->magnitude + span - 1 <= range->high)
            *prefix = (number_prefix){{0, span - 1, 1}, 0, false, false, true, prefix->places};
        return;
    }
    number_range blurred = {0, 0, range->step};
    for (number_units low = prefix->magnitude, span = ONE; low && low <= range->high;
         low *= 10, span *= 10) {
        number_units high = low + span - range->step;
        if (high < range->low)
            continue;
        if (low < range->low || high > range->high)
            return;
        blurred.low = blurred.low ? blurred.low : span;
        blurred.high = 2 * span - range->step;
    }
    if (blurred.low)
        *prefix = (number_prefix){blurred, ONE, prefix->is_integer, false, true, -1};
}
