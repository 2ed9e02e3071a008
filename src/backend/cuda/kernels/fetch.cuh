/* The card's part of the experts that it lacks: the last of their inner values, for which it reads
 * the CPU's panels across the bus. That is the limit, so the arithmetic is plain.
 *
 * Blocks take pieces of panels in order, the gated matrices' first. So a block that waits for those
 * waits only for blocks that are running. */
#pragma once

#include "backend/cuda/kernels/activations.cuh"
#include "backend/cuda/kernels/offload_arguments.h"
#include "backend/cuda/kernels/panels.cuh"

constexpr int GATES = 0, VALUES = 1, LAST = 2; /* an expert's parts */

/* How many inner values the CPU computes, or 0 for all. */
DEVICE int inner_for_host(const cuda_fetching &job, int share) {
    const int all = job.parts[LAST].columns, own = job.records ? all * share / MAIL_SHARE_UNITS : 0;
    const int left = div_up(all - own - job.inner_step / 4, job.inner_step) * job.inner_step;
    return own && max(left, job.inner_step) < all ? max(left, job.inner_step) : 0;
}

DEVICE float *ungated_row(const cuda_fetching &job, int pair, int part) {
    return job.ungated + (2 * pair + part) * job.parts[LAST].columns;
}

struct piece {
    int expert, part, first_row, first_column;
};

/* The pieces of each expert, among those of the gated matrices and then of the last. */
struct piece_counts {
    int inner, panels[2], runs[2];

    DEVICE piece_counts(const cuda_fetching &job, int host_inner) : inner(host_inner) {
        const cuda_panels &gates = job.parts[GATES], &last = job.parts[LAST];
        panels[0] = 2 * div_up(gates.member_rows - inner, gates.panel_rows);
        runs[0] = div_up(gates.columns, FETCH_COLUMNS);
        panels[1] = div_up(last.member_rows, last.panel_rows);
        runs[1] = div_up(last.columns - inner, FETCH_COLUMNS);
    }

    DEVICE int gated() const {
        return panels[0] * runs[0];
    }

    DEVICE int last() const {
        return panels[1] * runs[1];
    }

    /* Its expert is a place in the list of those that are lacking. */
    DEVICE piece find(int index, int experts, int panel_rows) const {
        if (index < experts * gated()) {
            const int panel = index % gated() / runs[0];
            return {index / gated(), panel % 2, inner + panel / 2 * panel_rows,
                    index % runs[0] * FETCH_COLUMNS};
        }
        index -= experts * gated();
        return {index / last(), LAST, index % last() / runs[1] * panel_rows,
                inner + index % runs[1] * FETCH_COLUMNS};
    }
};

/* Copies a piece to shared memory, and has the row read it there. */
DEVICE void bring_piece(panel_row &row, int first_column) {
    const uint8_t *start = row.start_of(first_column);
    const uint8_t *end = first_column + FETCH_COLUMNS < row.part.columns
                             ? row.start_of(first_column + FETCH_COLUMNS)
                             : row.panel + row.part.panel_bytes;
    const int count = (end - start) / sizeof(uint4);
    for (int at = threadIdx.x; at < count; at += 2 * REPLY_THREADS) {
        const bool has_two = at + REPLY_THREADS < count;
        const uint4 one = __ldcg((const uint4 *)start + at);
        const uint4 two = has_two ? __ldcg((const uint4 *)start + at + REPLY_THREADS) : uint4{};
        ((uint4 *)shared_bytes)[at] = one;
        if (has_two)
            ((uint4 *)shared_bytes)[at + REPLY_THREADS] = two;
    }
    row.panel = (const uint8_t *)((uintptr_t)(const uint8_t *)shared_bytes - (start - row.panel));
}

/* A row's block of columns times the inputs, of which lane i has the i-th. */
DEVICE float multiply_block(const panel_row &row, int first, float input) {
    const bool is_floats = !row.format.bits;
    float total = 0;
#pragma unroll 1
    for (int half = 0; half < PANEL_BLOCK; half += 16) {
        float products = 0, inputs = 0;
        UNROLLED
        for (int at = 0; at < 16; at += 4) {
            const uint32_t codes = is_floats ? 0 : row.four_codes(first + half + at);
            UNROLLED
            for (int i = 0; i < 4; i++) {
                const float x = __shfl_sync(ALL_LANES, input, half + at + i);
                products += x * (is_floats ? row.value(first + half + at + i)
                                           : row.level(codes >> 8 * i & 0xFF));
                inputs += x;
            }
        }
        if (first + half < row.part.columns)
            total += is_floats ? products
                               : row.scale(first + half) * row.factor * products +
                                     row.bias(first + half) * inputs;
    }
    return total;
}

