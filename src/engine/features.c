#include "engine/features.h"

#include "base/error.h"
#include "base/memory.h"
#include "engine/engine.h"
#include "engine/fairness.h"

#include <string.h>

enum { MOST_CACHED = 64 }; /* images, however small */

static void discard(feature_cache *self, media_features *features) {
    self->bytes -= features->bytes;
    self->count--;
    free(features->rows);
    free(features);
}

/* Discards what nobody holds until so many more bytes fit, as they do if it holds nothing. */
static bool make_room(feature_cache *self, size_t bytes, size_t most_bytes) {
    media_features *features = TAILQ_FIRST(&self->ready), *next;
    for (; features && (self->bytes + bytes > most_bytes || self->count >= MOST_CACHED);
         features = next) {
        next = TAILQ_NEXT(features, link);
        if (features->holders == 0) {
            TAILQ_REMOVE(&self->ready, features, link);
            discard(self, features);
        }
    }
    return self->bytes + bytes <= most_bytes || self->bytes == 0;
}

void features_free(feature_cache *self) {
    if (self->ordered)
        discard(self, self->ordered);
    make_room(self, 1, 0);
}

/* ---- Holding --------------------------------------------------------------------------------- */

void features_release(engine_task *task) {
    engine *core = task->engine;
    media_features *features = task->features;
    task->features = NULL;
    task->job.image = 0;
    if (!features || --features->holders > 0)
        return;
    if (features == core->features.ordered) {
        core->encoding.is_abandoned = true;
        return;
    }
    TAILQ_REMOVE(&core->features.ready, features, link);
    TAILQ_INSERT_TAIL(&core->features.ready, features, link);
    if (core->features.lacks_room)
        pthread_cond_signal(&core->wake);
}

static bool serves(const media_features *features, const engine_task *task, int32_t number) {
    const media_digest *digest = &task->images.images[number - 1].item->digest;
    return features->scope == task->job.sequence.scope.key &&
           memcmp(&features->digest, digest, sizeof *digest) == 0;
}

/* Holds the features of one of the task's images if they exist, or are being made. Returns whether
 * it can use them now. */
static bool hold(engine_task *task, int32_t number) {
    feature_cache *self = &task->engine->features;
    if (task->features && !serves(task->features, task, number))
        features_release(task);
    if (!task->features) {
        media_features *found = TAILQ_FIRST(&self->ready);
        while (found && !serves(found, task, number))
            found = TAILQ_NEXT(found, link);
        if (!found && self->ordered && !task->engine->encoding.is_abandoned &&
            serves(self->ordered, task, number))
            found = self->ordered;
        if ((task->features = found))
            found->holders++;
    }
    bool is_ready = task->features && task->features != self->ordered;
    task->job.image = is_ready ? number : 0;
    return is_ready;
}

void features_move_on(engine_task *task) {
    int32_t next = scheduler_next_item(&task->job);
    if (next == 0)
        features_release(task);
    else if (next != task->job.image && !hold(task, next))
        scheduler_block(&task->engine->schedule, &task->job, next);
}

/* ---- Encoding -------------------------------------------------------------------------------- */

static void take_delivery(engine *core) {
    feature_cache *self = &core->features;
    media_features *made = self->ordered;
    const ingle_error *fault = &core->encoding.fault;
    if (fault->status == INGLE_OK) {
        TAILQ_INSERT_TAIL(&self->ready, made, link);
        ++*(made->kind == MEDIUM_AUDIO ? &core->totals.encoded_audio
                                       : &core->totals.encoded_images);
    } else {
        for (int state = 0; state < JOB_STATE_COUNT; state++) /* one may have paused since */
            ENGINE_EACH_TASK(task, core, (job_state)state) {
                if (task->features == made)
                    engine_stop_task(task, fault);
            }
        discard(self, made);
    }
    self->ordered = NULL;
}

/* Tasks that are not running, and have no better claim than the needy one, give up theirs. */
static bool find_room(const engine_task *needy, size_t bytes) {
    static const job_state idle[] = {JOB_PAUSED, JOB_WAITING};
    engine *core = needy->engine;
    size_t most_bytes = core->options.images.feature_bytes;
    bool fits = make_room(&core->features, bytes, most_bytes);
    for (size_t i = 0; !fits && i < COUNT_OF(idle); i++)
        ENGINE_EACH_TASK(task, core, idle[i]) {
            if (fits || !task->features || task->steps > 0 ||
                (idle[i] == JOB_WAITING && scheduler_precedes(&task->job, &needy->job)))
                continue;
            features_release(task);
            fits = make_room(&core->features, bytes, most_bytes);
        }
    return fits;
}

/* Returns false if it must wait for room. */
static bool order(engine_task *task) {
    engine *core = task->engine;
    feature_cache *self = &core->features;
    const task_item *wanted = &task->images.images[task->job.awaited_item - 1];
    size_t floats =
        (size_t)wanted->layout.rows * (size_t)encoder_feature_width(&core->options.images);
    if (!find_room(task, floats * sizeof(float)))
        return false;
    media_features *features = mem_array(1, sizeof *features);
    float *rows = features ? mem_array(floats, sizeof *rows) : NULL;
    if (!rows) {
        ingle_error fault;
        free(features);
        (void)error_memory(&fault);
        engine_stop_task(task, &fault);
        return true;
    }
    *features =
        (media_features){task->job.sequence.scope.key, wanted->item->digest, rows,
                         floats * sizeof(float),       .holders = 1,         wanted->item->kind};
    self->ordered = task->features = features;
    self->bytes += features->bytes;
    self->count++;
    fairness_charge_encoding(&core->schedule, task->job.share, wanted->layout.rows);
    encoder_order(core, wanted->item, wanted->layout.rows, rows);
    return true;
}

static bool is_due_before(const scheduler_job *job, const scheduler_job *other) {
    int64_t own = job->share->encoder_turn, theirs = other->share->encoder_turn;
    return own != theirs ? own < theirs : scheduler_precedes(job, other);
}

bool features_attend(engine *core) {
    feature_cache *self = &core->features;
    scheduler *schedule = &core->schedule;
    bool is_delivered = self->ordered && !core->encoding.item, has_acted = false;
    if (is_delivered)
        take_delivery(core);
    if (self->ordered && core->encoding.takes_turns)
        schedule->short_steps = MAX(schedule->short_steps, 1);
    if (!is_delivered && !schedule->has_blocked && !self->lacks_room)
        return false;
    engine_task *due = NULL, *first = NULL; /* by turn at the encoder, and by claim to a place */
    ENGINE_EACH_TASK(task, core, JOB_BLOCKED) {
        if (!task->job.awaited_item)
            continue;
        if (hold(task, task->job.awaited_item)) {
            scheduler_unblock(schedule, &task->job);
            has_acted = true;
            continue;
        }
        due = !due || is_due_before(&task->job, &due->job) ? task : due;
        first = !first || scheduler_precedes(&task->job, &first->job) ? task : first;
    }
    bool is_due = due && !self->ordered;
    /* Those just unblocked get to start before their features can be taken. The room that `due`
     * lacks may be held by tasks that wait for the pages of `first`. */
    self->lacks_room = is_due && !has_acted && !order(due) && (first == due || !order(first));
    schedule->has_blocked = is_due && !self->lacks_room; /* others may want the same image */
    return has_acted || schedule->has_blocked;
}
