/* A prompt is searched for when it is submitted, and read once the scheduler has room for it. What
 * is read goes into the pools as cached pages, where the job then finds it like any other prefix.
 * So a reading that stops short, for whatever reason, leaves nothing to undo. */
#include "base/memory.h"
#include "engine/disk/folder.h"
#include "engine/disk/threads.h"

#include <string.h>

enum { READ_AHEAD = 32 }; /* entries, so that the disk has several requests at once */

/* How many of a sequence's first pages the pool has, up to `end`. Notes their names. */
static int32_t count_cached(kv_sequence *sequence, int32_t end) {
    int32_t index = 0;
    for (int32_t page = POOL_NO_PAGE; index < end; index++) {
        page = pool_find(sequence->pools->pages, kv_sequence_key(sequence, index, page));
        if (page == POOL_NO_PAGE)
            break;
        if (sequence->names)
            sequence->names[index] = pool_name(sequence->pools->pages, page);
    }
    return index;
}

/* ---- Searching ------------------------------------------------------------------------------- */

void disk_search(engine_task *task) {
    disk_reader *self = &task->engine->disk->reader;
    kv_sequence *sequence = &task->job.sequence;
    task_disk *own = &task->disk;
    own->wanted = own->is_used ? task->job.wanted_from / sequence->pools->page_size : 0;
    own->known = count_cached(sequence, own->wanted);
    if (own->wanted == 0 || (own->known == own->wanted && !sequence->marks))
        return;
    scheduler_block(&task->engine->schedule, &task->job, 0);
    task->steps++;
    TAILQ_INSERT_TAIL(&self->to_search, task, disk.link);
    pthread_cond_signal(&self->own.wake);
}

static bool has(int folder, const task_disk *own, pool_kind pool, int32_t index) {
    return folder_has(folder, &(disk_entry){own->keys[index], pool});
}

/* The last page before a place for which something that resuming there needs is absent, or -1. */
static int32_t last_gap(int folder, const task_disk *own, const kv_pools *pools, int32_t place) {
    if (pools->states && !has(folder, own, POOL_STATES, place - 1))
        return place - 1;
    for (int32_t index = place - 1; index >= MAX(0, place - pools->swa_reach); index--)
        if (!has(folder, own, POOL_SWA_PAGES, index))
            return index;
    return -1;
}

/* Returns how many pages there are. Further places serve if the last proves damaged. */
static int32_t find_places(const engine *core, task_disk *own) {
    const kv_pools *pools = &core->schedule.pools;
    int folder = folder_open(core->options.disk.folder);
    int32_t pages = own->known;
    while (pages < own->wanted && has(folder, own, POOL_PAGES, pages))
        pages++;
    for (int32_t place = pages, count = 0; place > 0 && count < DISK_PLACES;) {
        int32_t gap = last_gap(folder, own, pools, place);
        if (gap < 0)
            own->places[count++] = place;
        place = gap < 0 ? place - MAX(1, pools->swa_reach / 2) : gap;
    }
    folder_close(folder);
    return pages;
}

static void search_next(engine *core) {
    disk_reader *self = &core->disk->reader;
    engine_task *task = TAILQ_FIRST(&self->to_search);
    int32_t page_size = core->options.limits.page_size;
    TAILQ_REMOVE(&self->to_search, task, disk.link);
    pthread_mutex_unlock(&core->lock);
    int32_t pages = find_places(core, &task->disk);
    pthread_mutex_lock(&core->lock);
    if (!task->retired) {
        task->job.stored = task->disk.places[0] * page_size;
        if (pages > MAX(task->disk.places[0], task->disk.known)) /* two prompts part there */
            kv_sequence_mark(&task->job.sequence, pages * page_size);
        scheduler_unblock(&core->schedule, &task->job);
    }
    engine_release(task);
}

/* ---- The reader's thread --------------------------------------------------------------------- */

