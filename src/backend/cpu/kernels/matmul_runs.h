/* Matmuls with panels in runs. A lone token unpacks codes as it goes. For more, a run is widened to
 * bytes once, and every tile of a band then goes through the same few loops, whatever the format.
 * Whole-number sums are exact, and both ways add them to the totals alike. */
#pragma once

#include "backend/cpu/kernels/runs.h"

/* One run of a panel, and of any twin, with some tiles' columns of it. */
typedef struct run_job {
    const opened_run *opened; /* for a lone token, the twin's follows */
    const int8_t *table;
    const uint8_t *input;
    int32_t tokens; /* of a tile */
    int32_t tiles;
    size_t tile_bytes;
    const uint8_t *ahead; /* prefetched meanwhile */
    ptrdiff_t twin;       /* as in cpu_matmul */
    size_t ahead_step;    /* for each block; for a lone token, for each line of one */
} run_job;

/* How a sum is kept in range and put right. Each is also the `bits` of the dot product. */
enum {
    SUM_CENTERED = 2, /* it begins as the span's `start` */
    SUM_BIASED = 3,   /* codes of up to 4 bits, of which a span has too few to overflow */
    SUM_BIASED_WIDE = 5,
};

INLINE void start_sums(vi sums[][PANEL_VECTORS], const cpu_span *spans, const int sum,
                       const int tokens) {
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int v = 0; v < strip_vectors(tokens); v++)
            sums[t][v] =
                sum == SUM_CENTERED ? vi_broadcast(&spans[t].start) : dot_start(sum, spans[t]);
#if DOT_TOKENS == 2
        if (sum == SUM_CENTERED && t % 2)
            dot_part_pair(sums + t - 1, strip_vectors(tokens)); /* which also joins them */
#endif
    }
}

INLINE void finish_sums(vf *totals, vi sums[][PANEL_VECTORS], const cpu_span *spans,
                        const vf *span_scales, const vf *span_biases, const int sum,
                        const int tokens) {
    const int vectors = strip_vectors(tokens);
    vf scales[PANEL_VECTORS], biases[PANEL_VECTORS];
    if (tokens > 1)
        __asm__ volatile("" ::: "memory"); /* as in add_span */
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        scales[v] = span_scales[v];
        biases[v] = sum == SUM_CENTERED ? scales[v] : span_biases[v];
        if (dot_center(sum))
            biases[v] = vf_fma(scales[v], vf_splat((float)dot_center(sum)), biases[v]);
    }
    UNROLLED
    for (int t = 0; t < tokens; t++, totals += PANEL_VECTORS) {
#if DOT_TOKENS == 2
        if (tokens > 1 && t % 2 == 0)
            dot_part_pair(sums + t, vectors);
#endif
        cpu_span span = spans[t];
        UNROLLED
        for (int v = 0; v < vectors; v++) {
            vf total = DOT_SUMS_HALVES ? dot_finish_whole(sums[t][v], span, scales[v], totals[v])
                                       : dot_finish(sum, sums[t][v], span, scales[v], totals[v]);
            totals[v] = sum == SUM_CENTERED ? total : vf_fma(biases[v], vf_splat(span.sum), total);
        }
    }
}

/* Adds a block to the strip that begins at vector `first`. */
INLINE void add_run_block(vf *totals, const opened_run *opened, size_t index, size_t first,
                          const uint8_t *block, const int8_t *table, const uint8_t *input,
                          const int storage, const int span, const int sum, const int tokens) {
    const int vectors = strip_vectors(tokens), step = MIN(DOT_TOKENS, tokens);
    const int parts = BLOCK_COLUMNS / span, units = BLOCK_UNITS / parts;
    const cpu_span *spans = (const cpu_span *)input;
    input += (size_t)parts * tokens * sizeof(cpu_span);
    UNROLLED
    for (int part = 0; part < parts; part++, spans += tokens) {
        vi sums[TILE_TOKENS][PANEL_VECTORS];
        start_sums(sums, spans, sum, tokens);
        UNROLLED
        for (int unit = part * units; unit < (part + 1) * units; unit += step) {
            vi codes[DOT_TOKENS][PANEL_VECTORS];
            UNROLLED
            for (int i = 0; i < step * vectors; i++)
                codes[i / vectors][i % vectors] = load_unit(
                    block + (first + i % vectors) * sizeof(vi), table, storage, unit + i / vectors);
            add_unit(sums, codes, input, sum, unit, tokens);
        }
        const size_t at = span == 16 ? index * parts + part : index;
        finish_sums(totals + first, sums, spans, opened->scales[at] + first,
                    opened->biases[at] + first, sum, tokens);
    }
}

INLINE size_t block_input_bytes(const int span) {
    return BLOCK_COLUMNS + (size_t)(BLOCK_COLUMNS / span) * sizeof(cpu_span);
}

