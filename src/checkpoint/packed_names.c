#include "checkpoint/packed_names.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "checkpoint/names.h"

#include <stdio.h>

/* A stack of experts may be a tensor and no module, and an underscore then joins its names. */
const tensor *packed_find_any(const checkpoint *source, const char *module, bool is_stack,
                              const char *const *names) {
    const tensor *found = NULL;
    for (; !found && *names; names++)
        for (const char *joint = is_stack ? "_." : "."; !found && *joint; joint++) {
            char suffix[32];
            snprintf(suffix, sizeof suffix, "%c%s", *joint, *names);
            found = names_find(source, module, suffix);
        }
    return found;
}

const tensor *packed_find(const checkpoint *source, const char *module) {
    const tensor *codes = packed_find_any(source, module, false, NAMES("qweight", "weight_packed"));
    if (codes || !source->quantizer)
        return codes;
    if (!(codes = names_find(source, module, ".weight")) &&
        !(codes = names_find(source, module, "")))
        return NULL;
    bool is_stack = codes->rank > 2;
    return !is_floats(codes) || packed_find_any(source, module, is_stack, SCALE_NAMES) ||
                   packed_find_any(source, module, is_stack, NAMES("pre_quant_scale"))
               ? codes
               : NULL;
}

/* Whether it only serves to round activations or the KV cache, or is read elsewhere. */
static bool leaves_weights_alone(const char *name) {
    static const char *const starts[] = {"input_", "output_", "activation_", "qscale_act",
                                         "q_",     "k_",      "v_",          "kv_"};
    bool is_known = strcmp(name, "bias") == 0 || string_ends_with(name, "amax");
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        is_known |= string_starts_with(name, starts[i]);
    return is_known && !strstr(name, "pre_quant_scale");
}

/* The tensors are sorted, so a module's are neighbours. */
void packed_refuse_unused(checkpoint *source, const char *module, const tensor *const *used,
                          size_t used_count, const char *part) {
    full_name name = names_in_full(source, module);
    const tensor *first = source->tensors.tensors, *end = first + source->tensors.count;
    const tensor *at = used[0];
    while (at > first && string_starts_with(at[-1].name, name.text))
        at--;
    for (; at < end && string_starts_with(at->name, name.text); at++) {
        const char *suffix = at->name + strlen(name.text);
        bool is_refused = (*suffix == '.' || (*suffix == '_' && used[0]->rank > 2)) &&
                          !leaves_weights_alone(suffix + 1) && strstr(suffix, part);
        for (size_t i = 0; i < used_count; i++)
            is_refused &= at != used[i];
        if (is_refused)
            fault_set(&source->fault, INGLE_ERROR_UNSUPPORTED,
                      "tensor %.200s is not supported, and may change the module's result; use a "
                      "checkpoint that was quantized without it",
                      at->name);
    }
}
