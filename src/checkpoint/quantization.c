#include "checkpoint/quantization.h"

#include "base/memory.h"

#define REMEDY \
    "use the model's float checkpoint, with --quantize if you like, or one converted by mlx-lm"

static const struct {
    const char *name;
    int32_t bits, group;
} modes[] = {
    [MODE_AFFINE] = {"affine", 4, 64},
    [MODE_MXFP4] = {"mxfp4", 4, 32},
    [MODE_MXFP8] = {"mxfp8", 8, 32},
    [MODE_NVFP4] = {"nvfp4", 4, 16},
};

bool quantization_has_bits(int32_t bits) {
    return bits >= 2 && bits <= 8 && bits != 7;
}

const char *quantization_mode_name(weight_mode mode) {
    return modes[mode].name;
}

weight_format quantization_usual(weight_mode mode) {
    return (weight_format){FLOAT_BF16, modes[mode].bits, modes[mode].group, mode};
}

static bool is_of_experts(config settings) {
    return strcmp(config_string(settings, "quant_method", ""), modes[MODE_MXFP4].name) == 0;
}

bool quantization_of_experts(config root) {
    return is_of_experts(config_section(root, "quantization_config"));
}

config quantization_open(config root) {
    config settings = config_section(root, "quantization");
    if (!settings.object && !quantization_of_experts(root))
        settings = config_section(root, "quantization_config");
    if (config_has(settings, "quant_method"))
        config_refuse(settings, "quant_method", REMEDY);
    else if (config_has(settings, "load_in_4bit") || config_has(settings, "load_in_8bit"))
        fault_set(root.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: bitsandbytes weights are not supported; " REMEDY);
    return settings;
}

static weight_mode read_mode(config settings) {
    const char *name = config_string(settings, "mode", modes[MODE_AFFINE].name);
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++)
        if (strcmp(name, modes[mode].name) == 0)
            return (weight_mode)mode;
    config_refuse(settings, "mode", "use a checkpoint in affine, mxfp4, mxfp8 or nvfp4");
    return MODE_AFFINE;
}

weight_format quantization_read(config settings) {
    weight_format usual = quantization_usual(read_mode(settings)), format = usual;
    format.bits = config_int(settings, "bits", usual.bits, 1, 32);
    format.group = config_int(settings, "group_size", usual.group, 1, INT32_MAX);
    if (format.mode != MODE_AFFINE && !weight_formats_equal(format, usual))
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: %s has %d bits in groups of %d, not %d in groups of %d",
                  modes[format.mode].name, usual.bits, usual.group, format.bits, format.group);
    if (!quantization_has_bits(format.bits))
        config_refuse(settings, "bits", "use a checkpoint of 2, 3, 4, 5, 6 or 8 bits");
    if (format.group != usual.group && format.group != 32 && format.group != 128)
        config_refuse(settings, "group_size", "use a checkpoint with groups of 32, 64 or 128");
    return format;
}

bool quantization_check_bits(int32_t bits, ingle_error *error) {
    return !bits || quantization_has_bits(bits) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "cannot quantize to %d bits; choose 2, 3, 4, 5, 6 or 8", bits);
}
