/* A recording, window by window. */
#include "api/model.h"
#include "api/transcriber.h"
#include "audio/windows.h"
#include "base/memory.h"
#include "base/system.h"
#include "base/utf8.h"
#include "speech/transcript.h"

#include <string.h>
#include <strings.h>

#define BLANKS " \t\r\n"

enum { PROMPT_TAIL_BYTES = 65536, MAX_TEMPERATURE = 2 };

static bool choose_language(const speech_rules *rules, const ingle_transcribe_options *options,
                            int32_t *chosen, ingle_error *error) {
    const char *name = options->language;
    bool is_given = name && *name && strcasecmp(name, "auto") != 0;
    *chosen = is_given ? language_find(name) : rules->language;
    if (is_given && *chosen == LANGUAGE_UNKNOWN)
        return error_refuse(error, "language",
                            "Whisper knows no such language; give an ISO 639-1 code such as de, or "
                            "an English name such as German");
    if (!rules->is_multilingual)
        return (*chosen == LANGUAGE_ENGLISH && !options->translate) ||
               error_set(error, INGLE_ERROR_ARGUMENT,
                         "this Whisper knows only English; use one without \".en\" in its name");
    return *chosen == LANGUAGE_UNKNOWN || rules->language_tokens[*chosen] >= 0 ||
           error_refuse(error, "language", "this Whisper does not know %s",
                        languages[*chosen].name);
}

/* Only its last tokens count, so only its end is read. */
static bool read_prompt(const ingle_model *model, const char *prompt, token_list *tokens,
                        ingle_error *error) {
    size_t size = prompt ? strlen(prompt) : 0;
    if (size && utf8_valid_size(prompt, size) < size)
        return error_refuse(error, "prompt", "it is not valid UTF-8");
    while (size && strchr(BLANKS, prompt[size - 1]))
        size--;
    if (!size)
        return true;
    size_t start =
        size > PROMPT_TAIL_BYTES ? size - PROMPT_TAIL_BYTES : utf8_bom_size(prompt, size);
    while (start < size && (strchr(BLANKS, prompt[start]) || (prompt[start] & 0xC0) == 0x80))
        start++;
    size -= start;
    char *text = string_format(" %.*s", (int)size, prompt + start);
    uint8_t *origins = mem_array(size + 1, 1);
    bool ok = text && origins
                  ? tokenizer_encode(model->rules.vocabulary, text, size + 1,
                                     memset(origins, TEXT_USER, size + 1), false, tokens, error)
                  : error_memory(error);
    size_t kept = 0; /* tokenizers do not mark timestamps as special */
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] < model->speech->rules.end)
            tokens->ids[kept++] = tokens->ids[i];
    tokens->count = kept;
    free(text);
    free(origins);
    return ok;
}

static bool hear_windows(const ingle_model *model, audio_windows *windows,
                         const ingle_transcribe_options *options, decoding *text, transcript *made,
                         ingle_error *error) {
    int32_t frames = audio_windows_frames(windows);
    double seconds = (double)audio_windows_samples(windows) / WHISPER_RATE;
    made->shown = (ingle_transcript){"", .is_translation = options->translate,
                                     .temperature = options->temperature, .seconds = seconds};
    text->has_timestamps = options->timestamps || frames > WINDOW_FRAMES;
    for (int32_t first = 0, advance = 0; first < frames; first += advance) {
        const float *features = audio_windows_at(windows, first, error);
        heard_window heard = {first, MIN(frames - first, WINDOW_FRAMES)};
        batcher_window window = {features, text, options->share, options->cancels, options->user};
        decoding_begin(text);
        if (!features || !batcher_run(model->speech->windows, window, error) ||
            !transcript_add_window(made, text, model->rules.vocabulary, heard, &advance, error))
            return false;
        made->shown.prompt_tokens += model->network->speech->positions + text->prompt_count;
        ingle_transcript so_far = made->shown;
        so_far.seconds = MIN((double)(first + advance) * WHISPER_HOP / WHISPER_RATE, seconds);
        if (options->on_progress && !options->on_progress(options->user, &so_far, seconds))
            return error_set(error, INGLE_ERROR_CANCELLED, "the transcription was cancelled");
    }
    return true;
}

static bool transcribe(const ingle_model *model, const ingle_audio *audio,
                       const ingle_transcribe_options *options, transcript *made,
                       ingle_error *error) {
    const transcriber *speech = model->speech;
    decoding text = {&speech->rules, .translates = options->translate,
                     .temperature = options->temperature,
                     .random = options->has_seed ? options->seed : system_random(),
                     .tokens = mem_array((size_t)speech->rules.context, sizeof *text.tokens)};
    token_list prompt = {0};
    audio_windows *windows = NULL;
    bool ok = (text.tokens || error_memory(error)) &&
              choose_language(&speech->rules, options, &text.language, error) &&
              read_prompt(model, options->prompt, &prompt, error) &&
              (windows = audio_windows_open(audio, speech->bank, model->network->speech->bands,
                                            options->cancels, options->user, error));
    text.earlier_count = (int32_t)MIN(prompt.count, (size_t)decoding_most_earlier(&speech->rules));
    text.earlier = prompt.count ? prompt.ids + prompt.count - text.earlier_count : NULL;
    ok = ok && hear_windows(model, windows, options, &text, made, error);
    audio_windows_close(windows);
    free(prompt.ids);
    free(text.tokens);
    return ok;
}

static bool check_call(const ingle_model *model, const ingle_audio *audio,
                       const ingle_transcribe_options *options, ingle_error *error) {
    return ingle_purpose_check(model->info.purpose, INGLE_PURPOSE_TRANSCRIBE, NULL, error) &&
           (model->speech || error_set(error, INGLE_ERROR_ARGUMENT,
                                       "the model was loaded with text_only, so it cannot run")) &&
           (audio || error_set(error, INGLE_ERROR_ARGUMENT, "there is no recording")) &&
           ((options->temperature >= 0 && options->temperature <= MAX_TEMPERATURE) ||
            error_refuse(error, "temperature", "it must be from 0 to %d", MAX_TEMPERATURE));
}

ingle_transcript *ingle_transcribe(ingle_model *model, const ingle_audio *audio,
                                   const ingle_transcribe_options *options, ingle_error *error) {
    const ingle_transcribe_options given = options ? *options : (ingle_transcribe_options){0};
    transcript *made = NULL;
    if (check_call(model, audio, &given, error) &&
        ((made = mem_array(1, sizeof *made)) || error_memory(error)) &&
        transcribe(model, audio, &given, made, error))
        return &made->shown;
    ingle_transcript_free(made ? &made->shown : NULL);
    return NULL;
}
