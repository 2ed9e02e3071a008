#include "quantize/rounder.h"

#include "base/memory.h"

/* A tied table's rows are also looked up, where an error in any direction costs. */
static const float TIED_DAMPING = 0.1f;

static const weight *part_of(const op *action, int32_t part) {
    const weight *matrices[MATMUL_MAX_PARTS];
    op_weights(action, matrices);
    return matrices[part];
}

static void set_part(op *action, int32_t part, const weight *matrix) {
    if (action->kind == OP_EMBED)
        action->embed.table = matrix;
    else if (action->kind == OP_HEADS)
        action->heads.matrix = matrix;
    else
        (action->kind == OP_MATMUL ? action->matmul.parts : action->experts.parts)[part].matrix =
            matrix;
}

static const weight *head_of(const program *code) {
    return part_of(&code->ops[stream_head(code)], 0);
}

bool rounder_is_tied(const program *code) {
    return head_of(code) == code->ops[0].embed.table;
}

checkpoint_entry *rounder_find_entry(const checkpoint *source, const weight *matrix, int32_t row) {
    for (;; matrix = weight_follow(matrix, &row))
        for (size_t i = 0; i < source->entry_count; i++)
            if (source->entries[i].values == matrix)
                return &source->entries[i];
}

/* ---- A run of rows --------------------------------------------------------------------------- */

bool rounder_wants(const rounding_task *task, int32_t part, int32_t row) {
    const checkpoint_entry *entry =
        rounder_find_entry(task->owner->source, part_of(task->action, part), row);
    return entry->format.id != entry->values->format.id &&
           (!task->order.only || task->order.only == entry);
}

typedef struct destination {
    const weight *matrix;
    const checkpoint_entry *entry;
    shard_writer *output;
    uint8_t *copy;
} destination;

static void take_row(void *user, int32_t row, weight_row codes) {
    enum { RUN = 128 };
    const destination *to = user;
    size_t columns = (size_t)to->matrix->columns;
    for (size_t at = 0; at < columns; at += RUN) {
        float values[RUN];
        size_t count = MIN(columns - at, RUN);
        format_decode(to->entry->format, codes, at, count, values);
        for (size_t i = 0; i < count; i++)
            float_store(to->matrix->format.type, to->copy, (size_t)row * columns + at + i,
                        values[i]);
    }
    for (const weight *from = to->matrix; from != to->entry->values;)
        from = weight_follow(from, &row);
    if (to->output)
        shards_put_row(to->output, to->entry, row, codes);
}

/* Gives the result a copy of a part's floats, to be overwritten as rows are rounded. */
static bool copy_part(const rounding_task *task, int32_t part) {
    const weight *matrix = part_of(task->action, part);
    size_t row_bytes = weight_row_sizes(matrix).values;
    uint8_t *copy = task->result->memory[part] = mem_array((size_t)matrix->rows, row_bytes);
    void *scratch = mem_array(weight_scratch_bytes(matrix), 1);
    bool ok = copy && scratch;
    for (int32_t row = 0; ok && row < matrix->rows; row++)
        memcpy(copy + (size_t)row * row_bytes, weight_read_row(matrix, row, scratch).values,
               row_bytes);
    free(scratch);
    weight_forget_rows(matrix, 0, matrix->rows);
    task->result->matrices[part] = (weight){matrix->name,   matrix->rows,  matrix->columns,
                                            matrix->format, WEIGHT_STORED, {copy}};
    set_part(&task->result->action, part, &task->result->matrices[part]);
    return ok;
}

static bool round_plainly(rounding_job rows, ingle_error *error) {
    weight rounded = weight_rounded(rows.floats, rows.format);
    void *scratch = mem_array(weight_scratch_bytes(&rounded), 1);
    if (!scratch)
        return error_memory(error);
    for (int32_t row = rows.first_row; row < rows.first_row + rows.row_count; row++)
        rows.take(rows.user, row, weight_read_row(&rounded, row, scratch));
    free(scratch);
    return true;
}

bool rounder_round(const rounding_task *task, int32_t part, int32_t first_row, int32_t row_count,
                   const feedback *inputs, ingle_error *error) {
    if (!rounder_wants(task, part, first_row))
        return true;
    if (!task->result->memory[part] && !copy_part(task, part))
        return error_memory(error);
    const weight *matrix = part_of(task->action, part);
    destination to = {matrix, rounder_find_entry(task->owner->source, matrix, first_row),
                      task->order.output, task->result->memory[part]};
    rounding_job rows = {
        &task->result->matrices[part], first_row, row_count, to.entry->format, take_row, &to};
    return (task->owner->plain ? round_plainly(rows, error)
                               : gptq_round(&task->owner->tools, inputs, rows, error)) &&
           (!to.output || shards_check(to.output, error));
}

/* ---- Ops ------------------------------------------------------------------------------------- */

