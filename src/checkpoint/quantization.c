#include "checkpoint/quantization.h"

#define REMEDY "use the model's float checkpoint, with --quantize if you like, or an MLX affine one"

bool quantization_has_bits(int32_t bits) {
    return bits >= 2 && bits <= 8 && bits != 7;
}

config quantization_open(config root) {
    config settings = config_section(root, "quantization");
    if (!settings.object)
        settings = config_section(root, "quantization_config");
    if (config_has(settings, "quant_method"))
        config_refuse(settings, "quant_method", REMEDY);
    else if (config_has(settings, "load_in_4bit") || config_has(settings, "load_in_8bit"))
        fault_set(root.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: bitsandbytes weights are not supported; " REMEDY);
    return settings;
}

void quantization_read(config settings, weight_format *format) {
    if (strcmp(config_string(settings, "mode", "affine"), "affine") != 0)
        config_refuse(settings, "mode", REMEDY);
    format->bits = config_int(settings, "bits", 4, 1, 32);
    format->group = config_int(settings, "group_size", QUANTIZATION_DEFAULT_GROUP, 1, INT32_MAX);
    if (!quantization_has_bits(format->bits))
        config_refuse(settings, "bits", "use a checkpoint of 2, 3, 4, 5, 6 or 8 bits");
    if (format->group != 32 && format->group != 64 && format->group != 128)
        config_refuse(settings, "group_size", "use a checkpoint with groups of 32, 64 or 128");
}
