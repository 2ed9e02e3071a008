#include "server/key_settings.h"

#include "base/memory.h"
#include "server/catalog.h"
#include "server/fields.h"

#include <string.h>
#include <strings.h>
#include <time.h>
#include <utf8proc.h>

#define DIGITS "0123456789"

static const int64_t earliest_time = 1000000000, latest_time = 253402300799; /* 2001 and 9999 */

const char *const key_limit_names[LIMIT_COUNT] = {
    [LIMIT_REQUESTS_PER_MINUTE] = "requests_per_minute",
    [LIMIT_TOKENS_PER_MINUTE] = "tokens_per_minute",
    [LIMIT_TOKENS_PER_DAY] = "tokens_per_day",
    [LIMIT_TOKENS_PER_MONTH] = "tokens_per_month",
    [LIMIT_MAX_CONCURRENT] = "max_concurrent",
};

/* Whether it is UTF-8 with nothing invisible in it, but perhaps for plain spaces. */
static bool is_visible(const char *text, size_t size, bool may_have_spaces) {
    for (size_t at = 0; at < size;) {
        int32_t code;
        utf8proc_ssize_t step =
            utf8proc_iterate((const uint8_t *)text + at, (utf8proc_ssize_t)(size - at), &code);
        if (step <= 0 ||
            (utf8proc_category(code) >= UTF8PROC_CATEGORY_ZS && !(may_have_spaces && code == ' ')))
            return false;
        at += (size_t)step;
    }
    return true;
}

/* It must be one word in a log, one part of a path, and neither a flag nor an id. */
bool key_settings_check_name(const char *name, failure *problem) {
    size_t size = strlen(name);
    if (size == 0 || size > KEYS_MAX_NAME_BYTES)
        return failure_invalid(problem, "name", "must have 1 to %d bytes", KEYS_MAX_NAME_BYTES);
    if (!is_visible(name, size, false) || strchr(name, '/') || strchr("-.", *name))
        return failure_invalid(problem, "name",
                               "must be one word of UTF-8, such as alice or ci-bot, with no "
                               "slash or invisible character, and no - or . at its start");
    return size != strlen(keys_format_id(0).text) || strncasecmp(name, "key_", 4) != 0 ||
           name[4 + strspn(name + 4, DIGITS "abcdefABCDEF")] ||
           failure_invalid(problem, "name", "must not look like a key's id");
}

/* ---- Expiry ---------------------------------------------------------------------------------- */

/* These give 0 for text that they cannot read. */

/* "M" alone could be minutes or months. */
static int64_t read_duration(const char *text) {
    static const struct {
        const char *word;
        int64_t seconds;
    } units[] = {{"seconds", 1},  {"secs", 1},     {"minutes", 60},   {"mins", 60},
                 {"hours", 3600}, {"days", 86400}, {"weeks", 604800}, {"years", 31536000}};
    size_t digits = strspn(text, DIGITS);
    const char *unit = text + digits + (text[digits] == ' ');
    if (digits == 0 || digits > 9 || !*unit || strcmp(unit, "M") == 0)
        return 0;
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (strncasecmp(units[i].word, unit, strlen(unit)) == 0)
            return strtoll(text, NULL, 10) * units[i].seconds;
    return 0;
}

/* Takes a mark, if any are given, and then a number of so many digits. */
static bool take_part(const char **text, const char *marks, size_t digits, int *number) {
    if (*marks && !(**text && strchr(marks, **text)))
        return false;
    const char *start = *text + (*marks != '\0');
    if (strspn(start, DIGITS) != digits)
        return false;
    *number = (int)strtol(start, NULL, 10);
    *text = start + digits;
    return true;
}

/* RFC 3339, in which the time, its seconds and its zone may be left out. */
static int64_t read_date(const char *text) {
    struct tm parts = {0};
    int hours = 0, minutes = 0;
    if (!take_part(&text, "", 4, &parts.tm_year) || !take_part(&text, "-", 2, &parts.tm_mon) ||
        !take_part(&text, "-", 2, &parts.tm_mday) ||
        (*text &&
         !(take_part(&text, "Tt ", 2, &parts.tm_hour) && take_part(&text, ":", 2, &parts.tm_min))))
        return 0;
    if (take_part(&text, ":", 2, &parts.tm_sec) && *text == '.')
        text += 1 + strspn(text + 1, DIGITS);
    int sign = *text == '-' ? -1 : 1;
    if (!take_part(&text, "+-", 2, &hours))
        text += *text == 'Z' || *text == 'z';
    else if (!take_part(&text, ":", 2, &minutes))
        return 0;
    parts.tm_year -= 1900;
    parts.tm_mon -= 1;
    struct tm normal = parts;
    int64_t seconds = timegm(&normal);
    bool exists = normal.tm_mon == parts.tm_mon && normal.tm_mday == parts.tm_mday &&
                  normal.tm_hour == parts.tm_hour && normal.tm_min == parts.tm_min;
    return exists && !*text && hours < 24 && minutes < 60
               ? seconds - (int64_t)sign * (hours * 3600 + minutes * 60)
               : 0;
}