static input_sample sample_view(rounding_order order, view part) {
    return (input_sample){
        stream_row(order.inputs, part, 0), order.truth ? stream_row(order.truth, part, 0) : NULL,
        stream_stride(order.inputs, part), order.inputs->text->token_count, (size_t)part.width};
}

/* Rounds one of `members` equal runs of each part's rows. */
static bool round_member(const rounding_task *task, view input, int32_t member, int32_t members,
                         ingle_error *error) {
    const weight *matrices[MATMUL_MAX_PARTS];
    int32_t count = op_weights(task->action, matrices);
    feedback inputs = {0};
    bool ok = true;
    for (int32_t part = 0; ok && part < count; part++) {
        int32_t rows = matrices[part]->rows / members;
        if (!inputs.size && !task->owner->plain && rounder_wants(task, part, member * rows))
            ok = feedback_measure(&inputs, &task->owner->tools, sample_view(task->order, input),
                                  error);
        ok = ok && rounder_round(task, part, member * rows, rows, &inputs, error);
    }
    feedback_free(&inputs);
    return ok;
}

static bool round_heads(const rounding_task *task, ingle_error *error) {
    op_heads heads = task->action->heads;
    view input = task->action->input;
    bool ok = true;
    for (int32_t head = 0; ok && head < heads.heads; head++) {
        view own = view_slice(input, head * (input.width / heads.heads) + heads.kept,
                              heads.matrix->columns);
        ok = round_member(task, own, head, heads.heads, error);
    }
    return ok;
}

/* A table that is only looked up has no inputs to go by. It gets MLX's codes, as it is read. */
static bool round_table(const rounding_task *task, ingle_error *error) {
    const weight *table = task->action->embed.table;
    if (table == head_of(task->owner->code))
        return rounder_round(task, 0, 0, table->rows, &task->owner->head_inputs, error);
    if (rounder_wants(task, 0, 0)) {
        task->result->matrices[0] =
            shards_rounded(rounder_find_entry(task->owner->source, table, 0));
        set_part(&task->result->action, 0, &task->result->matrices[0]);
    }
    return true;
}

bool rounder_run(const rounder *self, const op *action, rounding_order order, rounded_op *result,
                 ingle_error *error) {
    *result = (rounded_op){*action};
    rounding_task task = {self, action, order, result};
    bool ok = action->kind == OP_MATMUL    ? round_member(&task, action->input, 0, 1, error)
              : action->kind == OP_HEADS   ? round_heads(&task, error)
              : action->kind == OP_EXPERTS ? rounder_round_experts(&task, error)
                                           : action->kind != OP_EMBED || round_table(&task, error);
    return ok || error_prefix(error, "%s", part_of(action, 0)->name);
}

void rounded_op_free(rounded_op *self) {
    for (int32_t part = 0; part < MATMUL_MAX_PARTS; part++)
        free(self->memory[part]);
    *self = (rounded_op){0};
}

/* ---- The whole model ------------------------------------------------------------------------- */

bool rounder_prepare(rounder *self, const corpus *text, ingle_error *error) {
    if (self->plain || !rounder_is_tied(self->code) ||
        !rounder_wants(&(rounding_task){self, self->code->ops}, 0, 0))
        return true;
    reporter progress = self->tools.progress;
    size_t head = stream_head(self->code);
    stream floats;
    bool ok = stream_open(&floats, self->code, text, self->threads, progress, error);
    for (size_t i = 0; ok && i < head; i++)
        ok = report(progress, "Measuring the head's inputs", i, head, error) &&
             stream_run(&floats, i, &self->code->ops[i], error);
    if (ok) {
        input_sample sample = sample_view((rounding_order){&floats}, self->code->ops[head].input);
        sample.damping = TIED_DAMPING;
        ok = feedback_measure(&self->head_inputs, &self->tools, sample, error) ||
             error_prefix(error, "the head");
    }
    stream_close(&floats);
    return ok;
}

bool rounder_run_all(const rounder *self, const corpus *text, shard_writer *output,
                     ingle_error *error) {
    const program *code = self->code;
    reporter progress = self->tools.progress;
    size_t head = stream_head(code), end = rounder_is_tied(code) ? head : head + 1;
    stream truth = {0}, inputs = {0};
    bool ok = stream_open(&truth, code, text, self->threads, progress, error) &&
              stream_open(&inputs, code, text, self->threads, progress, error);
    for (size_t i = 0; ok && i < end; i++) {
        rounded_op rounded = {0};
        ok = report(progress, "Quantizing", i, end, error) &&
             rounder_run(self, &code->ops[i], (rounding_order){&inputs, &truth, NULL, output},
                         &rounded, error) &&
             (i == head || (stream_run(&inputs, i, &rounded.action, error) &&
                            stream_run(&truth, i, &code->ops[i], error)));
        rounded_op_free(&rounded);
    }
    stream_close(&truth);
    stream_close(&inputs);
    return ok;
}
