#include "checkpoint/scheme.h"

#include "base/memory.h"
#include "checkpoint/quantization.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <ctype.h>
#include <pcre2.h>

/* Reads up to three digits, and returns what follows them. */
static const char *read_number(const char *text, int32_t *number) {
    *number = 0;
    for (int digits = 0; digits < 3 && isdigit((unsigned char)*text); digits++)
        *number = *number * 10 + (*text++ - '0');
    return text;
}

bool scheme_read_format(const char *text, int32_t group, weight_format *format,
                        ingle_error *error) {
    *format = (weight_format){0};
    if (strcmp(text, "none") == 0)
        return true;
    format_id id = FORMAT_FP8;
    if (strcmp(text, "fp8") == 0 ||
        quantization_find_mode(strcmp(text, "fp4") ? text : "mxfp4", &id)) {
        *format = format_usual(id);
        return true;
    }
    *format = QUANTIZATION_USUAL;
    format->group = group;
    int32_t bits;
    const char *rest = read_number(text, &bits);
    if (*rest == ':')
        rest = read_number(rest + 1, &format->group);
    if (*rest || !bits)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "\"%.64s\" is not a format; give a number of bits such as 4, bits and a "
                         "group size such as 4:32, fp8, mxfp4, mxfp8, nvfp4 or none",
                         text);
    return quantization_find_width(bits, &format->id, error) &&
           (format_has_group(format->id, format->group) ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "cannot quantize in groups of %d; choose 32, 64 or 128", format->group));
}

/* A pattern may hold "=" too, and a format cannot. */
static bool read_rule(scheme_rule *rule, int32_t group, ingle_error *error) {
    const char *sign = strrchr(rule->text, '=');
    if (strlen(rule->text) > SCHEME_MAX_RULE_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "it is longer than %d bytes",
                         SCHEME_MAX_RULE_BYTES);
    if (!sign)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "it must be REGEX=FORMAT, such as down_proj=6");
    int code;
    PCRE2_SIZE offset;
    rule->pattern = pcre2_compile((PCRE2_SPTR)rule->text, (PCRE2_SIZE)(sign - rule->text), 0, &code,
                                  &offset, NULL);
    if (rule->pattern)
        return scheme_read_format(sign + 1, group, &rule->format, error);
    PCRE2_UCHAR cause[128];
    pcre2_get_error_message(code, cause, sizeof cause);
    return error_set(error, INGLE_ERROR_ARGUMENT, "%s at byte %zu", (char *)cause, offset);
}

bool scheme_open(scheme *self, const char *usual, const char *const *rules, size_t rule_count,
                 ingle_error *error) {
    *self = (scheme){0};
    int32_t group = QUANTIZATION_USUAL.group;
    if (usual && !scheme_read_format(usual, group, &self->usual, error))
        return false;
    if (format_is_quantized(self->usual) && format_mode(self->usual) == MODE_AFFINE)
        group = self->usual.group;
    if (rule_count > SCHEME_MAX_RULES)
        return error_set(error, INGLE_ERROR_LIMIT, "there can be at most %d rules",
                         SCHEME_MAX_RULES);
    if (rule_count && !(self->rules = mem_array(rule_count, sizeof *self->rules)))
        return error_memory(error);
    for (size_t i = 0; i < rule_count; i++) {
        scheme_rule *rule = &self->rules[self->rule_count++];
        rule->text = rules && rules[i] ? rules[i] : "";
        if (!read_rule(rule, group, error))
            return error_prefix(error, "the rule \"%.200s\"", rule->text);
    }
    return true;
}

void scheme_close(scheme *self) {
    for (size_t i = 0; i < self->rule_count; i++)
        pcre2_code_free(self->rules[i].pattern);
    free(self->rules);
    *self = (scheme){0};
}

const weight_format *scheme_match(scheme *self, const char *path) {
    const weight_format *found = NULL;
    pcre2_match_data *match = self->rule_count ? pcre2_match_data_create(1, NULL) : NULL;
    for (size_t i = 0; match && !found && i < self->rule_count; i++) {
        scheme_rule *rule = &self->rules[i];
        if (pcre2_match(rule->pattern, (PCRE2_SPTR)path, strlen(path), 0, 0, match, NULL) >= 0) {
            rule->has_matched = true;
            found = &rule->format;
        }
    }
    pcre2_match_data_free(match);
    return found;
}
