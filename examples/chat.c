/* Asks a model one question, and streams the answer.
 *
 *     chat HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" */
#include <ingle.h>
#include <stdio.h>

static bool print_event(void *user, const ingle_event *event) {
    FILE *out = user;
    if (event->kind == INGLE_EVENT_TEXT)
        fwrite(event->text, 1, event->text_size, out);
    else if (event->kind == INGLE_EVENT_FINISH)
        fputc('\n', out);
    return fflush(out) == 0; /* false cancels the answer */
}

static bool ask(ingle_model *model, const char *question, ingle_error *error) {
    ingle_message message = {"user", question};
    ingle_conversation conversation = {
        .messages = &message, .message_count = 1, .thinking = INGLE_THINKING_OFF};
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    options.sampling.temperature = 0;
    options.max_tokens = 200;
    return ingle_chat(model, &conversation, &options, print_event, stdout, error);
}

int main(int count, char **arguments) {
    if (count != 3) {
        fputs("usage: chat MODEL QUESTION\n", stderr);
        return 2;
    }
    ingle_error error;
    ingle_model *model = ingle_model_load(arguments[1], NULL, &error);
    bool ok = model && ask(model, arguments[2], &error);
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    ingle_model_free(model);
    return !ok;
}
