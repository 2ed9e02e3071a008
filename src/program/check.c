/* What back ends may take for granted about each op. */
#include "program/program.h"

/* Whether the view has columns, and all of them lie in a buffer. */
static bool is_valid(const program *code, view part) {
    return part.buffer >= 0 && (size_t)part.buffer < code->buffer_count && part.column >= 0 &&
           part.width > 0 && (int64_t)part.column + part.width <= code->buffers[part.buffer].width;
}

static bool has_rows(const program *code, view part, row_kind rows) {
    return is_valid(code, part) && code->buffers[part.buffer].rows == rows;
}

static bool has_like_rows(const program *code, view first, view second) {
    return is_valid(code, first) && has_rows(code, second, code->buffers[first.buffer].rows);
}

static bool divides(int64_t part, int64_t whole) {
    return part > 0 && whole % part == 0;
}

static const program_kv_cache *find_cache(const program *code, int32_t index) {
    return index >= 0 && (size_t)index < code->cache_count ? &code->caches[index] : NULL;
}

static bool embed_fits(const program *code, const op *step) {
    return !step->input.width && has_rows(code, step->output, ROWS_TOKENS) && step->embed.table &&
           step->embed.table->columns == step->output.width;
}

/* Whether the output has the input's shape, and is either the input or apart from it. */
static bool keeps_shape(const program *code, const op *step) {
    return has_like_rows(code, step->input, step->output) &&
           step->input.width == step->output.width &&
           (!views_overlap(step->input, step->output) || view_equals(step->input, step->output));
}

static bool norm_fits(const program *code, const op *step) {
    return keeps_shape(code, step) &&
           !(step->norm.adds && view_equals(step->input, step->output)) && step->norm.gain &&
           divides(step->norm.slice, step->input.width);
}

static bool activate_fits(const program *code, const op *step) {
    op_activate activate = step->activate;
    return keeps_shape(code, step) &&
           (activate.kind != ACTIVATION_AFFINE || (activate.gain && activate.bias));
}

static bool merge_fits(const program *code, const op *step) {
    op_merge merge = step->merge;
    return has_rows(code, step->input, ROWS_TOKENS) && has_rows(code, step->output, ROWS_OUTPUTS) &&
           merge.rows > 0 &&
           step->output.width == (int64_t)step->input.width * (merge.averages ? 1 : merge.rows);
}

static bool nearby_fits(const program *code, const op *step) {
    op_nearby nearby = step->nearby;
    return has_rows(code, step->input, ROWS_TOKENS) && has_rows(code, step->output, ROWS_TOKENS) &&
           step->input.buffer != step->output.buffer && nearby.terms && nearby.rows > 0 &&
           nearby.rows <= NEARBY_MAX_ROWS &&
           step->input.width == (int64_t)step->output.width * (nearby.head_size ? 3 : 1) &&
           (!nearby.head_size ||
            (divides(nearby.head_size, step->output.width) && nearby.soft_cap > 0));
}

/* Whether each row of the output has its row of the input, in another buffer. */
static bool leads_to(const program *code, view input, view output) {
    return input.buffer != output.buffer &&
           (has_like_rows(code, input, output) ||
            (has_rows(code, input, ROWS_OUTPUTS) && has_rows(code, output, ROWS_LOGITS)));
}

static bool matmul_fits(const program *code, const op *step) {
    const op_matmul *matmul = &step->matmul;
    if (!leads_to(code, step->input, step->output) || matmul->part_count > MATMUL_MAX_PARTS)
        return false;
    int64_t width = 0;
    for (int32_t i = 0; i < matmul->part_count; i++) {
        const weight *matrix = matmul->parts[i].matrix;
        if (!matrix || matrix->columns != step->input.width)
            return false;
        width += matrix->rows;
    }
    if (matmul->epilogue != MATMUL_SWIGLU)
        return width == step->output.width;
    return matmul->part_count == 2 && matmul->parts[0].matrix->rows == step->output.width &&
           matmul->parts[1].matrix->rows == step->output.width;
}

static bool rope_fits(const program *code, const op *step) {
    const op_rope *rope = &step->rope;
    for (int32_t i = 0; rope->axes && i < rope->pairs; i++)
        if (rope->axes[i] >= ROTARY_AXES)
            return false;
    return has_rows(code, step->input, ROWS_TOKENS) && view_equals(step->input, step->output) &&
           divides(rope->head_size, step->input.width) && rope->frequencies && rope->pairs > 0 &&
           rope->pairs <= rope->head_size / 2;
}

static bool kv_write_fits(const program *code, const op *step) {
    const program_kv_cache *cache = find_cache(code, step->cache);
    return cache && has_rows(code, step->input, ROWS_TOKENS) && !step->output.width &&
           step->input.width == program_kv_cache_width(cache);
}

