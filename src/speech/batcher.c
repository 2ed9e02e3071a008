#include "speech/batcher.h"

#include "base/mapping.h"
#include "base/memory.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

/* Each sequence has pages of its own. They are large, as a GPU copies them one by one. */
enum { PAGE_TOKENS = 256, PAGES_A_COPY = 2, POLL_NANOSECONDS = 50000000 };

typedef struct task {
    batcher_window window;
    int32_t slot; /* -1 while it waits */
    bool is_in_step, is_over;
    _Atomic bool is_cancelled;
    ingle_error fault;
    struct task *next;
} task;

struct batcher {
    batcher_options options;
    step_limits limits; /* the decoder's */
    int32_t slot_pages;

    pthread_mutex_t lock;
    pthread_cond_t changed; /* a task is over, or there is no leader */
    task *waiting;          /* oldest first */
    task **slots;           /* [sequences] */
    task *leader;           /* whose thread runs the steps */
    ingle_stats stats;
    ingle_error fault; /* that has stopped it for good */

    /* The leader's. */
    task *encoded;
    task **members; /* of the step's sequences */
    int32_t *pages; /* [limits.pages]: 0, 1, 2 and so on */
    step batch;
    step_row *rows;
    int32_t *no_tokens;
    float *frames, *positions, *logits;
    uint8_t *ferry;
    arena memory;
};

step_limits batcher_encoder_limits(const whisper *network) {
    return (step_limits){network->positions,
                         1,
                         .context = network->positions,
                         .page_size = PAGE_TOKENS,
                         .pages = DIV_UP(network->positions, PAGE_TOKENS),
                         .outputs = 1};
}

step_limits batcher_decoder_limits(const whisper *network, int32_t sequences) {
    int32_t context = network->positions + network->context;
    return (step_limits){network->context / 2 + 4 * sequences,
                         sequences,
                         sequences,
                         context,
                         PAGE_TOKENS,
                         sequences * DIV_UP(context, PAGE_TOKENS),
                         .outputs = sequences};
}

#define ALLOCATE(array, count) \
    ((array) = arena_array(&self->memory, (size_t)(count), sizeof *(array)))

static bool allocate(batcher *self, ingle_error *error) {
    const whisper *network = self->options.network;
    const step_limits *limits = &self->limits, own = batcher_encoder_limits(network);
    backend *encoder = self->options.encoder;
    if (!encoder->type->transfer)
        return error_set(error, INGLE_ERROR_UNSUPPORTED, "Whisper cannot run on %s",
                         encoder->description);
    size_t sequences = (size_t)limits->sequences;
    self->slots = arena_array(&self->memory, 2 * sequences, sizeof(task *));
    if (!self->slots || !ALLOCATE(self->pages, limits->pages) ||
        !ALLOCATE(self->batch.tokens, limits->tokens) || !ALLOCATE(self->rows, limits->tokens) ||
        !ALLOCATE(self->batch.sequences, sequences) || !ALLOCATE(self->batch.outputs, sequences) ||
        !ALLOCATE(self->no_tokens, own.tokens) ||
        !ALLOCATE(self->frames, own.tokens * network->frames_width) ||
        !ALLOCATE(self->positions, limits->tokens * network->hidden) ||
        !ALLOCATE(self->logits, sequences * (size_t)network->vocab) ||
        !ALLOCATE(self->ferry, self->options.token_bytes * PAGE_TOKENS * PAGES_A_COPY))
        return error_memory(error);
    self->members = self->slots + sequences;
    self->batch.rows = self->rows;
    for (int32_t i = 0; i < limits->pages; i++)
        self->pages[i] = i;
    return true;
}

batcher *batcher_new(batcher_options options, ingle_error *error) {
    batcher *self = mem_array(1, sizeof *self);
    if (!self) {
        (void)error_memory(error);
        return NULL;
    }
    step_limits limits = batcher_decoder_limits(options.network, options.sequences);
    *self = (batcher){options, limits, limits.pages / limits.sequences, PTHREAD_MUTEX_INITIALIZER,
                      PTHREAD_COND_INITIALIZER};
    if (allocate(self, error))
        return self;
    batcher_free(self);
    return NULL;
}

