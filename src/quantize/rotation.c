#include "quantize/rotation.h"

#include "base/memory.h"
#include "models/model.h"
#include "models/senses.h"
#include "quantize/folder.h"
#include "quantize/hadamard.h"
#include "quantize/rounder.h"

enum { LANES = 16, READER_ROWS = 2048 };

/* A reader's rows turn, and a writer's columns do. */
typedef enum role_kind { UNTOUCHED, READER, WRITER, GAINS } role_kind;

typedef struct role {
    role_kind kind;
    const float *gains; /* that a reader takes over, or NULL */
} role;

typedef struct rotation {
    const program *code;
    const senses *encoders; /* or NULL */
    const checkpoint *source;
    role *roles;   /* [entry] */
    role *buffers; /* [buffer]: WRITER if it is the stream, and READER if that has been normed */
    hadamard turn;
    thread_pool *workers;
    shard_writer output;

    /* Some rows of one entry */
    const checkpoint_entry *entry;
    size_t first_row, row_count;
    float *values;
    float *rooms; /* [thread][room_floats] */
    size_t room_floats;
} rotation;

/* ---- Who reads and writes the stream. Each returns what is in the way, or NULL ------------------
 */

static const char *cast_matrix(const rotation *self, const weight *matrix, role part) {
    for (size_t i = 0; i < self->source->entry_count; i++)
        if (self->source->entries[i].values == matrix) {
            self->roles[i] = part;
            return format_is_quantized(matrix->format) ? "some of its weights are already quantized"
                                                       : NULL;
        }
    const char *obstacle = matrix->piece_count ? NULL : "a matrix is derived from another";
    for (int32_t i = 0; !obstacle && i < matrix->piece_count; i++)
        obstacle = cast_matrix(self, matrix->pieces[i].from, part);
    return obstacle;
}

static const char *cast_vector(const rotation *self, const float *floats, role_kind kind) {
    for (size_t i = 0; floats && i < self->source->entry_count; i++)
        if (self->source->entries[i].floats == floats) {
            self->roles[i].kind = kind;
            return NULL;
        }
    return floats ? "a norm or a bias is not stored as it is used" : NULL;
}

static const char *cast_parts(const rotation *self, const matmul_part *parts, int32_t count,
                              role part) {
    const char *obstacle = NULL;
    for (int32_t i = 0; !obstacle && part.kind && i < count; i++)
        if (!(obstacle = cast_matrix(self, parts[i].matrix, part)) && part.kind == WRITER)
            obstacle = cast_vector(self, parts[i].bias, WRITER);
    return obstacle;
}

static role role_of(const rotation *self, view part) {
    return part.width ? self->buffers[part.buffer] : (role){UNTOUCHED};
}

static const char *cast_op(const rotation *self, const op *source) {
    role input = role_of(self, source->input), output = role_of(self, source->output);
    role written = {output.kind == WRITER ? WRITER : UNTOUCHED};
    const char *otherwise = "it uses the stream for more than norms and sums";
    if (role_of(self, source->extra).kind ||
        (input.kind && (size_t)source->input.width != self->turn.size))
        return otherwise;
    if (source->kind == OP_NORM && output.kind == WRITER && source->norm.adds)
        return "it norms what each layer adds to the stream";
    if (source->kind == OP_NORM && input.kind == WRITER &&
        source->norm.slice == source->input.width) {
        self->buffers[source->output.buffer] = (role){READER, source->norm.gain};
        return cast_vector(self, source->norm.gain, GAINS);
    }
    if (source->kind == OP_GATHER)
        self->buffers[source->output.buffer] = input;
    if (source->kind == OP_GATHER || source->kind == OP_EXPORT)
        return NULL;
    if (source->kind == OP_MATMUL && input.kind != WRITER && !(input.kind && output.kind))
        return cast_parts(self, source->matmul.parts, source->matmul.part_count,
                          input.kind ? input : written);
    if (source->kind == OP_EXPERTS && input.kind == READER && written.kind) {
        const char *obstacle = cast_parts(self, source->experts.parts, EXPERT_DOWN, input);
        return obstacle ? obstacle
                        : cast_parts(self, source->experts.parts + EXPERT_DOWN, 1, written);
    }
    return input.kind || output.kind ? otherwise : NULL;
}

/* An encoder's features go into the stream. */
static const char *cast_encoder(const rotation *self, medium kind) {
    const program *code = NULL;
    for (int32_t i = 0; senses_stage(self->encoders, kind, i); i++)
        code = senses_stage(self->encoders, kind, i);
    if (!code)
        return NULL;
    const op *last = code->ops + code->op_count - 1;
    const char *obstacle = NULL;
    for (const op *source = code->ops; !obstacle && source < last; source++)
        if (source->kind == OP_MATMUL && source->output.buffer == last->input.buffer)
            obstacle = cast_parts(self, source->matmul.parts, 1, (role){WRITER});
    return obstacle;
}

static bool cast_all(rotation *self, ingle_error *error) {
    const op *first = self->code->ops;
    self->buffers[first->output.buffer].kind = WRITER;
    const char *obstacle = rounder_is_tied(self->code)
                               ? "its head is tied to its embedding"
                               : cast_matrix(self, first->embed.table, (role){READER});
    for (size_t i = 1; !obstacle && i < self->code->op_count; i++)
        obstacle = cast_op(self, first + i);
    for (int kind = 0; !obstacle && self->encoders && kind < MEDIUM_COUNT; kind++)
        obstacle = cast_encoder(self, (medium)kind);
    return !obstacle ||
           error_set(error, INGLE_ERROR_UNSUPPORTED,
                     "this model cannot be rotated, as %s; leave out --rotate", obstacle);
}

