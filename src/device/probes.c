#include "device/probes.h"

#include "base/hash.h"
#include "base/memory.h"

#include <math.h>
#include <stdio.h>

enum { WIDTH = 256, INNER = 128 };

#define F16 ((weight_format){FLOAT_F16})

/* ---- Parts. If memory runs out, program_check says so ---------------------------------------- */

static void *allocate(program *code, size_t count, size_t item_bytes) {
    void *items = arena_array(&code->constants, count, item_bytes);
    code->failed |= !items;
    return items;
}

static uint64_t next_seed(const program *code) {
    return hash_add(code->op_count, code->buffer_count);
}

/* Within `spread` of `middle`. */
static float *floats(program *code, int32_t count, float middle, float spread) {
    float *values = allocate(code, (size_t)count, sizeof *values);
    uint64_t seed = hash_add(next_seed(code), float_to_bits(middle + spread));
    for (int32_t i = 0; values && i < count; i++)
        values[i] = middle + spread * random_signed(&seed);
    return values;
}

static weight *matrix(program *code, int32_t rows, int32_t columns, weight_format format,
                      uint64_t which) {
    weight *made = allocate(code, 1, sizeof *made);
    if (made)
        *made = (weight){"probe", rows,          columns,
                         format,  WEIGHT_RANDOM, .seed = hash_add(next_seed(code), which)};
    return made;
}

static matmul_part part(program *code, int32_t rows, int32_t columns, weight_format format,
                        uint64_t which, bool biased) {
    return (matmul_part){matrix(code, rows, columns, format, which),
                         biased ? floats(code, rows, 0, 0.5f) : NULL};
}

static view new_rows(program *code, int32_t width) {
    return program_add_buffer(code, ROWS_TOKENS, width);
}

static view look_up(program *code, const weight *table, int32_t width, float scale) {
    view rows = new_rows(code, width);
    program_add(code, (op){OP_EMBED, .output = rows, .embed = {table, scale}});
    return rows;
}

/* Values of about 1, which every device holds exactly. */
static view inputs(program *code, int32_t width) {
    weight *table = matrix(code, PROBE_TOKENS, width, F16, 0);
    if (table)
        table->spread = 0.5f;
    return look_up(code, table, width, 0);
}

static view normalize(program *code, view input, view output, int32_t slice) {
    op_norm norm = {floats(code, slice, 1, 0.5f), slice, 1e-6f};
    program_add(code, (op){OP_NORM, input, output, .norm = norm});
    return output;
}

static view multiply(program *code, view input, view output, op_matmul matmul) {
    program_add(code, (op){OP_MATMUL, input, output, .matmul = matmul});
    return output;
}

/* ---- Matmuls and mixers ---------------------------------------------------------------------- */

static view add_matmul(program *code, const probe *self) {
    view input = inputs(code, self->variant);
    op_matmul matmul = {{part(code, 72, self->variant, self->format, 0, true)}, 1};
    return multiply(code, input, new_rows(code, 72), matmul);
}

static view add_table(program *code, const probe *self) {
    view rows = look_up(code, matrix(code, PROBE_TOKENS, WIDTH, self->format, 0), WIDTH, 16);
    op_norm norm = {floats(code, WIDTH, 1, 0.5f), WIDTH, 1e-6f, .adds = true, .scale = 0.7f};
    program_add(code, (op){OP_NORM, inputs(code, WIDTH), rows, .norm = norm});
    return rows;
}

static op_gate gate_of(int32_t kind) {
    return (op_gate){(gate_kind)kind, 1.702f, 1.5f};
}

static view add_mlp(program *code, const probe *self) {
    view residual = inputs(code, WIDTH);
    view normed = normalize(code, residual, new_rows(code, WIDTH), WIDTH);
    op_matmul up = {{part(code, INNER, WIDTH, self->format, 0, false),
                     part(code, INNER, WIDTH, self->format, 1, false)},
                    2,
                    MATMUL_SWIGLU,
                    gate_of(self->variant)};
    view inner = multiply(code, normed, new_rows(code, INNER), up);
    op_matmul down = {{part(code, WIDTH, INNER, self->format, 0, false)}, 1, MATMUL_ADD};
    return multiply(code, inner, residual, down);
}

