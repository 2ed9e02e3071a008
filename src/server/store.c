#include "server/store.h"

#include "base/memory.h"

#include <assert.h>
#include <pthread.h>
#include <sys/queue.h>

typedef struct entry {
    uint64_t id;
    size_t bytes;
    char *input, *reply;
    TAILQ_ENTRY(entry) link;
} entry;

/* It exists while its scope has entries. */
typedef struct partition {
    uint64_t scope;
    TAILQ_HEAD(, entry) entries; /* the latest to be used comes last */
    size_t bytes;
    LIST_ENTRY(partition) link;
} partition;

struct response_store {
    pthread_mutex_t lock;
    size_t bytes, max_bytes;
    LIST_HEAD(, partition) partitions;
};

response_store *store_new(size_t max_bytes) {
    response_store *self = mem_array(1, sizeof *self);
    if (self)
        *self = (response_store){PTHREAD_MUTEX_INITIALIZER, 0, max_bytes};
    return self;
}

static void free_entry(entry *old) {
    if (!old)
        return;
    free(old->input);
    free(old->reply);
    free(old);
}

static void drop_partition(response_store *self, partition *place) {
    for (entry *each = TAILQ_FIRST(&place->entries), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        free_entry(each);
    }
    self->bytes -= place->bytes;
    LIST_REMOVE(place, link);
    assert(LIST_FIRST(&self->partitions) != place);
    free(place);
}

static void drop(response_store *self, partition *place, entry *old) {
    if (old->bytes == place->bytes) {
        drop_partition(self, place);
        return;
    }
    TAILQ_REMOVE(&place->entries, old, link);
    assert(TAILQ_FIRST(&place->entries) != old);
    place->bytes -= old->bytes;
    self->bytes -= old->bytes;
    free_entry(old);
}

void store_free(response_store *self) {
    if (!self)
        return;
    while (!LIST_EMPTY(&self->partitions))
        drop_partition(self, LIST_FIRST(&self->partitions));
    pthread_mutex_destroy(&self->lock);
    free(self);
}

static partition *find_partition(response_store *self, uint64_t scope) {
    partition *each = LIST_FIRST(&self->partitions);
    while (each && each->scope != scope)
        each = LIST_NEXT(each, link);
    return each;
}

/* Among equals it is the scope's own, so that no key can push another below its share. */
static partition *fullest(response_store *self, uint64_t scope) {
    partition *found = LIST_FIRST(&self->partitions), *each;
    LIST_FOREACH(each, &self->partitions, link) {
        if (each->bytes > found->bytes || (each->bytes == found->bytes && each->scope == scope))
            found = each;
    }
    return found;
}

static bool insert(response_store *self, uint64_t scope, entry *fresh) {
    pthread_mutex_lock(&self->lock);
    partition *own = find_partition(self, scope);
    if (!own && (own = mem_array(1, sizeof *own))) {
        own->scope = scope;
        TAILQ_INIT(&own->entries);
        LIST_INSERT_HEAD(&self->partitions, own, link);
    }
    bool ok = own != NULL;
    if (ok) {
        TAILQ_INSERT_TAIL(&own->entries, fresh, link);
        own->bytes += fresh->bytes;
        self->bytes += fresh->bytes;
    }
    for (partition *place; self->bytes > self->max_bytes && (place = fullest(self, scope));)
        drop(self, place, TAILQ_FIRST(&place->entries));
    pthread_mutex_unlock(&self->lock);
    return ok;
}

/* A buffer's spare room would escape the count. */
static char *take_exactly(buffer *text) {
    char *copy = text->failed ? NULL : mem_string_sized(buffer_string(text), text->size);
    buffer_free(text);
    return copy;
}

bool store_put(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply) {
    size_t bytes = MAX(input->size + reply->size, STORE_MIN_ENTRY_BYTES);
    bool fits = bytes <= MIN(self->max_bytes, STORE_MAX_ENTRY_BYTES);
    entry *fresh = fits ? mem_array(1, sizeof *fresh) : NULL;
    if (fresh)
        *fresh = (entry){id, bytes, take_exactly(input), take_exactly(reply)};
    bool is_kept = fresh && fresh->input && fresh->reply && insert(self, scope, fresh);
    if (!is_kept)
        free_entry(fresh);
    buffer_free(input);
    buffer_free(reply);
    return is_kept;
}

static entry *find(partition *place, uint64_t id) {
    entry *each = place ? TAILQ_FIRST(&place->entries) : NULL;
    while (each && each->id != id)
        each = TAILQ_NEXT(each, link);
    return each;
}

bool store_get(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply) {
    pthread_mutex_lock(&self->lock);
    partition *place = find_partition(self, scope);
    entry *found = find(place, id);
    if (found) {
        TAILQ_REMOVE(&place->entries, found, link);
        TAILQ_INSERT_TAIL(&place->entries, found, link);
        if (input)
            buffer_add_string(input, found->input);
        buffer_add_string(reply, found->reply);
    }
    pthread_mutex_unlock(&self->lock);
    return found != NULL;
}

bool store_delete(response_store *self, uint64_t scope, uint64_t id) {
    pthread_mutex_lock(&self->lock);
    partition *place = find_partition(self, scope);
    entry *found = find(place, id);
    bool is_there = found != NULL;
    if (found)
        drop(self, place, found);
    pthread_mutex_unlock(&self->lock);
    return is_there;
}

void store_forget(response_store *self, uint64_t scope) {
    pthread_mutex_lock(&self->lock);
    partition *place = find_partition(self, scope);
    if (place)
        drop_partition(self, place);
    pthread_mutex_unlock(&self->lock);
}
