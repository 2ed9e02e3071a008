/* A module's format by the settings alone, so that a checkpoint can be sized before it is
 * downloaded. No weight is ever read by this. */
#include "checkpoint/quantizer.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/names.h"
#include "checkpoint/packed.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>
#include <stdio.h>

/* In comparisons of names. Past the limit, lists count as empty. */
enum { MAX_WORK = 40000000, REGEX_WORK = 400, MAX_REGEX_STEPS = 5000 };

static const char *const prefixes[] = {"model.", "model.language_model.", "language_model.model.",
                                       "thinker.model."};

/* ---- Names ----------------------------------------------------------------------------------- */

typedef struct candidate {
    quantizer *maker;
    full_name names[COUNT_OF(prefixes)]; /* that the module may have in the settings */
} candidate;

/* With no files, families ask for MLX's modules. */
static candidate name_candidate(quantizer *maker, const char *module, bool is_stack) {
    const char *last = strrchr(module, '.');
    bool is_latent = is_stack && strstr(module, "self_attn.");
    const char *cut = is_stack && !is_latent ? strstr(module, "experts.") : NULL;
    if (!cut && is_stack)
        cut = is_latent ? last + 1 : strstr(module, "switch_mlp.");
    candidate found = {maker};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        snprintf(found.names[i].text, sizeof found.names[i].text, "%s%.*s%s%s",
                 strcmp(module, HEAD) ? prefixes[i]
                 : i == 2             ? "language_model."
                                      : "",
                 cut ? (int)(cut - module) : CHECKPOINT_NAME_BYTES, module,
                 !cut        ? ""
                 : is_latent ? "kv_b_proj"
                             : "experts.0",
                 cut && !is_latent ? last : "");
    return found;
}

static bool may_work(const candidate *module, int32_t work) {
    return (module->maker->guessing_work += work) < MAX_WORK;
}

static bool fits_regex(const candidate *module, const char *text, uint32_t options) {
    if (!may_work(module, REGEX_WORK))
        return false;
    int code;
    PCRE2_SIZE offset;
    pcre2_code *pattern =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, options, &code, &offset, NULL);
    pcre2_match_data *match = pcre2_match_data_create(1, NULL);
    pcre2_match_context *limits = pcre2_match_context_create(NULL);
    bool fits = false;
    if (pattern && match && limits && pcre2_set_match_limit(limits, MAX_REGEX_STEPS) == 0)
        for (size_t i = 0; !fits && i < COUNT_OF(prefixes); i++)
            fits = pcre2_match(pattern, (PCRE2_SPTR)module->names[i].text, PCRE2_ZERO_TERMINATED, 0,
                               0, match, limits) >= 0;
    pcre2_match_context_free(limits);
    pcre2_match_data_free(match);
    pcre2_code_free(pattern);
    return fits;
}

/* "re:" and a regular expression, a pattern with stars, or whole parts of a name. */
static bool fits_entry(const candidate *module, const char *entry) {
    if (string_starts_with(entry, "re:"))
        return fits_regex(module, entry + 3, PCRE2_ANCHORED);
    size_t size = strnlen(entry, sizeof(full_name));
    bool has_stars = memchr(entry, '*', size);
    for (size_t i = 0; size && size < sizeof(full_name) && i < COUNT_OF(prefixes); i++) {
        const char *name = module->names[i].text, *at = strstr(name, entry);
        if (has_stars ? may_work(module, 10) && fnmatch(entry, name, 0) == 0
                      : at && (!at[size] || at[size] == '.' || entry[size - 1] == '.'))
            return true;
    }
    return false;
}

static bool is_listed(const candidate *module, const json_object *list) {
    for (size_t i = 0; i < json_length(list) && may_work(module, COUNT_OF(prefixes)); i++) {
        json_object *entry = json_object_array_get_idx(list, i);
        if (json_object_is_type(entry, json_type_string) &&
            fits_entry(module, json_object_get_string(entry)))
            return true;
    }
    return false;
}

/* The member that is named after the module, or after one that holds it. */
static const json_object *find_named(const candidate *module, const json_object *object) {
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        full_name name = module->names[i];
        for (char *end = strchr(name.text, '\0'); end; end = strrchr(name.text, '.')) {
            *end = '\0';
            if (json_get(object, name.text))
                return json_get(object, name.text);
        }
    }
    return NULL;
}

/* The first member whose key is a regular expression that fits. GPTQModel's may have a sign. */
static const json_object *find_matching(const candidate *module, const json_object *object,
                                        bool *is_excluded) {
    json_object_iter member;
    if (json_object_is_type(object, json_type_object))
        json_object_object_foreachC(object, member) {
            bool is_minus = string_starts_with(member.key, "-:");
            bool has_sign = is_minus || string_starts_with(member.key, "+:");
            if (!may_work(module, 1))
                break;
            if ((has_sign || strpbrk(member.key, "*\\[(")) &&
                fits_regex(module, member.key + (has_sign ? 2 : 0), PCRE2_ANCHORED)) {
                *is_excluded = is_minus;
                return member.val;
            }
        }
    return NULL;
}

/* The settings of compressed-tensors' group that names the module, or else of its class. */
static const json_object *find_group(const candidate *module, const json_object *groups,
                                     const char *class_name) {
    const json_object *general = NULL;
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        const json_object *targets = json_get(group.val, "targets");
        if (!may_work(module, 1))
            break;
        if (is_listed(module, targets))
            return json_get(group.val, "weights");
        for (size_t i = 0; i < json_length(targets) && may_work(module, 1); i++) {
            json_object *target = json_object_array_get_idx(targets, i);
            if (json_object_is_type(target, json_type_string) &&
                strcmp(json_object_get_string(target), class_name) == 0)
                general = json_get(group.val, "weights");
        }
    }
    return general;
}