static view add_gates(program *code, const probe *self) {
    view values = inputs(code, INNER), gates = inputs(code, INNER);
    program_add(code,
                (op){OP_GATE, values, values, .gate = gate_of(self->variant), .extra = gates});
    program_add(code, (op){OP_GATE, values, values, .gate = {GATE_SIGMOID},
                           .extra = view_slice(gates, 0, 1)});
    return values;
}

static view add_heads(program *code, const probe *self) {
    enum { HEADS = 2, KEPT = 32, ROWS = 64, COLUMNS = 128 };
    view input = inputs(code, HEADS * (KEPT + COLUMNS));
    view output = new_rows(code, HEADS * (KEPT + ROWS));
    op_heads heads = {matrix(code, HEADS * ROWS, COLUMNS, self->format, 0), HEADS, KEPT};
    program_add(code, (op){OP_HEADS, input, output, .heads = heads});
    return output;
}

/* The scores are inputs, so that no rounding can change a choice. */
static view add_experts(program *code, const probe *self) {
    enum { COUNT = 8 };
    int32_t size = MAX(64, format_column_step(self->format));
    op_experts experts = {{COUNT, 2, .normalizes = true}, .gate = gate_of(GATE_SILU), .adds = true};
    if (self->variant) {
        experts.router = (op_router){
            COUNT, 2, true,        true, floats(code, COUNT, 0, 0.1f), floats(code, COUNT, 1, 0.5f),
            2,     1, SHARED_PLAIN};
        experts.gate = gate_of(GATE_CLAMPED);
    }
    int32_t rows = router_experts(&experts.router) * size;
    for (int i = 0; i < EXPERT_PARTS; i++)
        experts.parts[i] = part(code, rows, size, self->format, (uint64_t)i, self->variant);
    view scores = inputs(code, COUNT), residual = inputs(code, size);
    view normed = normalize(code, residual, new_rows(code, size), size);
    program_add(code, (op){OP_EXPERTS, normed, residual, .experts = experts, .extra = scores});
    return residual;
}

static view add_delta_net(program *code, const probe *self) {
    program_state state = {1, 2, self->variant, self->variant, 4};
    int32_t channels = program_state_channels(&state), heads = state.value_heads;
    op_delta_net net = {
        program_add_state(code, state),          floats(code, channels * state.taps, 0, 1),
        floats(code, heads, -0.2f, 0.1f),        floats(code, heads, 0, 0.5f),
        floats(code, state.value_size, 1, 0.5f), 1e-4f};
    view input = inputs(code, channels + heads * (state.value_size + 2));
    view output = new_rows(code, heads * state.value_size);
    program_add(code, (op){OP_DELTA_NET, input, output, .delta_net = net});
    return output;
}

/* The two sequences have adapters of different ranks, and the first leaves a piece alone. */
static view add_lora(program *code, __attribute__((unused)) const probe *self) {
    enum { RANK = 12 };
    static const lora_piece pieces[] = {{0, WIDTH, 0, 72}, {INNER, INNER, 72, 56}};
    view input = new_rows(code, WIDTH), output = inputs(code, INNER);
    int32_t *order = allocate(code, WIDTH, sizeof *order);
    for (int32_t i = 0; order && i < WIDTH; i++)
        order[i] = i * 37 % WIDTH;
    program_add(code, (op){OP_PERMUTE, inputs(code, WIDTH), input, .order = order});
    lora_term *terms = allocate(code, 4, sizeof *terms);
    for (int32_t i = 0; terms && i < 4; i++)
        if (i != 1)
            terms[i] = (lora_term){RANK - i, floats(code, RANK * WIDTH, 0, 0.1f),
                                   floats(code, RANK * INNER, 0, 0.5f),
                                   i == 2 ? floats(code, INNER, 1, 0.5f) : NULL,
                                   i == 3 ? floats(code, INNER, 0, 0.3f) : NULL};
    program_add(code, (op){OP_LORA, input, output, .lora = {pieces, terms, 2, 2, RANK}});
    program_add(code, (op){OP_ADD, view_slice(input, 0, INNER), output,
                           .extra = view_slice(input, INNER, 1)});
    return output;
}

/* ---- The ops of images ----------------------------------------------------------------------- */

