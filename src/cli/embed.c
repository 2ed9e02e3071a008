#include "base/memory.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/input.h"
#include "cli/model_flags.h"
#include "cli/progress.h"
#include "server/writer.h"

#include <string.h>
#include <unistd.h>

enum { MAX_INPUT_BYTES = 1000000000, TEXTS_A_ROUND = 4096 };

typedef struct settings {
    ingle_input_options options;
    const char *path, *query;
    bool truncates, is_whole;
} settings;

static const flag embed_flags[] = {
    {"file", "FILE", flag_name, offsetof(settings, path), "Read this in place of standard input"},
    {"whole", NULL, flag_switch, offsetof(settings, is_whole), "Take all the input as one text"},
    {"truncate", NULL, flag_switch, offsetof(settings, truncates),
     "Cut a text that is too long for the model, rather than refuse it"},
    {"prompt-name", "NAME", flag_name, offsetof(settings, options.prompt_name),
     "Put the model's prompt of this name before each text, such as query"},
    {"prompt", "TEXT", flag_text, offsetof(settings, options.prompt),
     "Put this before each text; for a reranker, its instruction"},
    {"dimensions", "N", flag_integer, offsetof(settings, options.dimensions),
     "Keep only the first values of each embedding", 1, 1 << 20},
    {"query", "TEXT", flag_text, offsetof(settings, query),
     "With a reranker: print each text's score for this query, from 0 to 1"},
    {0},
};

typedef struct text_list {
    ingle_text *items;
    size_t count, capacity;
    size_t done; /* in earlier rounds */
    bool are_lines;
} text_list;

static bool add_text(text_list *texts, const char *text, size_t size, ingle_error *error) {
    if (!MEM_GROW(texts->items, texts->capacity, texts->count + 1))
        return error_memory(error);
    texts->items[texts->count++] = (ingle_text){text, size};
    return true;
}

static bool read_input(const settings *given, buffer *text, ingle_error *error) {
    if (given->path)
        return input_read_file(given->path, MAX_INPUT_BYTES, text, error);
    buffer bytes = {0};
    bool ok =
        input_read(MAX_INPUT_BYTES, &bytes, error) &&
        (input_add_text(text, buffer_string(&bytes), bytes.size) == 0 ||
         error_set(error, INGLE_ERROR_FORMAT, "standard input is not UTF-8; convert it first")) &&
        (!text->failed || error_memory(error));
    buffer_free(&bytes);
    return ok;
}

static bool read_texts(const settings *given, buffer *input, text_list *texts, ingle_error *error) {
    if (!read_input(given, input, error))
        return false;
    const char *at = buffer_string(input), *end = at + input->size;
    if (given->is_whole)
        return add_text(texts, at, input->size, error);
    texts->are_lines = true;
    for (const char *stop; at < end; at = stop + 1) {
        stop = memchr(at, '\n', (size_t)(end - at));
        stop = stop ? stop : end;
        if (!add_text(texts, at, (size_t)(stop - at), error))
            return false;
    }
    return true;
}

/* So that nothing is printed if a text would be refused. */
static bool check_texts(const ingle_model *model, const settings *given, const text_list *texts,
                        ingle_error *error) {
    for (size_t i = 0; i < texts->count; i++) {
        ingle_prompt *prompt =
            given->query
                ? ingle_pair_prompt(model, (ingle_text){given->query, strlen(given->query)},
                                    texts->items[i], &given->options, error)
                : ingle_text_prompt(model, texts->items[i], &given->options, error);
        bool ok =
            prompt && (prompt->count || error_set(error, INGLE_ERROR_ARGUMENT, "it is empty"));
        ingle_prompt_free(prompt);
        if (ok)
            continue;
        if (string_ends_with(error->message, "ask for truncation"))
            error_write(error, error->status, "%s with --truncate", error->message);
        return texts->are_lines ? error_prefix(error, "text %zu, on line %zu", i, i + 1)
                                : error_prefix(error, "text %zu", i);
    }
    return true;
}

static bool show_progress(void *user, size_t done) {
    const text_list *texts = user;
    return !console_is_screen(CONSOLE_ERR) ||
           progress_show_work(NULL, "Reading texts",
                              (double)(texts->done + done) / (double)texts->count);
}