static void read_next(engine *core) {
    const disk_options *options = &core->options.disk;
    disk_reader *self = &core->disk->reader;
    size_t size = options->entry_bytes[self->pool];
    pthread_mutex_unlock(&core->lock);
    int folder = folder_open(options->folder);
    int32_t ahead = self->sound_count + READ_AHEAD;
    for (int32_t i = self->sound_count ? ahead : 1; i <= ahead && i < self->count; i++)
        folder_read_ahead(folder, &(disk_entry){self->keys[i], self->pool});
    entry_state state =
        folder_read(folder, &(disk_entry){self->keys[self->sound_count], self->pool},
                    self->own.buffer + (size_t)self->sound_count * size, size);
    folder_close(folder);
    pthread_mutex_lock(&core->lock);
    core->totals.disk_faults += state == ENTRY_DAMAGED;
    self->is_read = state != ENTRY_SOUND || ++self->sound_count == self->count;
}

void *disk_read(void *argument) {
    engine *core = argument;
    disk_reader *self = &core->disk->reader;
    pthread_mutex_lock(&core->lock);
    for (;;) {
        if (!TAILQ_EMPTY(&self->to_search)) {
            search_next(core);
            pthread_cond_signal(&core->wake);
        } else if (self->task && !self->is_read) {
            read_next(core);
            if (self->is_read)
                pthread_cond_signal(&core->wake);
        } else if (core->disk->closing) {
            break;
        } else {
            pthread_cond_wait(&self->own.wake, &core->lock);
        }
    }
    pthread_mutex_unlock(&core->lock);
    return NULL;
}

/* ---- The engine's thread --------------------------------------------------------------------- */

static bool is_cached(const engine_task *task, pool_kind pool, int32_t index) {
    page_key key = page_named(task->job.sequence.names[index]);
    return pool_find(disk_pool(task->engine, pool), key) != POOL_NO_PAGE;
}

/* Finds the first entry that the pools lack for the stored place. Gives up rather than read again
 * what they have lost meanwhile. */
static bool choose_round(disk_reader *self, engine_task *task, int32_t place) {
    kv_sequence *sequence = &task->job.sequence;
    self->pool = POOL_PAGES;
    self->first = count_cached(sequence, place);
    if (self->first < place)
        return self->first >= self->reached[POOL_PAGES];
    self->pool = POOL_SWA_PAGES;
    self->first = MAX(self->reached[POOL_SWA_PAGES], place - sequence->swa.reach);
    while (self->first < place && is_cached(task, POOL_SWA_PAGES, self->first))
        self->first++;
    if (self->first < place)
        return true;
    self->pool = POOL_STATES;
    self->first = place - 1;
    return sequence->states.pool && !self->reached[POOL_STATES] &&
           !is_cached(task, POOL_STATES, self->first);
}

static void finish_reading(engine_task *task) {
    scheduler_job *job = &task->job;
    int32_t before = job->sequence.computed;
    kv_sequence_reuse(&job->sequence, job->wanted_from);
    if (!job->has_started && task->engine->disk->reader.has_begun)
        task->disk.read_tokens += job->sequence.computed - before;
    job->stored = MIN(job->stored, job->sequence.computed);
    scheduler_unblock(&task->engine->schedule, job);
}

/* Returns false, having finished, if there is nothing more to read. */
static bool begin_round(engine_task *task) {
    engine *core = task->engine;
    disk_reader *self = &core->disk->reader;
    int32_t place = task->job.stored / core->options.limits.page_size;
    if (place == 0 || !choose_round(self, task, place)) {
        finish_reading(task);
        return false;
    }
    size_t most = core->disk->buffer_bytes / MAX(core->options.disk.entry_bytes[self->pool], 1);
    self->count = MIN(place - self->first, (int32_t)MIN(most, DISK_MOST_ENTRIES));
    memcpy(self->keys, task->disk.keys + self->first, (size_t)self->count * sizeof *self->keys);
    self->sound_count = 0;
    self->is_read = false;
    self->has_begun = true;
    self->task = task;
    task->steps++;
    pthread_cond_signal(&self->own.wake);
    return true;
}

