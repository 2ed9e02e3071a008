/* The two halves of a low-rank product, over an instruction set's primitives. A tile keeps
 * LORA_SUMS sums in registers: of one token, or shared out among LORA_TOKENS. */
#pragma once

enum { LORA_SUMS = 8 };

/* A tile that reaches past the job's tokens or ranks does the last again. */
INLINE void shrink_tile(const cpu_lora *job, int32_t first, const int32_t tokens) {
    const int32_t ranks = LORA_SUMS / tokens, count = job->piece.inputs;
    const float *rows[LORA_TOKENS], *down[LORA_SUMS];
    vf sums[LORA_SUMS] = {0};
    for (int32_t token = 0; token < tokens; token++)
        rows[token] = job->rows + (size_t)MIN(token, job->tokens - 1) * job->row_stride;
    for (int32_t k = 0; k < ranks; k++)
        down[k] = job->term->down + (size_t)MIN(first + k, job->end - 1) * (size_t)count;
    int32_t at = 0;
    for (; at + LANES <= count; at += LANES) {
        UNROLLED
        for (int32_t i = 0; i < LORA_SUMS; i++)
            sums[i] = vf_fma(vf_load(rows[i / ranks] + at), vf_load(down[i % ranks] + at), sums[i]);
    }
    float totals[LORA_SUMS];
    UNROLLED
    for (int32_t i = 0; i < LORA_SUMS; i++)
        totals[i] = vf_sum(sums[i]);
    for (int32_t token = 0; token < job->tokens; token++)
        for (int32_t k = 0; k < MIN(ranks, job->end - first); k++) {
            float total = totals[token * ranks + k];
            for (int32_t i = at; i < count; i++)
                total += rows[token][i] * down[k][i];
            job->inner[(size_t)token * job->inner_stride + (size_t)(first + k)] = total;
        }
}

static void shrink(const cpu_lora *job) {
    for (int32_t k = job->first; job->tokens == 1 && k < job->end; k += LORA_SUMS)
        shrink_tile(job, k, 1);
    for (int32_t k = job->first; job->tokens > 1 && k < job->end; k += LORA_SUMS / LORA_TOKENS)
        shrink_tile(job, k, LORA_TOKENS);
}

static void expand_into(const cpu_lora *job, int32_t token, int32_t at, vf sum) {
    const lora_term *term = job->term;
    float *output = job->rows + (size_t)token * job->row_stride + at;
    int32_t left = job->end - at;
    vf values = vf_load_some(output, left, 0);
    if (term->gain)
        values *= vf_load_some(term->gain + at, left, 0);
    if (term->bias)
        values += vf_load_some(term->bias + at, left, 0);
    vf_store_some(output, values + sum, left);
}

/* Takes whole tiles from `at` on, and returns where they end. */
INLINE int32_t expand_tiles(const cpu_lora *job, int32_t at, const int32_t tokens) {
    const int32_t vectors = LORA_SUMS / tokens;
    const float *inner[LORA_TOKENS];
    for (int32_t token = 0; token < tokens; token++)
        inner[token] = job->inner + (size_t)MIN(token, job->tokens - 1) * job->inner_stride;
    for (; at + vectors * LANES <= job->end; at += vectors * LANES) {
        const float *up = job->term->up + at;
        vf sums[LORA_SUMS] = {0};
        for (int32_t k = 0; k < job->term->rank; k++, up += job->piece.outputs) {
            UNROLLED
            for (int32_t i = 0; i < LORA_SUMS; i++)
                sums[i] = vf_fma(vf_splat(inner[i / vectors][k]),
                                 vf_load(up + (size_t)(i % vectors) * LANES), sums[i]);
        }
        UNROLLED
        for (int32_t i = 0; i < LORA_SUMS; i++)
            if (i / vectors < job->tokens)
                expand_into(job, i / vectors, at + i % vectors * LANES, sums[i]);
    }
    return at;
}

static void expand(const cpu_lora *job) {
    int32_t at = job->tokens == 1 ? expand_tiles(job, job->first, 1)
                                  : expand_tiles(job, job->first, LORA_TOKENS);
    for (; at < job->end; at += LANES)
        for (int32_t token = 0; token < job->tokens; token++) {
            const float *inner = job->inner + (size_t)token * job->inner_stride;
            const float *up = job->term->up + at;
            vf sum = {0};
            for (int32_t k = 0; k < job->term->rank; k++, up += job->piece.outputs)
                sum = vf_fma(vf_splat(inner[k]), vf_load_some(up, job->end - at, 0), sum);
            expand_into(job, token, at, sum);
        }
}
