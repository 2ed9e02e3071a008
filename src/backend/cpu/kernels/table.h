/* Compiles every kernel over an instruction set's primitives, into the table named KERNELS. */
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/logits.h"
#include "backend/cpu/kernels/matmul.h"
#include "backend/cpu/kernels/rows.h"
#include "backend/cpu/kernels/small_floats.h"

static void multiply(const cpu_matmul *job, float *results) {
    (job->format.mode ? small_matmuls[job->format.mode] : usual_matmul(job->format))(job,
                                                                                     (vf *)results);
}

const cpu_kernels KERNELS = {
    .name = KERNELS_NAME,
    .panel_rows = PANEL_ROWS,
    .max_tile_tokens = TILE_TOKENS,
    .tile_tokens = tile_tokens,
    .pack_input = pack_input,
    .multiply = multiply,
    .gate = gate,
    .deliver = deliver,
    .normalize = normalize,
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