/* `biases` are those of the gates and of the values. */
DEVICE float piece_input(const cuda_handover &job, int part, int pair, float weight, int column,
                         float2 biases) {
    const cuda_fetching &own = job.fetching;
    if (column >= own.parts[part].columns)
        return 0;
    if (part != LAST)
        return __ldcg(own.inputs + pair / job.router.chosen * job.mail.pitch + column);
    const float before = job.router.weighs_input ? weight : 1;
    return open_gate(own.gate, __ldcg(ungated_row(own, pair, GATES) + column) * before + biases.x,
                     __ldcg(ungated_row(own, pair, VALUES) + column) * before + biases.y) *
           (job.router.weighs_input ? 1 : weight);
}

DEVICE float bias_of(const cuda_panels &part, const uint8_t *record, int row) {
    return part.biases_at && row < part.member_rows
               ? ((const float *)(record + part.biases_at))[row]
               : 0;
}

/* A warp takes each block of the piece's columns, and a lane each row. */
DEVICE void multiply_piece(const cuda_handover &job, piece at, const mail_pick *picks, int pairs,
                           uint32_t gated_pieces) {
    const cuda_fetching &own = job.fetching;
    const cuda_panels &part = own.parts[at.part];
    const uint8_t *record = own.records + at.expert * own.record_bytes;
    const int column = at.first_column + threadIdx.x, block = column - lane_id();
    const int index = at.first_row + lane_id();
    const bool has_row = lane_id() < part.panel_rows && index < part.member_rows;
    panel_row row(part, record, has_row ? index : at.first_row);
    float2 biases = {};
    if (at.part == LAST)
        biases = {bias_of(own.parts[GATES], record, column),
                  bias_of(own.parts[VALUES], record, column)};
    bring_piece(row, at.first_column);
    for (uint32_t done = 0; threadIdx.x == 0 && at.part == LAST && done < gated_pieces;)
        asm volatile("ld.acquire.gpu.u32 %0, [%1];"
                     : "=r"(done)
                     : "l"(&job.outbox->pieces_done)
                     : "memory");
    __syncthreads();
    for (int pair = 0; pair < pairs && block < part.columns; pair++) {
        if (picks[pair].expert != at.expert)
            continue;
        const float sum = multiply_block(
            row, block, piece_input(job, at.part, pair, picks[pair].weight, column, biases));
        float *sums = at.part == LAST ? float_row(job.output, pair / job.router.chosen)
                                      : ungated_row(own, pair, at.part);
        if (has_row)
            atomicAdd(sums + index, sum);
    }
    __syncthreads();
    if (threadIdx.x == 0 && at.part != LAST)
        asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(&job.outbox->pieces_done) : "memory");
}

/* Lists each lacking expert once, in the same order in every block. Returns how many. */
DEVICE int list_experts(const mail_pick *picks, int pairs, int16_t *experts) {
    __shared__ int counts[REPLY_THREADS / 32];
    const int own = threadIdx.x < pairs ? picks[threadIdx.x].expert : -1;
    bool is_first = own >= 0;
    for (int other = 0; is_first && other < threadIdx.x; other++)
        is_first = picks[other].expert != own;
    const uint32_t firsts = __ballot_sync(ALL_LANES, is_first);
    counts[warp_id()] = __popc(firsts);
    __syncthreads();
    int place = __popc(firsts & ((1u << lane_id()) - 1)), count = 0;
    for (int warp = 0; warp < REPLY_THREADS / 32; warp++) {
        place += warp < threadIdx.x / 32 ? counts[warp] : 0;
        count += counts[warp];
    }
    if (is_first)
        experts[place] = own;
    return count;
}

DEVICE void fetch_experts(const cuda_handover &job, int pairs, int inner) {
    __shared__ mail_pick picks[FETCH_MOST_PAIRS];
    __shared__ int16_t experts[FETCH_MOST_PAIRS];
    __shared__ int taken;
    uint32_t next = threadIdx.x ? 0 : atomicAdd(&job.outbox->pieces_taken, 1);
    if (threadIdx.x < pairs)
        *(int2 *)&picks[threadIdx.x] = __ldcg((const int2 *)job.fetching.picks + threadIdx.x);
    __syncthreads();
    const int count = list_experts(picks, pairs, experts);
    const piece_counts each(job.fetching, inner);
    for (;;) {
        if (threadIdx.x == 0)
            taken = next;
        __syncthreads();
        if (taken >= count * (each.gated() + each.last()))
            return;
        piece at = each.find(taken, count, job.fetching.parts[GATES].panel_rows);
        at.expert = experts[at.expert];
        multiply_piece(job, at, picks, pairs, count * each.gated());
        if (threadIdx.x == 0)
            next = atomicAdd(&job.outbox->pieces_taken, 1);
    }
}