static bool print_rows(const float *values, size_t count, size_t width, bool are_scores,
                       ingle_error *error) {
    buffer line = {0};
    for (size_t row = 0; row < count && !line.failed; row++) {
        buffer_truncate(&line, 0);
        for (size_t i = 0; i < width; i++) {
            buffer_add_string(&line, are_scores ? "" : i ? "," : "[");
            write_float(&line, *values++);
        }
        buffer_add_string(&line, are_scores ? "\n" : "]\n");
        console_relay(CONSOLE_OUT, STYLE_PLAIN, buffer_string(&line), line.size);
    }
    bool ok = !line.failed || error_memory(error);
    buffer_free(&line);
    return ok;
}

static bool run_texts(ingle_model *model, const settings *given, text_list *texts,
                      ingle_error *error) {
    ingle_input_options options = given->options;
    options.on_progress = show_progress;
    options.user = texts;
    int32_t size = ingle_model_describe(model)->embedding_size;
    size_t width =
        given->query ? 1 : (size_t)(options.dimensions ? MIN(options.dimensions, size) : size);
    float *values = mem_array(MIN(texts->count, TEXTS_A_ROUND) * width + 1, sizeof *values);
    bool ok = values || error_memory(error);
    for (size_t count; ok && texts->done < texts->count && !console_is_broken();
         texts->done += count) {
        const ingle_text *next = texts->items + texts->done;
        count = MIN(texts->count - texts->done, TEXTS_A_ROUND);
        ok = (given->query ? ingle_rerank(model, (ingle_text){given->query, strlen(given->query)},
                                          next, count, &options, values, error)
                           : ingle_embed(model, next, count, &options, values, error)) &&
             print_rows(values, count, width, given->query, error);
    }
    free(values);
    return ok;
}

static bool run(const model_settings *chosen, const settings *given, text_list *texts,
                ingle_error *error) {
    ingle_model *model = model_load(chosen, error);
    ingle_purpose wanted = given->query ? INGLE_PURPOSE_RERANK : INGLE_PURPOSE_EMBED;
    bool ok =
        model &&
        ingle_purpose_check(ingle_model_describe(model)->purpose, wanted, chosen->name, error) &&
        check_texts(model, given, texts, error) && run_texts(model, given, texts, error);
    console_clear_status();
    ingle_model_free(model);
    return ok;
}

int command_embed(int argc, char **argv) {
    model_settings model = {0};
    settings given = {0};
    command_line line = {
        .usage = "MODEL [TEXT...] [FLAGS]",
        .about = "Prints a line for each text, with its embedding as a JSON array. With no TEXT, "
                 "each line of standard input is one, up to 1 GB in all. A small model to start "
                 "with is sentence-transformers/all-MiniLM-L6-v2.",
        .groups = (flag_group[]){{"Flags", embed_flags, &given},
                                 {"Model", model_flags, &model},
                                 {NULL, weight_flags, &model},
                                 {NULL, tokenizer_flags, &model},
                                 {"Engine", engine_flags, &model},
                                 {0}},
        .max_words = INT32_MAX,
    };
    if (!flags_parse(&line, argc, argv))
        return line.exit_code;
    int first = !model.name && line.word_count > 0;
    model.name = first ? line.words[0] : model.name;
    bool has_words = line.word_count > first;
    if (!model.name)
        return flags_refuse(&line, "name a model, such as sentence-transformers/all-MiniLM-L6-v2");
    if (has_words && (given.path || given.is_whole))
        return flags_refuse(&line, "give texts as arguments or in a file, not both");
    if (!has_words && !given.path && isatty(STDIN_FILENO))
        return flags_refuse(&line, "give a text, or pipe in one on each line");
    given.options.truncation = given.truncates ? INGLE_TRUNCATE_END : INGLE_TRUNCATE_NONE;
    ingle_error error;
    buffer input = {0};
    text_list texts = {0};
    bool ok = has_words || read_texts(&given, &input, &texts, &error);
    for (int i = first; ok && i < line.word_count; i++)
        ok = add_text(&texts, line.words[i], strlen(line.words[i]), &error);
    ok = ok && run(&model, &given, &texts, &error);
    free(texts.items);
    buffer_free(&input);
    return ok ? EXIT_SUCCESS : progress_fail(&error);
}
