/* The checks, for any device, of what images need: ops, masks and whole encoders. */
#pragma once

#include "heads.h"
#include "image_steps.h"

static inline view add_rows(program *code, int32_t width) {
    return program_add_buffer(code, ROWS_TOKENS, width);
}

static inline op layer_norm_op(program *code, view input, view output, uint64_t *seed) {
    const float *terms = random_floats(code, 2 * (size_t)input.width, 1.5f, seed);
    return (op){OP_LAYER_NORM, input, output, .layer_norm = {terms, terms + input.width, 1e-3f}};
}

/* Values within `size` of `mean` that 16-bit floats hold exactly, as CUDA keeps a table in those.
 */
static inline view add_exact_inputs(program *code, int32_t tokens, int32_t width, float mean,
                                    float size, uint64_t *seed) {
    size_t count = (size_t)tokens * (size_t)width;
    float *values = random_floats(code, count, size, seed);
    float unit = ldexpf(1, ilogbf(mean + size) - 10);
    for (size_t i = 0; i < count; i++)
        values[i] = roundf((values[i] + mean) / unit) * unit;
    return add_inputs(code, values, tokens, width);
}

/* LAYER_NORM and each ACTIVATE, apart and in place, on values within `size` of `mean`. */
static inline void check_mappings(device_list *devices, int32_t tokens, int32_t width, float mean,
                                  float size, float tolerance) {
    enum { KINDS = ACTIVATION_AFFINE + 1, PARTS = KINDS + 3 };
    program code = {0};
    uint64_t seed = (uint64_t)width;
    view input = add_exact_inputs(&code, tokens, width, mean, size, &seed);
    view all = add_rows(&code, PARTS * width);
    const float *terms = random_floats(&code, 2 * (size_t)width, 2, &seed);
    for (int32_t i = 0; i < KINDS + 2; i++) { /* the last two are copies */
        op_activate activate = {(activation_kind)i, -size / 3, size / 2, terms, terms + width};
        if (i >= KINDS)
            activate = (op_activate){ACTIVATION_CLAMP, -INFINITY, INFINITY};
        program_add(&code, (op){OP_ACTIVATE, input, view_slice(all, i * width, width),
                                .activate = activate});
    }
    view first = view_slice(all, KINDS * width, width), second = view_slice(first, width, width);
    program_add(&code, layer_norm_op(&code, first, first, &seed));
    program_add(&code, (op){OP_ACTIVATE, second, second, .activate = {ACTIVATION_GELU_ERF}});
    program_add(&code, layer_norm_op(&code, input, view_slice(second, width, width), &seed));
    add_export(&code, all);
    check_scene("mappings", devices, &code, (scene){{{tokens - 1}, {1}}, 1}, PARTS, tolerance);
}

/* It only copies and adds, so every bit must agree. */
static inline void check_supply(device_list *devices, int32_t tokens) {
    enum { WIDTH = 301, ADDED = 290 };
    scene play = {{{tokens, 5}, {1, 1}, {4}, {3}}, 4, .ends_plain = true};
    /* The program reads whole features, and then only their start. */
    for (int32_t column = FEATURE_WIDTH - ADDED; column > 0; column -= 400) {
        program code = {0};
        uint64_t seed = 1;
        view rows = add_exact_inputs(&code, scene_tokens(play), WIDTH, 0, 1, &seed);
        program_add(&code, (op){OP_SUPPLY, .output = view_slice(rows, 0, WIDTH - 20)});
        program_add(
            &code, (op){OP_SUPPLY, .output = view_slice(rows, 7, ADDED), .supply = {column, true}});
        add_export(&code, rows);
        check_scene("SUPPLY", devices, &code, play, 1, 0);
    }
}

/* Rows come from a port, and go side by side and then as their mean to another. */
static inline void check_merges(device_list *devices, int32_t tokens, int32_t width, int32_t rows) {
    program code = {0};
    uint64_t seed = 1;
    view input = add_rows(&code, width + 1), part = view_slice(input, 1, width);
    view all = program_add_buffer(&code, ROWS_OUTPUTS, (rows + 1) * width);
    program_add(&code, (op){OP_INPUT, .output = input, .port = {"in"}});
    program_add(&code, (op){OP_ACTIVATE, part, part, .activate = {ACTIVATION_CLAMP, -0.5f, 1}});
    program_add(&code, (op){OP_MERGE, part, view_slice(all, 0, rows * width), .merge = {rows}});
    program_add(&code,
                (op){OP_MERGE, part, view_slice(all, rows * width, width), .merge = {rows, true}});
    program_add(&code, (op){OP_OUTPUT, all, .port = {"out"}});
    scene play = {{{tokens}}, 1, rows};
    play.inputs = random_floats(&code, (size_t)tokens * input.width, 1, &seed);
    check_scene("MERGE", devices, &code, play, 1, 4e-7f);
}

