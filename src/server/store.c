#include "server/store.h"

#include "base/memory.h"
#include "base/thread.h"
#include "server/response_files.h"

#include <assert.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* These are large, so they are held, and then read outside the lock. */
typedef struct texts {
    atomic_int holders;
    char *input, *reply;
} texts;

/* One that has left the store keeps its place among the errands, until its file has gone. */
typedef struct entry {
    response_name name;
    size_t bytes;
    texts *content; /* NULL once it has left */
    bool is_errand;
    TAILQ_ENTRY(entry) link, errand;
} entry;

/* It exists while its scope has entries. */
typedef struct partition {
    uint64_t scope;
    TAILQ_HEAD(, entry) entries; /* the latest to be used comes last */
    size_t bytes;
    LIST_ENTRY(partition) link;
} partition;

struct response_store {
    pthread_mutex_t lock, disk; /* the second is for `files`, and is taken first */
    pthread_cond_t changed;
    size_t bytes, max_bytes;
    LIST_HEAD(, partition) partitions;
    TAILQ_HEAD(, entry) errands; /* whose files are to be written or deleted */
    response_files *files;       /* or NULL */
    pthread_t keeper;
    bool persists, is_closing;
};

response_store *store_new(size_t max_bytes) {
    response_store *self = mem_array(1, sizeof *self);
    if (!self)
        return NULL;
    *self = (response_store){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER,
                             PTHREAD_COND_INITIALIZER, .max_bytes = max_bytes};
    TAILQ_INIT(&self->errands);
    return self;
}

static texts *hold(texts *content) {
    if (content)
        content->holders++;
    return content;
}

static void release(texts *content) {
    if (!content || atomic_fetch_sub(&content->holders, 1) > 1)
        return;
    free(content->input);
    free(content->reply);
    free(content);
}

static void add_errand(response_store *self, entry *changed) {
    if (!changed->is_errand)
        TAILQ_INSERT_TAIL(&self->errands, changed, errand);
    changed->is_errand = true;
    pthread_cond_signal(&self->changed);
}

static void discard(response_store *self, entry *old) {
    release(old->content);
    old->content = NULL;
    if (self->persists)
        add_errand(self, old);
    else
        free(old);
}

static void drop_partition(response_store *self, partition *place) {
    for (entry *each = TAILQ_FIRST(&place->entries), *next; each; each = next) {
        next = TAILQ_NEXT(each, link);
        discard(self, each);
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
    discard(self, old);
}

void store_free(response_store *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->is_closing = true;
    pthread_cond_signal(&self->changed);
    pthread_mutex_unlock(&self->lock);
    if (self->persists)
        pthread_join(self->keeper, NULL);
    self->persists = false;
    response_files_close(self->files);
    while (!LIST_EMPTY(&self->partitions))
        drop_partition(self, LIST_FIRST(&self->partitions));
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->disk);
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
        if (self->files)
            add_errand(self, fresh);
    }
    for (partition *place; self->bytes > self->max_bytes && (place = fullest(self, scope));)
        drop(self, place, TAILQ_FIRST(&place->entries));
    pthread_mutex_unlock(&self->lock);
    return ok;
}

/* A buffer's spare room would escape the count. To shrink it copies nothing. */
static char *take_exactly(buffer *text) {
    size_t size = text->size;
    char *roomy = buffer_take(text), *exact = roomy ? mem_resize(roomy, size + 1, 1) : NULL;
    if (!exact)
        free(roomy);
    return exact;
}

