#include "checkpoint/quantizer.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/tiles.h"
#include "checkpoint/widening.h"

#include <stdio.h>
#include <strings.h>

#define SETTINGS "quantization_config"

/* Whether the text is one of the words, in any case. A word may end with a star. */
static bool is_among(const char *text, const char *words) {
    for (size_t size; *words; words += size + (words[size] == ' ')) {
        size = strcspn(words, " ");
        bool is_open = words[size - 1] == '*';
        if (strncasecmp(text, words, size - is_open) == 0 && (is_open || !text[size]))
            return true;
    }
    return false;
}

/* ---- Finding the settings -------------------------------------------------------------------- */

static const struct method {
    const char *spellings, *name;
    const char *widths; /* that it may have; 16 and 32 leave a module in floats */
    qweight_packing packing;
    const char *file, *mark; /* of its own, and a key that tells it from others of that name */
} methods[] = {
    {"fp8 fbgemm_fp8 mxfp8", "FP8", "8"},
    {"compressed-tensors compressed_tensors", "compressed-tensors", "2 3 4 5 6 8 16 32"},
    {"modelopt modelopt_*", "ModelOpt", "4 8 16 32", PACKING_NONE, "hf_quant_config.json",
     "quantization"},
    {"gptq", "GPTQ", "2 3 4 8 16 32", PACKING_GPTQ, "quantize_config.json", "bits"},
    {"awq", "AWQ", "4 16 32", PACKING_AWQ, "quant_config.json", "w_bit"},
    {"auto-round auto_round intel/auto-round", "AutoRound", "2 3 4 8 16 32", PACKING_GPTQ},
};

enum { METHOD_MODELOPT = 2, METHOD_AUTO_ROUND = 5 };

static const struct method *find_method(const json_object *settings) {
    const char *name = json_get_string(settings, "quant_method");
    if (!name && (json_get(settings, "quant_algo") || json_get(settings, "producer")))
        return &methods[METHOD_MODELOPT];
    for (size_t i = 0; name && i < COUNT_OF(methods); i++)
        if (is_among(name, methods[i].spellings))
            return &methods[i];
    return NULL;
}

static json_object *find_settings(const json_object *root) {
    json_object *settings = json_get(root, SETTINGS);
    if (!settings)
        settings = json_get(json_get(root, "text_config"), SETTINGS);
    return settings ? settings : json_get(root, "compression_config");
}

static bool add_missing(json_object *settings, const json_object *more) {
    json_object_iter member;
    if (json_object_is_type(more, json_type_object))
        json_object_object_foreachC(more, member) {
            if (member.val && !json_get(settings, member.key) &&
                !json_put(settings, member.key, json_object_get(member.val)))
                return false;
        }
    return true;
}

static bool add_file(json_object *root, const struct method *method, const json_object *file) {
    char spelling[32];
    snprintf(spelling, sizeof spelling, "%.*s", (int)strcspn(method->spellings, " "),
             method->spellings);
    if (!find_settings(root) && !json_put(root, SETTINGS, json_object_new_object()))
        return false;
    json_object *settings = find_settings(root);
    return add_missing(settings, file) && (json_get(settings, "quant_method") ||
                                           json_put_string(settings, "quant_method", spelling));
}

bool quantizer_read_files(const char *folder, json_object *root, ingle_error *error) {
    bool ok = true;
    for (const struct method *method = methods; ok && method < methods + COUNT_OF(methods);
         method++) {
        const json_object *settings = find_settings(root);
        json_object *file = NULL;
        if (!method->file || json_get(root, "quantization") ||
            (settings && find_method(settings) != method))
            continue;
        ok = json_read_object(folder, method->file, false, &file, error) &&
             (!json_get(file, method->mark) || add_file(root, method, file) || error_memory(error));
        json_object_put(file);
    }
    return ok;
}

/* ---- Refusing them --------------------------------------------------------------------------- */

#define AWQ_LAYOUTS "gemm awqlinearversion.gemm"

/* Wherever they are in the settings, these keys may have only these values. */
static const struct {
    const char *keys, *values, *remedy;
} choices[] = {
    {"format checkpoint_format",
     "dense int-quantized float-quantized naive-quantized pack-quantized nvfp4-pack-quantized "
     "mxfp4-pack-quantized mxfp8-quantized mixed-precision e4m3 gptq gptq_v2 " AWQ_LAYOUTS,
     "use a checkpoint in its quantizer's usual layout"},
    {"packing_format",
     "auto auto_round auto_round:gptqmodel auto_round:auto_gptq auto_round:gptq "
     "auto_round:auto_awq auto_round:awq auto_round:llm_compressor auto_round:fp8 "
     "auto_round:fp8_static",
     "use a checkpoint that is packed as auto_gptq, auto_awq or llm_compressor"},
    {"quant_algo",
     "mixed_precision none unquantized fp8 fp8_per_channel_per_token fp8_pb_wo fp8_block_scales "
     "mxfp8 nvfp4 w4a16_nvfp4 w4a8_nvfp4_fp8 mxfp4 w4a16_mxfp4 w4a8_mxfp4_fp8 int8_wo int8_pb_wo "
     "w8a16",
     "use a checkpoint in FP8 or NVFP4"},
    {"data_type", "int* fp fp8 fp8_sym fp16 bf16 float* bfloat16 mx_fp* nv_fp*",
     "use a checkpoint of integers, FP8, MXFP4 or NVFP4"},
    {"fmt", "e4m3", "use a checkpoint in E4M3"},
    {"pack_dtype", "int32 torch.int32", "use a checkpoint that is packed in int32"},
};

