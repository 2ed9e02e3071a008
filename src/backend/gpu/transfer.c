/* Copies pages and state slots to and from the host. A page there has each cache's entries as
 * [slot][head], however many shards hold them here, as that depends on the size of the pool. */
#include "backend/gpu/host.h"

enum { BATCH_BYTES = 16 << 20 };

/* What one buffer holds of each page or slot: `lines` that lie `pitch` apart on the host. */
typedef struct portion {
    gpu_buffer *buffer;
    size_t lines, line_bytes;
    size_t start, pitch;
} portion;

typedef struct ferry {
    const step_transfer *copy;
    portion *portions;
    size_t portion_count, item_bytes;
    uint8_t *staged; /* a batch of items, each with its portions one after the other */
    gpu_read *reads;
} ferry;

static void add_portion(ferry *self, portion part) {
    if (self->portions)
        self->portions[self->portion_count] = part;
    self->portion_count++;
}

/* Only counts them while they have no room. */
static void list_portions(const gpu *device, ferry *self) {
    const program *code = device->code;
    size_t slots = (size_t)device->limits.page_size;
    self->portion_count = self->item_bytes = 0;
    for (size_t i = 0; self->copy->pool == POOL_STATES && i < code->state_count; i++) {
        size_t bytes = program_state_floats(&code->states[i]) * sizeof(float);
        add_portion(self, (portion){device->states[i].buffer, 1, bytes, self->item_bytes});
        self->item_bytes += bytes;
    }
    for (size_t i = 0; i < code->cache_count; i++) {
        const program_kv_cache *cache = &code->caches[i];
        if (step_pool_of(&device->limits, cache) != self->copy->pool)
            continue;
        size_t entry = (size_t)gpu_entry_bytes(device, cache), heads = (size_t)cache->heads;
        size_t each = (size_t)gpu_shard_heads(device, cache);
        for (size_t head = 0; head < heads; head += each)
            add_portion(self, (portion){device->shards[i][head / each].buffer, slots,
                                        MIN(each, heads - head) * entry,
                                        self->item_bytes + head * entry, heads * entry});
        self->item_bytes += slots * heads * entry;
    }
}

/* Between the caller's bytes and the staged ones. */
static void rearrange(const ferry *self, size_t first, size_t count) {
    uint8_t *staged = self->staged;
    for (size_t i = 0; i < count * self->portion_count; i++) {
        const portion *part = &self->portions[i % self->portion_count];
        uint8_t *lines = (uint8_t *)self->copy->bytes +
                         (first + i / self->portion_count) * self->item_bytes + part->start;
        for (size_t line = 0; line < part->lines; line++, staged += part->line_bytes)
            if (self->copy->to_device)
                memcpy(staged, lines + line * part->pitch, part->line_bytes);
            else
                memcpy(lines + line * part->pitch, staged, part->line_bytes);
    }
}

static void copy_batch(gpu_driver *driver, const ferry *self, size_t first, size_t count) {
    bool to_device = self->copy->to_device;
    size_t parts = count * self->portion_count;
    uint8_t *staged = self->staged;
    if (to_device)
        rearrange(self, first, count);
    for (size_t i = 0; i < parts; i++) {
        const portion *part = &self->portions[i % self->portion_count];
        size_t bytes = part->lines * part->line_bytes;
        uint64_t offset = (uint64_t)self->copy->numbers[first + i / self->portion_count] * bytes;
        self->reads[i] = (gpu_read){{part->buffer, offset, bytes}, staged};
        if (to_device)
            driver->type->write(driver, part->buffer, offset, staged, bytes);
        staged += bytes;
    }
    gpu_finish(driver, self->reads, to_device ? 0 : parts);
    if (!to_device)
        rearrange(self, first, count);
}

bool gpu_transfer(void *base, const step_transfer *copy, ingle_error *error) {
    gpu *device = base;
    gpu_await_step(device);
    ferry self = {copy};
    list_portions(device, &self);
    size_t count = self.item_bytes ? (size_t)copy->count : 0;
    size_t most = MIN(count, DIV_UP(BATCH_BYTES, MAX(self.item_bytes, 1)));
    self.portions = mem_array(self.portion_count, sizeof *self.portions);
    self.staged = mem_array(most, self.item_bytes);
    self.reads = mem_array(most * self.portion_count, sizeof *self.reads);
    bool ok = (self.portions && self.staged && self.reads) || error_memory(error);
    list_portions(device, &self);
    for (size_t first = 0; ok && gpu_ok(device->driver) && first < count; first += most)
        copy_batch(device->driver, &self, first, MIN(most, count - first));
    free(self.portions);
    free(self.staged);
    free(self.reads);
    return ok && error_pass(&device->driver->failure, error);
}