/* ---- Formats --------------------------------------------------------------------------------- */

typedef struct guess {
    int32_t bits, group;
    bool is_float, has_zeros, is_ordered;
} guess;

static void read_number(const json_object *section, const char *key, int32_t *number) {
    const json_object *value = json_get(section, key);
    if (json_length(value) == 2) /* a block */
        value = json_object_array_get_idx(value, 1);
    if (json_is_number(value))
        *number = json_object_get_int(value);
}

/* Takes over what the section says. */
static void read_section(const json_object *section, guess *found) {
    static const char *const widths[] = {"bits", "num_bits", "w_bit"};
    static const char *const groups[] = {"group_size", "q_group_size", "weight_block_size",
                                         "block_structure"};
    static const char *const symmetries[] = {"zero_point", "sym", "symmetric"};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        read_number(section, widths[i], &found->bits);
    for (size_t i = 0; i < COUNT_OF(groups); i++)
        read_number(section, groups[i], &found->group);
    for (size_t i = 0; i < COUNT_OF(symmetries); i++)
        if (json_get(section, symmetries[i]))
            found->has_zeros = json_object_get_boolean(json_get(section, symmetries[i])) == !i;
    found->is_ordered |= quantizer_orders_columns(section);
    const char *type = json_get_string(section, json_get(section, "type") ? "type" : "data_type");
    if (type)
        found->is_float = !string_starts_with(type, "int");
    const char *algorithm = json_get_string(section, "quant_algo");
    if (algorithm)
        *found = (guess){strstr(algorithm, "FP4") ? 4
                         : strchr(algorithm, '8') ? 8
                                                  : 16,
                         strstr(algorithm, "NVFP4")  ? 16
                         : strstr(algorithm, "MXFP") ? 32
                                                     : 0,
                         strstr(algorithm, "FP") != NULL};
}

static bool is_router(const char *module) {
    return string_ends_with(module, ".gate") || string_ends_with(module, "expert_gate") ||
           strstr(module, ".router");
}

/* False if the module stays in floats. */
static bool guess_module(const candidate *names, const char *module, guess *found) {
    static const char *const exclusions[] = {"ignore", "modules_to_not_convert", "exclude_modules",
                                             "ignored_layers"};
    const json_object *settings = names->maker->settings.object;
    const json_object *groups = json_get(settings, "config_groups");
    const json_object *layers = json_get(settings, "quantized_layers");
    const json_object *extra = json_get(settings, "extra_config");
    bool is_embedding = string_starts_with(module, EMBEDDING), is_excluded = false;
    for (size_t i = 0; i < COUNT_OF(exclusions); i++)
        if (is_listed(names, json_get(settings, exclusions[i])))
            return false;
    bool has_groups =
        !json_get(settings, "quant_algo") && json_object_is_type(groups, json_type_object);
    const json_object *own = has_groups
                                 ? find_group(names, groups, is_embedding ? "Embedding" : "Linear")
                                 : find_named(names, layers ? layers : extra);
    if (!own && !has_groups)
        own = find_matching(names, extra ? extra : json_get(settings, "dynamic"), &is_excluded);
    bool is_usual = strcmp(module, HEAD) == 0
                        ? json_object_get_boolean(json_get(settings, "lm_head"))
                        : !is_embedding;
    if (is_excluded || (!own && (has_groups || layers || !is_usual)))
        return false;
    if (!has_groups)
        read_section(settings, found);
    read_section(own, found);
    return found->bits >= 2 && found->bits <= 8;
}

weight_format quantizer_guess(checkpoint *source, const char *module, const weight *floats) {
    quantizer *maker = source->quantizer;
    bool is_keys = string_ends_with(module, ".embed_q");
    bool is_stack = is_keys || string_ends_with(module, ".unembed_out") ||
                    strstr(module, "switch_mlp.") || strstr(module, ".experts.");
    candidate names = name_candidate(maker, module, is_stack);
    guess found = {16};
    if (maker->packing)
        found = (guess){4, 128, .has_zeros = maker->packing == PACKING_AWQ};
    else if (strcmp(maker->name, "FP8") == 0)
        found = (guess){8, .is_float = true};
    if (is_router(module) || !guess_module(&names, module, &found))
        return floats->format;
    int32_t group = found.group > 0 ? found.group : floats->columns;
    /* llm-compressor shows every token to every expert, so they agree on an order. */
    bool may_agree = !maker->packing && !string_ends_with(module, ".unembed_out");
    if (is_keys || (is_stack && found.is_ordered && !may_agree && group < floats->columns))
        return (weight_format){FLOAT_F32}; /* see widening.h */
    packed_traits traits = {CODES_WHOLE, found.bits, SCALES_FLOAT,
                            FLOAT_F16,   group,      found.has_zeros};
    if (found.is_float) {
        traits.codes = found.bits == 8 ? CODES_E4M3 : CODES_E2M1;
        traits.scales = group == 16 ? SCALES_E4M3 : group == 32 ? SCALES_E8M0 : SCALES_FLOAT;
        traits.type = FLOAT_F32;
    }
    return packed_format(traits, floats->columns);
}