static bool sliding_window_fits(const op_attend *attend, const program_kv_cache *cache) {
    return attend->sliding_window >= attend->chunked &&
           (!cache->sliding_window ||
            (attend->sliding_window && attend->sliding_window <= cache->sliding_window));
}

static bool distances_fit(const op_attend *attend) {
    if (attend->mask != MASK_SEQUENCE)
        return !attend->radius && !attend->distance_bias;
    return attend->radius >= 0 &&
           (!attend->distance_bias || (attend->farthest > 0 && !attend->sinks));
}

static bool attend_fits(const program *code, const op *step) {
    const program_kv_cache *cache = find_cache(code, step->attend.cache);
    return cache && has_rows(code, step->input, ROWS_TOKENS) &&
           has_rows(code, step->output, ROWS_TOKENS) && step->input.buffer != step->output.buffer &&
           divides((int64_t)cache->heads * cache->key_size, step->input.width) &&
           step->output.width == (int64_t)step->input.width / cache->key_size * cache->value_size &&
           sliding_window_fits(&step->attend, cache) && distances_fit(&step->attend) &&
           (step->attend.growth == 0 || step->attend.period > 0) &&
           (!cache->values_in_keys || cache->value_size <= cache->key_size);
}

static bool gate_fits(const program *code, const op *step) {
    return has_like_rows(code, step->input, step->extra) &&
           view_equals(step->input, step->output) && !views_overlap(step->input, step->extra) &&
           (step->extra.width == step->input.width || step->extra.width == 1);
}

static bool heads_fit(const program *code, const op *step) {
    op_heads heads = step->heads;
    return has_like_rows(code, step->input, step->output) &&
           step->input.buffer != step->output.buffer && heads.matrix && heads.kept >= 0 &&
           divides(heads.heads, heads.matrix->rows) &&
           step->input.width == heads.heads * ((int64_t)heads.kept + heads.matrix->columns) &&
           step->output.width == (int64_t)heads.heads * heads.kept + heads.matrix->rows;
}

static bool router_fits(const op_router *router, int32_t scores) {
    int32_t open = router->count;
    if (router->groups > 1) {
        if (!router->bias || router->groups > ROUTER_MAX_GROUPS ||
            router->kept_groups > router->groups || !divides(router->groups, router->count) ||
            router->count < 2 * router->groups)
            return false;
        open = router->count / router->groups * router->kept_groups;
    }
    return router->count <= ROUTER_MAX_EXPERTS && router->chosen > 0 &&
           router->chosen <= ROUTER_MAX_CHOSEN && router->chosen <= open &&
           scores == router->count + (router->shared == SHARED_GATED);
}

static bool expert_adapters_fit(const op_experts *experts) {
    const op_lora *lora = &experts->adapters;
    bool fits = !lora->piece_count || lora->piece_count == EXPERT_PARTS;
    for (int32_t part = 0; fits && part < lora->piece_count; part++) {
        const weight *matrix = experts->parts[part].matrix;
        fits = lora->pieces[part].inputs == matrix->columns &&
               lora->pieces[part].outputs == matrix->rows / router_experts(&experts->router);
    }
    return fits;
}

static bool experts_fit(const program *code, const op *step) {
    const op_experts *experts = &step->experts;
    const weight *gate = experts->parts[EXPERT_GATE].matrix, *up = experts->parts[EXPERT_UP].matrix;
    const weight *down = experts->parts[EXPERT_DOWN].matrix;
    int64_t count = router_experts(&experts->router);
    return has_like_rows(code, step->input, step->output) &&
           has_like_rows(code, step->input, step->extra) &&
           step->output.buffer != step->input.buffer && step->output.buffer != step->extra.buffer &&
           router_fits(&experts->router, step->extra.width) && gate && up && down &&
           gate->columns == step->input.width && up->columns == gate->columns &&
           gate->rows == count * down->columns && up->rows == gate->rows &&
           down->rows == count * step->output.width && expert_adapters_fit(experts);
}

static bool delta_net_fits(const program *code, const op *step) {
    const op_delta_net *net = &step->delta_net;
    if (net->state < 0 || (size_t)net->state >= code->state_count)
        return false;
    const program_state *state = &code->states[net->state];
    return has_rows(code, step->input, ROWS_TOKENS) && has_rows(code, step->output, ROWS_TOKENS) &&
           step->input.buffer != step->output.buffer && net->filters && net->rates &&
           net->rate_biases && net->gain && state->taps > 0 && state->key_size > 0 &&
           divides(state->key_heads, state->value_heads) &&
           step->output.width == (int64_t)state->value_heads * state->value_size &&
           step->input.width == 2 * ((int64_t)state->key_heads * state->key_size +
                                     step->output.width + state->value_heads);
}

