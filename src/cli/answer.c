#include "cli/answer.h"

#include "base/system.h"
#include "cli/markdown.h"
#include "cli/progress.h"

#include <stdatomic.h>
#include <string.h>

enum { POLL_MS = 50, LONG_PROMPT_TOKENS = 2048 };
static const double PATIENCE_SECONDS = 0.5;

static atomic_ullong computed_tokens; /* of all prompts so far */

void answer_count_step(void *user, const ingle_step_report *report) {
    (void)user;
    computed_tokens += (unsigned long long)report->prompt_tokens;
}

typedef struct answer {
    const answer_setup *setup;
    ingle_request *request;
    buffer *text;
    markdown words, thoughts;
    uint64_t computed_before, cached_before; /* the totals when it was submitted */
    int32_t tokens;
    bool thinking;
    bool out_of_room;
} answer;

static void show_held(answer *self) {
    markdown_finish(&self->words);
    markdown_finish(&self->thoughts);
}

static void end_lines(answer *self) {
    show_held(self);
    console_end_line(CONSOLE_OUT);
    console_end_line(CONSOLE_ERR);
}

/* Where thinking cannot be dimmed, two lines mark it out. */
static void set_thinking(answer *self, bool thinking) {
    if (thinking == self->thinking)
        return;
    self->thinking = thinking;
    show_held(self);
    if (console_is_screen(CONSOLE_OUT))
        console_end_line(CONSOLE_OUT);
    if (!console_has_styles(CONSOLE_ERR))
        console_note(STYLE_PLAIN, thinking ? "[thinking]" : "[end of thinking]");
    console_end_line(CONSOLE_ERR);
    if (!thinking)
        console_print(CONSOLE_ERR, "\n");
}

static void show_text(answer *self, const char *text, size_t size) {
    set_thinking(self, false);
    markdown_add(&self->words, text, size);
    for (size_t at = 0; self->text && at < size; at += strlen(text + at) + 1)
        buffer_add_string(self->text, text + at);
}

static void show_figures(const ingle_usage *usage) {
    buffer line = {0};
    buffer_add_format(&line, "prompt %d token%s", usage->prompt_tokens,
                      usage->prompt_tokens == 1 ? "" : "s");
    if (usage->cached_tokens > 0)
        buffer_add_format(&line, " (%d cached)", usage->cached_tokens);
    if (usage->first_token_seconds > 0)
        buffer_add_format(&line, ", %.0f/s",
                          (usage->prompt_tokens - usage->cached_tokens) /
                              usage->first_token_seconds);
    buffer_add_format(&line, " | answer %d token%s", usage->generated_tokens,
                      usage->generated_tokens == 1 ? "" : "s");
    if (usage->decode_seconds > 0)
        buffer_add_format(&line, ", %.1f/s", (usage->generated_tokens - 1) / usage->decode_seconds);
    if (usage->drafted_tokens > 0)
        buffer_add_format(&line, " | drafts %d of %d accepted", usage->accepted_tokens,
                          usage->drafted_tokens);
    console_note(STYLE_DIM, "%s | peak memory %s", buffer_string(&line),
                 string_bytes(system_peak_rss_bytes()).text);
    buffer_free(&line);
}

static void show_finish(const answer *self, const ingle_event *event) {
    const answer_setup *setup = self->setup;
    bool cut = event->finish == INGLE_FINISH_LENGTH || self->out_of_room;
    if (cut && event->usage.generated_tokens == setup->options.max_tokens)
        console_note(STYLE_NOTICE, "The answer was cut at --max-tokens %d.",
                     setup->options.max_tokens);
    else if (cut)
        console_note(STYLE_NOTICE, "The answer was cut: the context window of %d tokens is full.",
                     ingle_model_describe(setup->model)->context);
    if (!setup->quiet)
        show_figures(&event->usage);
}

static void take_event(answer *self, const ingle_event *event) {
    const answer_setup *setup = self->setup;
    if (event->kind == INGLE_EVENT_TOKEN) {
        self->tokens++;
    } else if (event->kind == INGLE_EVENT_TEXT) {
        show_text(self, event->text, event->text_size);
    } else if (event->kind == INGLE_EVENT_REASONING) {
        set_thinking(self, true);
        markdown_add(&self->thoughts, event->text, event->text_size);
    } else if (event->kind == INGLE_EVENT_WINDOW_FULL && setup->make_room) {
        self->out_of_room = !setup->make_room(setup->user, self->request, self->tokens);
        if (self->out_of_room)
            ingle_request_cancel(self->request);
    }
}

static uint64_t cached_tokens(ingle_model *model) {
    ingle_stats stats;
    ingle_model_stats(model, &stats);
    return stats.cached_tokens;
}

static void show_reading(const answer *self, size_t prompt_tokens, double seconds) {
    progress_show_reading(prompt_tokens, cached_tokens(self->setup->model) - self->cached_before,
                          computed_tokens - self->computed_before, seconds);
}

/* Returns with the finish event, or with false as soon as nobody wants the rest. */
static bool follow(answer *self, size_t prompt_tokens, ingle_event *event) {
    double start = system_seconds();
    bool is_long = prompt_tokens >= LONG_PROMPT_TOKENS;
    if (is_long)
        show_reading(self, prompt_tokens, 0);
    while (!console_take_interrupt() && !console_is_broken()) {
        if (!ingle_request_next(self->request, POLL_MS, event)) {
            double waited = system_seconds() - start;
            if (self->tokens == 0 && (is_long || waited > PATIENCE_SECONDS))
                show_reading(self, prompt_tokens, waited);
        } else if (event->kind == INGLE_EVENT_FINISH) {
            return true;
        } else {
            take_event(self, event);
        }
    }
    return false;
}

answer_end answer_prompt(const answer_setup *setup, const ingle_prompt *prompt, buffer *text,
                         ingle_error *error) {
    ingle_request_options options = setup->options;
    options.pause_when_full = setup->make_room != NULL;
    answer self = {setup,
                   .text = text,
                   .words = {{CONSOLE_OUT}, STYLE_PLAIN, !prompt->is_chat || options.json_schema},
                   .thoughts = {{CONSOLE_ERR}, STYLE_DIM},
                   .computed_before = computed_tokens,
                   .cached_before = cached_tokens(setup->model)};
    self.request = ingle_submit(setup->model, prompt, &options, error);
    if (!self.request)
        return ANSWER_FAILED;
    ingle_event event;
    answer_end end = follow(&self, prompt->count, &event) ? ANSWER_GIVEN : ANSWER_INTERRUPTED;
    end_lines(&self);
    if (end == ANSWER_GIVEN && event.finish == INGLE_FINISH_ERROR) {
        *error = *event.error;
        end = ANSWER_FAILED;
    } else if (end == ANSWER_GIVEN) {
        show_finish(&self, &event);
    }
    ingle_request_free(self.request);
    return end;
}

answer_end answer_raw(const answer_setup *setup, const char *opening, ingle_error *error) {
    ingle_prompt prompt = {0};
    int32_t *tokens = ingle_tokenize(setup->model, opening, strlen(opening), INGLE_ADD_SPECIAL,
                                     &prompt.count, error);
    prompt.tokens = tokens;
    answer_end end = tokens ? answer_prompt(setup, &prompt, NULL, error) : ANSWER_FAILED;
    ingle_free(tokens);
    return end;
}
