/* Puts a LORA after each op that an adapter changes. Ops are taken apart where a product must be
 * added in their midst, in ways that give a row with no adapter the same bits on the CPU. */
#include "models/passes.h"

#include "base/buffer.h"
#include "base/memory.h"
#include "models/terms.h"

#include <assert.h>

typedef struct adapting {
    program *code;
    term_maker maker;
    const op *ops, *end; /* as the family built them */
} adapting;

static view buffer_like(program *code, view rows, int32_t width) {
    return program_add_buffer(code, code->buffers[rows.buffer].rows, width);
}

static void add_with_lora(program *code, op action, op_lora lora) {
    program_add(code, action);
    if (lora.piece_count)
        program_add(code, (op){OP_LORA, action.input, action.output, .lora = lora});
}

static bool has_gains(const op_lora *lora) {
    for (size_t i = 0; i < (size_t)lora->adapter_count * (size_t)lora->piece_count; i++)
        if (lora->terms[i].gain)
            return true;
    return false;
}

/* `state` is that of a DELTA_NET that it feeds, or NULL. */
static void add_matmul(adapting *self, op matmul, const program_state *state) {
    program *code = self->code;
    const matmul_part *parts = matmul.matmul.parts;
    bool splits_gate =
        matmul.matmul.epilogue == MATMUL_SWIGLU &&
        (terms_exist(&self->maker, parts[0].matrix) || terms_exist(&self->maker, parts[1].matrix));
    op last = splits_gate ? pass_split_gate(code, &matmul) : (op){0};
    bool is_head = code->buffers[matmul.output.buffer].rows == ROWS_LOGITS;
    op_lora lora = terms_for_matmul(&self->maker, &matmul.matmul, is_head, state);
    if (matmul.matmul.epilogue == MATMUL_ADD && has_gains(&lora)) {
        last = (op){OP_ADD, buffer_like(code, matmul.output, matmul.output.width), matmul.output};
        matmul.output = last.input;
        matmul.matmul.epilogue = MATMUL_STORE;
    }
    add_with_lora(code, matmul, lora);
    if (last.output.width)
        program_add(code, last);
}

/* A layer has the keys' HEADS, and later the values'. */
static void add_heads(adapting *self, const op *heads) {
    const op_heads *both[2] = {0};
    for (const op *other = self->ops; other < self->end; other++)
        if (other->kind == OP_HEADS && other->layer == heads->layer)
            both[both[0] != NULL] = &other->heads;
    assert(both[0] && both[1]);
    add_with_lora(self->code, *heads,
                  terms_for_heads(&self->maker, both[0], both[1], &heads->heads));
}

/* A shared expert that an adapter changes leaves the stack that it was joined to. */
static void add_experts(adapting *self, op routed) {
    program *code = self->code;
    op_experts *experts = &routed.experts;
    matmul_part shared[EXPERT_PARTS] = {0};
    bool is_adapted = false;
    experts->adapters = terms_for_experts(&self->maker, experts);
    for (int part = 0; experts->router.shared && part < EXPERT_PARTS; part++) {
        assert(experts->adds && experts->parts[part].matrix->piece_count == 2);
        shared[part].matrix = experts->parts[part].matrix->pieces[1].from;
        is_adapted |= terms_exist(&self->maker, shared[part].matrix);
    }
    if (!is_adapted) {
        program_add(code, routed);
        return;
    }
    view score = view_slice(routed.extra, experts->router.count, 1);
    bool is_gated = experts->router.shared == SHARED_GATED;
    for (int part = 0; part < EXPERT_PARTS; part++)
        experts->parts[part].matrix = experts->parts[part].matrix->pieces[0].from;
    experts->router.shared = SHARED_NONE;
    routed.extra.width = experts->router.count;
    program_add(code, routed);

    view inner = buffer_like(code, routed.input, shared[EXPERT_UP].matrix->rows);
    view result = is_gated ? buffer_like(code, routed.input, routed.output.width) : routed.output;
    op_matmul up = {{shared[EXPERT_GATE], shared[EXPERT_UP]}, 2, MATMUL_SWIGLU, experts->gate};
    op_matmul down = {{shared[EXPERT_DOWN]}, 1, is_gated ? MATMUL_STORE : MATMUL_ADD};
    if (code->failed)
        return;
    add_matmul(self, (op){OP_MATMUL, routed.input, inner, .matmul = up}, NULL);
    add_matmul(self, (op){OP_MATMUL, inner, result, .matmul = down}, NULL);
    if (is_gated)
        program_add(code, (op){OP_ADD, result, routed.output, .extra = score});
}

static void add_op(adapting *self, const op *source) {
    bool feeds_state = source + 1 < self->end && source[1].kind == OP_DELTA_NET;
    if (source->kind == OP_MATMUL)
        add_matmul(self, *source,
                   feeds_state ? &self->code->states[source[1].delta_net.state] : NULL);
    else if (source->kind == OP_EMBED)
        add_with_lora(self->code, *source, terms_for_table(&self->maker, source));
    else if (source->kind == OP_HEADS)
        add_heads(self, source);
    else if (source->kind == OP_EXPERTS)
        add_experts(self, *source);
    else
        program_add(self->code, *source);
}

static uint64_t add_loras(program *code, const adapter_set *set) {
    size_t count;
    op *ops = program_take_ops(code, &count);
    assert(ops->kind == OP_EMBED);
    adapting self = {code, {set, ops->embed.table}, ops, ops + count};
    for (const op *source = ops; source < self.end && checkpoint_ok(set->source); source++) {
        code->layer = source->layer;
        code->part = source->part;
        if (source->part == PART_MODEL)
            add_op(&self, source);
        else /* no adapter is for a draft head */
            program_add(code, *source);
    }
    thread_pool_free(self.maker.workers);
    free(ops);
    return self.maker.bytes;
}

typedef struct layer_survey {
    const program *code;
    int32_t kept, layers;
} layer_survey;

static bool layer_has(const program *code, long layer, op_kind kind) {
    for (const op *source = code->ops; source < code->ops + code->op_count; source++)
        if (source->layer == layer + 1 && source->kind == kind)
            return true;
    return false;
}

/* Layers may have been left out, and some attend to another's keys and values. */
static bool is_idle(const void *context, const char *name) {
    const layer_survey *self = context;
    if (!string_starts_with(name, "layers."))
        return false;
    char *rest;
    long layer = strtol(name + strlen("layers."), &rest, 10);
    if (layer < 0 || layer >= self->kept)
        return layer >= 0 && layer < self->layers;
    return (strcmp(rest, ".self_attn.k_proj") == 0 || strcmp(rest, ".self_attn.v_proj") == 0) &&
           layer_has(self->code, layer, OP_ATTEND) && !layer_has(self->code, layer, OP_KV_WRITE);
}

uint64_t pass_adapt(const builder *build, const adapter_set *set) {
    if (!set->count || !checkpoint_ok(build->source) || build->code->failed)
        return 0;
    uint64_t bytes = set->use == LORA_RUN ? add_loras(build->code, set) : 0;
    if (!build->code->failed)
        adapter_set_check_use(
            set, is_idle, &(layer_survey){build->code, build->kept_layers, build->sizes.layers});
    build->source->weight_bytes += bytes;
    return bytes;
}
