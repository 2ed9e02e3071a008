#include "base/file.h"
#include "base/memory.h"
#include "base/system.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/model_flags.h"
#include "cli/model_names.h"
#include "cli/progress.h"
#include "cli/replacement.h"

#include <fcntl.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_WHISPER "openai/whisper-small"

typedef struct settings {
    const char *format, *output;
    double temperature;
    optional_number seed;
    ingle_transcribe_options options;
    double started_at;
} settings;

static const flag whisper_flags[] = {
    {"model", "MODEL", flag_name, offsetof(model_settings, name),
     "A Whisper: a folder, a name that `ingle list` shows, or a Hugging Face id "
     "(default: " DEFAULT_WHISPER ")",
     .letter = 'm'},
    {0},
};

static const flag transcribe_flags[] = {
    {"language", "CODE", flag_name, offsetof(settings, options.language),
     "What is spoken, such as de or German (default: detected from the first 30 seconds)",
     .letter = 'l'},
    {"translate", NULL, flag_switch, offsetof(settings, options.translate), "Into English"},
    {"prompt", "TEXT", flag_text, offsetof(settings, options.prompt),
     "Text to go on from, which sets the style and the spelling of names"},
    {"format", "NAME", flag_name, offsetof(settings, format),
     "text, json, verbose_json, srt or vtt (default: the output's extension, or text)",
     .letter = 'f'},
    {"output", "FILE", flag_name, offsetof(settings, output), "In place of standard output",
     .letter = 'o'},
    {"temperature", "X", flag_number, offsetof(settings, temperature),
     "0, the default, takes the likeliest token", 0, 2},
    {"seed", "N", flag_optional_integer, offsetof(settings, seed), "Makes sampling repeatable", 0,
     1e15},
    {0},
};

static const char *find_format(const char *name) {
    static const char *const formats[] = {"text", "json", "verbose_json", "srt", "vtt"};
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strcasecmp(name, formats[i]) == 0)
            return formats[i];
    return strcasecmp(name, "txt") == 0 ? formats[0] : NULL;
}

static const char *choose_format(const settings *given) {
    if (given->format)
        return find_format(given->format);
    const char *dot = given->output ? strrchr(given->output, '.') : NULL;
    return dot && find_format(dot + 1) ? find_format(dot + 1) : "text";
}

/* ---- The recording --------------------------------------------------------------------------- */

typedef struct recording {
    ingle_audio audio;
    FILE *spool; /* or NULL */
    char spool_path[32];
} recording;

/* A recording is read twice, so what comes through a pipe is kept in a file that has no name. */
static bool spool(recording *self, int source, const char *name, ingle_error *error) {
    if (source < 0)
        return error_errno(error, "open", name);
    if (isatty(source))
        return error_set(error, INGLE_ERROR_ARGUMENT, "%s is a terminal, and not a recording",
                         name);
    if (!(self->spool = tmpfile()))
        return error_errno(error, "make", "a temporary file");
    char block[65536];
    ssize_t size;
    while ((size = read(source, block, sizeof block)) > 0)
        if (fwrite(block, 1, (size_t)size, self->spool) < (size_t)size)
            break;
    if (size < 0)
        return error_errno(error, "read", name);
    snprintf(self->spool_path, sizeof self->spool_path, "/dev/fd/%d", fileno(self->spool));
    self->audio.path = self->spool_path;
    return (!size && fflush(self->spool) == 0) || error_errno(error, "write", "a temporary file");
}

static bool open_recording(recording *self, const char *path, const char *output,
                           ingle_error *error) {
    struct stat status, target;
    self->audio.path = path;
    if (strcmp(path, "-") == 0)
        return spool(self, STDIN_FILENO, "standard input", error);
    if (stat(path, &status) != 0)
        return error_errno(error, "open", path);
    if (output && stat(output, &target) == 0 && target.st_dev == status.st_dev &&
        target.st_ino == status.st_ino)
        return error_set(error, INGLE_ERROR_ARGUMENT, "--output would overwrite the recording");
    int file = S_ISFIFO(status.st_mode) ? open(path, O_RDONLY | O_CLOEXEC)
                                        : file_open_regular(path, error);
    bool ok = S_ISFIFO(status.st_mode) ? spool(self, file, path, error) : file >= 0;
    if (file >= 0)
        close(file);
    return ok;
}

