#include "engine/cursor.h"

#include "base/error.h"
#include "base/memory.h"

struct cursor {
    engine_task task;
    float *logits; /* the caller's, while it waits; otherwise NULL */
    bool is_finite;
};

static cursor *cursor_of(engine_task *task) {
    return (cursor *)task;
}

static bool ask(engine_task *task, __attribute__((unused)) int32_t position, step_output *output) {
    output->logits = cursor_of(task)->logits;
    return true;
}

static void take(engine_task *task, const step_output *outputs, int32_t count) {
    if (count == 0)
        return;
    cursor_of(task)->is_finite = outputs->token >= 0;
    cursor_of(task)->logits = NULL;
    engine_pause(task);
    pthread_cond_signal(&task->changed);
}

static void stop(engine_task *task, __attribute__((unused)) const ingle_error *error) {
    engine_retire(task);
    pthread_cond_signal(&task->changed);
}

static void destroy(engine_task *task) {
    free(task);
}

static const engine_task_type cursor_type = {ask, .take = take, .stop = stop, .destroy = destroy};

cursor *cursor_new(engine *core, int32_t lora, ingle_error *error) {
    cursor *self = mem_array(1, sizeof *self);
    if (self ? engine_add(core, &self->task, &cursor_type, (kv_scope){.lora = lora},
                          (scheduler_claim){0}, error)
             : error_memory(error))
        return self;
    free(self);
    return NULL;
}

void cursor_free(cursor *self) {
    if (self)
        engine_drop(&self->task);
}

/* Keeps what the sequence shares with the tokens, short of the last, whose row is wanted. */
static bool move_to(scheduler_job *job, const int32_t *tokens, int32_t count) {
    kv_sequence *sequence = &job->sequence;
    int32_t same = 0;
    while (same < MIN(sequence->count, count - 1) && sequence->tokens[same] == tokens[same])
        same++;
    kv_sequence_truncate(sequence, same);
    job->wanted_from = count - 1;
    job->is_answering = true;
    if (!kv_sequence_append(sequence, tokens + same, count - same))
        return false;
    if (count - same > 1) /* the end of what was fed is where a rollback is likeliest to return */
        kv_sequence_mark(sequence, count - 1);
    return true;
}

static bool read_locked(cursor *self, const int32_t *tokens, int32_t count, float *logits,
                        ingle_error *error) {
    engine_task *task = &self->task;
    if (!error_pass(&task->engine->failure, error))
        return false;
    if (!move_to(&task->job, tokens, count))
        return error_memory(error);
    self->logits = logits;
    engine_resume(task);
    while (self->logits && !task->retired)
        engine_wait(task, NULL);
    if (self->logits)
        return error_pass(&task->engine->failure, error);
    if (!self->is_finite)
        engine_error_not_finite(error);
    return self->is_finite;
}

bool cursor_read(cursor *self, const int32_t *tokens, int32_t count, float *logits,
                 ingle_error *error) {
    engine_lock(&self->task);
    bool ok = read_locked(self, tokens, count, logits, error);
    engine_unlock(&self->task);
    return ok;
}
