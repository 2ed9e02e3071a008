/* A fake image encoder for the rig, and clients whose prompts have images. An image has a row of
 * features for each pixel, which holds the pixel's colour. */
#pragma once

#include "image/image.h"
#include "rig.h"

enum {
    PLACEHOLDER = FAKE_VOCABULARY - 1,
    MOST_IMAGE_ROWS = 100,
    MOST_PICTURES = 3,
    BAD_COLOUR = 255
};

typedef enum seer_kind { SEER_PLAIN, SEER_GRID, SEER_TWO_WAY, SEER_KINDS } seer_kind;

static struct {
    seer_kind kind;
    size_t feature_bytes;
    _Atomic int32_t begun, abandoned;
    _Atomic bool is_held;        /* an encoding goes on until this is cleared */
    _Atomic uint8_t colours[16]; /* of the first images, in the order that they were encoded */
} seer;

static inline float feature_of(const uint8_t *pixel) {
    return (float)(pixel[0] << 16 | pixel[1] << 8 | pixel[2]);
}

static inline void seer_submit(__attribute__((unused)) void *self, step *batch) {
    while (step_goes_on(batch) && seer.is_held)
        nap(1);
}

static inline bool seer_wait(__attribute__((unused)) void *self, step *batch, ingle_error *error) {
    seer.abandoned += !step_goes_on(batch);
    return step_goes_on(batch) || error_set(error, INGLE_ERROR_CANCELLED, "abandoned");
}

static inline bool seer_encode(__attribute__((unused)) void *self, encoder *thread,
                               const media_item *picture, int32_t rows, float *features,
                               ingle_error *error) {
    stage_runner where =
        encoder_runner(thread, (step_runner){seer_submit, seer_wait}, (step_limits){0});
    bitmap pixels = {0};
    int32_t number = seer.begun++;
    bool ok = step_run(where.runner, &(step){.pause = where.pause, .user = where.user}, error) &&
              image_decode(picture, &pixels, error) &&
              (pixels.pixels[0] != BAD_COLOUR || error_set(error, INGLE_ERROR_DEVICE, "dazzled"));
    for (size_t row = 0; ok && row < (size_t)rows; row++)
        features[row] = feature_of(pixels.pixels + 3 * row);
    if (ok && number < (int32_t)COUNT_OF(seer.colours))
        seer.colours[number] = pixels.pixels[0];
    free(pixels.pixels);
    return ok;
}

static inline bool seer_lay_out(__attribute__((unused)) void *self, const media_item *picture,
                                media_layout *layout, __attribute__((unused)) ingle_error *error) {
    *layout = (media_layout){picture->width * picture->height,
                             seer.kind == SEER_GRID ? picture->width : 0};
    return true;
}

static inline void seer_amend(engine_options *options) {
    static media_traits traits[MEDIUM_COUNT];
    traits[MEDIUM_IMAGE] =
        (media_traits){"", PLACEHOLDER, 1, MOST_IMAGE_ROWS, seer.kind == SEER_TWO_WAY};
    options->images = (encoder_options){seer_encode, seer_lay_out,  NULL,
                                        traits,      !rig_overlaps, seer.feature_bytes};
}

/* Returns limits like these that suit the kind. */
static inline step_limits seer_start(seer_kind kind, size_t feature_bytes, step_limits limits) {
    seer.kind = kind;
    seer.feature_bytes = feature_bytes;
    seer.begun = seer.abandoned = 0;
    seer.is_held = false;
    rig_amend = seer_amend;
    limits.span_tokens = kind == SEER_TWO_WAY ? MOST_IMAGE_ROWS : 0;
    limits.tokens += limits.span_tokens;
    if (limits.sliding_window)
        limits.swa_pages = MAX(limits.swa_pages, pools_swa_span(&limits));
    return limits;
}

/* A request, with what the fake model should have summed after each of its tokens. */
typedef struct viewer {
    ingle_request *request;
    int32_t tokens[CONTEXT];
    uint64_t states[CONTEXT], hash;
    int32_t count, rotary, scored, order;
    media_span spans[2 * MOST_PICTURES];
    struct ingle_prompt_images images;
    bool is_wrong;
    ingle_event last;
} viewer;