static bool read_expiry(json_object *value, int64_t now, json_object **column, failure *problem) {
    const char *text = json_object_get_string(value);
    if (!text || strlen(text) < (size_t)json_object_get_string_len(value))
        text = "";
    if (strcasecmp(text, "never") == 0 || strcasecmp(text, "none") == 0)
        return true;
    int64_t duration = read_duration(text);
    int64_t time = duration ? now + duration : read_date(text);
    if (!text[strspn(text, DIGITS)] && strtoll(text, NULL, 10) >= earliest_time)
        time = strtoll(text, NULL, 10);
    if (time <= 0 || time > latest_time)
        return failure_invalid(problem, "expires",
                               "takes a duration such as 30d, 12h or 90min, a date in UTC such as "
                               "2030-01-31 or 2030-01-31T18:00:00Z, or never; not '%.60s'",
                               text);
    return (*column = json_object_new_int64(time)) || failure_memory(problem);
}

/* ---- The rest -------------------------------------------------------------------------------- */

static bool read_limit(const char *name, json_object *value, json_object **column,
                       failure *problem) {
    double number = field_is_whole(value) ? json_object_get_double(value) : 0;
    if (number < 1 || number > KEY_SETTINGS_MAX_LIMIT)
        return failure_invalid(problem, name,
                               "must be a whole number from 1 to 10^15, or null for no limit");
    return (*column = json_object_new_int64((int64_t)number)) || failure_memory(problem);
}

static bool read_models(json_object *value, json_object **column, failure *problem) {
    buffer names = {0};
    bool ok = json_length(value) > 0 ||
              failure_invalid(problem, "models", "must list at least one name, or be null for all");
    for (size_t i = 0; ok && i < json_length(value); i++) {
        json_object *item = json_object_array_get_idx(value, i);
        size_t size = (size_t)json_object_get_string_len(item);
        const char *name = json_object_get_string(item);
        if (size == 0 || size >= CATALOG_NAME_BYTES || !is_visible(name, size, true) ||
            strpbrk(name, ",*"))
            ok = failure_invalid(problem, "models",
                                 "must be whole names as /v1/models gives them, each of 1 to %d "
                                 "bytes, with no comma, * or invisible character",
                                 CATALOG_NAME_BYTES - 1);
        else
            buffer_add_format(&names, "%s%s", i ? "," : "", name);
        if (ok && names.size > KEYS_MAX_MODELS_BYTES)
            ok = failure_invalid(problem, "models", "are over the limit of %d bytes in all",
                                 KEYS_MAX_MODELS_BYTES);
    }
    ok = ok && ((!names.failed && (*column = json_object_new_string(buffer_string(&names)))) ||
                failure_memory(problem));
    buffer_free(&names);
    return ok;
}

/* Leaves `column` NULL for none. */
static bool read_setting(const char **name, json_object *value, int64_t now, json_object **column,
                         failure *problem) {
    if (strcmp(*name, "admin") == 0)
        return json_object_is_type(value, json_type_boolean)
                   ? (*column = json_object_get(value)) != NULL
                   : failure_invalid(problem, "admin", "must be true or false");
    if (strcmp(*name, "models") == 0)
        return !value || read_models(value, column, problem);
    if (strcmp(*name, "expires") == 0 || strcmp(*name, "expires_at") == 0) {
        *name = "expires_at";
        return !value || read_expiry(value, now, column, problem);
    }
    for (size_t i = 0; i < LIMIT_COUNT; i++)
        if (strcmp(*name, key_limit_names[i]) == 0)
            return !value || read_limit(*name, value, column, problem);
    return failure_set(problem, 400, "unknown_parameter",
                       "'%.60s' is not a setting of a key; they are admin, expires, models, "
                       "requests_per_minute, tokens_per_minute, tokens_per_day, tokens_per_month "
                       "and max_concurrent",
                       *name);
}

bool key_settings_read(json_object *given, int64_t now, json_object *columns, failure *problem) {
    json_object_object_foreach(given, field, value) {
        const char *name = field;
        json_object *column = NULL;
        if (!read_setting(&name, value, now, &column, problem))
            return false;
        if (json_object_object_add(columns, name, column) != 0) {
            json_object_put(column);
            return failure_memory(problem);
        }
    }
    return true;
}
