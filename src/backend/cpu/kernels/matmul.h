/* Matmuls, over an instruction set's primitives. A lane owns one row of a panel. The
 * registers hold the sums of a strip of the panel's vectors, for each of a tile's tokens. */
#pragma once

enum {
    PANEL_ROWS = PANEL_VECTORS * LANES,
    WORD_ROW_BYTES = PANEL_ROWS * 4, /* one word for each row of a panel */
};
_Static_assert(+PANEL_ROWS <= +MAX_PANEL_ROWS && WORD_ROW_BYTES % 64 == 0, "panel size");
_Static_assert(TILE_TOKENS >= 4 && TILE_TOKENS <= MAX_TILE_TOKENS, "tile size");

static int32_t tile_tokens(int32_t tokens) {
    return tokens <= 2 ? tokens : tokens <= 4 ? 4 : tokens <= 8 ? MIN(8, TILE_TOKENS) : TILE_TOKENS;
}

INLINE int strip_vectors(const int tokens) {
    return tokens * PANEL_VECTORS <= TILE_SUMS ? PANEL_VECTORS : PANEL_VECTORS / 2;
}

/* ---- Matmuls --------------------------------------------------------------------------------- */

/* Vector `index` of an array. */
INLINE vf load_floats(float_type type, const uint8_t *array, size_t index) {
    if (type == FLOAT_BF16)
        return vf_load_bf16(array + index * LANES * 2);
    if (type == FLOAT_F16)
        return vf_load_f16(array + index * LANES * 2);
    return vf_load(array + index * LANES * 4);
}

INLINE vi unit_codes(const uint8_t *block, const int bits, const int unit) {
    const uint8_t *word = block + (size_t)(unit * bits / 8) * WORD_ROW_BYTES;
    const int shift = unit * bits % 8, low = MIN(bits, 8 - shift);
    vu codes = vu_byte_fields(vu_load(word), shift, (1u << low) - 1);
    if (low < bits)
        codes |= vu_byte_fields(vu_load(word + WORD_ROW_BYTES), -low, (1u << bits) - (1u << low));
    return (vi)codes;
}

/* Adds a unit to the sums of each token; or two units, if one instruction takes two tokens. */
INLINE void add_unit(vi sums[][PANEL_VECTORS], vi codes[][PANEL_VECTORS], const uint8_t *input,
                     const int bits, const int unit, const int tokens) {
    const int vectors = strip_vectors(tokens), step = MIN(DOT_TOKENS, tokens);
    UNROLLED
    for (int t = 0; t < tokens; t += step) {
        const uint8_t *inputs = input + (size_t)t * BLOCK_COLUMNS;
#if DOT_TOKENS == 2
        if (step == 2)
            dot_add_pair(bits, sums + t, codes, vectors, inputs, unit);
        else
#endif
            dot_add(bits, sums[t], codes[0], vectors, inputs, unit);
    }
}

INLINE void add_block(vi sums[][PANEL_VECTORS], const uint8_t *block, const uint8_t *input,
                      const int bits, const int tokens) {
    const int vectors = strip_vectors(tokens), step = MIN(DOT_TOKENS, tokens);
    UNROLLED
    for (int unit = 0; unit < BLOCK_UNITS; unit += step) {
        vi codes[DOT_TOKENS][PANEL_VECTORS];
        UNROLLED
        for (int i = 0; i < step * vectors; i++)
            codes[i / vectors][i % vectors] =
                unit_codes(block + i % vectors * sizeof(vi), bits, unit + i / vectors);
        add_unit(sums, codes, input, bits, unit, tokens);
    }
}

/* totals += scale * (codes . inputs) + bias * sum(inputs) */
INLINE void add_span(vf *totals, vi sums[][PANEL_VECTORS], const cpu_span *spans,
                     const uint8_t *header, float_type type, const int bits, const int tokens) {
    const int vectors = strip_vectors(tokens);
    vf scales[PANEL_VECTORS], biases[PANEL_VECTORS];
    if (tokens > 1)
        __asm__ volatile("" ::: "memory"); /* or GCC keeps totals in registers, and spills sums */
    UNROLLED
    for (int v = 0; v < vectors; v++) {
        scales[v] = load_floats(type, header, v);
        biases[v] = load_floats(type, header, PANEL_VECTORS + v);
        if (dot_center(bits))
            biases[v] = vf_fma(scales[v], vf_splat((float)dot_center(bits)), biases[v]);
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
            vf total = vf_fma(biases[v], vf_splat(span.sum), totals[v]);
            totals[v] = dot_finish(bits, sums[t][v], span, scales[v], total);
        }
    }
}

INLINE void add_column(vf sums[][PANEL_VECTORS], const vf *weights, const float *input,
                       const int tokens) {
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        vf value = vf_splat(input[(size_t)t * BLOCK_COLUMNS]);
        UNROLLED
        for (int v = 0; v < strip_vectors(tokens); v++)
            sums[t][v] = vf_fma(weights[v], value, sums[t][v]);
    }
}