static bool is_set(const json_object *value) {
    return json_object_is_type(value, json_type_object) ? json_object_object_length(value) > 0
                                                        : json_object_get_boolean(value);
}

static void refuse_values(config section) {
    json_object_iter member;
    json_object_object_foreachC(section.object, member) {
        const char *value = json_get_string(section.object, member.key);
        for (size_t i = 0; value && i < COUNT_OF(choices); i++)
            if (is_among(member.key, choices[i].keys) && !is_among(value, choices[i].values))
                config_refuse(section, member.key, choices[i].remedy);
    }
}

/* Those that say that they apply to weights were applied before the weights were saved. */
static bool transforms_activations(const json_object *transforms) {
    const json_object *groups = json_get(transforms, "config_groups");
    if (!json_object_is_type(groups, json_type_object))
        return is_set(transforms);
    json_object_iter group;
    json_object_object_foreachC(groups, group) {
        const json_object *uses = json_get(group.val, "apply");
        if (!json_length(uses))
            return true;
        for (size_t i = 0; i < json_length(uses); i++) {
            const char *place = json_get_string(json_object_array_get_idx(uses, i), "location");
            if (!place || !is_among(place, "weight_input weight_output"))
                return true;
        }
    }
    return false;
}

static void refuse_features(const quantizer *self) {
    static const char *const features[] = {"is_marlin_format", "adapter",
                                           "rotation",         "rotation_config",
                                           "hadamard_config",  "spinquant_config"};
    config settings = self->settings;
    const char *remedy = "use a checkpoint that was quantized without it";
    for (size_t i = 0; i < COUNT_OF(features); i++)
        if (is_set(json_get(settings.object, features[i])))
            config_refuse(settings, features[i], remedy);
    if (transforms_activations(json_get(settings.object, "transform_config")))
        config_refuse(settings, "transform_config", remedy);
    const char *sparse = json_get_string(json_get(settings.object, "sparsity_config"), "format");
    if (sparse && !is_among(sparse, "dense"))
        fault_set(settings.fault, INGLE_ERROR_UNSUPPORTED,
                  "config.json: \"sparsity_config\": the format \"%.80s\" is not supported; use a "
                  "checkpoint whose weights are stored densely",
                  sparse);
    if (self->packing != PACKING_AWQ)
        return;
    const char *layout = json_get_string(settings.object, "version");
    const char *backend = json_get_string(settings.object, "backend");
    if (layout && !is_among(layout, AWQ_LAYOUTS))
        config_refuse(settings, "version", "use an AWQ checkpoint in the gemm layout");
    if (backend && is_among(backend, "llm-awq llm_awq"))
        config_refuse(settings, "backend", "use an AWQ checkpoint in the gemm layout");
}

/* ---- Reading them ---------------------------------------------------------------------------- */

static void add_size(config section, size_list *sizes, int32_t size) {
    for (size_t i = 0; i < sizes->count; i++)
        if (sizes->items[i] == size)
            return;
    if (sizes->count == QUANTIZER_MAX_SIZES)
        fault_set(section.fault, INGLE_ERROR_LIMIT,
                  "config.json: \"" SETTINGS "\" is limited to %d sizes of groups or blocks",
                  QUANTIZER_MAX_SIZES);
    else
        sizes->items[sizes->count++] = size;
}

static void read_block(quantizer *self, config section, const char *key) {
    const json_object *block = json_get(section.object, key);
    int32_t sizes[2] = {0};
    for (size_t i = 0; json_length(block) == 2 && i < 2; i++)
        sizes[i] = json_object_get_int(json_object_array_get_idx(block, i));
    if (sizes[0] < 1 || sizes[1] < 1) {
        config_refuse(section, key, "it must be a block's rows and columns, such as [128, 128]");
        return;
    }
    add_size(section, &self->heights, sizes[0]);
    add_size(section, &self->groups, sizes[1]);
}

static void read_member(quantizer *self, const char *widths, config section, const char *key) {
    json_object *value = json_get(section.object, key);
    if (is_among(key, "bits num_bits w_bit")) {
        char bits[16];
        int32_t width = config_int(section, key, 4, 1, 32);
        snprintf(bits, sizeof bits, "%d", width);
        if (!is_among(bits, self->packing == PACKING_AWQ ? "4 16 32" : widths))
            fault_set(section.fault, INGLE_ERROR_UNSUPPORTED,
                      "config.json: \"%s\": %d is not supported for %s; use a checkpoint of "
                      "another width",
                      key, width, self->name);
        self->widths |= width <= 8 ? 1u << width : 0;
    } else if (is_among(key, "group_size q_group_size") && json_is_number(value)) {
        int32_t group = config_int(section, key, 0, -1, INT32_MAX);
        self->has_whole_rows |= group < 1;
        if (group > 0)
            add_size(section, &self->groups, group);
    } else if (is_among(key, "weight_block_size block_structure") ||
               (is_among(key, "group_size") && json_length(value))) {
        read_block(self, section, key);
    } else if (is_among(key, "sym symmetric zero_point")) {
        self->has_symmetric |= json_object_get_boolean(value) != is_among(key, "zero_point");
    }
}

