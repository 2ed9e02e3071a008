#include "base/memory.h"
#include "engine/disk/threads.h"

static bool start(engine *core, disk_thread *self, void *(*run)(void *)) {
    self->buffer = mem_reserve(core->disk->buffer_bytes, false);
    return self->is_running = self->buffer && engine_start_thread(&self->thread, run, core);
}

static void stop(const disk_cache *cache, disk_thread *self) {
    if (self->is_running)
        pthread_join(self->thread, NULL);
    pthread_cond_destroy(&self->wake);
    if (self->buffer)
        mem_release(self->buffer, cache->buffer_bytes);
}

bool disk_start(engine *core) {
    const disk_options *options = &core->options.disk;
    const step_limits *limits = &core->options.limits;
    disk_cache *self = core->disk = mem_array(1, sizeof *self);
    if (!self)
        return false;
    self->writer.own.wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    self->reader.own.wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    TAILQ_INIT(&self->writer.to_touch);
    TAILQ_INIT(&self->writer.to_copy);
    TAILQ_INIT(&self->reader.to_search);
    self->buffer_bytes = options->buffer_bytes;
    for (pool_kind pool = 0; pool <= POOL_STATES; pool++) {
        const page_pool *pages = disk_pool(core, pool);
        self->buffer_bytes = MAX(self->buffer_bytes, options->entry_bytes[pool]);
        if (pages &&
            !(self->writer.notes[pool] = mem_array((size_t)pool_size(pages), sizeof(page_note))))
            return false;
    }
    self->reader.chain = mem_array((size_t)(limits->context / limits->page_size), sizeof(int32_t));
    return self->reader.chain && start(core, &self->writer.own, disk_write) &&
           start(core, &self->reader.own, disk_read);
}

void disk_stop(engine *core) {
    disk_cache *self = core->disk;
    pthread_mutex_lock(&core->lock);
    self->closing = true;
    pthread_cond_signal(&self->writer.own.wake);
    pthread_cond_signal(&self->reader.own.wake);
    pthread_mutex_unlock(&core->lock);
    stop(self, &self->writer.own);
    stop(self, &self->reader.own);
    for (size_t pool = 0; pool < DISK_POOLS; pool++)
        free(self->writer.notes[pool]);
    free(self->reader.chain);
    free(self);
}

bool disk_make_keys(engine_task *task, const int32_t *tokens, int32_t pages) {
    const engine_options *options = &task->engine->options;
    task_disk *own = &task->disk;
    kv_scope scope = task->job.sequence.scope;
    if (pages <= own->key_count)
        return true;
    if (!MEM_GROW(own->keys, own->capacity, (size_t)pages) ||
        !entry_make_keys(&options->disk.models[scope.lora], scope.key, tokens, &task->images.spans,
                         options->limits.page_size, own->key_count, pages, own->keys))
        return false;
    own->key_count = pages;
    return true;
}

bool disk_prepare(engine_task *task, const int32_t *tokens, int32_t count) {
    return task->disk.is_used =
               disk_make_keys(task, tokens, count / task->engine->options.limits.page_size);
}

void disk_forget(engine_task *task) {
    task->disk.key_count = task->disk.offered = task->job.stored = 0;
}

bool disk_copy(engine *core, const step_transfer *copy) {
    const disk_options *options = &core->options.disk;
    ingle_error error = {0};
    if (copy->count == 0 || options->entry_bytes[copy->pool] == 0)
        return true;
    pthread_mutex_unlock(&core->lock);
    bool ok = options->runner.transfer(options->runner.self, copy, &error);
    pthread_mutex_lock(&core->lock);
    return ok || engine_fail(core, &error);
}

/* Reading takes pages, so writing goes first. */
bool disk_transfer(engine *core) {
    bool has_filled = disk_fill_buffer(core);
    return disk_empty_buffer(core) || has_filled;
}

bool disk_is_busy(const engine *core) {
    const disk_writer *writer = &core->disk->writer;
    return core->disk->reader.task || writer->is_touching || !TAILQ_EMPTY(&writer->to_touch) ||
           !TAILQ_EMPTY(&writer->to_copy);
}
