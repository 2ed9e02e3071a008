#include "models/terms.h"

#include "base/memory.h"
#include "checkpoint/names.h"

#include <assert.h>
#include <stdio.h>

#define ARRAY(self, count, type) \
    ((type *)checkpoint_allocate((self)->set->source, (size_t)(count), sizeof(type)))

typedef struct module_name {
    char text[CHECKPOINT_NAME_BYTES];
} module_name;

/* The deepest weight that still has the matrix's name. `row` becomes its number there. */
static const weight *follow(const weight *matrix, int32_t *row) {
    for (;;) {
        int32_t inner = *row;
        const weight *next = matrix->source == WEIGHT_VIEW      ? weight_follow(matrix, &inner)
                             : matrix->source == WEIGHT_ROUNDED ? matrix->from
                                                                : NULL;
        if (!next || strcmp(next->name, matrix->name) != 0)
            return matrix;
        matrix = next;
        *row = inner;
    }
}

/* The name of another module beside the matrix's own. */
static module_name sibling(const weight *matrix, const char *last) {
    const char *name = adapter_short_name(matrix->name), *dot = strrchr(name, '.');
    module_name found;
    snprintf(found.text, sizeof found.text, "%.*s.%s", dot ? (int)(dot - name) : 0, name, last);
    return found;
}

static bool any_has(const term_maker *self, const char *module) {
    for (size_t i = 0; i < self->set->count; i++)
        if (adapter_find(&self->set->adapters[i], module))
            return true;
    return false;
}

bool terms_exist(const term_maker *self, const weight *matrix) {
    return any_has(self, adapter_short_name(matrix->name));
}

/* ---- An op that is being made ---------------------------------------------------------------- */

typedef struct draft {
    op_lora lora;
    lora_piece *pieces;
    lora_term *terms; /* NULL after an error */
    int32_t members;  /* whose factors a term has */
} draft;

static draft begin(const term_maker *self, int32_t pieces) {
    int32_t adapters = (int32_t)self->set->count + 1;
    draft made = {.pieces = ARRAY(self, pieces, lora_piece), .members = 1};
    made.terms = ARRAY(self, (size_t)pieces * (size_t)adapters, lora_term);
    made.lora = (op_lora){made.pieces, made.terms, pieces, adapters};
    return made;
}

static void put(term_maker *self, draft *target, size_t index, int32_t piece, lora_term term) {
    size_t place = self->set->loras[index].name ? index + 1 : 0;
    lora_piece sizes = target->pieces[piece];
    target->terms[place * (size_t)target->lora.piece_count + (size_t)piece] = term;
    target->lora.max_rank = MAX(target->lora.max_rank, term.rank);
    self->bytes += sizeof(float) * (uint64_t)target->members *
                   ((uint64_t)term.rank * (uint64_t)(sizes.inputs + sizes.outputs) +
                    (uint64_t)sizes.outputs * (!!term.gain + !!term.bias));
}

static op_lora finish(const term_maker *self, const draft *made) {
    return checkpoint_ok(self->set->source) && made->lora.max_rank ? made->lora : (op_lora){0};
}

/* Some rows of a module's `up`, transposed: those in `rows`, or else those from `first` on. Each is
 * multiplied by its gain, if there are any. */
static float *pick_up(const term_maker *self, const adapter_module *module, const int32_t *rows,
                      int32_t first, int32_t count, const float *gains) {
    size_t rank = (size_t)module->rank;
    float *picked = ARRAY(self, rank * (size_t)count, float);
    for (int32_t i = 0; picked && !self->set->source->only_sizes && i < count; i++) {
        const float *from = module->up + (size_t)(rows ? rows[i] : first + i) * rank;
        for (size_t k = 0; k < rank; k++)
            picked[k * (size_t)count + (size_t)i] = from[k] * (gains ? gains[i] : 1);
    }
    return picked;
}

/* ---- Tables ---------------------------------------------------------------------------------- */

op_lora terms_for_table(term_maker *self, const op *embed) {
    const weight *table = embed->embed.table;
    const char *name = table == self->embedding ? EMBEDDING : adapter_short_name(table->name);
    draft made = any_has(self, name) ? begin(self, 1) : (draft){0};
    for (size_t i = 0; made.terms && i < self->set->count; i++) {
        const adapter_module *module =
            adapter_use(&self->set->adapters[i], name, SHAPE(table->rows, table->columns));
        if (!module)
            continue;
        size_t count = (size_t)module->rank * (size_t)table->columns;
        float *up = ARRAY(self, count, float);
        for (size_t at = 0; up && at < count; at++)
            up[at] = module->down[at] * (embed->embed.scale != 0 ? embed->embed.scale : 1);
        made.pieces[0] = (lora_piece){0, table->rows, 0, table->columns};
        put(self, &made, i, 0,
            (lora_term){module->rank, pick_up(self, module, NULL, 0, table->rows, NULL), up});
    }
    return finish(self, &made);
}

/* ---- Matmuls --------------------------------------------------------------------------------- */

