/* Running an audio encoder: chunk by chunk through the convolutions, and then through the body. */
#include "models/vision/tower.h"

#include "base/memory.h"

enum { PAGE_TOKENS = 64, STEP_FLOATS = 1 << 22, MOST_STEP_ROWS = 4096 /* of a convolution */ };

/* ---- Sizes ----------------------------------------------------------------------------------- */

static int32_t rows_of(const audio_tower *self, int32_t frames) {
    int32_t whole = frames / self->chunk_frames, rest = frames % self->chunk_frames;
    return whole * audio_halve(self->chunk_frames, self->convolutions) +
           audio_halve(rest, self->convolutions);
}

int32_t audio_count_rows(const audio_tower *self, size_t sample_count) {
    return rows_of(self, audio_count_frames(self, sample_count));
}

static size_t input_width(const program *code) {
    return (size_t)code->ops->output.width;
}

static size_t output_width(const program *code) {
    return (size_t)code->ops[code->op_count - 1].input.width;
}

step_limits audio_limits(const audio_tower *self, int32_t stage) {
    const program *code = &self->stages[stage];
    size_t widest = MAX(input_width(code), output_width(code));
    int32_t rows = stage == self->convolutions
                       ? rows_of(self, self->chunk_frames * self->step_chunks)
                       : (int32_t)MIN(DIV_UP(STEP_FLOATS, widest), MOST_STEP_ROWS);
    return (step_limits){rows,
                         1,
                         .context = rows,
                         .page_size = PAGE_TOKENS,
                         .pages = DIV_UP(rows, PAGE_TOKENS),
                         .outputs = 1};
}

/* ---- Constants ------------------------------------------------------------------------------- */

/* `room` has the sinusoids of each distance, a row of the matrix, and its scratch space. */
static void write_keys(const relative_keys *keys, float *room) {
    size_t width = (size_t)keys->matrix->columns;
    float *row = room + (size_t)keys->rows * width;
    int32_t first = MAX(-keys->origin, 0);
    for (int32_t back = first; back < keys->rows; back++)
        audio_write_sinusoids(keys->origin + back, (int32_t)width, room + (size_t)back * width);
    for (int32_t output = 0; output < keys->matrix->rows; output++) {
        weight_read_floats(keys->matrix, output, row + ROUND_UP(width, 4), row);
        for (int32_t back = first; back < keys->rows; back++) {
            double sum = 0;
            for (size_t i = 0; i < width; i++)
                sum += (double)row[i] * room[(size_t)back * width + i];
            keys->terms[(size_t)back * width + (size_t)output] = (float)sum * keys->scale;
        }
    }
}

