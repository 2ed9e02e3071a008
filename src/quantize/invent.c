/* Calibration text that the model writes itself. */
#include "quantize/corpus.h"

#include "base/memory.h"

#include <string.h>

enum { WAVE = 64, SEQUENCE_TOKENS = 256, CHAT_EVERY = 4 };

static const char *const openings[] = {
    "The",       "In",           "When",         "Chapter 1\n\n",
    "def ",      "It was",       "A study of",   "On Tuesday,",
    "# ",        "#include <",   "\"I",          "According to",
    "Let x",     "This",         "Der",          "Question:",
    "She",       "import ",      "The history",  "To",
    "We",        "La",           "{\n  \"",      "Abstract\n",
    "If you",    "During the",   "Ingredients:", "Section 2.",
    "<html>\n<", "\xe5\x9c\xa8", "There are",
};

static const char *const questions[] = {
    "Explain something surprising from biology or chemistry.",
    "Write a function in a language of your choice, and explain it.",
    "Tell a short story with some dialogue.",
    "Set a problem in mathematics, and solve it step by step.",
    "Describe an event in history and what followed from it.",
    "Write a business letter, and then translate it.",
    "Compare two things in a table, and give advice on choosing.",
};

static ingle_request *begin(ingle_model *model, size_t number, corpus *sequence,
                            ingle_error *error) {
    const ingle_model_info *info = ingle_model_describe(model);
    ingle_request_options options = {
        .sampling = {1, .top_p = 1, .repetition_penalty = 1, .has_seed = true, .seed = number},
        .ignore_eos = true};
    ingle_message question = {"user", questions[number / CHAT_EVERY % COUNT_OF(questions)]};
    ingle_prompt *chat =
        number % CHAT_EVERY == 1 && info->has_chat_template
            ? ingle_apply_template(model, &(ingle_conversation){&question, 1}, NULL)
            : NULL;
    const char *opening = openings[number % COUNT_OF(openings)];
    size_t count = chat ? chat->count : 0, context = (size_t)MIN(info->context, SEQUENCE_TOKENS);
    int32_t *raw = count && count < context ? NULL
                                            : ingle_tokenize(model, opening, strlen(opening),
                                                             INGLE_ADD_SPECIAL, &count, error);
    const int32_t *tokens = raw || !chat ? raw : chat->tokens;
    options.max_tokens = (int32_t)(context - MIN(count, context - 1));
    ingle_request *request =
        tokens && corpus_add(sequence, tokens, count, error)
            ? ingle_submit(model, &(ingle_prompt){tokens, count}, &options, error)
            : NULL;
    ingle_prompt_free(chat);
    free(raw);
    return request;
}

typedef struct writing {
    corpus *made;
    size_t wanted;
    reporter progress;
    ingle_request *requests[WAVE];
    corpus sequences[WAVE]; /* only their tokens matter */
} writing;

/* A wave's requests keep pace with one another, so the first tells how far all are. */
static bool collect(writing *self, size_t index, size_t wave_size, ingle_error *error) {
    corpus *sequence = &self->sequences[index];
    for (ingle_event event; ingle_request_next(self->requests[index], -1, &event);) {
        if (event.kind == INGLE_EVENT_FINISH && event.error)
            return error_pass(event.error, error);
        if (event.kind == INGLE_EVENT_TOKEN && !corpus_add(sequence, &event.token, 1, error))
            return false;
        size_t done = self->made->token_count + sequence->token_count * wave_size;
        if (index == 0 && !report(self->progress, "Writing calibration text",
                                  MIN(done, self->wanted), self->wanted, error))
            return false;
    }
    size_t count = MIN(sequence->token_count, self->wanted - self->made->token_count);
    return !count || corpus_add(self->made, sequence->tokens, count, error);
}

bool corpus_invent(corpus *self, ingle_model *model, size_t tokens, reporter progress,
                   ingle_error *error) {
    bool ok = true;
    for (size_t first = 0, count; ok && self->token_count < tokens; first += count) {
        writing wave = {self, tokens, progress};
        count = MIN(DIV_UP(tokens - self->token_count, SEQUENCE_TOKENS), WAVE);
        for (size_t i = 0; ok && i < count; i++)
            ok = (wave.requests[i] = begin(model, first + i, &wave.sequences[i], error)) != NULL;
        for (size_t i = 0; i < count; i++) {
            ok = ok && collect(&wave, i, count, error);
            ingle_request_free(wave.requests[i]);
            corpus_free(&wave.sequences[i]);
        }
    }
    return ok;
}