/* A part of a matmul, and the module that it comes from. */
typedef struct site {
    matmul_part part;
    int32_t column; /* of its results */
    const weight *stored;
    module_name name;
    int32_t module_rows;
    const program_state *regrouped; /* the module is in_proj_qkvz, which a converter has parted */
    bool is_tied_head;
} site;

/* In in_proj_qkvz, each key head has its query, key, values and z together. */
static int32_t grouped_row(const program_state *state, bool is_z, int32_t row) {
    int32_t heads = state->key_heads, values = state->value_heads / heads * state->value_size;
    const int32_t sizes[] = {state->key_size, state->key_size, values, values};
    int32_t first = 0, kind = 0;
    row += is_z ? program_state_channels(state) : 0;
    for (; kind < 3 && row >= heads * sizes[kind]; first += sizes[kind++])
        row -= heads * sizes[kind];
    return pattern_row((row_pattern){sizes[kind], 2 * (state->key_size + values), first}, row);
}

static int32_t module_row(const site *at, int32_t row) {
    follow(at->part.matrix, &row);
    return at->regrouped ? grouped_row(at->regrouped, string_ends_with(at->stored->name, "_z"), row)
                         : row;
}

static site find_site(const term_maker *self, matmul_part part, int32_t column, bool is_head,
                      const program_state *state) {
    site at = {part, column, follow(part.matrix, &(int32_t){0}),
               .is_tied_head = is_head && part.matrix == self->embedding};
    snprintf(at.name.text, sizeof at.name.text, "%s",
             is_head ? HEAD : adapter_short_name(at.stored->name));
    at.module_rows = at.stored->rows;
    module_name whole = sibling(at.stored, "in_proj_qkvz");
    if (state && any_has(self, whole.text) &&
        (string_ends_with(at.name.text, "_qkv") || string_ends_with(at.name.text, "_z"))) {
        at.name = whole;
        at.regrouped = state;
        at.module_rows = program_state_channels(state) + state->value_heads * state->value_size;
    }
    return at;
}

static const char *name_for(const lora_adapter *own, const site *at) {
    return at->is_tied_head && own->ties && !adapter_find(own, HEAD) ? EMBEDDING : at->name.text;
}

static bool is_adapted(const term_maker *self, const site *at) {
    for (const lora_adapter *own = self->set->adapters;
         own < self->set->adapters + self->set->count; own++)
        if (adapter_find(own, name_for(own, at)))
            return true;
    return false;
}

typedef struct gain_job {
    const site *at;
    const adapter_module *module;
    const int32_t *rows;
    float *gains;
    uint8_t *rooms; /* [thread] */
    size_t room_bytes;
} gain_job;

static void find_gain(void *context, int32_t row, int32_t thread) {
    const gain_job *job = context;
    float *values = adapter_read_row(job->at->part.matrix, job->at->stored->input_order, row,
                                     job->rooms + (size_t)thread * job->room_bytes);
    job->gains[row] = adapter_add_row(job->module, job->rows[row], values);
}

/* What DoRA multiplies each row by. This reads the whole matrix. */
static float *find_gains(term_maker *self, const site *at, const adapter_module *module,
                         const int32_t *rows) {
    checkpoint *source = self->set->source;
    const weight *matrix = at->part.matrix;
    gain_job job = {at, module, rows, ARRAY(self, matrix->rows, float),
                    .room_bytes = ROUND_UP(adapter_row_bytes(matrix), 64)};
    if (!job.gains || source->only_sizes ||
        (!self->workers && !(self->workers = thread_pool_new(source->threads, &source->fault))))
        return job.gains;
    if ((job.rooms = mem_array((size_t)thread_pool_size(self->workers), job.room_bytes)))
        thread_pool_for(self->workers, matrix->rows, find_gain, &job);
    else
        fault_set(&source->fault, INGLE_ERROR_MEMORY, "out of memory");
    weight_forget_rows(matrix, 0, matrix->rows);
    free(job.rooms);
    return job.gains;
}

/* A gain is not for the base's bias, but the op applies it to the sum. */
static lora_term make_term(term_maker *self, const site *at, const adapter_module *module,
                           const int32_t *rows) {
    int32_t count = at->part.matrix->rows;
    const float *gains = module->magnitudes ? find_gains(self, at, module, rows) : NULL;
    float *bias = module->bias || (gains && at->part.bias) ? ARRAY(self, count, float) : NULL;
    for (int32_t i = 0; bias && i < count; i++)
        bias[i] = (module->bias ? module->bias[rows[i]] : 0) +
                  (gains && at->part.bias ? (1 - gains[i]) * at->part.bias[i] : 0);
    return (lora_term){module->rank, module->down, pick_up(self, module, rows, 0, count, gains),
                       gains, bias};
}