bool quantizer_orders_columns(const json_object *section) {
    const char *order = json_get_string(section, "actorder");
    if (order)
        return is_among(order, "group dynamic");
    return is_set(json_get(section, "actorder")) ||
           (is_set(json_get(section, "desc_act")) && !is_set(json_get(section, "static_groups")));
}

/* Quantizers keep a module's own settings in many places, but under few names. */
static void read_section(quantizer *self, const char *widths, config section) {
    if (json_get(section.object, "bits") || json_get(section.object, "num_bits")) {
        bool is_ordered = quantizer_orders_columns(section.object);
        self->has_ordered |= is_ordered;
        self->is_all_ordered &= is_ordered;
    }
    if (json_get(section.object, "num_bits")) { /* the defaults of compressed-tensors */
        self->has_symmetric |= !json_get(section.object, "symmetric");
        self->has_whole_rows |=
            !json_get(section.object, "group_size") && !json_get(section.object, "block_structure");
    }
    refuse_values(section);
    json_object_iter member;
    json_object_object_foreachC(section.object, member) {
        if (!member.val || is_among(member.key, "input_activations output_activations "
                                                "kv_cache_scheme sparsity_config meta producer"))
            continue;
        if (json_object_is_type(member.val, json_type_object))
            read_section(self, widths, config_section(section, member.key));
        else
            read_member(self, widths, section, member.key);
    }
}

static qweight_packing read_packing(const struct method *method, const json_object *settings) {
    const char *keys[] = {"checkpoint_format", "format", "packing_format", "backend"};
    for (size_t i = 0; method->packing && i < COUNT_OF(keys); i++) {
        const char *name = json_get_string(settings, keys[i]);
        if (!name || (i >= 2 && method != &methods[METHOD_AUTO_ROUND]))
            continue;
        if (is_among(name, "auto_round:auto_awq auto_round:awq"))
            return PACKING_AWQ;
        if (is_among(name, "gptq_v2 auto_round auto_round:gptqmodel"))
            return PACKING_GPTQ_V2;
        if (i < 3)
            break;
    }
    return method->packing;
}

static void read_settings(quantizer *self, const struct method *method) {
    const json_object *settings = self->settings.object;
    json_object *writers = json_get(json_get(settings, "meta"), "quantizer");
    const char *writer = writers ? json_object_get_string(writers) : NULL;
    self->packing = read_packing(method, settings);
    self->zeros_wrap = writer && strstr(writer, "gptqmodel");
    self->is_all_ordered = true;
    refuse_features(self);
    read_section(self, method->widths, self->settings);
    self->is_all_ordered &= self->has_ordered;
    if (method == &methods[METHOD_MODELOPT] || !self->groups.count) { /* neither need name any */
        add_size(self->settings, &self->groups, 128);
        add_size(self->settings, &self->heights, 128);
        self->has_whole_rows = true;
        self->has_symmetric |= method == &methods[METHOD_MODELOPT];
    }
    if (self->packing ? self->packing != PACKING_AWQ && !json_get(settings, "sym") : !self->widths)
        self->has_symmetric = true;
}

void quantizer_open(checkpoint *source) {
    json_object *settings = find_settings(source->json);
    const struct method *method = find_method(settings);
    if (!method || config_has(source->root, "quantization"))
        return;
    quantizer *self = source->quantizer = checkpoint_allocate(source, 1, sizeof *self);
    if (!self)
        return;
    *self = (quantizer){method->name, {settings, &source->fault}};
    read_settings(self, method);
    json_object *inner = json_get(settings, "quantization"); /* as in hf_quant_config.json */
    if (!add_missing(settings, inner))
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
}

void quantizer_close(quantizer *self) {
    if (self)
        tiles_free(self->tiles);
}

/* ---- Quantizing again ------------------------------------------------------------------------ */

const weight *quantizer_prepare(checkpoint *source, const weight *matrix, weight_format wanted) {
    int32_t bits = format_bits(matrix->format);
    bool stays = !format_is_quantized(wanted) || format_bits(wanted) == bits ||
                 (bits == 8 && matrix->columns % wanted.group);
    if (!bits || (stays && !source->only_plans)) {
        source->quantizer->is_used |= bits || matrix->source == WEIGHT_REPACKED;
        return matrix;
    }
    if (bits < 8)
        fault_set(&source->fault, INGLE_ERROR_ARGUMENT,
                  "the checkpoint is already quantized to %d bits, by %s; use it as it is, or "
                  "quantize the model's float checkpoint",
                  bits, source->quantizer->name);
    return view_widen(source, matrix, FLOAT_BF16);
}
