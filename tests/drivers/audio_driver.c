/* Answers each line of standard input, a JSON object, with a line of JSON:
 *
 *   {"path": file}   decodes it from its descriptor and from memory, and writes the samples, at
 *                    16 kHz, to file.out. "raw" gives the rate of a file of floats
 *   ... "bands": n, "windows": [frame, ...]   writes the features of those windows instead
 *   ... "bands": n                            or those of the whole, with no padding
 *   ... "model": folder                       or its transcript, once each allocation has failed
 *
 * A failure gives {"error": message}. */
#include "audio/reader.h"
#include "audio/windows.h"
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

enum { MOST_SECONDS = 100 };

static bool write_windows(const ingle_audio *audio, const mel_bank *bank, int32_t bands,
                          const json_object *firsts, FILE *out, ingle_error *error) {
    audio_windows *windows = audio_windows_open(audio, bank, bands, NULL, NULL, error);
    for (size_t i = 0; windows && i < json_length(firsts); i++) {
        int32_t first = json_object_get_int(json_object_array_get_idx(firsts, i));
        const float *features = audio_windows_at(windows, first, NULL);
        assert(features);
        fwrite(features, sizeof *features, (size_t)bands * WINDOW_FRAMES, out);
    }
    audio_windows_close(windows);
    return windows != NULL;
}

static void check_memory(const ingle_audio *audio, const float *samples, size_t count) {
    file_map bytes;
    bool is_open = file_map_open(audio->path, &bytes, NULL);
    assert(is_open);
    size_t again = 0;
    float *same = audio_read_all(&(ingle_audio){bytes.data, bytes.size, audio->sample_rate},
                                 WHISPER_RATE, MOST_SECONDS, &again, NULL);
    assert(same && again == count && memcmp(same, samples, count * sizeof *same) == 0);
    free(same);
    file_map_close(&bytes);
}

static bool write_whole(const ingle_audio *audio, const mel_bank *bank, int32_t bands, FILE *out,
                        ingle_error *error) {
    size_t count;
    float *samples = audio_read_all(audio, WHISPER_RATE, MOST_SECONDS, &count, error);
    if (!samples)
        return false;
    check_memory(audio, samples, count);
    size_t values = count / WHISPER_HOP * (size_t)bands;
    float *features = mem_array(values, sizeof *features);
    bool ok = !bank || mel_whisper_features(bank, samples, count, features, error);
    fwrite(bank ? features : samples, sizeof(float), bank ? values : count, out);
    free(features);
    free(samples);
    return ok;
}

static bool write_transcript(const ingle_audio *audio, const char *folder, FILE *out,
                             ingle_error *error) {
    ingle_model *model = ingle_model_load(folder, &(ingle_model_options){"cpu", 1}, error);
    ingle_transcribe_options options = {.prompt = "Hi", .timestamps = true};
    char *text = NULL;
    for (long count = 0; model && !text; count++) {
        mem_fail_after(count);
        ingle_transcript *made = ingle_transcribe(model, audio, &options, error);
        text = made ? ingle_transcript_format(made, "verbose_json", NULL, error) : NULL;
        bool has_failed = mem_fail_after(-1);
        assert(text ? count && !has_failed : has_failed && error->status == INGLE_ERROR_MEMORY);
        ingle_transcript_free(made);
    }
    fputs(text ? text : "", out);
    ingle_free(text);
    ingle_model_free(model);
    return model != NULL;
}

int main(void) {
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        json_object *request = json_tokener_parse(line), *reply = json_object_new_object();
        ingle_audio audio = {.sample_rate = json_object_get_int(json_get(request, "raw")),
                             .path = json_get_string(request, "path")};
        int32_t bands = json_object_get_int(json_get(request, "bands"));
        json_object *firsts = json_get(request, "windows");
        mel_bank *bank = bands ? mel_new(mel_whisper_settings(bands), NULL) : NULL;
        char *name = string_format("%s.out", audio.path);
        FILE *out = fopen(name, "wb");
        assert(out);
        ingle_error error = {0};
        const char *model = json_get_string(request, "model");
        if (!(model    ? write_transcript(&audio, model, out, &error)
              : firsts ? write_windows(&audio, bank, bands, firsts, out, &error)
                       : write_whole(&audio, bank, bands, out, &error)))
            json_put_string(reply, "error", error.message);
        puts(json_object_to_json_string(reply));
        fclose(out);
        free(name);
        free(bank);
        json_object_put(reply);
        json_object_put(request);
    }
    return 0;
}