static inline void viewer_add_row(viewer *who, int32_t token, step_row row) {
    who->hash = hash_add(who->hash, fake_input(token, who->count, row));
    who->states[who->count] = (who->count ? who->states[who->count - 1] : 0) + who->hash;
    who->tokens[who->count++] = token;
}

static inline void viewer_add_token(viewer *who, int32_t token) {
    int32_t at = who->rotary++;
    viewer_add_row(who, token, (step_row){NULL, {at, at, at}, who->count, who->count});
}

static inline void viewer_add_text(viewer *who, int32_t count, int32_t family) {
    for (int32_t i = 0; i < count; i++)
        viewer_add_token(
            who, (int32_t)(hash_add(hash_mix((uint64_t)family), (uint64_t)i) % PLACEHOLDER));
}

/* A plain model's image comes in two spans, like tiles. */
static inline void viewer_add_image(viewer *who, int32_t width, int32_t height, uint8_t colour) {
    int32_t rows = width * height, corner = who->rotary;
    uint8_t pixels[MOST_IMAGE_ROWS][3];
    for (int32_t i = 0; i < rows; i++)
        memcpy(pixels[i], (uint8_t[]){colour, (uint8_t)i, 7}, 3);
    media_item *picture = image_open(&(ingle_image){pixels, 3 * (size_t)rows, width, height}, NULL);
    int32_t cut = seer.kind == SEER_PLAIN && rows > 1 ? rows / 2 : rows;
    media_span *span = NULL;
    for (int32_t i = 0; i < rows; i++) {
        if (i == cut)
            viewer_add_token(who, 0);
        if (i == 0 || i == cut) {
            span = &who->spans[who->images.count++];
            *span = (media_span){who->count, i ? rows - cut : cut, media_keep(picture), i};
        }
        int32_t at = who->rotary++;
        step_row row = {&(float){feature_of(pixels[i])}, {at, at, at}, who->count, who->count};
        if (seer.kind == SEER_GRID)
            memcpy(row.rotary, (int32_t[]){corner, corner + i / width, corner + i % width},
                   sizeof row.rotary);
        if (seer.kind == SEER_TWO_WAY) {
            row.span_first = span->first;
            row.span_last = span->first + rows - 1;
        }
        viewer_add_row(who, PLACEHOLDER, row);
    }
    if (seer.kind == SEER_GRID)
        who->rotary = corner + MAX(width, height);
    media_release(picture);
}

static inline viewer *viewer_clear(viewer *who) {
    who->hash = who->images.count = 0;
    who->count = who->rotary = who->scored = who->order = 0;
    who->is_wrong = false;
    who->images.spans = who->spans;
    return who;
}

/* The request must have kept what it needs of these. */
static inline void viewer_drop_images(viewer *who) {
    while (who->images.count > 0)
        media_release(who->spans[--who->images.count].item);
}

static inline bool viewer_submit(rig *self, viewer *who, ingle_request_options options,
                                 ingle_error *error) {
    options.sampling.top_k = who->order;
    options.logprobs = true;
    ingle_prompt prompt = {who->tokens, (size_t)who->count, .images = &who->images};
    who->request = request_submit(self->core, &self->rules, &prompt, &options, 0, error);
    viewer_drop_images(who);
    return who->request;
}

/* Takes an event and checks it. Returns false at a finish or a full context window. */
static inline bool viewer_read(viewer *who) {
    ingle_event *event = &who->last;
    assert_true(ingle_request_next(who->request, -1, event));
    if (event->kind == INGLE_EVENT_TOKEN) {
        uint64_t state = who->states[who->count - 1];
        who->is_wrong |=
            event->token != next_token(state, who->tokens[who->count - 1], who->order) ||
            event->logprob != (float)fake_token(state);
        viewer_add_token(who, event->token);
    } else if (event->kind == INGLE_EVENT_PROMPT_TOKEN) {
        who->is_wrong |= event->logprob != (float)fake_token(who->states[who->scored++]);
    }
    return event->kind != INGLE_EVENT_FINISH && event->kind != INGLE_EVENT_WINDOW_FULL;
}

/* Reads a whole answer, and returns how many tokens of its prompt were cached. */
static inline int32_t viewer_finish(viewer *who) {
    while (viewer_read(who)) {
    }
    assert_false(who->is_wrong);
    assert_int_equal(who->last.finish, INGLE_FINISH_LENGTH);
    ingle_request_free(who->request);
    return who->last.usage.cached_tokens;
}