static void add_site(term_maker *self, draft *target, int32_t piece, const site *at) {
    const weight *matrix = at->part.matrix;
    target->pieces[piece] = (lora_piece){0, matrix->columns, at->column, matrix->rows};
    int32_t *rows = mem_array((size_t)matrix->rows, sizeof *rows);
    if (!rows)
        fault_set(&self->set->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    for (int32_t row = 0; rows && row < matrix->rows; row++)
        rows[row] = module_row(at, row);
    for (size_t i = 0; rows && i < self->set->count; i++) {
        const lora_adapter *own = &self->set->adapters[i];
        const adapter_module *module =
            adapter_use(own, name_for(own, at), SHAPE(at->module_rows, matrix->columns));
        if (module)
            put(self, target, i, piece, make_term(self, at, module, rows));
    }
    free(rows);
}

op_lora terms_for_matmul(term_maker *self, const op_matmul *matmul, bool is_head,
                         const program_state *state) {
    site sites[MATMUL_MAX_PARTS];
    int32_t count = 0;
    for (int32_t i = 0, column = 0; i < matmul->part_count;
         column += matmul->parts[i++].matrix->rows) {
        sites[count] = find_site(self, matmul->parts[i], column, is_head, state);
        count += is_adapted(self, &sites[count]);
    }
    draft made = count ? begin(self, count) : (draft){0};
    for (int32_t i = 0; made.terms && i < count; i++)
        add_site(self, &made, i, &sites[i]);
    return finish(self, &made);
}

/* ---- Routed experts -------------------------------------------------------------------------- */

/* In place, as the experts' factors are many and the stack has no other use. */
static void transpose_ups(const term_maker *self, const adapter_module *stack) {
    size_t rows = (size_t)stack->rows, rank = (size_t)stack->rank;
    float *copy = mem_array(rows * rank, sizeof *copy), *up = stack->up;
    if (!copy)
        fault_set(&self->set->source->fault, INGLE_ERROR_MEMORY, "out of memory");
    for (int32_t member = 0; copy && member < stack->members; member++, up += rows * rank) {
        memcpy(copy, up, rows * rank * sizeof *copy);
        for (size_t row = 0; row < rows; row++)
            for (size_t k = 0; k < rank; k++)
                up[k * rows + row] = copy[row * rank + k];
    }
    free(copy);
}

op_lora terms_for_experts(term_maker *self, const op_experts *experts) {
    const adapter_set *set = self->set;
    draft made = set->stack_count ? begin(self, EXPERT_PARTS) : (draft){0};
    made.members = experts->router.count;
    for (int32_t part = 0; made.terms && part < EXPERT_PARTS; part++) {
        const weight *matrix = experts->parts[part].matrix;
        made.pieces[part] =
            (lora_piece){0, matrix->columns, 0, matrix->rows / router_experts(&experts->router)};
        assert(self->stacks_taken + set->count <= set->stack_count);
        for (size_t i = 0; i < set->count; i++) {
            const adapter_module *stack = set->stacks[self->stacks_taken++];
            if (!stack)
                continue;
            if (!set->source->only_sizes)
                transpose_ups(self, stack);
            put(self, &made, i, part, (lora_term){stack->rank, stack->down, stack->up});
        }
    }
    return finish(self, &made);
}

/* ---- Latent attention ------------------------------------------------------------------------ */

/* The rows of kv_b_proj are [head][key, value]. The keys' are applied to the query, transposed, so
 * there the factors change places, and a bias would add the same to every score. */
static lora_term head_term(const term_maker *self, const adapter_module *module, lora_piece piece,
                           int32_t first_row, bool is_keys) {
    if (is_keys)
        return (lora_term){module->rank, pick_up(self, module, NULL, first_row, piece.inputs, NULL),
                           module->down};
    float *bias = module->bias ? ARRAY(self, piece.outputs, float) : NULL;
    if (bias)
        memcpy(bias, module->bias + first_row, (size_t)piece.outputs * sizeof *bias);
    return (lora_term){module->rank, module->down,
                       pick_up(self, module, NULL, first_row, piece.outputs, NULL), .bias = bias};
}

op_lora terms_for_heads(term_maker *self, const op_heads *keys, const op_heads *values,
                        const op_heads *which) {
    module_name name = sibling(which->matrix, "kv_b_proj");
    int32_t heads = which->heads, kept = which->kept, plain = keys->matrix->columns;
    int32_t each = plain + values->matrix->rows / heads;
    int32_t inputs = which->matrix->columns, outputs = which->matrix->rows / heads;
    draft made = any_has(self, name.text) ? begin(self, heads) : (draft){0};
    for (size_t i = 0; made.terms && i < self->set->count; i++) {
        const lora_adapter *own = &self->set->adapters[i];
        const adapter_module *module =
            adapter_use(own, name.text, SHAPE(heads * each, values->matrix->columns));
        if (module && module->magnitudes)
            adapter_fail(own, INGLE_ERROR_UNSUPPORTED,
                         "it has DoRA on %s, which ingle runs only once it is merged; do that with "
                         "`ingle quantize --lora`",
                         name.text);
        for (int32_t head = 0; module && head < heads; head++) {
            made.pieces[head] = (lora_piece){head * (kept + inputs) + kept, inputs,
                                             head * (kept + outputs) + kept, outputs};
            put(self, &made, i, head,
                head_term(self, module, made.pieces[head],
                          head * each + (which == keys ? 0 : plain), which == keys));
        }
    }
    return finish(self, &made);
}