bool store_put(response_store *self, uint64_t scope, uint64_t id, buffer *input, buffer *reply) {
    size_t bytes = MAX(input->size + reply->size, STORE_MIN_ENTRY_BYTES);
    bool fits = bytes <= MIN(self->max_bytes, STORE_MAX_ENTRY_BYTES);
    entry *fresh = fits ? mem_array(1, sizeof *fresh) : NULL;
    texts *content = fresh ? mem_array(1, sizeof *content) : NULL;
    if (content) {
        *content = (texts){1, take_exactly(input), take_exactly(reply)};
        *fresh = (entry){{scope, id}, bytes, content};
    }
    bool is_kept = content && content->input && content->reply && insert(self, scope, fresh);
    if (!is_kept) {
        release(content);
        free(fresh);
    }
    buffer_free(input);
    buffer_free(reply);
    return is_kept;
}

static entry *find(partition *place, uint64_t id) {
    entry *each = place ? TAILQ_FIRST(&place->entries) : NULL;
    while (each && each->name.id != id)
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
    }
    texts *content = found ? hold(found->content) : NULL;
    pthread_mutex_unlock(&self->lock);
    if (!content)
        return false;
    if (input)
        buffer_add_string(input, content->input);
    buffer_add_string(reply, content->reply);
    release(content);
    return true;
}

bool store_delete(response_store *self, uint64_t scope, uint64_t id) {
    pthread_mutex_lock(&self->lock);
    partition *place = find_partition(self, scope);
    entry *found = find(place, id);
    bool is_there = found != NULL;
    if (found)
        drop(self, place, found);
    pthread_mutex_unlock(&self->lock);
    if (self->files) { /* even if it was pushed out, as its file may be there still */
        pthread_mutex_lock(&self->disk);
        response_files_delete(self->files, (response_name){scope, id});
        if (is_there)
            response_files_sync(self->files);
        pthread_mutex_unlock(&self->disk);
    }
    return is_there;
}

void store_forget(response_store *self, uint64_t scope) {
    pthread_mutex_lock(&self->lock);
    partition *place = find_partition(self, scope);
    if (place)
        drop_partition(self, place);
    pthread_mutex_unlock(&self->lock);
}

/* ---- The copy on disk ------------------------------------------------------------------------ */

/* `disk` is held from the look at an entry to the end of its write, so that store_delete cannot
 * come between them. */
static void run_errand(response_store *self) {
    pthread_mutex_lock(&self->disk);
    pthread_mutex_lock(&self->lock);
    entry *next = TAILQ_FIRST(&self->errands);
    TAILQ_REMOVE(&self->errands, next, errand);
    next->is_errand = false;
    texts *content = hold(next->content);
    pthread_mutex_unlock(&self->lock);
    if (content) {
        response_files_write(self->files, next->name, content->input, content->reply);
        release(content);
    } else {
        response_files_delete(self->files, next->name);
        free(next);
    }
    pthread_mutex_unlock(&self->disk);
}

static void *keep_files(void *argument) {
    response_store *self = argument;
    for (bool has_errand = true; has_errand;) {
        pthread_mutex_lock(&self->lock);
        while (!(has_errand = !TAILQ_EMPTY(&self->errands)) && !self->is_closing)
            pthread_cond_wait(&self->changed, &self->lock);
        pthread_mutex_unlock(&self->lock);
        if (has_errand)
            run_errand(self);
    }
    return NULL;
}

static bool take_back(void *self, response_name name, const char *input, const char *reply) {
    buffer copies[2] = {{0}};
    buffer_add_string(&copies[0], input);
    buffer_add_string(&copies[1], reply);
    return store_put(self, name.scope, name.id, &copies[0], &copies[1]);
}

/* What is read back is not written again, but what that pushes out is deleted. */
bool store_persist(response_store *self, const char *folder, uint64_t max_bytes,
                   ingle_error *error) {
    self->persists = true;
    self->files = response_files_open(folder, max_bytes, take_back, self, error);
    self->persists = self->files && thread_start(&self->keeper, keep_files, self) == 0;
    if (self->persists || !self->files)
        return self->persists;
    while (!TAILQ_EMPTY(&self->errands))
        run_errand(self);
    response_files_close(self->files);
    self->files = NULL;
    return error_set(error, INGLE_ERROR_MEMORY, "cannot start a thread");
}
