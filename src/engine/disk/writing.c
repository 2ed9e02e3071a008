#include "base/memory.h"
#include "engine/disk/folder.h"
#include "engine/disk/threads.h"

#include <time.h>

/* ---- What is to be written ------------------------------------------------------------------- */

static void enqueue(struct page_notes *queue, page_note *note) {
    if (!note->is_queued)
        TAILQ_INSERT_TAIL(queue, note, link);
    note->is_queued = true;
}

static page_note *dequeue(struct page_notes *queue) {
    page_note *note = TAILQ_FIRST(queue);
    TAILQ_REMOVE(queue, note, link);
    note->is_queued = false;
    return note;
}

/* What has just been computed is written even if it is there, which mends a damaged entry. Later
 * pages are made a little older, so that a prefix is evicted from its end. */
static void offer(const engine_task *task, pool_kind pool, int32_t page, int32_t index) {
    disk_writer *self = &task->engine->disk->writer;
    if (page == POOL_NO_PAGE)
        return;
    page_note *note = &self->notes[pool][page];
    uint64_t name = pool_name(disk_pool(task->engine, pool), page);
    enqueue(note->name == name ? &self->to_touch : &self->to_copy, note);
    note->entry = (disk_entry){task->disk.keys[index], pool};
    note->used_at = MAX(note->name == name ? note->used_at : 0, task->disk.used_at - index);
    note->name = name;
}

static void offer_place(const engine_task *task, int32_t place) {
    const kv_sequence *sequence = &task->job.sequence;
    const page_pool *states = sequence->states.pool, *window = sequence->swa.pool;
    int32_t snapshot = states ? pool_find(states, page_named(sequence->names[place - 1])) : 0;
    if (snapshot == POOL_NO_PAGE ||
        (window && swa_last_gap(&sequence->swa, sequence->names, place) >= 0))
        return;
    if (states)
        offer(task, POOL_STATES, snapshot, place - 1);
    for (int32_t index = MAX(0, place - sequence->swa.reach); window && index < place; index++)
        offer(task, POOL_SWA_PAGES, pool_find(window, page_named(sequence->names[index])), index);
}

/* Besides the marks: the intervals in a text's last quarter, where another question would begin. */
static bool is_worth_keeping(const kv_sequence *sequence, int32_t place) {
    int32_t page_size = sequence->pools->page_size;
    return sequence->marks[place - 1] || place == sequence->junction ||
           (states_at_interval(place, page_size) && place >= sequence->count / page_size / 4 * 3);
}

void disk_offer(engine_task *task, bool is_leaving) {
    task_disk *own = &task->disk;
    const kv_sequence *sequence = &task->job.sequence;
    int32_t pages = sequence->computed / sequence->pools->page_size;
    if (!own->is_used || pages == 0 || (pages <= own->offered && !is_leaving) ||
        !disk_make_keys(task, sequence->tokens, pages))
        return;
    if (own->offered == 0) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        own->used_at = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    }
    for (; own->offered < pages; own->offered++) {
        offer(task, POOL_PAGES, sequence->page_table[own->offered], own->offered);
        if (sequence->marks && is_worth_keeping(sequence, own->offered + 1))
            offer_place(task, own->offered + 1);
    }
    if (sequence->marks && is_leaving)
        offer_place(task, pages);
    if (!TAILQ_EMPTY(&task->engine->disk->writer.to_touch))
        pthread_cond_signal(&task->engine->disk->writer.own.wake);
    pthread_cond_signal(&task->engine->wake);
}

/* ---- The engine's thread --------------------------------------------------------------------- */

/* Takes the next notes that are of one pool and fit, as pages that still hold what was offered. */
static step_transfer take_run(engine *core, size_t used_bytes, int32_t *count, int32_t *numbers) {
    disk_writer *self = &core->disk->writer;
    pool_kind pool = TAILQ_FIRST(&self->to_copy)->entry.pool;
    step_transfer copy = {pool, numbers, .bytes = self->own.buffer + used_bytes};
    size_t size = core->options.disk.entry_bytes[pool];
    for (const page_note *note; (note = TAILQ_FIRST(&self->to_copy)) && note->entry.pool == pool &&
                                *count < DISK_MOST_ENTRIES &&
                                used_bytes + size <= core->disk->buffer_bytes;) {
        int32_t page = (int32_t)(dequeue(&self->to_copy) - self->notes[pool]);
        if (pool_name(disk_pool(core, pool), page) != note->name)
            continue;
        self->copied[(*count)++] = *note;
        numbers[copy.count++] = page;
        used_bytes += size;
    }
    return copy;
}