static view add_mappings(program *code, __attribute__((unused)) const probe *self) {
    enum { KINDS = ACTIVATION_AFFINE + 1, COLUMNS = 44 };
    view rows = inputs(code, KINDS * COLUMNS), normed = new_rows(code, rows.width);
    op_layer_norm norm = {floats(code, rows.width, 1, 0.5f), floats(code, rows.width, 0, 1), 1e-6f};
    op_activate shift = {ACTIVATION_AFFINE, .gain = norm.gain, floats(code, rows.width, 3, 1)};
    program_add(code, (op){OP_ACTIVATE, rows, rows, .activate = shift});
    program_add(code, (op){OP_LAYER_NORM, rows, normed, .layer_norm = norm});
    for (int32_t kind = 0; kind < KINDS; kind++) {
        view some = view_slice(normed, kind * COLUMNS, COLUMNS);
        op_activate activate = {(activation_kind)kind, -0.5f, 1, norm.bias, norm.bias};
        program_add(code, (op){OP_ACTIVATE, some, some, .activate = activate});
    }
    return normed;
}

static view add_supplies(program *code, __attribute__((unused)) const probe *self) {
    view rows = inputs(code, PROBE_SUPPLIED / 2);
    program_add(code, (op){OP_SUPPLY, .output = rows});
    program_add(code, (op){OP_SUPPLY, .output = rows, .supply = {rows.width, true}});
    return rows;
}

static view add_merges(program *code, __attribute__((unused)) const probe *self) {
    view rows = inputs(code, INNER);
    view merged = program_add_buffer(code, ROWS_OUTPUTS, (PROBE_MERGED + 1) * INNER);
    program_add(code, (op){OP_MERGE, rows, view_slice(merged, INNER, PROBE_MERGED * INNER),
                           .merge = {PROBE_MERGED}});
    program_add(code,
                (op){OP_MERGE, rows, view_slice(merged, 0, INNER), .merge = {PROBE_MERGED, true}});
    return merged;
}

/* ---- Lists ----------------------------------------------------------------------------------- */

static const probe mixers[] = {
    {"a 4-bit table and a norm", add_table, {FLOAT_BF16, FORMAT_AFFINE4, 64}},
    {"a 4-bit MLP", add_mlp, {FLOAT_BF16, FORMAT_AFFINE4, 64}, GATE_SILU},
    {"gates", add_gates, .variant = GATE_GELU},
    {"matmuls by head", add_heads, {FLOAT_BF16, FORMAT_AFFINE4, 64}},
    {"4-bit experts", add_experts, {FLOAT_BF16, FORMAT_AFFINE4, 64}},
    {"mxfp4 experts in groups", add_experts, {FLOAT_BF16, FORMAT_MXFP4, 32}, 1},
    {"DeltaNet", add_delta_net, .variant = 128},
    {"adapters", add_lora},
    {"layer norms and activations", add_mappings},
    {"supplied rows", add_supplies},
    {"merged rows", add_merges},
};
_Static_assert(COUNT_OF(mixers) <= MAX_PROBES, "MAX_PROBES is too small");

bool matmul_probes(size_t index, probe *found) {
    if (index < COUNT_OF(mixers))
        *found = mixers[index];
    return index < COUNT_OF(mixers);
}

static probe named(probe made, const char *use) {
    snprintf(made.name, sizeof made.name, "%s of %s weights", use, format_name(made.format));
    return made;
}

probe matmul_probe(weight_format format, int32_t columns) {
    return named((probe){"", add_matmul, format, columns}, "a matmul");
}

probe table_probe(weight_format format) {
    return named((probe){"", add_table, format}, "a table");
}

probe experts_probe(weight_format format) {
    return named((probe){"", add_experts, format}, "experts");
}

bool probe_is_light(const probe *self) {
    return (self->add != add_matmul && self->add != add_table && self->add != add_experts) ||
           formats_equal(self->format, (weight_format){FLOAT_BF16, FORMAT_AFFINE4, 64});
}

/* ---- Attention ------------------------------------------------------------------------------- */

enum { CAUSAL, SLIDING, LATENT, WITH_IMAGES, IN_WINDOWS, TWO_WAY, VARIANTS };