/* ---- Transcribing ---------------------------------------------------------------------------- */

static bool show_progress(void *user, const ingle_transcript *so_far, double total_seconds) {
    const settings *given = user;
    progress_show_hearing(so_far->seconds, total_seconds, system_seconds() - given->started_at);
    return true;
}

static bool is_interrupted(void *user) {
    (void)user;
    return console_take_interrupt();
}

/* A device or a pipe is written to as it is. A new file gets the usual mode. */
static bool open_output(const char *path, replacement *output, ingle_error *error) {
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (exists && !S_ISREG(status.st_mode))
        return (output->file = fopen(path, "w")) || error_errno(error, "write", path);
    mode_t mask = umask(0);
    umask(mask);
    return replacement_open(output, path, error) &&
           (exists || fchmod(fileno(output->file), 0666 & ~mask) == 0 ||
            error_errno(error, "write", path));
}

static bool write_out(const ingle_transcript *transcript, const char *format, replacement *output,
                      ingle_error *error) {
    size_t size;
    char *text = ingle_transcript_format(transcript, format, &size, error);
    if (!text)
        return false;
    if (output->file) {
        fprintf(output->file, "%s%s", text, strstr(format, "json") ? "\n" : "");
    } else {
        console_relay(CONSOLE_OUT, STYLE_PLAIN, text, size);
        console_end_line(CONSOLE_OUT);
    }
    ingle_free(text);
    if (output->draft)
        return replacement_commit(output, error);
    return !output->file || (fflush(output->file) == 0 && !ferror(output->file)) ||
           error_errno(error, "write", "the output");
}

static bool transcribe(const model_settings *chosen, settings *given, const ingle_audio *audio,
                       ingle_error *error) {
    ingle_model_info info;
    ingle_model *model = NULL;
    ingle_transcript *transcript = NULL;
    replacement output = {0};
    bool ok = model_inspect(chosen, &info, error) &&
              ingle_purpose_check(info.purpose, INGLE_PURPOSE_TRANSCRIBE, chosen->name, error) &&
              (model = model_load(chosen, error));
    if (ok)
        console_catch_interrupts();
    if (ok && (!given->output || (ok = open_output(given->output, &output, error)))) {
        console_status("Transcribing");
        given->started_at = system_seconds();
        transcript = ingle_transcribe(model, audio, &given->options, error);
        console_clear_status();
        ok = transcript && write_out(transcript, given->format, &output, error);
    }
    replacement_close(&output);
    ingle_transcript_free(transcript);
    ingle_model_free(model);
    return ok;
}

int command_transcribe(int argc, char **argv) {
    model_settings model = {.options.max_num_seqs = 1};
    settings given = {.options = {.on_progress = show_progress, is_interrupted, &given}};
    command_line line = {
        .usage = "[MODEL] FILE [FLAGS]",
        .about = "Writes down what is said in a WAV, FLAC, Ogg, MP3, M4A or WebM file. With - for "
                 "the file, it reads standard input.",
        .groups = (flag_group[]){{"Flags", whisper_flags, &model},
                                 {NULL, transcribe_flags, &given},
                                 {"Loading", weight_flags, &model},
                                 {NULL, tokenizer_flags, &model},
                                 {0}},
        .max_words = 2,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    if (!line.word_count)
        return flags_refuse(&line, "name a recording");
    if (line.word_count == 2 &&
        (model.name || (file_exists(line.words[0]) && !file_is_folder(line.words[0]))))
        return flags_refuse(&line, "name one recording, and at most one model");
    if (!(given.format = choose_format(&given)))
        return flags_refuse(&line, "--format takes text, json, verbose_json, srt or vtt");
    const char *name = line.word_count == 2 ? line.words[0] : model.name;
    model.name = name ? model_names_complete(name) : DEFAULT_WHISPER;
    given.options.timestamps =
        strcmp(given.format, "text") != 0 && strcmp(given.format, "json") != 0;
    given.options.temperature = (float)given.temperature;
    given.options.has_seed = given.seed.given;
    given.options.seed = (uint64_t)given.seed.value;
    ingle_error error;
    recording source = {0};
    bool ok = open_recording(&source, line.words[line.word_count - 1], given.output, &error) &&
              transcribe(&model, &given, &source.audio, &error);
    if (source.spool)
        fclose(source.spool);
    return ok ? EXIT_SUCCESS : progress_fail(&error);
}