/* Where a matmul has got to. */
typedef struct place {
    const uint8_t *panel;
    const uint8_t *input;
    const uint8_t *ahead;
} place;

/* Each of the two loops below adds some columns to the strip that begins at vector `first`. */
INLINE place add_group(const cpu_matmul *job, place at, vf *totals, size_t first, const int bits,
                       const int span, const int tokens) {
    const float_type type = job->format.type;
    const uint8_t *header = at.panel + first * LANES * float_bytes(type);
    for (size_t i = 0; i < float_bytes(type) / 2; i++, at.panel += WORD_ROW_BYTES)
        at.ahead = prefetch_lines(at.ahead, job->ahead_step, WORD_ROW_BYTES / 64);
    for (int32_t done = 0; done < job->format.group; done += span) {
        const cpu_span *spans = (const cpu_span *)at.input;
        at.input += tokens * sizeof(cpu_span);
        vi sums[TILE_TOKENS][PANEL_VECTORS];
        UNROLLED
        for (int t = 0; t < tokens; t++) {
            UNROLLED
            for (int v = 0; v < strip_vectors(tokens); v++)
                sums[t][v] = dot_start(bits, spans[t]);
        }
        UNROLLED
        for (int block = 0; block < span / BLOCK_COLUMNS; block++) {
            at.ahead = prefetch_lines(at.ahead, job->ahead_step, bits * WORD_ROW_BYTES / 64);
            add_block(sums, at.panel + first * sizeof(vi), at.input, bits, tokens);
            at.panel += (size_t)bits * WORD_ROW_BYTES;
            at.input += (size_t)tokens * BLOCK_COLUMNS;
        }
        add_span(totals, sums, spans, header, type, bits, tokens);
    }
    return at;
}

INLINE place add_floats(const cpu_matmul *job, place at, vf *totals, size_t first,
                        const float_type type, int32_t columns, const int tokens) {
    const size_t column_bytes = PANEL_ROWS * float_bytes(type);
    const int vectors = strip_vectors(tokens);
    vf sums[TILE_TOKENS][PANEL_VECTORS];
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            sums[t][v] = totals[t * PANEL_VECTORS + v];
    }
    for (; columns > 0; columns -= BLOCK_COLUMNS) {
        for (int32_t pair = 0; pair < BLOCK_COLUMNS / 2; pair++) {
            at.ahead = prefetch_lines(at.ahead, job->ahead_step, (int32_t)(2 * column_bytes / 64));
            UNROLLED
            for (int i = 0; i < 2; i++, at.panel += column_bytes, at.input += sizeof(float)) {
                vf weights[PANEL_VECTORS];
                UNROLLED
                for (int v = 0; v < vectors; v++)
                    weights[v] = load_floats(type, at.panel, first + v);
                add_column(sums, weights, (const float *)at.input, tokens);
            }
        }
        at.input += (size_t)(tokens - 1) * BLOCK_COLUMNS * sizeof(float);
    }
    UNROLLED
    for (int t = 0; t < tokens; t++) {
        UNROLLED
        for (int v = 0; v < vectors; v++)
            totals[t * PANEL_VECTORS + v] = sums[t][v];
    }
    return at;
}

/* A lone token's span of one panel. */
INLINE void add_token_span(vf *totals, const uint8_t *header, float_type type,
                           const uint8_t *blocks, const uint8_t *input, const int bits,
                           const int span) {
    const size_t block_bytes = (size_t)bits * WORD_ROW_BYTES;
    vi sums[1][PANEL_VECTORS];
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++)
        sums[0][v] = dot_start(bits, *(const cpu_span *)input);
    UNROLLED
    for (size_t block = 0; block < (size_t)span / BLOCK_COLUMNS; block++, blocks += block_bytes) {
        prefetch_lines(blocks + STREAM_AHEAD_BYTES, 64, (int32_t)(block_bytes / 64));
        add_block(sums, blocks, input + sizeof(cpu_span) + block * BLOCK_COLUMNS, bits, 1);
    }
    add_span(totals, sums, (const cpu_span *)input, header, type, bits, 1);
}

/* The same sums as add_group's. Narrow codes keep up with memory only in a loop as lean as this,
 * where the totals stay in registers. */
INLINE void multiply_token(const cpu_matmul *job, vf *results, const int bits, const int span) {
    const float_type type = job->format.type;
    const size_t header_bytes = float_bytes(type) / 2 * WORD_ROW_BYTES;
    const int32_t group = job->format.group;
    const ptrdiff_t twin = job->twin;
    const uint8_t *at = job->panel, *input = job->input, *header = at;
    vf totals[2][PANEL_VECTORS] = {0};
    for (int32_t columns = job->columns, left = 0; columns > 0; columns -= span, left -= span) {
        if (!left) {
            header = at;
            at += header_bytes;
            left = group;
            prefetch_lines(header + STREAM_AHEAD_BYTES, 64, WORD_ROW_BYTES / 64);
            prefetch_lines(header + twin + STREAM_AHEAD_BYTES, 64, WORD_ROW_BYTES / 64);
        }
        add_token_span(totals[0], header, type, at, input, bits, span);
        __asm__ volatile("" : "+r"(input)); /* or GCC saves the inputs for the twin, and spills */
        if (twin)
            add_token_span(totals[1], header + twin, type, at + twin, input, bits, span);
        at += (size_t)bits * WORD_ROW_BYTES * (size_t)span / BLOCK_COLUMNS;
        input += sizeof(cpu_span) + (size_t)span;
    }
    UNROLLED
    for (int v = 0; v < PANEL_VECTORS; v++) {
        results[v] = totals[0][v];
        if (twin)
            results[PANEL_VECTORS + v] = totals[1][v];
    }
}