/* The axes take the pairs in turn. */
static inline op_rope rope_with_axes(program *code, int32_t size, uint64_t *seed) {
    uint8_t *axes = constants(code, (size_t)size / 2, 1);
    for (int32_t i = 0; i < size / 2; i++)
        axes[i] = (uint8_t)(i % ROTARY_AXES);
    return (op_rope){random_floats(code, (size_t)size / 2, 1, seed), size / 2, size, 1, axes};
}

/* Two rotations that differ only in their axes. */
static inline void check_axes(device_list *devices, float tolerance) {
    scene play = {{{14, 5}, {1, 1}, {2}}, 9, .ends_plain = true};
    program code = rows_program(scene_tokens(play), 22, 11);
    op *second = &code.ops[code.op_count - 3], *first = second - 1;
    second->rope = first->rope = rope_with_axes(&code, 22, &(uint64_t){1});
    second->rope.axes = NULL;
    check_scene("axes", devices, &code, play, 1, tolerance);
}

static inline void check_mask(device_list *devices, attention_case test, attend_mask mask,
                              scene play, float tolerance) {
    test.tokens = scene_tokens(play);
    program code = attention_program(test);
    code.ops[code.op_count - 3].attend.mask = mask;
    char what[160];
    attention_plan(test, play.int8_cache, what);
    snprintf(what + strlen(what), 32, ", mask %d", mask);
    check_scene(what, devices, &code, play, 1, tolerance);
}

/* Queries, keys and values lie side by side, as they must to be fused. */
static inline view add_turned_attention(program *code, view all, op_rope rope, op_attend attend) {
    int32_t keys = code->caches[attend.cache].heads * rope.head_size;
    view queries = view_slice(all, 0, all.width - 2 * keys);
    view turned = view_slice(all, 0, all.width - keys), output = add_rows(code, queries.width);
    attend.scale = 1 / sqrtf((float)rope.head_size);
    program_add(code, (op){OP_ROPE, turned, turned, .rope = rope});
    program_add(code,
                (op){OP_KV_WRITE, view_slice(all, queries.width, 2 * keys), .cache = attend.cache});
    program_add(code, (op){OP_ATTEND, queries, output, .attend = attend});
    return output;
}

/* A language model's attention under M-RoPE, with its heads' norms: a prompt, drafts, decoding. */
static inline void check_fused_axes(device_list *devices, int32_t size, float tolerance) {
    scene play = {{{40, 6}, {3, 4}, {1, 1}, {1}}, 11};
    program code = {0};
    uint64_t seed = 2;
    int32_t total = scene_tokens(play), width = 4 * size;
    view all =
        add_inputs(&code, random_floats(&code, (size_t)total * width, 1, &seed), total, width);
    view heads[] = {view_slice(all, 0, 2 * size), view_slice(all, 2 * size, size)};
    for (size_t i = 0; i < COUNT_OF(heads); i++)
        program_add(&code,
                    (op){OP_NORM, heads[i], heads[i],
                         .norm = {random_floats(&code, (size_t)size, 2, &seed), size, 1e-6f}});
    op_attend attend = {program_add_kv_cache(&code, (program_kv_cache){1, size, size})};
    add_export(&code, add_turned_attention(&code, all, rope_with_axes(&code, size, &seed), attend));
    check_scene("fused axes", devices, &code, play, 1, tolerance);
}

/* ---- Encoders -------------------------------------------------------------------------------- */

typedef struct encoder_case {
    int32_t patch, heads, head_size, inner;
    float loudness; /* 0, or the first MLP's inner values are so many times as large */
} encoder_case;