INLINE void add_tile_run(const run_job *tiles, vf *totals, const int span, const int sum,
                         const int tokens) {
    run_job job = *tiles;
    const size_t blocks = (size_t)job.opened->block_count;
    for (; job.tiles > 0; job.tiles--, job.input += job.tile_bytes) {
        for (size_t first = 0; first < PANEL_VECTORS; first += strip_vectors(tokens)) {
            const uint8_t *block = job.opened->blocks, *input = job.input;
            for (size_t index = 0; index < blocks; index++) {
                const uint8_t *stop = job.ahead + (first ? 0 : job.ahead_step);
                do
                    job.ahead = prefetch_lines(job.ahead, 64, 1);
                while (job.ahead < stop);
                job.ahead = stop;
                add_run_block(totals, job.opened, index, first, block, NULL, input, IN_BYTES, span,
                              sum, tokens);
                block += (size_t)BLOCK_UNITS * WORD_ROW_BYTES;
                input += tokens * block_input_bytes(span);
            }
        }
        totals += (size_t)tokens * PANEL_VECTORS;
    }
}

/* A core reads two streams from memory faster than one, so twins take turns block by block. */
INLINE void add_token_run(const run_job *token, vf *results, const int storage, const int span,
                          const int sum) {
    const run_job job = *token;
    const int lines = (stored_bits(storage) + 1) * WORD_ROW_BYTES / 64;
    const uint8_t *block = job.opened->blocks, *input = job.input, *ahead = job.ahead;
    const ptrdiff_t twin = job.twin ? job.opened[1].blocks - block : 0;
    vf totals[2][PANEL_VECTORS];
    memcpy(totals, results, sizeof totals);
    for (size_t index = 0, blocks = (size_t)job.opened->block_count; index < blocks; index++) {
        const uint8_t *twin_ahead = ahead + job.twin;
        ahead = prefetch_lines(ahead, job.ahead_step, lines);
        add_run_block(totals[0], job.opened, index, 0, block, job.table, input, storage, span, sum,
                      1);
        __asm__ volatile("" : "+r"(input)); /* as in multiply_token */
        if (job.twin) {
            prefetch_lines(twin_ahead, job.ahead_step, lines);
            add_run_block(totals[1], job.opened + 1, index, 0, block + twin, job.table, input,
                          storage, span, sum, 1);
        }
        block += (size_t)stored_bits(storage) * WORD_ROW_BYTES;
        input += block_input_bytes(span);
    }
    memcpy(results, totals, sizeof totals);
}

typedef void run_kernel(const run_job *job, vf *totals);

#define DEFINE_TOKEN(name, ...)                        \
    static void name(const run_job *job, vf *totals) { \
        add_token_run(job, totals, __VA_ARGS__);       \
    }

DEFINE_TOKEN(token_2_biased, 2, 16, SUM_BIASED)
DEFINE_TOKEN(token_4_biased, 4, 32, SUM_BIASED)
DEFINE_TOKEN(token_5_biased, 5, 32, SUM_BIASED_WIDE)
DEFINE_TOKEN(token_3, 3, 16, SUM_CENTERED)
DEFINE_TOKEN(token_4, 4, 32, SUM_CENTERED)
DEFINE_TOKEN(token_5, 5, 32, SUM_CENTERED)
DEFINE_TOKEN(token_6, 6, 16, SUM_CENTERED)
DEFINE_TOKEN(token_8, 8, DOT_SUMS_HALVES ? 8 : 32, SUM_CENTERED)
DEFINE_TOKEN(token_table, IN_TABLE, 32, SUM_CENTERED)
DEFINE_TOKEN(token_table_short, IN_TABLE, 16, SUM_CENTERED)

/* NOLINTBEGIN(bugprone-branch-clone): some sizes coincide, for some instruction sets */
DEFINE_TILES(tile_centered, run_job, add_tile_run, 32, SUM_CENTERED)
DEFINE_TILES(tile_centered_short, run_job, add_tile_run, 16, SUM_CENTERED)
DEFINE_TILES(tile_centered_shortest, run_job, add_tile_run, 8, SUM_CENTERED)
DEFINE_TILES(tile_biased, run_job, add_tile_run, 32, SUM_BIASED)
DEFINE_TILES(tile_biased_short, run_job, add_tile_run, 16, SUM_BIASED)
DEFINE_TILES(tile_biased_wide, run_job, add_tile_run, 32, SUM_BIASED_WIDE)
/* NOLINTEND(bugprone-branch-clone) */

static run_kernel *token_kernel(const run_format *how) {
    static run_kernel *const by_bits[2][9] = {
        {[3] = token_3, token_4, token_5, token_6, [8] = token_8},
        {[2] = token_2_biased, [4] = token_4_biased, token_5_biased},
    };
    if (!how->has_table)
        return by_bits[how->biased][how->bits];
    return how->form.span == 16 ? token_table_short : token_table;
}