/* ---- Writing --------------------------------------------------------------------------------- */

static float *room_of(const rotation *self, int32_t thread) {
    return self->rooms + (size_t)thread * self->room_floats;
}

static void read_row(void *context, int32_t row, int32_t thread) {
    const rotation *self = context;
    const checkpoint_entry *entry = self->entry;
    role part = self->roles[entry - self->source->entries];
    size_t columns = (size_t)entry->values->columns;
    float *values = self->values + (size_t)row * columns;
    weight_read_floats(entry->values, (int32_t)self->first_row + row, room_of(self, thread),
                       values);
    for (size_t i = 0; part.gains && i < columns; i++)
        values[i] *= part.gains[i];
    if (part.kind == READER)
        hadamard_turn(&self->turn, values, 1, room_of(self, thread));
    if (part.kind == GAINS)
        *values = entry->unit_gain + entry->offset;
}

static void turn_columns(void *context, int32_t task, int32_t thread) {
    const rotation *self = context;
    size_t columns = (size_t)self->entry->values->columns, first = (size_t)task * LANES;
    size_t lanes = MIN(LANES, columns - first), bytes = lanes * sizeof(float);
    float *strip = room_of(self, thread);
    for (size_t row = 0; row < self->row_count; row++)
        memcpy(strip + row * lanes, self->values + row * columns + first, bytes);
    hadamard_turn(&self->turn, strip, lanes, strip + self->row_count * lanes);
    for (size_t row = 0; row < self->row_count; row++)
        memcpy(self->values + row * columns + first, strip + row * lanes, bytes);
}

static void write_row(void *context, int32_t row, int32_t thread) {
    rotation *self = context;
    size_t columns = (size_t)self->entry->values->columns;
    for (size_t i = 0; i < columns; i++)
        float_store(self->entry->format.type, room_of(self, thread), i,
                    self->values[(size_t)row * columns + i]);
    shards_put_row(&self->output, self->entry, (int32_t)self->first_row + row,
                   (weight_row){(const uint8_t *)room_of(self, thread)});
}

/* A writer is taken an expert at a time. */
static bool write_entry(rotation *self, size_t index, reporter progress, ingle_error *error) {
    const weight *matrix = self->source->entries[index].values;
    bool is_writer = self->roles[index].kind == WRITER;
    size_t rows = (size_t)matrix->rows, columns = (size_t)matrix->columns;
    size_t most = is_writer ? self->turn.size : READER_ROWS;
    self->entry = &self->source->entries[index];
    self->room_floats = ROUND_UP(
        MAX(self->turn.size * 2 * LANES, MAX(columns, weight_scratch_bytes(matrix))), LANES);
    self->values = mem_array(most * columns, sizeof(float));
    self->rooms =
        mem_array((size_t)thread_pool_size(self->workers) * self->room_floats, sizeof(float));
    bool ok = (self->values && self->rooms) || error_memory(error);
    for (self->first_row = 0; ok && self->first_row < rows; self->first_row += most) {
        self->row_count = MIN(most, rows - self->first_row);
        thread_pool_for(self->workers, (int32_t)self->row_count, read_row, self);
        if (is_writer)
            thread_pool_for(self->workers, (int32_t)DIV_UP(columns, LANES), turn_columns, self);
        thread_pool_for(self->workers, (int32_t)self->row_count, write_row, self);
        weight_forget_rows(matrix, (int32_t)self->first_row, (int32_t)self->row_count);
        ok = shards_check(&self->output, error) &&
             report(progress, "Rotating", index, self->source->entry_count, error);
    }
    free(self->values);
    free(self->rooms);
    return ok;
}

bool rotation_write(const subject *model, const char *folder, int32_t threads, reporter progress,
                    ingle_error *error) {
    model_options settings =
        loras_apply(&model->loras, (model_options){.lora_use = LORA_MERGE_TO_FLOATS});
    model_network *network = model_open(model->folder, &settings, error);
    if (!network || !subject_keep_encoder(network, error)) {
        model_close(network);
        return false;
    }
    rotation self = {&network->code, network->senses, network->source,
                     mem_array(network->source->entry_count, sizeof *self.roles),
                     mem_array(network->code.buffer_count, sizeof *self.buffers)};
    size_t size = (size_t)network->code.ops->output.width;
    bool ok =
        ((self.roles && self.buffers && hadamard_open(&self.turn, size)) || error_memory(error)) &&
        cast_all(&self, error) && (self.workers = thread_pool_new(threads, error)) &&
        shards_open(&self.output, self.source, false, folder, error);
    for (size_t i = 0; ok && i < self.source->entry_count; i++)
        ok = !self.roles[i].kind || write_entry(&self, i, progress, error);
    ok = ok && shards_finish(&self.output, self.workers, progress, error) &&
         folder_write_untied_floats(folder, network->source, error);
    ok = model_check_files(network, error) && ok;
    shards_close(&self.output);
    thread_pool_free(self.workers);
    free(self.turn.waves);
    free(self.roles);
    free(self.buffers);
    model_close(network);
    return ok;
}
