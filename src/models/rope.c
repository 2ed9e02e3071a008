/* Rotary frequencies. Each step is taken in the precision that transformers takes it in, because a
 * last-bit difference in a frequency grows with the position. */
#include "models/builder.h"

#include "base/memory.h"

#include <math.h>

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

typedef struct rope_draft {
    config settings;
    double theta;
    int32_t pairs;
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

static void refuse_variants(config settings) {
    if (config_number(settings, "partial_rotary_factor", 1, 0, 1) != 1)
        config_refuse(settings, "partial_rotary_factor", "this family rotates whole heads");
    if (config_bool(settings, "rope_traditional", false))
        config_refuse(settings, "rope_traditional", "this family pairs the halves of a head");
}

static void read_settings(config parent, rope_draft *rope) {
    config newer = config_section(parent, "rope_parameters");
    config older = config_section(parent, "rope_scaling");
    rope->settings = older.object && json_object_object_length(older.object) ? older : newer;
    config holder = config_has(rope->settings, "rope_theta") ? rope->settings
                    : config_has(parent, "rope_theta")       ? parent
                                                             : newer;
    rope->theta = config_number(holder, "rope_theta", 10000, 1.001, 1e18);
    if (config_has(newer, "full_attention") || config_has(newer, "sliding_attention"))
        config_refuse(parent, "rope_parameters", "this family rotates all layers alike");
    refuse_variants(parent);
    refuse_variants(rope->settings);
}

op_rope build_read_rope(builder *build) {
    rope_draft rope = {.pairs = build->sizes.head_size / 2, .scale = 1};
    read_settings(build->config, &rope);
    if (!checkpoint_ok(build->source))
        return (op_rope){0};
    rope.frequencies = arena_array(&build->code->constants, (size_t)rope.pairs, sizeof(float));
    if (!rope.frequencies) {
        build->code->failed = true;
        return (op_rope){0};
    }
    for (int32_t i = 0; i < rope.pairs; i++)
        rope.frequencies[i] = 1 / pair_period(&rope, i);

    const char *key = config_has(rope.settings, "rope_type") ? "rope_type" : "type";
    const char *type = config_string(rope.settings, key, "default");
    if (strcmp(type, "linear") == 0)
        scale_linear(&rope);
    else if (strcmp(type, "llama3") == 0)
        scale_llama3(build, &rope);
    else if (strcmp(type, "yarn") == 0)
        scale_yarn(build, &rope);
    else if (strcmp(type, "default") != 0)
        config_refuse(rope.settings, key,
                      "use a checkpoint whose RoPE type is default, linear, llama3 or yarn");
    return (op_rope){rope.frequencies, rope.pairs, build->sizes.head_size, rope.scale};
}