void batcher_free(batcher *self) {
    if (!self)
        return;
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
    arena_free(&self->memory);
    free(self);
}

void batcher_stats(batcher *self, ingle_stats *stats) {
    pthread_mutex_lock(&self->lock);
    *stats = self->stats;
    stats->healthy = self->fault.status == INGLE_OK;
    pthread_mutex_unlock(&self->lock);
    stats->page_size = PAGE_TOKENS;
    stats->pages_total = self->limits.pages;
    stats->pages_used = stats->running * self->slot_pages;
    stats->pages_free = stats->pages_total - stats->pages_used;
}

/* ---- Steps, which run without the lock ------------------------------------------------------- */

/* On the task's own thread. */
static void poll_task(task *own) {
    if (!own->is_cancelled && own->window.cancels && own->window.cancels(own->window.user))
        own->is_cancelled = true;
}

static bool encoding_goes_on(void *argument) {
    batcher *self = argument;
    poll_task(self->leader);
    return !self->encoded->is_cancelled;
}

static bool run_step(const batcher *self, backend *device, step *batch, ingle_error *error) {
    return backend_run(device, batch, error) &&
           (device->needs_no_files || self->options.check_weights(self->options.weights, error));
}

static bool encode(batcher *self, task *each, ingle_error *error) {
    const whisper *network = self->options.network;
    backend *encoder = self->options.encoder, *decoder = self->options.decoder;
    whisper_lay_frames(network, each->window.features, self->frames);
    step_port ports[] = {{WHISPER_PORT_FRAMES, self->frames},
                         {WHISPER_PORT_POSITIONS, (float *)network->encoder_positions}};
    step batch = {network->positions,
                  self->no_tokens,
                  1,
                  &(step_sequence){0, network->positions, 0, self->pages},
                  .ports = ports,
                  .port_count = COUNT_OF(ports),
                  .pause = encoding_goes_on,
                  .user = self};
    self->encoded = each;
    bool ok = run_step(self, encoder, &batch, error);
    int32_t pages = DIV_UP(network->positions, PAGE_TOKENS);
    for (int32_t at = 0; ok && !each->is_cancelled && at < pages; at += PAGES_A_COPY) {
        step_transfer out = {POOL_PAGES, self->pages + at, MIN(pages - at, PAGES_A_COPY),
                             self->ferry};
        step_transfer in = {POOL_PAGES, out.numbers + (size_t)each->slot * self->slot_pages,
                            out.count, self->ferry, true};
        ok = encoder->type->transfer(encoder, &out, error) &&
             decoder->type->transfer(decoder, &in, error);
    }
    return ok;
}

static bool decode(batcher *self, ingle_error *error) {
    step_port ports[] = {{WHISPER_PORT_POSITIONS, self->positions},
                         {WHISPER_PORT_LOGITS, self->logits}};
    step batch = self->batch;
    batch.ports = ports;
    batch.port_count = COUNT_OF(ports);
    if (!run_step(self, self->options.decoder, &batch, error))
        return false;
    for (size_t i = 0; i < (size_t)batch.sequence_count; i++)
        decoding_take(self->members[i]->window.text,
                      self->logits + i * (size_t)self->options.network->vocab,
                      &self->members[i]->fault);
    return true;
}

/* ---- Scheduling, with the lock --------------------------------------------------------------- */

static void end_task(batcher *self, task *each) {
    if (each->slot >= 0)
        self->slots[each->slot] = NULL;
    for (task **link = &self->waiting; *link; link = &(*link)->next)
        if (*link == each) {
            *link = each->next;
            break;
        }
    --*(each->slot < 0 ? &self->stats.waiting : &self->stats.running);
    each->is_over = true;
    pthread_cond_broadcast(&self->changed);
}

static int32_t count_running(const batcher *self, uint64_t share) {
    int32_t count = 0;
    for (int32_t i = 0; i < self->limits.sequences; i++)
        count += self->slots[i] && self->slots[i]->window.share == share;
    return count;
}

static task *admit(batcher *self) {
    if (!self->waiting || self->stats.running == self->limits.sequences)
        return NULL;
    task **best = &self->waiting;
    for (task **link = best; *link; link = &(*link)->next)
        if (count_running(self, (*link)->window.share) < count_running(self, (*best)->window.share))
            best = link;
    task *each = *best;
    *best = each->next;
    for (each->slot = 0; self->slots[each->slot];)
        each->slot++;
    self->stats.waiting--;
    self->stats.running++;
    self->stats.prompt_tokens += (uint64_t)self->options.network->positions;
    return self->slots[each->slot] = each;
}

