/* Rotary frequencies. Each step is taken in the precision that transformers takes it in, because a
 * last-bit difference in a frequency grows with the position. */
#include "models/builder.h"

#include "base/memory.h"

#include <math.h>

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

typedef struct rope_draft {
    config settings;
    double theta;
    int32_t pairs; /* that the frequencies are spread over */
    float *frequencies;
    float scale;
} rope_draft;

static float pair_period(const rope_draft *rope, int32_t pair) {
    return powf((float)rope->theta, (float)pair / (float)rope->pairs);
}

static double read_factor(config settings, const char *key, double fallback) {
    return config_number(settings, key, fallback, 1e-3, 1e9);
}

static double require_factor(config settings, const char *key) {
    config_require(settings, key);
    return read_factor(settings, key, 1);
}

static double read_original_context(const builder *build, const rope_draft *rope) {
    config section = config_has(build->config, ORIGINAL_CONTEXT) ? build->config : rope->settings;
    return config_int(section, ORIGINAL_CONTEXT, build->sizes.context, 1, INT32_MAX);
}

static void scale_linear(rope_draft *rope) {
    float factor = (float)require_factor(rope->settings, "factor");
    for (int32_t i = 0; i < rope->pairs; i++)
        rope->frequencies[i] /= factor;
}

/* Slows the long waves by the factor, keeps the short ones, and blends those between. */
static void scale_llama3(const builder *build, rope_draft *rope) {
    float factor = (float)require_factor(rope->settings, "factor");
    double low = require_factor(rope->settings, "low_freq_factor");
    double high = require_factor(rope->settings, "high_freq_factor");
    double original = read_original_context(build, rope);
    for (int32_t i = 0; i < rope->pairs; i++) {
        float frequency = rope->frequencies[i], wavelength = 1 / frequency * (float)(2 * M_PI);
        if (wavelength > (float)(original / low)) {
            rope->frequencies[i] = frequency / factor;
        } else if (wavelength >= (float)(original / high) && high > low) {
            float blend = (1 / wavelength * (float)original - (float)low) / (float)(high - low);
            rope->frequencies[i] = (1 - blend) * frequency / factor + blend * frequency;
        }
    }
}

static double yarn_magnitude(double factor, double share) {
    return factor <= 1 ? 1 : 0.1 * share * log(factor) + 1;
}

static float read_yarn_scale(config settings, double factor) {
    double own = config_number(settings, "mscale", 0, 0, 1e3);
    double all = config_number(settings, "mscale_all_dim", 0, 0, 1e3);
    double usual = own > 0 && all > 0 ? yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                                      : yarn_magnitude(factor, 1);
    return (float)read_factor(settings, "attention_factor", usual);
}

/* The pair that turns as often as `key` says over the original context. */
static double yarn_pair(const rope_draft *rope, const char *key, double usual, double original) {
    double turns = config_number(rope->settings, key, 0, 0, 1e9);
    return rope->pairs * log(original / ((turns > 0 ? turns : usual) * 2 * M_PI)) /
           log(rope->theta);
}

static void scale_yarn(builder *build, rope_draft *rope) {
    double original = read_original_context(build, rope);
    double factor = read_factor(rope->settings, "factor", build->sizes.context / original);
    double low = yarn_pair(rope, "beta_fast", 32, original);
    double high = yarn_pair(rope, "beta_slow", 1, original);
    if (config_bool(rope->settings, "truncate", true)) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, 2 * rope->pairs - 1);
    for (int32_t i = 0; i < rope->pairs; i++) {
        float ramp = ((float)i - (float)low) / (float)(high == low ? 0.001 : high - low);
        float kept = 1 - fminf(fmaxf(ramp, 0), 1);
        float slowed = 1 / ((float)factor * pair_period(rope, i));
        rope->frequencies[i] = slowed * (1 - kept) + rope->frequencies[i] * kept;
    }
    rope->scale = read_yarn_scale(rope->settings, factor);
    int32_t reach = (int32_t)fmin(round(original * factor), BUILD_MAX_CONTEXT);
    build->sizes.context = MAX(build->sizes.context, reach);
}

/* Gemma 4's: the first frequencies of a whole head's. The other pairs do not turn. */
static void scale_proportional(rope_draft *rope, double share) {
    float factor = (float)read_factor(rope->settings, "factor", 1);
    for (int32_t i = 0; i < rope->pairs; i++)
        rope->frequencies[i] =
            i < (int32_t)(share * rope->pairs) ? rope->frequencies[i] / factor : 0;
}

/* A GGUF file has these for Llama 3's scaling, and for Gemma 4's pairs that do not turn. */
static void divide(rope_draft *rope) {
    const json_object *list = json_get(rope->settings.object, ROPE_DIVISORS);
    for (int32_t i = 0; list && i < rope->pairs; i++) {
        double divisor = json_length(list) == (size_t)rope->pairs
                             ? json_object_get_double(json_object_array_get_idx(list, (size_t)i))
                             : 0;
        if (!(divisor >= 1e-3))
            config_refuse(rope->settings, ROPE_DIVISORS, "each pair needs one of 0.001 or more");
        else
            rope->frequencies[i] = divisor < 1e20 ? rope->frequencies[i] / (float)divisor : 0;
    }
}

static const char *type_key(config settings) {
    return config_has(settings, "rope_type") ? "rope_type" : "type";
}

static bool has_type(config settings, const char *type) {
    return strcmp(config_string(settings, type_key(settings), "default"), type) == 0;
}