bool audio_prepare(audio_tower *self, ingle_error *error) {
    for (int32_t i = 0; !self->has_keys && i < self->key_count; i++) {
        const relative_keys *keys = &self->keys[i];
        size_t floats = (size_t)(keys->rows + 1) * ROUND_UP((size_t)keys->matrix->columns, 4);
        float *room = mem_array(1, floats * sizeof *room + weight_scratch_bytes(keys->matrix));
        if (!room)
            return error_memory(error);
        write_keys(keys, room);
        free(room);
    }
    return self->has_keys = true;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

typedef struct encoding {
    const audio_tower *self;
    stage_runners where;
    stage_runner running;
    bool is_abandoned;
    int32_t chunk_frames; /* with any padding */

    arena memory;
    int32_t *tokens, *pages;
    float *maps[2]; /* [time][band][channel], before a convolution and after it */
    float *windows;
    float *input, *positions, *output; /* of the body */
} encoding;

static bool goes_on(void *user) {
    encoding *job = user;
    job->is_abandoned |=
        job->running.pause && !job->is_abandoned && !job->running.pause(job->running.user);
    return !job->is_abandoned;
}

static bool run(encoding *job, int32_t stage, int32_t rows, float *input, float *output,
                ingle_error *error) {
    job->running = job->where.get(job->where.user, stage);
    const step_port ports[] = {
        {PORT_FRAMES, input}, {PORT_POSITIONS, job->positions}, {PORT_FEATURES, output}};
    step batch = {rows,
                  job->tokens,
                  1,
                  &(step_sequence){0, rows, 0, job->pages, job->pages},
                  .ports = ports,
                  .port_count = COUNT_OF(ports),
                  .pause = job->running.pause ? goes_on : NULL,
                  .user = job};
    if (goes_on(job) && !step_run(job->running.runner, &batch, error))
        return false;
    return !job->is_abandoned || error_set(error, INGLE_ERROR_CANCELLED, "the audio was abandoned");
}

/* The window of one place of a convolution's result, with zeros past the map's edges. */
static void unfold(const encoding *job, int32_t stage, const float *map, int32_t place,
                   float *window) {
    const audio_tower *self = job->self;
    int32_t times = audio_halve(job->chunk_frames, stage), bands = audio_halve(self->bands, stage);
    int32_t across = audio_halve(bands, 1);
    size_t channels = (size_t)self->channels[stage];
    for (int32_t y = -1; y <= 1; y++)
        for (int32_t x = -1; x <= 1; x++, window += channels) {
            int32_t time = place / across * 2 + (self->bands_come_first ? x : y);
            int32_t band = place % across * 2 + (self->bands_come_first ? y : x);
            if (time >= 0 && time < times && band >= 0 && band < bands)
                memcpy(window, map + (size_t)(time * bands + band) * channels,
                       channels * sizeof *map);
            else
                memset(window, 0, channels * sizeof *map);
        }
}

static int32_t count_places(const encoding *job, int32_t convolutions) {
    return audio_halve(job->chunk_frames, convolutions) *
           audio_halve(job->self->bands, convolutions);
}

static bool convolve(encoding *job, int32_t stage, ingle_error *error) {
    const program *code = &job->self->stages[stage];
    int32_t all = count_places(job, stage + 1), most = audio_limits(job->self, stage).tokens;
    for (int32_t first = 0; first < all; first += most) {
        int32_t rows = MIN(most, all - first);
        for (int32_t i = 0; i < rows; i++)
            unfold(job, stage, job->maps[stage % 2], first + i,
                   job->windows + (size_t)i * input_width(code));
        if (!run(job, stage, rows, job->windows,
                 job->maps[(stage + 1) % 2] + (size_t)first * output_width(code), error))
            return false;
    }
    return true;
}

/* From so many frames to the body's input, from `row` on. */
static bool shorten(encoding *job, const float *frames, int32_t count, int32_t row,
                    ingle_error *error) {
    const audio_tower *self = job->self;
    size_t given = (size_t)count * (size_t)self->bands;
    memcpy(job->maps[0], frames, given * sizeof *frames);
    memset(job->maps[0] + given, 0, ((size_t)count_places(job, 0) - given) * sizeof *frames);
    for (int32_t stage = 0; stage < self->convolutions; stage++)
        if (!convolve(job, stage, error))
            return false;
    size_t width = input_width(&self->stages[self->convolutions]);
    size_t channels = self->bands_come_first ? (size_t)self->channels[self->convolutions] : 1;
    const float *from = job->maps[self->convolutions % 2];
    float *to = job->input + (size_t)row * width;
    for (int32_t left = audio_halve(count, self->convolutions); left > 0; left--, to += width)
        for (size_t band = 0; band < width / channels; band++)
            for (size_t channel = 0; channel < channels; channel++)
                to[channel * (width / channels) + band] = *from++;
    return true;
}

static float *take_floats(encoding *job, size_t count) {
    return arena_array(&job->memory, count, sizeof(float));
}

static bool take_memory(encoding *job) {
    const audio_tower *self = job->self;
    const program *body = &self->stages[self->convolutions];
    size_t rows = (size_t)audio_limits(self, self->convolutions).tokens, most_rows = rows;
    size_t maps[2] = {(size_t)count_places(job, 0), 1}, windows = 1;
    for (int32_t i = 0; i < self->convolutions; i++) {
        size_t places = (size_t)count_places(job, i + 1);
        size_t step_rows = MIN((size_t)audio_limits(self, i).tokens, places);
        maps[(i + 1) % 2] = MAX(maps[(i + 1) % 2], places * (size_t)self->channels[i + 1]);
        windows = MAX(windows, step_rows * input_width(&self->stages[i]));
        most_rows = MAX(most_rows, step_rows);
    }
    size_t pages = DIV_UP(MAX(rows, MOST_STEP_ROWS), PAGE_TOKENS);
    size_t width = self->has_positions ? (size_t)body->ops[1].output.width : 1;
    if (!(job->tokens = arena_array(&job->memory, most_rows, sizeof *job->tokens)) ||
        !(job->pages = arena_array(&job->memory, pages, sizeof *job->pages)) ||
        !(job->maps[0] = take_floats(job, maps[0])) ||
        !(job->maps[1] = take_floats(job, maps[1])) ||
        !(job->windows = take_floats(job, windows)) ||
        !(job->input = take_floats(job, rows * input_width(body))) ||
        !(job->positions = take_floats(job, rows * width)) ||
        !(job->output = take_floats(job, rows * output_width(body))))
        return false;
    for (size_t i = 0; i < pages; i++)
        job->pages[i] = (int32_t)i;
    for (size_t i = 0; self->has_positions && i < rows; i++)
        audio_write_sinusoids((int32_t)i % rows_of(self, self->chunk_frames), (int32_t)width,
                              job->positions + i * width);
    return true;
}

static bool run_step(encoding *job, const float *frames, int32_t count, float *features,
                     size_t feature_width, ingle_error *error) {
    const audio_tower *self = job->self;
    for (int32_t first = 0; first < count; first += self->chunk_frames)
        if (!shorten(job, frames + (size_t)first * (size_t)self->bands,
                     MIN(self->chunk_frames, count - first), rows_of(self, first), error))
            return false;
    size_t rows = (size_t)rows_of(self, count);
    size_t width = output_width(&self->stages[self->convolutions]);
    if (!run(job, self->convolutions, (int32_t)rows, job->input, job->output, error))
        return false;
    for (size_t row = 0; row < rows; row++)
        memcpy(features + row * feature_width, job->output + row * width, width * sizeof(float));
    return true;
}

bool audio_encode(const audio_tower *self, const media_item *clip, stage_runners where,
                  float *features, int32_t feature_width, ingle_error *error) {
    int32_t all = audio_count_frames(self, clip->sample_count);
    int32_t most = self->chunk_frames * self->step_chunks;
    encoding job = {self, where, .chunk_frames = MIN(self->chunk_frames, all)};
    float *frames = audio_make_frames(self, clip, error);
    bool ok = frames && (take_memory(&job) || error_memory(error));
    for (int32_t first = 0; ok && first < all; first += most)
        ok = run_step(&job, frames + (size_t)first * (size_t)self->bands, MIN(most, all - first),
                      features + (size_t)rows_of(self, first) * (size_t)feature_width,
                      (size_t)feature_width, error);
    free(frames);
    arena_free(&job.memory);
    return ok;
}
