/* The WebGPU back end's table. */
#include "backend/webgpu/webgpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* "1", "baseline" or "1:baseline" */
static bool parse_variant(const char *variant, webgpu_request *request, ingle_error *error) {
    if (!variant)
        return true;
    size_t digits = strspn(variant, "0123456789");
    const char *rest = variant + digits + (digits && variant[digits] == ':');
    request->index = (int32_t)strtol(variant, NULL, 10);
    request->baseline = strcmp(rest, "baseline") == 0;
    return (digits <= 3 && (request->baseline || (digits && !variant[digits]))) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "there is no device \"webgpu:%.64s\"; choose webgpu, webgpu:1 for a second "
                     "adapter, or webgpu:baseline",
                     variant);
}

static backend *webgpu_open(const backend_options *options, ingle_error *error) {
    webgpu_request request = {0};
    webgpu_adapter adapter = {0};
    if (!parse_variant(options->variant, &request, error))
        return NULL;
    gpu_driver *driver = webgpu_driver_open(request, &adapter, error);
    if (!driver) {
        (void)error_prefix(error, "cannot use WebGPU");
        return NULL;
    }
    driver->slices_tiles = driver->has_watchdog = true;
    backend *device = gpu_open(&backend_webgpu, driver, options, error);
    if (!device)
        return NULL;
    const char *note = request.baseline ? ", baseline" : "";
    snprintf(device->description, sizeof device->description, "webgpu (%.44s%s)", adapter.name,
             note);
    snprintf(device->identity, sizeof device->identity, "%s; %s; subgroups of %u%s%s", adapter.name,
             adapter.driver, adapter.features.subgroup, adapter.features.f16 ? ", f16" : "", note);
    device->software = adapter.software;
    return device;
}

#define GATES "GATE_SILU GATE_GELU GATE_SIGMOID GATE_CLAMPED"
static const backend_features features = {
    .ops = {[OP_EMBED] = "scale stays_mapped",
            [OP_NORM] = "adds scale",
            [OP_MATMUL] = ("bias MATMUL_STORE MATMUL_ADD MATMUL_SWIGLU " GATES),
            [OP_ROPE] = "axes",
            [OP_KV_WRITE] = "sliding_window values_in_keys",
            [OP_ATTEND] = ("sliding_window values_in_keys chunked sinks growth " EVERY_MASK),
            [OP_GATHER] = "recalls",
            [OP_PERMUTE] = "",
            [OP_ADD] = "",
            [OP_LORA] = "",
            [OP_EXPORT] = "",
            [OP_SAMPLE] = "soft_cap",
            [OP_GATE] = GATES,
            [OP_HEADS] = "kept",
            [OP_EXPERTS] = ("sigmoid normalizes router.bias scales groups SHARED_NONE SHARED_PLAIN "
                            "SHARED_GATED bias weighs_input adds " GATES),
            [OP_DELTA_NET] = "",
            [OP_SUPPLY] = "adds",
            [OP_LAYER_NORM] = "",
            [OP_ACTIVATE] = EVERY_ACTIVATION,
            [OP_MERGE] = "averages",
            [OP_INPUT] = "",
            [OP_OUTPUT] = ""},
    .formats = GPU_FORMATS,
};

const backend_type backend_webgpu = {"webgpu",
                                     webgpu_open,
                                     gpu_measure,
                                     gpu_compile,
                                     gpu_submit,
                                     gpu_wait,
                                     gpu_close,
                                     .features = &features,
                                     .has_adapters = true,
                                     .needs_self_test = true,
                                     .is_installed = webgpu_is_installed,
                                     .transfer = gpu_transfer};