/* `span` is 0 for floats, whose `format` is their type; that of codes is their bits. */
INLINE void multiply_tile(const cpu_matmul *matmul, vf *results, const int format, const int span,
                          const int tokens) {
    if (tokens == 1 && span) {
        multiply_token(matmul, results, format, span);
        return;
    }
    const cpu_matmul job = *matmul;
    const int32_t run = span ? job.format.group : job.twin ? BLOCK_COLUMNS : job.columns;
    const size_t panels = job.twin ? 2 : 1, panel_results = (size_t)tokens * PANEL_VECTORS;
    for (size_t i = 0; i < panels; i++) {
        UNROLLED
        for (size_t v = 0; v < panel_results; v++)
            results[i * panel_results + v] = vf_splat(0);
    }
    for (size_t first = 0; first < PANEL_VECTORS; first += strip_vectors(tokens)) {
        place at = {job.panel, job.input, job.ahead};
        for (int32_t columns = job.columns; columns > 0; columns -= run) {
            const place start = at;
            for (size_t i = panels; i--;) {
                ptrdiff_t offset = i ? job.twin : 0;
                vf *totals = results + i * panel_results + first;
                at = (place){start.panel + offset, start.input, start.ahead + offset};
                at = span ? add_group(&job, at, totals, first, format, span, tokens)
                          : add_floats(&job, at, totals, first, (float_type)format, run, tokens);
            }
        }
    }
}

/* Defines a matmul for one format, with a copy of its loop for each size of tile. */
#define DEFINE_TILES(name, job_type, loop, ...)                   \
    static void name(const job_type *job, vf *results) {          \
        if (job->tokens == TILE_TOKENS)                           \
            loop(job, results, __VA_ARGS__, TILE_TOKENS);         \
        else if (job->tokens == 1)                                \
            loop(job, results, __VA_ARGS__, 1);                   \
        else if (TILE_TOKENS > 8 && job->tokens == 8)             \
            loop(job, results, __VA_ARGS__, MIN(8, TILE_TOKENS)); \
        else if (TILE_TOKENS > 4 && job->tokens == 4)             \
            loop(job, results, __VA_ARGS__, 4);                   \
        else                                                      \
            loop(job, results, __VA_ARGS__, 2);                   \
    }
#define DEFINE_MATMUL(name, format, span) \
    DEFINE_TILES(name, cpu_matmul, multiply_tile, format, span)

/* NOLINTBEGIN(bugprone-branch-clone): some sizes coincide, for some instruction sets */
DEFINE_MATMUL(multiply_2, 2, 32)
DEFINE_MATMUL(multiply_3, 3, 32)
DEFINE_MATMUL(multiply_4, 4, 32)
DEFINE_MATMUL(multiply_5, 5, 32)
DEFINE_MATMUL(multiply_6, 6, 32)
DEFINE_MATMUL(multiply_8, 8, 32)
DEFINE_MATMUL(multiply_2_long, 2, 64)
DEFINE_MATMUL(multiply_3_long, 3, 64)
DEFINE_MATMUL(multiply_4_long, 4, 64)
DEFINE_MATMUL(multiply_f32, FLOAT_F32, 0)
DEFINE_MATMUL(multiply_f16, FLOAT_F16, 0)
DEFINE_MATMUL(multiply_bf16, FLOAT_BF16, 0)
/* NOLINTEND(bugprone-branch-clone) */

/* ---- Results --------------------------------------------------------------------------------- */

INLINE void deliver_rows(const float *results, const cpu_target to, const int32_t rows) {
    for (int32_t t = 0; t < to.tokens; t++, results += PANEL_ROWS) {
        float *output = to.output + t * to.stride;
        UNROLLED
        for (int32_t i = 0; i < PANEL_ROWS; i += LANES) {
            if (i >= rows)
                break;
            vf values = vf_load(results + i);
            if (to.bias)
                values += vf_load_some(to.bias + i, rows - i, 0);
            if (to.add)
                values += vf_load_some(output + i, rows - i, 0);
            vf_store_some(output + i, values, rows - i);
        }
    }
}

static void deliver(const float *results, const cpu_target *target) {
    if (target->rows == PANEL_ROWS)
        deliver_rows(results, *target, PANEL_ROWS);
    else
        deliver_rows(results, *target, target->rows);
}
