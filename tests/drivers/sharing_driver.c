/* Uses one ingle_grammar for many requests, with the model that it is given. Each result is a name,
 * a tab, a text and a NUL. */
#include "ingle.h"

#include <stdio.h>

enum { ANSWERS = 4 };

static ingle_model *model;
static ingle_error error;

static void print_answer(const char *name, ingle_request *request) {
    ingle_event event;
    printf("%s\t%s", name, request ? "" : error.message);
    while (request && ingle_request_next(request, -1, &event) && event.kind != INGLE_EVENT_FINISH)
        if (event.kind == INGLE_EVENT_TEXT)
            printf("%.*s", (int)event.text_size, event.text);
    putchar(0);
    ingle_request_free(request);
}

static bool cancels_fifth(void *polls) {
    return ++*(int *)polls == 5;
}

/* The grammar is freed while its requests run. */
static void share(const ingle_prompt *prompt, ingle_request_options options) {
    ingle_request *requests[ANSWERS];
    ingle_grammar *grammar = ingle_grammar_new(model, prompt, &options, NULL, NULL, &error);
    options.sampling.has_seed = true;
    for (int i = 0; i < ANSWERS; i++) {
        options.sampling.seed = (uint64_t)i;
        options.grammar = NULL;
        print_answer("alone", ingle_submit(model, prompt, &options, &error));
    }
    for (int i = 0; i < ANSWERS; i++) {
        options.sampling.seed = (uint64_t)i;
        options.grammar = grammar;
        requests[i] = ingle_submit(model, prompt, &options, &error);
    }
    ingle_grammar_free(grammar);
    for (int i = 0; i < ANSWERS; i++)
        print_answer("shared", requests[i]);
}

static void misuse(const ingle_prompt *prompt, const ingle_request_options *made_for,
                   ingle_request_options used_with, const char *name) {
    ingle_grammar *grammar = ingle_grammar_new(model, prompt, made_for, NULL, NULL, &error);
    used_with.grammar = grammar;
    used_with.max_tokens = 0;
    print_answer(name, ingle_submit(model, prompt, &used_with, &error));
    ingle_grammar_free(grammar);
}

static void measure(const ingle_prompt *prompt, const char *name, const char *regex) {
    int polls = 0;
    ingle_grammar *grammar = ingle_grammar_new(
        model, prompt, &(ingle_request_options){.regex = regex}, cancels_fifth, &polls, &error);
    if (grammar)
        printf("%s\t%llu%c", name, (unsigned long long)ingle_grammar_bytes(grammar, 0), 0);
    else
        printf("%s\t%s%c", name, ingle_status_text(error.status), 0);
    ingle_grammar_free(grammar);
}

int main(int argc, char **argv) {
    const ingle_prompt prompt = {(const int32_t[]){1, 2, 3}, 3};
    if (argc != 2 ||
        !(model = ingle_model_load(argv[1], &(ingle_model_options){.threads = 1}, &error)))
        return 1;
    ingle_request_options unbound, bound, other;
    ingle_request_defaults(model, &unbound);
    bound = other = unbound;
    bound.json_schema = "{\"enum\": [1, 2, 3, 4, 5, 6, 7, 8, 9]}";
    other.regex = bound.json_schema;
    share(&prompt, bound);
    misuse(&prompt, NULL, unbound, "empty");
    misuse(&prompt, NULL, bound, "misused");
    misuse(&prompt, &bound, other, "misused");
    misuse(&prompt, &bound, unbound, "misused");
    measure(&prompt, "counted", "[\\p{L} ]{1,700}");
    measure(&prompt, "costly", "[\\p{L} ]{1,300}-[\\p{L} ]{1,300}");
    ingle_model_free(model);
    return 0;
}
