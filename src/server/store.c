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

typedef struct shelf {
    TAILQ_HEAD(, entry) entries; /* the latest to be used comes last */
    size_t bytes;
} shelf;

struct response_store {
    pthread_mutex_t lock;
    size_t bytes, max_bytes;
    shelf *shelves; /* one for each scope */
    size_t shelf_count;
};

response_store *store_new(size_t max_bytes, uint64_t last_scope) {
    response_store *self = mem_array(1, sizeof *self);
    shelf *shelves = mem_array(last_scope + 1, sizeof *shelves);
    if (!self || !shelves) {
        free(self);
        free(shelves);
        return NULL;
    }
    *self = (response_store){PTHREAD_MUTEX_INITIALIZER, 0, max_bytes, shelves, last_scope + 1};
    for (size_t i = 0; i < self->shelf_count; i++)
        TAILQ_INIT(&shelves[i].entries);
    return self;
}

static void free_entry(entry *old) {
    if (!old)
        return;
    free(old->input);
    free(old->reply);
    free(old);
}

static void drop(response_store *self, shelf *place, entry *old) {
    TAILQ_REMOVE(&place->entries, old, link);
    assert(TAILQ_FIRST(&place->entries) != old);
    place->bytes -= old->bytes;
    self->bytes -= old->bytes;
    free_entry(old);
}

void store_free(response_store *self) {
    if (!self)
        return;
    for (size_t i = 0; i < self->shelf_count; i++)
        for (entry *each = TAILQ_FIRST(&self->shelves[i].entries), *next; each; each = next) {
            next = TAILQ_NEXT(each, link);
            free_entry(each);
        }
    pthread_mutex_destroy(&self->lock);
    free(self->shelves);
    free(self);
}

/* Among equals it is `own`, so that no key can push another below its share. */
static shelf *fullest(response_store *self, shelf *own) {
    for (size_t i = 0; i < self->shelf_count; i++)
        if (self->shelves[i].bytes > own->bytes)
            own = &self->shelves[i];
    return own;
}

static void shelve(response_store *self, shelf *own, entry *fresh) {
    pthread_mutex_lock(&self->lock);
    TAILQ_INSERT_TAIL(&own->entries, fresh, link);
    own->bytes += fresh->bytes;
    self->bytes += fresh->bytes;
    while (self->bytes > self->max_bytes) {
        shelf *place = fullest(self, own);
        drop(self, place, TAILQ_FIRST(&place->entries));
    }
    pthread_mutex_unlock(&self->lock);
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
    bool is_kept = fresh && fresh->input && fresh->reply;
    if (is_kept)
        shelve(self, &self->shelves[scope], fresh);
    else
        free_entry(fresh);
    buffer_free(input);
    buffer_free(reply);
    return is_kept;
}

static entry *find(shelf *place, uint64_t id) {
    entry *each = TAILQ_FIRST(&place->entries);
    while (each && each->id != id)
        each = TAILQ_NEXT(each, link);
    return each;
}

bool store_get(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply) {
    shelf *place = &self->shelves[scope];
    pthread_mutex_lock(&self->lock);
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
    entry *found = find(&self->shelves[scope], id);
    bool is_there = found != NULL;
    if (found)
        drop(self, &self->shelves[scope], found);
    pthread_mutex_unlock(&self->lock);
    return is_there;
}