bool disk_begin_reading(engine *core) {
    disk_reader *self = &core->disk->reader;
    scheduler *schedule = &core->schedule;
    if (schedule->loading) /* each round waits for a step */
        schedule->short_steps = MAX(schedule->short_steps, 1);
    if (!schedule->loading || self->task)
        return false;
    memset(self->reached, 0, sizeof self->reached);
    self->has_begun = false;
    return !begin_round((engine_task *)schedule->loading);
}

/* Takes and publishes pages for the round's entries from *end on, while the pool lacks them and has
 * room, and fills them. Nobody can use them sooner, as only this thread starts steps. */
static void install(engine *core, int32_t *end) {
    disk_reader *self = &core->disk->reader;
    const kv_sequence *sequence = &self->task->job.sequence;
    page_pool *pool = disk_pool(core, self->pool);
    int32_t first = *end;
    for (; *end < self->first + self->sound_count && pool_available(pool) > 0; ++*end) {
        page_key key =
            self->pool == POOL_PAGES
                ? kv_sequence_key(sequence, *end, *end ? self->chain[*end - 1] : POOL_NO_PAGE)
                : page_named(sequence->names[*end]);
        if (pool_find(pool, key) != POOL_NO_PAGE)
            break;
        int32_t page = self->chain[*end] = pool_take(pool);
        pool_publish(pool, page, key);
        page_note *note = &core->disk->writer.notes[self->pool][page];
        note->entry = (disk_entry){self->keys[*end - self->first], self->pool};
        note->name = pool_name(pool, page);
    }
    size_t offset = (size_t)(first - self->first) * core->options.disk.entry_bytes[self->pool];
    if (*end > first)
        disk_copy(core, &(step_transfer){self->pool, self->chain + first, *end - first,
                                         self->own.buffer + offset, true});
}

/* Returns false if the pools have no room, or have lost what was read before. */
static bool take_round(engine *core) {
    disk_reader *self = &core->disk->reader;
    kv_sequence *sequence = &self->task->job.sequence;
    page_pool *pool = disk_pool(core, self->pool);
    int32_t last = self->first + self->sound_count, cached = count_cached(sequence, last);
    bool is_chain = self->pool == POOL_PAGES;
    if (cached < (is_chain ? self->first : last))
        return false;
    int32_t held = is_chain ? 0 : self->first, end = is_chain ? cached : self->first;
    for (int32_t index = held; index < end; index++)
        self->chain[index] = pool_share(
            pool, kv_sequence_key(sequence, index, index ? self->chain[index - 1] : POOL_NO_PAGE));
    install(core, &end);
    bool has_room = end == last || pool_available(pool) > 0;
    self->reached[self->pool] = end;
    while (end > held)
        pool_release(pool, self->chain[--end]);
    return has_room;
}

/* After an entry was absent or damaged: the best place that may do without it. */
static void fall_back(disk_reader *self, engine_task *task) {
    const kv_sequence *sequence = &task->job.sequence;
    int32_t most = self->first + self->sound_count, place = sequence->marks ? 0 : most;
    for (size_t i = 0; i < DISK_PLACES; i++)
        if (task->disk.places[i] <= most)
            place = MAX(place, task->disk.places[i]);
    task->job.stored = place * sequence->pools->page_size;
    self->reached[POOL_SWA_PAGES] = self->reached[POOL_STATES] = 0;
}

bool disk_empty_buffer(engine *core) {
    disk_reader *self = &core->disk->reader;
    engine_task *task = self->task;
    if (!task || !self->is_read)
        return false;
    bool is_wanted = core->schedule.loading == &task->job && !task->abandoned &&
                     core->failure.status == INGLE_OK;
    bool goes_on = is_wanted && take_round(core);
    self->task = NULL;
    if (goes_on && self->sound_count < self->count)
        fall_back(self, task);
    if (goes_on)
        begin_round(task);
    else if (is_wanted)
        finish_reading(task);
    engine_release(task);
    return true;
}