static view add_attention(program *code, const probe *self) {
    static const attend_mask masks[VARIANTS] = {
        [WITH_IMAGES] = MASK_CAUSAL_AND_SPAN, [IN_WINDOWS] = MASK_SPAN, [TWO_WAY] = MASK_SEQUENCE};
    static const program_kv_cache caches[] = {[CAUSAL] = {1, 128, 128},
                                              [SLIDING] = {2, 64, 64, 40},
                                              [LATENT] = {1, 96, 64, .values_in_keys = true},
                                              [WITH_IMAGES] = {1, 64, 64, 12},
                                              [IN_WINDOWS] = {1, 64, 64},
                                              [TWO_WAY] = {1, 64, 64}};
    program_kv_cache sizes = caches[self->variant];
    attend_mask mask = masks[self->variant];
    int32_t heads = (mask == MASK_CAUSAL ? 2 : 1) * sizes.heads, size = sizes.key_size,
            pairs = size / 2;
    int32_t kept = (int32_t)program_kv_cache_width(&sizes);
    view all = inputs(code, heads * size + kept);
    view queries = view_slice(all, 0, heads * size);
    view keys = view_slice(all, queries.width, sizes.heads * size);
    view turned = view_slice(all, 0, queries.width + keys.width);
    float *frequencies = floats(code, pairs, 0, 0);
    for (int32_t i = 0; frequencies && i < pairs; i++)
        frequencies[i] = powf(1e4f, -(float)i / (float)pairs);
    uint8_t *axes = mask == MASK_CAUSAL ? NULL : allocate(code, (size_t)pairs, 1);
    for (int32_t i = 0; axes && i < pairs; i++)
        axes[i] = (uint8_t)(i % ROTARY_AXES);
    normalize(code, queries, queries, size);
    normalize(code, keys, keys, size);
    program_add(code, (op){OP_ROPE, turned, turned, .rope = {frequencies, pairs, size, 1, axes}});
    op_attend attend = {
        program_add_kv_cache(code, sizes), sizes.sliding_window, 1.5f / sqrtf((float)size),
        .sinks = sizes.sliding_window ? floats(code, heads, 1, 1) : NULL, .mask = mask};
    program_add(code,
                (op){OP_KV_WRITE, view_slice(all, queries.width, kept), .cache = attend.cache});
    view output = new_rows(code, heads * sizes.value_size);
    program_add(code, (op){OP_ATTEND, queries, output, .attend = attend});
    return output;
}

static const probe attentions[] = {
    {"attention", add_attention, .variant = CAUSAL},
    {"attention with a sliding window and sinks", add_attention, .variant = SLIDING},
    {"latent attention", add_attention, .variant = LATENT},
    {"attention with images", add_attention, .variant = WITH_IMAGES},
    {"an encoder's attention in windows", add_attention, .variant = IN_WINDOWS},
    {"an encoder's attention", add_attention, .variant = TWO_WAY},
    /* The longer prompt takes larger tiles. */
    {"a matmul of 4-bit weights", add_matmul, {FLOAT_BF16, FORMAT_AFFINE4, 64}, WIDTH},
};

bool attention_probes(size_t index, probe *found) {
    if (index < COUNT_OF(attentions))
        *found = attentions[index];
    return index < COUNT_OF(attentions);
}

/* ---- Sampling -------------------------------------------------------------------------------- */

static const weight *stored(program *code, const float *values, int32_t rows) {
    weight *made = allocate(code, 1, sizeof *made);
    if (made)
        *made = (weight){"probe", rows, PROBE_TOKENS, .data.values = (const uint8_t *)values};
    return made;
}

/* A token picks out one column of the head, whose values f16 holds. */
void probes_add_sampler(program *code, float soft_cap) {
    float *identity = floats(code, PROBE_TOKENS * PROBE_TOKENS, 0, 0);
    float *head = floats(code, PROBE_VOCAB * PROBE_TOKENS, 0, 2);
    for (int32_t i = 0; identity && i < PROBE_TOKENS; i++)
        identity[i * PROBE_TOKENS + i] = 1;
    for (int32_t i = 0; head && i < PROBE_VOCAB * PROBE_TOKENS; i++)
        head[i] = rintf(head[i] * head[i] * head[i] * 256) / 256;
    view rows = look_up(code, stored(code, identity, PROBE_TOKENS), PROBE_TOKENS, 0);
    view wanted = program_add_buffer(code, ROWS_OUTPUTS, PROBE_TOKENS);
    program_add(code, (op){OP_GATHER, rows, wanted});
    view logits = multiply(code, wanted, program_add_buffer(code, ROWS_LOGITS, PROBE_VOCAB),
                           (op_matmul){{{stored(code, head, PROBE_VOCAB)}}, 1});
    program_add(code, (op){OP_SAMPLE, logits, .soft_cap = soft_cap});
}