static void add_to_step(batcher *self, task *each) {
    const whisper *network = self->options.network;
    const decoding *text = each->window.text;
    step *batch = &self->batch;
    int32_t index = batch->sequence_count, rows = text->until - text->fed;
    if (batch->token_count + rows > self->limits.tokens)
        return;
    batch->sequences[index] =
        (step_sequence){batch->token_count, rows, network->positions + text->fed,
                        self->pages + (size_t)each->slot * self->slot_pages};
    size_t hidden = (size_t)network->hidden;
    memcpy(self->positions + (size_t)batch->token_count * hidden,
           network->decoder_positions + (size_t)text->fed * hidden,
           (size_t)rows * hidden * sizeof(float));
    for (int32_t at = text->fed; at < text->until; at++) {
        self->rows[batch->token_count] = (step_row){.span_last = network->positions - 1};
        batch->tokens[batch->token_count++] = text->tokens[at];
    }
    batch->outputs[index] = (step_output){batch->token_count - 1};
    batch->sequence_count = batch->output_count = batch->logits_count = index + 1;
    self->members[index] = each;
    self->stats.prompt_tokens += text->fed < text->prompt_count ? (uint64_t)rows : 0;
    self->stats.generated_tokens += text->until == text->count && text->language >= 0;
}

/* A new window is encoded before the others go on, so that they then share their steps. */
static void lead(batcher *self) {
    task *fresh = admit(self);
    self->batch.token_count = self->batch.sequence_count = 0;
    for (int32_t i = 0; !fresh && i < self->limits.sequences; i++)
        if (self->slots[i] && !self->slots[i]->is_cancelled)
            add_to_step(self, self->slots[i]);
        else if (self->slots[i])
            end_task(self, self->slots[i]);
    task **members = fresh ? &fresh : self->members;
    int32_t count = fresh ? 1 : self->batch.sequence_count;
    if (!count)
        return;
    for (int32_t i = 0; i < count; i++)
        members[i]->is_in_step = true;
    pthread_mutex_unlock(&self->lock);
    ingle_error fault = {0};
    bool ok = fresh ? encode(self, fresh, &fault) : decode(self, &fault);
    poll_task(self->leader);
    pthread_mutex_lock(&self->lock);
    self->stats.steps++;
    if (!ok)
        self->fault = fault;
    for (int32_t i = 0; i < count; i++) {
        task *each = members[i];
        each->is_in_step = false;
        if (!ok)
            each->fault = fault;
        if (each->fault.status || each->is_cancelled || each->window.text->is_done)
            end_task(self, each);
    }
}

static void follow(batcher *self, task *own) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += POLL_NANOSECONDS;
    deadline.tv_sec += deadline.tv_nsec / 1000000000;
    deadline.tv_nsec %= 1000000000;
    pthread_cond_timedwait(&self->changed, &self->lock, &deadline);
    pthread_mutex_unlock(&self->lock);
    poll_task(own);
    pthread_mutex_lock(&self->lock);
}

bool batcher_run(batcher *self, batcher_window window, ingle_error *error) {
    task own = {window, -1};
    mapping_prepare_thread();
    pthread_mutex_lock(&self->lock);
    task **last = &self->waiting;
    while (*last)
        last = &(*last)->next;
    *last = &own;
    self->stats.waiting++;
    while (!own.is_over)
        if (!own.is_in_step && (own.is_cancelled || !error_pass(&self->fault, &own.fault))) {
            end_task(self, &own);
        } else if (!self->leader || self->leader == &own) {
            self->leader = &own;
            lead(self);
        } else {
            follow(self, &own);
        }
    if (self->leader == &own) {
        self->leader = NULL;
        pthread_cond_broadcast(&self->changed);
    }
    pthread_mutex_unlock(&self->lock);
    return error_pass(&own.fault, error) &&
           (!own.is_cancelled ||
            error_set(error, INGLE_ERROR_CANCELLED, "the transcription was cancelled"));
}
