#include "backend/gpu/stages.h"

#include "base/memory.h"

typedef struct fusion {
    const program *code;
    stage_rules rules;
    stage *stages;
    size_t *last_uses; /* [buffer]: the last op that names it */
    int32_t *uses;     /* [buffer]: how many do */
} fusion;

/* The op `distance` before an index, if it is of this kind. */
static const op *before(const fusion *work, size_t index, size_t distance, op_kind kind) {
    const op *ops = work->code->ops;
    return index >= distance && ops[index - distance].kind == kind ? &ops[index - distance] : NULL;
}

static stage *stage_of(const fusion *work, const op *source) {
    return &work->stages[source - work->code->ops];
}

static const op *absorb(const fusion *work, const op *source) {
    stage_of(work, source)->absorbed = true;
    return source;
}

static bool is_named_after(const fusion *work, view part, size_t index) {
    for (size_t i = index + 1; i <= work->last_uses[part.buffer]; i++) {
        const op *later = &work->code->ops[i];
        if (views_overlap(later->input, part) || views_overlap(later->extra, part) ||
            views_overlap(later->output, part))
            return true;
    }
    return false;
}

/* Whether an op can normalize its own input. Experts have read all of theirs before they add. */
static bool can_normalize(const op *reader, const op *norm) {
    bool spares_input = norm->input.buffer != reader->output.buffer;
    return view_equals(reader->input, norm->output) &&
           !views_overlap(reader->extra, norm->output) &&
           (reader->kind == OP_EXPORT || (reader->kind == OP_MATMUL && spares_input) ||
            (reader->kind == OP_EXPERTS && (spares_input || reader->experts.adds)));
}

/* A NORM, and then all that read it: EXPORT and MATMUL, say, or MATMUL and EXPERTS. */
static void fuse_norm(const fusion *work, size_t index) {
    const op *ops = work->code->ops, *norm = &ops[index];
    size_t last = index;
    while (last + 1 < work->code->op_count && (last == index || ops[last].kind != OP_EXPERTS) &&
           can_normalize(&ops[last + 1], norm))
        last++;
    bool in_place = norm->input.buffer == norm->output.buffer;
    if (last == index || norm->norm.adds || norm->norm.slice != norm->input.width ||
        !view_is_aligned(norm->input) || is_named_after(work, norm->output, last) ||
        (in_place && work->code->buffers[norm->input.buffer].rows != ROWS_TOKENS))
        return;
    for (size_t i = index + 1; i <= last; i++)
        work->stages[i].norm = absorb(work, norm);
}

/* Attention, DeltaNet or SwiGLU, then MATMUL: the first writes the form that the second reads. */
static void fuse_packing(const fusion *work, size_t index) {
    const op *matmul = &work->code->ops[index], *gated = before(work, index, 1, OP_MATMUL);
    const op *attend = before(work, index, 1, OP_ATTEND);
    const op *delta_net = before(work, index, 1, OP_DELTA_NET);
    const op *writer = attend ? attend : delta_net ? delta_net : gated;
    const program_buffer *buffers = work->code->buffers;
    view input = matmul->input;
    if (!writer || !view_equals(writer->output, input) || work->uses[input.buffer] != 2 ||
        input.column || input.width % work->rules.packed_columns ||
        buffers[input.buffer].rows != buffers[matmul->output.buffer].rows)
        return;
    if (attend ? work->code->caches[attend->attend.cache].value_size % 2 == 0
               : delta_net || gated->matmul.epilogue == MATMUL_SWIGLU)
        work->stages[index].packed_input = stage_of(work, writer)->packs_output = true;
}

static bool norms_heads(const op *norm, view heads, int32_t size) {
    return norm && view_equals(norm->input, heads) && view_equals(norm->output, heads) &&
           norm->norm.slice == size;
}

/* Perhaps two NORMs (one, of a latent), perhaps ROPE, KV_WRITE, ATTEND, on queries, keys and values
 * side by side. */