static void scale(builder *build, rope_draft *rope, double share) {
    config settings = rope->settings;
    if (has_type(settings, "linear"))
        scale_linear(rope);
    else if (has_type(settings, "llama3"))
        scale_llama3(build, rope);
    else if (has_type(settings, "yarn"))
        scale_yarn(build, rope);
    else if (has_type(settings, "proportional"))
        scale_proportional(rope, share);
    else if (!has_type(settings, "default") && !has_type(settings, "mrope")) /* alike for text */
        config_refuse(settings, type_key(settings),
                      "use a checkpoint whose RoPE type is default, linear, proportional, llama3 "
                      "or yarn");
}

/* The share of a head that turns. */
static double read_share(const builder *build, config settings) {
    const char *key = "partial_rotary_factor";
    config holder = config_has(settings, key) ? settings : build->config;
    double usual = build->sizes.rotary, share = config_number(holder, key, usual ? usual : 1, 0, 1);
    if (share != 1 && !usual && !has_type(settings, "proportional"))
        config_refuse(holder, key, "this family rotates whole heads");
    return share;
}

/* M-RoPE. Sections that do not fit the head do no harm to text. */
static const uint8_t *read_axes(builder *build, const rope_draft *rope) {
    const media_needs *needs = build->images;
    uint8_t *axes = needs && needs->mrope ? BUILD_ARRAY(build, rope->pairs, uint8_t) : NULL;
    if (!axes)
        return NULL;
    const json_object *list = json_get(rope->settings.object, "mrope_section");
    bool fits = !list || json_length(list) == ROTARY_AXES;
    int64_t sections[ROTARY_AXES] = {0};
    for (size_t i = 0; fits && i < ROTARY_AXES; i++) {
        sections[i] =
            list ? json_object_get_int(json_object_array_get_idx(list, i)) : needs->sections[i];
        fits = sections[i] >= 0;
    }
    bool in_turn = needs->mrope == MROPE_INTERLEAVED;
    for (int32_t i = 0; i < rope->pairs; i++)
        axes[i] = (uint8_t)(in_turn ? (i / 3 < sections[i % 3] ? i % 3 : 0)
                                    : (i >= sections[0]) + (i >= sections[0] + sections[1]));
    if (!fits || (!in_turn && sections[0] + sections[1] + sections[2] != rope->pairs))
        error_write(build->senses_fault, INGLE_ERROR_FORMAT,
                    "config.json: \"mrope_section\" must be three numbers that add up to %d",
                    rope->pairs);
    return axes;
}

static config choose_settings(config older, config newer) {
    return older.object && json_object_object_length(older.object) ? older : newer;
}

op_rope build_read_rope_from(builder *build, rope_source source) {
    rope_draft rope = {choose_settings(source.older, source.newer), .scale = 1};
    bool in_root =
        !config_has(rope.settings, "rope_theta") && config_has(build->config, source.theta_key);
    config holder = config_has(rope.settings, "rope_theta") ? rope.settings : source.newer;
    rope.theta =
        config_number(in_root ? build->config : holder, in_root ? source.theta_key : "rope_theta",
                      source.theta, 1.001, 1e18);
    double share = read_share(build, rope.settings);
    int32_t head_size = build->sizes.head_size;
    int32_t turned =
        has_type(rope.settings, "proportional") ? head_size : (int32_t)(head_size * share);
    if (turned < 2 || turned % 2)
        fault_set(build->config.fault, INGLE_ERROR_FORMAT,
                  "config.json: \"partial_rotary_factor\" must turn an even number of a head's "
                  "columns, not %d",
                  turned);
    rope.pairs = turned / 2;
    if (!(rope.frequencies = BUILD_ARRAY(build, rope.pairs, float)))
        return (op_rope){0};
    for (int32_t i = 0; i < rope.pairs; i++)
        rope.frequencies[i] = 1 / pair_period(&rope, i);
    scale(build, &rope, share);
    divide(&rope);
    return (op_rope){rope.frequencies, rope.pairs, head_size, rope.scale, read_axes(build, &rope)};
}

config build_rope_settings(const builder *build) {
    return choose_settings(config_section(build->config, "rope_scaling"),
                           config_section(build->config, "rope_parameters"));
}

op_rope build_read_rope(builder *build) {
    config parent = build->config, newer = config_section(parent, "rope_parameters");
    if (config_has(newer, "full_attention") || config_has(newer, "sliding_attention"))
        config_refuse(parent, "rope_parameters", "this family rotates all layers alike");
    return build_read_rope_from(build, (rope_source){newer, config_section(parent, "rope_scaling"),
                                                     "rope_theta", build->sizes.theta});
}

double build_read_yarn_boost(const builder *build) {
    config settings = build_rope_settings(build);
    double magnitude = yarn_magnitude(read_factor(settings, "factor", 1),
                                      config_number(settings, "mscale_all_dim", 0, 0, 1e3));
    return has_type(settings, "default") ? 1 : magnitude * magnitude;
}

row_pattern build_rope_order(builder *build, int32_t size, int32_t first, int32_t pairs,
                             bool adjacent) {
    int32_t *order = BUILD_ARRAY(build, size, int32_t), turned = 2 * pairs;
    for (int32_t i = 0; order && i < size; i++)
        if (i < turned)
            order[i] = first + (adjacent ? i % pairs * 2 + i / pairs : i);
        else
            order[i] = i - turned < first ? i - turned : i;
    return (row_pattern){size, size, .order = order};
}
