/* The tokens with which a template ends the assistant's turn, which a checkpoint may not list. */
#include "base/memory.h"
#include "chat/probe.h"

#include <ctype.h>
#include <string.h>

#define REASONED \
    TURN("assistant", "\"ASSISTANT_TEXT\",\"reasoning_content\":\"Hm\",\"thinking\":\"Hm\"")

typedef struct finder {
    prober probe;
    const tokenizer *vocabulary;
} finder;

/* Some checkpoints do not flag their markers as special. */
static bool is_marker(const tokenizer *vocabulary, int32_t id) {
    size_t size, blanks = 0;
    const char *text = tokenizer_bytes(vocabulary, id, &size);
    while (blanks < size && isspace((uint8_t)text[blanks]))
        blanks++;
    if (tokenizer_is_special(vocabulary, id))
        return blanks < size;
    return size > 3 &&
           ((*text == '<' && text[size - 1] == '>') || (*text == '[' && text[size - 1] == ']'));
}

/* The markers between two words of the latest probe. */
static token_list markers_between(finder *self, const char *first, const char *second) {
    buffer text = probe_between(&self->probe, first, second);
    token_list tokens = {0};
    size_t kept = 0;
    if (text.size && tokenizer_encode(self->vocabulary, text.data, text.size, NULL, false, &tokens,
                                      &self->probe.fault))
        for (size_t i = 0; i < tokens.count; i++)
            if (is_marker(self->vocabulary, tokens.ids[i]))
                tokens.ids[kept++] = tokens.ids[i];
    tokens.count = kept;
    buffer_free(&text);
    return tokens;
}

/* Of the markers from the user's text to the last of the assistant's, only the first may also end
 * a turn: it ended the user's. */
static bool lies_within(const token_list *lead, int32_t id) {
    for (size_t i = 1; i < lead->count; i++)
        if (lead->ids[i] == id)
            return true;
    return false;
}

/* The last marker that follows an answer both at the end and before a user's turn. Failing that,
 * the first at the end, or where nothing closes the answer, the one that opens the next turn. */
static int32_t end_of_answer(finder *self) {
    probe_render(&self->probe, "[" USER "," REASONED "]");
    token_list lead = markers_between(self, "USER_TEXT", "ASSISTANT_TEXT");
    token_list tail = markers_between(self, "ASSISTANT_TEXT", NULL);
    probe_render(&self->probe, "[" USER "," ASSISTANT "," NEXT_USER "]");
    token_list gap = markers_between(self, "ASSISTANT_TEXT", "NEXT_TEXT");
    const token_list *first = tail.count ? &tail : &gap;
    int32_t end = first->count && !lies_within(&lead, first->ids[0]) ? first->ids[0] : -1;
    for (size_t i = 0; i < MIN(tail.count, gap.count) && tail.ids[i] == gap.ids[i]; i++)
        end = lies_within(&lead, tail.ids[i]) ? end : tail.ids[i];
    free(lead.ids);
    free(tail.ids);
    free(gap.ids);
    return end;
}

/* The last marker after the calls, if it is a special token that does not also part two calls. */
static int32_t end_of_calls(finder *self, const template_caps *caps) {
    call_trial form = probe_usual_call(caps);
    form.result = NULL;
    form.after_other = self->probe.with_tools = true;
    if (!probe_shows_call(&self->probe, form)) {
        form.after_other = false;
        probe_shows_call(&self->probe, form);
    }
    token_list lead = markers_between(self, "USER_TEXT", "ARGUMENT_TEXT");
    token_list tail = markers_between(self, "ARGUMENT_TEXT", NULL);
    int32_t end = tail.count ? tail.ids[tail.count - 1] : -1;
    if (end >= 0 && (lies_within(&lead, end) || !tokenizer_is_special(self->vocabulary, end)))
        end = -1;
    free(lead.ids);
    free(tail.ids);
    return end;
}

bool chat_format_find_ends(const chat_format *format, const tokenizer *vocabulary,
                           int32_t ends[CHAT_END_COUNT], ingle_error *error) {
    _Static_assert(CHAT_END_COUNT == 2 * CHAT_TEMPLATE_COUNT, "two for each template");
    for (size_t slot = 0; slot < CHAT_TEMPLATE_COUNT; slot++) {
        const chat_template *template = &format->templates[slot];
        ends[2 * slot] = ends[2 * slot + 1] = -1;
        if (!template->tree)
            continue;
        finder self = {{format, template, template->caps.needs_tools, .forgives_limits = true},
                       vocabulary};
        probe_set(&self.probe, "add_generation_prompt", "false");
        ends[2 * slot] = end_of_answer(&self);
        if (template->caps.shows_calls)
            ends[2 * slot + 1] = end_of_calls(&self, &template->caps);
        if (!probe_finish(&self.probe, error))
            return false;
    }
    return true;
}