static inline view add_linear(program *code, view input, view output, matmul_epilogue epilogue,
                              uint64_t *seed) {
    matmul_part part = {
        random_matrix(code, output.width, input.width, (weight_format){FLOAT_F16}, seed),
        random_floats(code, (size_t)output.width, 0.5f, seed)};
    program_add(code, (op){OP_MATMUL, input, output, .matmul = {{part}, 1, epilogue}});
    return output;
}

static inline view add_normed_linear(program *code, view input, int32_t width, uint64_t *seed) {
    view normed = add_rows(code, input.width);
    program_add(code, layer_norm_op(code, input, normed, seed));
    return add_linear(code, normed, add_rows(code, width), MATMUL_STORE, seed);
}

/* A layer with windows and one without, over one KV cache, and a merger of four rows. */
static inline program encoder_program(encoder_case test) {
    program code = {0};
    uint64_t seed = (uint64_t)test.head_size;
    int32_t size = test.head_size, width = test.heads * size;
    view patches = add_rows(&code, test.patch);
    program_add(&code, (op){OP_INPUT, .output = patches, .port = {"in"}});
    view residual = add_linear(&code, patches, add_rows(&code, width), MATMUL_STORE, &seed);
    op_attend attend = {program_add_kv_cache(&code, (program_kv_cache){test.heads, size, size})};
    op_rope rope = rope_with_axes(&code, size, &seed);
    for (attend.mask = MASK_SPAN; attend.mask <= MASK_SEQUENCE; attend.mask++) {
        view all = add_normed_linear(&code, residual, 3 * width, &seed);
        add_linear(&code, add_turned_attention(&code, all, rope, attend), residual, MATMUL_ADD,
                   &seed);
        view inner = add_normed_linear(&code, residual, test.inner, &seed);
        program_add(&code, (op){OP_ACTIVATE, inner, inner, .activate = {ACTIVATION_GELU_TANH}});
        const float *gains = random_floats(&code, (size_t)test.inner, test.loudness, &seed);
        if (test.loudness > 0 && attend.mask == MASK_SPAN)
            program_add(&code, (op){OP_ACTIVATE, inner, inner,
                                    .activate = {ACTIVATION_AFFINE, 0, 0, gains, gains}});
        add_linear(&code, inner, residual, MATMUL_ADD, &seed);
    }
    view merged = program_add_buffer(&code, ROWS_OUTPUTS, 4 * width);
    program_add(&code, (op){OP_MERGE, residual, merged, .merge = {4}});
    view features = program_add_buffer(&code, ROWS_OUTPUTS, 50);
    program_add(&code, (op){OP_OUTPUT, add_linear(&code, merged, features, MATMUL_STORE, &seed),
                            .port = {"out"}});
    return code;
}

static inline scene with_patches(scene play, program *code, encoder_case test) {
    play.merged = 4;
    play.inputs = random_floats(code, (size_t)scene_tokens(play) * test.patch, 1, &(uint64_t){3});
    return play;
}

static inline void check_encoder(device_list *devices, encoder_case test, scene play,
                                 float tolerance) {
    program code = encoder_program(test);
    char what[64];
    snprintf(what, sizeof what, "an encoder with heads of %d", test.head_size);
    check_scene(what, devices, &code, with_patches(play, &code, test), 1, tolerance);
}

typedef struct pause_count {
    int32_t pauses, allowed;
} pause_count;

static inline bool count_pause(void *user) {
    pause_count *count = user;
    return ++count->pauses <= count->allowed;
}

/* A GPU that seems so slow cuts an encoder's work into the smallest pieces, at least at first. */
static inline void seem_slow(backend *device) {
    device->advice.flops = 1;
}

/* Pauses change no bit, and none follows one that abandons the step. */
static inline void check_pauses(const char *name, encoder_case test, scene play) {
    program code = encoder_program(test);
    play = with_patches(play, &code, test);
    scene_results whole = run_scene(&code, name, play);
    adjust_device = seem_slow;
    for (int32_t allowed = INT32_MAX; allowed; allowed = allowed > 1) {
        pause_count count = {0, allowed};
        play.pause = count_pause;
        play.user = &count;
        scene_results cut = run_scene(&code, name, play);
        if (allowed > 1)
            assert_near(name, cut.values, whole.values, whole.rows * whole.width, 0);
        assert_in_range(count.pauses, 2, allowed > 1 ? INT32_MAX : 2);
        free(cut.values);
    }
    adjust_device = NULL;
    free(whole.values);
    program_free(&code);
}