static bool permute_fits(const program *code, const op *step) {
    bool fits = has_like_rows(code, step->input, step->output) &&
                step->input.buffer != step->output.buffer && step->order;
    for (int32_t i = 0; fits && i < step->output.width; i++)
        fits = step->order[i] >= 0 && step->order[i] < step->input.width;
    return fits;
}

static bool add_fits(const program *code, const op *step) {
    return has_like_rows(code, step->input, step->output) &&
           step->input.width == step->output.width && step->input.buffer != step->output.buffer &&
           (!step->extra.width ||
            (has_like_rows(code, step->input, step->extra) && step->extra.width == 1 &&
             step->extra.buffer != step->output.buffer));
}

static bool lora_fits(const program *code, const op *step) {
    const op_lora *lora = &step->lora;
    bool fits = (step->input.width ? leads_to(code, step->input, step->output)
                                   : has_rows(code, step->output, ROWS_TOKENS)) &&
                lora->piece_count > 0 && lora->adapter_count > 0 && lora->max_rank > 0;
    for (int32_t i = 0, end = 0; fits && i < lora->piece_count; i++) {
        lora_piece piece = lora->pieces[i];
        fits = piece.input >= 0 && piece.inputs > 0 && piece.output >= end && piece.outputs > 0 &&
               (step->input.width ? piece.input + piece.inputs <= step->input.width : !piece.input);
        end = piece.output + piece.outputs;
        fits = fits && end <= step->output.width;
        for (int32_t adapter = 0; fits && adapter < lora->adapter_count; adapter++) {
            const lora_term *term = lora_term_of(lora, adapter, i);
            fits = term->rank <= lora->max_rank && (!term->rank || (term->down && term->up));
        }
    }
    return fits;
}

static bool input_fits(const program *code, const op *step) {
    for (const op *earlier = code->ops; earlier < step; earlier++)
        if (earlier->kind != OP_INPUT || earlier->output.buffer == step->output.buffer)
            return false;
    return is_valid(code, step->output) && !step->input.width;
}

static bool op_fits(const program *code, const op *step) {
    switch (step->kind) {
    case OP_EMBED:
        return embed_fits(code, step);
    case OP_NORM:
        return norm_fits(code, step);
    case OP_MATMUL:
        return matmul_fits(code, step);
    case OP_ROPE:
        return rope_fits(code, step);
    case OP_KV_WRITE:
        return kv_write_fits(code, step);
    case OP_ATTEND:
        return attend_fits(code, step);
    case OP_GATHER:
        return has_rows(code, step->input, ROWS_TOKENS) &&
               has_rows(code, step->output, step->recalls ? ROWS_TOKENS : ROWS_OUTPUTS) &&
               step->input.buffer != step->output.buffer && step->input.width == step->output.width;
    case OP_EXPORT:
        return has_rows(code, step->input, ROWS_OUTPUTS) && !step->output.width;
    case OP_SAMPLE:
        return has_rows(code, step->input, ROWS_LOGITS) && !step->output.width;
    case OP_GATE:
        return gate_fits(code, step);
    case OP_HEADS:
        return heads_fit(code, step);
    case OP_EXPERTS:
        return experts_fit(code, step);
    case OP_DELTA_NET:
        return delta_net_fits(code, step);
    case OP_PERMUTE:
        return permute_fits(code, step);
    case OP_ADD:
        return add_fits(code, step);
    case OP_LORA:
        return lora_fits(code, step);
    case OP_SUPPLY:
        return !step->input.width && has_rows(code, step->output, ROWS_TOKENS) &&
               step->supply.column >= 0;
    case OP_LAYER_NORM:
        return keeps_shape(code, step) && step->layer_norm.gain && step->layer_norm.bias;
    case OP_ACTIVATE:
        return activate_fits(code, step);
    case OP_MERGE:
        return merge_fits(code, step);
    case OP_NEARBY:
        return nearby_fits(code, step);
    case OP_INPUT:
        return input_fits(code, step);
    case OP_OUTPUT:
        return is_valid(code, step->input) && !step->output.width &&
               (step + 1 == code->ops + code->op_count || step[1].kind == OP_OUTPUT);
    case OP_KIND_COUNT:
        break;
    }
    return false;
}

bool program_check(const program *code, ingle_error *error) {
    if (code->failed)
        return error_memory(error);
    for (size_t i = 0; i < code->op_count; i++)
        if (!op_fits(code, &code->ops[i]))
            return error_set(error, INGLE_ERROR_ARGUMENT, "the shapes of op %zu (%s) do not agree",
                             i, op_name(code->ops[i].kind));
    return true;
}