/* Only this thread takes pages, so those that are published stay as they are meanwhile. */
bool disk_fill_buffer(engine *core) {
    disk_writer *self = &core->disk->writer;
    const size_t *sizes = core->options.disk.entry_bytes;
    if (self->copied_count > 0 || TAILQ_EMPTY(&self->to_copy))
        return false;
    int32_t numbers[DISK_MOST_ENTRIES], count = 0;
    size_t used_bytes = 0;
    for (const page_note *note; core->failure.status == INGLE_OK &&
                                (note = TAILQ_FIRST(&self->to_copy)) && count < DISK_MOST_ENTRIES &&
                                used_bytes + sizes[note->entry.pool] <= core->disk->buffer_bytes;) {
        step_transfer copy = take_run(core, used_bytes, &count, numbers);
        disk_copy(core, &copy);
        used_bytes += (size_t)copy.count * sizes[copy.pool];
    }
    while (core->failure.status != INGLE_OK && !TAILQ_EMPTY(&self->to_copy))
        dequeue(&self->to_copy);
    self->copied_count = core->failure.status == INGLE_OK ? count : 0;
    pthread_cond_signal(&self->own.wake);
    return true;
}

/* ---- The writer's thread --------------------------------------------------------------------- */

static void write_buffer(engine *core) {
    const disk_options *options = &core->options.disk;
    disk_writer *self = &core->disk->writer;
    int32_t count = self->copied_count;
    uint64_t written_bytes = 0, faults = 0;
    pthread_mutex_unlock(&core->lock);
    folder_writer writer;
    bool is_open = folder_begin_writing(&writer, options->folder, options->most_bytes, false);
    const uint8_t *bytes = self->own.buffer;
    for (const page_note *note = self->copied; note < self->copied + count; note++) {
        size_t size = options->entry_bytes[note->entry.pool];
        if (is_open && folder_write(&writer, &note->entry, bytes, size, note->used_at))
            written_bytes += sizeof(entry_header) + size;
        else
            faults++;
        bytes += size;
    }
    folder_end_writing(&writer);
    pthread_mutex_lock(&core->lock);
    core->totals.disk_written_bytes += written_bytes;
    core->totals.disk_faults += faults;
    self->copied_count = 0;
}

static void touch_some(engine *core) {
    disk_writer *self = &core->disk->writer;
    self->is_touching = true;
    pthread_mutex_unlock(&core->lock);
    int folder = folder_open(core->options.disk.folder);
    pthread_mutex_lock(&core->lock);
    while (self->copied_count == 0 && !TAILQ_EMPTY(&self->to_touch)) {
        page_note *note = dequeue(&self->to_touch), seen = *note;
        pthread_mutex_unlock(&core->lock);
        bool is_there = folder_touch(folder, &seen.entry, seen.used_at);
        pthread_mutex_lock(&core->lock);
        if (!is_there)
            enqueue(&self->to_copy, note);
    }
    folder_close(folder);
    self->is_touching = false;
}

void *disk_write(void *argument) {
    engine *core = argument;
    const disk_options *options = &core->options.disk;
    disk_writer *self = &core->disk->writer;
    folder_writer writer; /* the cap may have been lowered, or a writer killed */
    folder_begin_writing(&writer, options->folder, options->most_bytes, true);
    folder_end_writing(&writer);
    pthread_mutex_lock(&core->lock);
    while (!core->disk->closing || self->copied_count > 0) {
        if (self->copied_count == 0 && TAILQ_EMPTY(&self->to_touch)) {
            pthread_cond_wait(&self->own.wake, &core->lock);
            continue;
        }
        if (self->copied_count > 0)
            write_buffer(core);
        else
            touch_some(core);
        pthread_cond_signal(&core->wake);
    }
    pthread_mutex_unlock(&core->lock);
    return NULL;
}
