#include "checkpoint/quantization.h"

#include "base/memory.h"

#define REMEDY                                                                                  \
    "use the model's float checkpoint, with --quantize if you like, or one from mlx-lm, or in " \
    "GGUF, FP8, compressed-tensors, ModelOpt, AWQ or GPTQ"

static const struct {
    const char *name;
    format_id usual;
} modes[] = {
    [MODE_AFFINE] = {"affine", FORMAT_AFFINE4},
    [MODE_MXFP4] = {"mxfp4", FORMAT_MXFP4},
    [MODE_MXFP8] = {"mxfp8", FORMAT_MXFP8},
    [MODE_NVFP4] = {"nvfp4", FORMAT_NVFP4},
};

bool quantization_find_width(int32_t bits, format_id *id, ingle_error *error) {
    for (format_id each = FORMAT_AFFINE2; each <= FORMAT_AFFINE8; each++)
        if (format_table[each].bits == bits) {
            *id = each;
            return true;
        }
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "cannot quantize to %d bits; choose 2, 3, 4, 5, 6 or 8", bits);
}

bool quantization_find_mode(const char *name, format_id *id) {
    for (size_t mode = 0; mode < COUNT_OF(modes); mode++)
        if (strcmp(name, modes[mode].name) == 0) {
            *id = modes[mode].usual;
            return true;
        }
    return false;
}

const char *quantization_mode_name(weight_format format) {
    return modes[format_mode(format)].name;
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

weight_format quantization_read(config settings) {
    format_id id = FORMAT_AFFINE4;
    if (!quantization_find_mode(config_string(settings, "mode", modes[MODE_AFFINE].name), &id))
        config_refuse(settings, "mode", "use a checkpoint in affine, mxfp4, mxfp8 or nvfp4");
    const format_traits *usual = &format_table[id];
    int32_t bits = config_int(settings, "bits", usual->bits, 1, 32);
    int32_t group = config_int(settings, "group_size", usual->group, 1, INT32_MAX);
    if (usual->mode != MODE_AFFINE && (bits != usual->bits || group != usual->group))
        fault_set(settings.fault, INGLE_ERROR_FORMAT,
                  "config.json: %s has %d bits in groups of %d, not %d in groups of %d",
                  usual->name, usual->bits, usual->group, bits, group);
    if (usual->mode == MODE_AFFINE && !quantization_find_width(bits, &id, NULL))
        config_refuse(settings, "bits", "use a checkpoint of 2, 3, 4, 5, 6 or 8 bits");
    if (!format_has_group(id, group))
        config_refuse(settings, "group_size", "use a checkpoint with groups of 32, 64 or 128");
    return (weight_format){FLOAT_BF16, id, group};
}

bool quantization_write(json_object *settings, weight_format format) {
    return json_put_integer(settings, "group_size", format.group) &&
           json_put_integer(settings, "bits", format_bits(format)) &&
           json_put_string(settings, "mode", quantization_mode_name(format));
}
