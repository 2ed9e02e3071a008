/* Compiles every kernel over an instruction set's primitives, into the table named KERNELS. */
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/inputs.h"
#include "backend/cpu/kernels/logits.h"
#include "backend/cpu/kernels/lora.h"
#include "backend/cpu/kernels/matmul.h"
#include "backend/cpu/kernels/matmul_runs.h"
#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/kernels/shorts.h"
#include "backend/cpu/kernels/small_floats.h"

static void pack_input(const float *row, int32_t columns, input_form form, uint8_t *tile,
                       int32_t token, int32_t tokens) {
    if (form.span == SHORT_SPAN)
        pack_shorts(row, columns, tile, token, tokens);
    else
        pack_floats_or_bytes(row, columns, form, tile, token, tokens);
}

static void multiply(const cpu_matmul *job, float *results) {
    /* By the type of floats; else the second is for inputs in spans of 64. */
    static void (*const kernels[FORMAT_COUNT][3])(const cpu_matmul *job, vf *results) = {
        [FORMAT_FLOATS] = {[FLOAT_F32] = multiply_f32, multiply_f16, multiply_bf16},
        [FORMAT_AFFINE2] = {multiply_2, multiply_2_long},
        [FORMAT_AFFINE3] = {multiply_3, multiply_3_long},
        [FORMAT_AFFINE4] = {multiply_4, multiply_4_long},
        [FORMAT_AFFINE5] = {multiply_5},
        [FORMAT_AFFINE6] = {multiply_6},
        [FORMAT_AFFINE8] = {multiply_8},
        [FORMAT_MXFP4] = {multiply_mxfp4},
        [FORMAT_MXFP8] = {multiply_mxfp8},
        [FORMAT_NVFP4] = {multiply_nvfp4},
        [FORMAT_NVFP4_SCALED] = {multiply_scaled_nvfp4},
        [FORMAT_FP8] = {multiply_fp8},
    };
    weight_format format = job->format;
    if (format_is_shorts(format)) {
        multiply_shorts(job, (vf *)results);
        return;
    }
    if (format_has_runs(format)) {
        multiply_runs(job, (vf *)results);
        return;
    }
    int32_t variant = format_is_quantized(format) ? input_span(format) / 64 : (int32_t)format.type;
    kernels[format.id][variant](job, (vf *)results);
}

const cpu_kernels KERNELS = {
    .name = KERNELS_NAME,
    .panel_rows = PANEL_ROWS,
    .max_tile_tokens = TILE_TOKENS,
    .has_shorts = DOT_HAS_SHORTS,
    .tile_tokens = tile_tokens,
    .form_of = form_of,
    .pack_input = pack_input,
    .multiply = multiply,
    .multiply_band = multiply_band,
    .read_runs = read_runs,
    .gate = gate,
    .deliver = deliver,
    .shrink = shrink,
    .expand = expand,
    .normalize = normalize,
    .layer_norm = layer_norm,
    .activate = activate,
    .soft_cap = soft_cap,
    .convolve = convolve,
    .recur = recur,
    .rotate = rotate,
    .store = store,
    .attend = attend,
    .merge = merge,
    .finish = finish,
    .highest = highest,
    .find = find,
    .mass = mass,
};
