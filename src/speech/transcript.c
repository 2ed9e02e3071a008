#include "speech/transcript.h"

#include "audio/mel.h"
#include "base/memory.h"
#include "models/whisper.h"

#include <string.h>

#define FRAMES_A_SECOND ((double)WHISPER_RATE / WHISPER_HOP)

typedef struct cutting {
    transcript *self;
    const decoding *text;
    const tokenizer *vocabulary;
    heard_window window;
    const int32_t *tokens;
    int32_t count;
} cutting;

/* From the window's start. Negative if the token is no timestamp. */
static int32_t frame_at(const cutting *work, int32_t index) {
    return (work->tokens[index] - speech_first_timestamp(work->text->rules)) * WHISPER_STRIDE;
}

static const char *add_words(const cutting *work, int32_t first, int32_t end) {
    buffer *text = &work->self->text;
    size_t start = text->size, size = start;
    tokenizer_stream stream = tokenizer_stream_start(work->vocabulary, true, false);
    for (int32_t i = first; i < end; i++)
        if (work->tokens[i] < work->text->rules->end)
            tokenizer_stream_add(&stream, work->tokens[i], text);
    tokenizer_stream_finish(&stream, text);
    if (text->failed)
        return NULL;
    for (size_t i = start; i < text->size; i++) /* a NUL would hide all that follows */
        if (text->data[i])
            text->data[size++] = text->data[i];
    buffer_truncate(text, size);
    return arena_string(&work->self->memory, buffer_string(text) + start, size - start);
}

static bool add_segment(const cutting *work, int32_t first, int32_t end, int32_t start_frame,
                        int32_t end_frame) {
    transcript *self = work->self;
    size_t count = (size_t)(end - first);
    const char *words = add_words(work, first, end);
    int32_t *tokens = arena_array(&self->memory, MAX(count, 1), sizeof *tokens);
    if (!words || !tokens ||
        !MEM_GROW(self->segments, self->capacity, self->shown.segment_count + 1))
        return false;
    start_frame = MAX(start_frame, 0);
    self->segments[self->shown.segment_count++] =
        (ingle_segment){(work->window.first + start_frame) / FRAMES_A_SECOND,
                        (work->window.first + MAX(end_frame, start_frame)) / FRAMES_A_SECOND,
                        words,
                        memcpy(tokens, work->tokens + first, count * sizeof *tokens),
                        count,
                        work->window.first / FRAMES_A_SECOND,
                        (float)(work->text->logprob_sum / (work->count + 1)),
                        work->text->no_speech_probability};
    return true;
}

static bool add_whole_window(const cutting *work) {
    int32_t last = work->count - 1;
    while (last >= 0 && frame_at(work, last) < 0)
        last--;
    int32_t heard =
        (int32_t)(work->self->shown.seconds * FRAMES_A_SECOND + 0.5) - work->window.first;
    int32_t whole = MIN(work->window.frames / WHISPER_STRIDE * WHISPER_STRIDE, heard);
    return add_segment(work, 0, work->count, 0,
                       last >= 0 && frame_at(work, last) ? frame_at(work, last) : whole);
}

/* Two timestamps in a row end one segment and begin the next. */
static bool cut(const cutting *work, int32_t *advance) {
    int32_t count = work->count, last_pair = count - 1, first = 0;
    while (last_pair > 0 && (frame_at(work, last_pair) < 0 || frame_at(work, last_pair - 1) < 0))
        last_pair--;
    *advance = work->window.frames;
    if (last_pair <= 0)
        return add_whole_window(work);
    bool is_closed = frame_at(work, count - 1) >= 0 && frame_at(work, count - 2) < 0;
    for (int32_t i = 1; i <= last_pair; i++) {
        if (frame_at(work, i) < 0 || frame_at(work, i - 1) < 0)
            continue;
        if (!add_segment(work, first, i + (i == last_pair && !is_closed), frame_at(work, first),
                         frame_at(work, i - 1)))
            return false;
        first = i;
    }
    if (is_closed)
        return add_segment(work, first, count, frame_at(work, first), frame_at(work, count - 1));
    if (frame_at(work, last_pair - 1) > 0)
        *advance = MIN(frame_at(work, last_pair - 1), *advance);
    return true;
}

bool transcript_add_window(transcript *self, const decoding *text, const tokenizer *vocabulary,
                           heard_window window, int32_t *advance, ingle_error *error) {
    cutting work = {self,
                    text,
                    vocabulary,
                    window,
                    text->tokens + text->prompt_count,
                    text->count - text->prompt_count};
    if (!cut(&work, advance))
        return error_memory(error);
    ingle_transcript *shown = &self->shown;
    shown->text = buffer_string(&self->text);
    shown->text += strspn(shown->text, " ");
    shown->segments = self->segments;
    shown->language = languages[text->language].code;
    shown->language_name = languages[text->language].name;
    shown->generated_tokens += work.count;
    return true;
}

void ingle_transcript_free(ingle_transcript *shown) {
    transcript *self = (transcript *)shown;
    if (!self)
        return;
    buffer_free(&self->text);
    free(self->segments);
    arena_free(&self->memory);
    free(self);
}