static run_kernel *tile_kernel(const run_format *how) {
    const bool is_short = how->form.span == 16;
    if (DOT_SUMS_HALVES && how->form.span == 8)
        return tile_centered_shortest;
    if (!how->biased)
        return is_short ? tile_centered_short : tile_centered;
    if (DOT_SUMS_HALVES && how->bits == 5)
        return tile_biased_wide;
    return is_short ? tile_biased_short : tile_biased;
}

/* ---- Panels ---------------------------------------------------------------------------------- */

/* The bytes of a token's input for some whole runs or blocks. */
static size_t bytes_before(const run_format *how, int32_t columns) {
    return (size_t)columns / BLOCK_COLUMNS * block_input_bytes(how->form.span);
}

/* `units` is the end of a tile. */
static void apply_units(vf *results, const uint8_t *units, size_t tokens) {
    for (size_t t = 0; DOT_SUMS_HALVES && t < tokens; t++, results += PANEL_VECTORS) {
        UNROLLED
        for (size_t v = 0; v < PANEL_VECTORS; v++)
            results[v] *= ((const float *)units)[t];
    }
}

static void multiply_token_runs(const cpu_matmul *job, vf *results) {
    const run_format how = describe_runs(job->format);
    run_kernel *const kernel = token_kernel(&how);
    const size_t bytes = run_bytes(&how), lines = (size_t)(how.bits + 1) * WORD_ROW_BYTES / 64;
    opened_run opened[2];
    vf totals[2 * PANEL_VECTORS] = {0};
    run_job token = {opened, how.table, job->input, .twin = job->twin,
                     .ahead_step = DIV_UP(bytes / RUN_BLOCKS, lines)};
    const uint8_t *header = job->panel;
    for (int32_t left = job->columns; left > 0; left -= SUPER_COLUMNS, header += bytes) {
        open_run(&how, header, left, opened);
        if (job->twin)
            open_run(&how, header + job->twin, left, opened + 1);
        token.ahead = header + MIN(bytes, 2 * STREAM_AHEAD_BYTES);
        kernel(&token, totals);
        token.input += RUN_BLOCKS * block_input_bytes(how.form.span);
    }
    for (size_t i = 0; i < 2; i++)
        apply_units(totals + i * PANEL_VECTORS, job->input + bytes_before(&how, job->columns), 1);
    memcpy(results, totals, job->twin ? sizeof totals : sizeof totals / 2);
}

static void multiply_band(const cpu_band *job, float *results) {
    const run_format how = describe_runs(job->format);
    run_kernel *const kernel = tile_kernel(&how);
    const size_t bytes = run_bytes(&how), token_bytes = input_bytes(how.form, job->columns);
    const int32_t whole = job->tokens / job->tile_tokens, rest = job->tokens % job->tile_tokens;
    const size_t before_rest = (size_t)(job->tokens - rest);
    opened_run opened;
    vi room[WIDE_RUN_VECTORS];
    /* Whole tiles share out the fetching of the next run, which may be the next panel's first. */
    run_job tiles = {&opened, .tokens = job->tile_tokens, .tiles = whole,
                     .tile_bytes = token_bytes * (size_t)job->tile_tokens};
    tiles.ahead_step = DIV_UP(bytes, (size_t)MAX(whole, 1) * RUN_BLOCKS);
    run_job last = {&opened, .tokens = rest, .tiles = 1, .ahead = job->panel};
    memset(results, 0, (size_t)job->tokens * WORD_ROW_BYTES);
    const uint8_t *header = job->panel;
    for (int32_t done = 0; done < job->columns; done += SUPER_COLUMNS) {
        open_run(&how, header, job->columns - done, &opened);
        widen_run(&how, &opened, room);
        const size_t done_bytes = bytes_before(&how, done);
        tiles.ahead = header += bytes;
        tiles.input = job->input + (size_t)tiles.tokens * done_bytes;
        kernel(&tiles, (vf *)results);
        last.input = job->input + before_rest * token_bytes + (size_t)rest * done_bytes;
        if (rest)
            kernel(&last, (vf *)results + before_rest * PANEL_VECTORS);
    }
    for (size_t first = 0, count; first < (size_t)job->tokens; first += count) {
        count = (size_t)(first < before_rest ? job->tile_tokens : rest);
        apply_units((vf *)results + first * PANEL_VECTORS,
                    job->input + first * token_bytes + count * bytes_before(&how, job->columns),
                    count);
    }
}

static void multiply_runs(const cpu_matmul *job, vf *results) {
    if (job->tokens == 1) {
        multiply_token_runs(job, results);
        return;
    }
    cpu_band band = {job->panel, job->input, job->format, job->columns, job->tokens, job->tokens};
    multiply_band(&band, (float *)results);
    band.panel += job->twin;
    if (job->twin)
        multiply_band(&band, (float *)(results + (size_t)job->tokens * PANEL_VECTORS));
}