static void fuse_attention(const fusion *work, size_t index) {
    stage *fused = &work->stages[index];
    const op *write = before(work, index, 1, OP_KV_WRITE), *rope = before(work, index, 2, OP_ROPE);
    const program_kv_cache *cache = &work->code->caches[fused->source->attend.cache];
    view queries = fused->source->input;
    view keys = view_slice(queries, queries.width, cache->heads * cache->key_size);
    if (!write || write->cache != fused->source->attend.cache ||
        !view_equals(view_slice(write->input, 0, keys.width), keys))
        return;
    fused->write = absorb(work, write);
    if (!rope || !view_equals(rope->input, view_slice(queries, 0, queries.width + keys.width)) ||
        rope->rope.head_size != cache->key_size || is_named_after(work, rope->input, index))
        return;
    fused->rope = absorb(work, rope);
    const op *query_norm = before(work, index, 4, OP_NORM);
    const op *key_norm = before(work, index, 3, OP_NORM);
    int32_t start = cache->key_size - cache->value_size;
    if (cache->values_in_keys) {
        if (cache->heads == 1 && 2 * rope->rope.pairs <= start &&
            norms_heads(key_norm, view_slice(keys, start, cache->value_size), cache->value_size))
            fused->key_norm = absorb(work, key_norm);
    } else if (norms_heads(query_norm, queries, cache->key_size) &&
               norms_heads(key_norm, keys, cache->key_size)) {
        fused->query_norm = absorb(work, query_norm);
        fused->key_norm = absorb(work, key_norm);
    }
}

/* The same for keys with no queries, as in a drafter's PART_FILL. */
static void fuse_write(const fusion *work, size_t index) {
    stage *fused = &work->stages[index];
    const op *rope = before(work, index, 1, OP_ROPE), *norm = before(work, index, 2, OP_NORM);
    const program_kv_cache *cache = &work->code->caches[fused->source->cache];
    view keys = view_slice(fused->source->input, 0, cache->heads * cache->key_size);
    if (!rope || !view_equals(rope->input, keys) || rope->rope.head_size != cache->key_size ||
        is_named_after(work, keys, index))
        return;
    fused->rope = absorb(work, rope);
    if (!cache->values_in_keys && norms_heads(norm, keys, cache->key_size))
        fused->key_norm = absorb(work, norm);
}

static void count_uses(const fusion *work) {
    for (size_t i = 0; i < work->code->op_count; i++) {
        const op *source = &work->code->ops[i];
        work->stages[i] = (stage){source};
        view named[] = {source->input, source->extra, source->output};
        for (size_t side = 0; side < COUNT_OF(named); side++)
            if (named[side].width) {
                work->uses[named[side].buffer]++;
                work->last_uses[named[side].buffer] = i;
            }
    }
}

static bool fuse_all(const fusion *work, ingle_error *error) {
    count_uses(work);
    for (size_t i = 0; i < work->code->op_count; i++) {
        const op *source = &work->code->ops[i];
        if (!work->rules.reaches(work->code, source))
            return error_set(error, INGLE_ERROR_UNSUPPORTED,
                             "the %s back end lacks %s on unaligned columns; use --device cpu",
                             work->rules.name, op_name(source->kind));
        if (source->kind == OP_ATTEND)
            fuse_attention(work, i);
        if (source->kind == OP_KV_WRITE && source->part == PART_FILL && work->rules.fuses_norms)
            fuse_write(work, i);
        if (source->kind == OP_NORM && work->rules.fuses_norms)
            fuse_norm(work, i);
        if (source->kind == OP_MATMUL && work->rules.packed_columns)
            fuse_packing(work, i);
    }
    return true;
}

bool stages_fuse(const program *code, stage_rules rules, stage *stages, ingle_error *error) {
    fusion work = {code, rules, stages, mem_array(code->buffer_count, sizeof *work.last_uses),
                   mem_array(code->buffer_count, sizeof *work.uses)};
    bool ok = work.last_uses && work.uses ? fuse_all(&work, error) : error_memory(error);
    free(work.last_uses);
    free(work.uses);
    return ok;
}

bool stages_plan(const program *code, const stage *stages, const int32_t max_rows[3],
                 buffer_place *places, size_t *total_floats, ingle_error *error) {
    program fused = *code;
    fused.ops = mem_copy(code->ops, code->op_count, sizeof *code->ops);
    if (!fused.ops)
        return error_memory(error);
    for (size_t i = 0; i < code->op_count; i++)
        fused.ops[i].input = stage_input(&stages[i]);
    for (size_t i = 0; i < code->op_count; i++)
        if (stages[i].norm && stages[i].source->kind == OP_EXPORT)
            fused.ops[i].output = stages[i].norm->output;
    bool ok = program_plan(&fused, max_rows, places, total_floats, error);
    free(fused.ops);
    return ok;
}
