/* Each step either settles some text for good or waits for more, and markers are tried in a fixed
 * order. So what comes out does not depend on where the text was cut. */
#include "chat/split.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/harmony.h"
#include "chat/pattern.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Text ------------------------------------------------------------------------------------ */

static void emit(reply_splitter *self, ingle_event event) {
    self->options.emit(self->options.user, &event);
}

static void flush(reply_splitter *self) {
    ingle_event_kind kind = self->in_reasoning ? INGLE_EVENT_REASONING : INGLE_EVENT_TEXT;
    if (self->out.size && !self->out.failed)
        emit(self, (ingle_event){kind, .text = self->out.data, .text_size = self->out.size});
    buffer_truncate(&self->out, 0);
}

static void add_text(reply_splitter *self, const char *text, size_t size) {
    if (!self->at_edge || !self->drops_gap)
        buffer_add(&self->out, buffer_string(&self->gap), self->gap.size);
    buffer_truncate(&self->gap, 0);
    buffer_add(&self->out, text, size);
    self->at_edge = self->after_call = false;
    self->has_text |= !self->in_reasoning;
    for (size_t at = 0; at < size; at++)
        self->in_code ^= text[at] == '`';
}

static void pass_marker(reply_splitter *self, bool in_reasoning) {
    flush(self);
    buffer_truncate(&self->gap, 0);
    self->in_reasoning = in_reasoning;
    self->at_edge = self->drops_gap = true;
    self->after_call = self->in_code = self->after_broken = false;
    self->has_reasoned |= in_reasoning;
    self->previous = '\n';
    self->doubt = DOUBT_NONE;
}

/* What a grammar has let through is not garbled, and neither is what is only being quoted. */
static bool is_exact(const reply_splitter *self) {
    return self->options.is_json || self->options.is_forced || self->in_code;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static void open_call(reply_splitter *self, call_head head, const matcher *after) {
    const split_options *options = &self->options;
    if (self->in_reasoning) {
        self->doubt = DOUBT_WAITING;
        self->doubt_checked = 0;
        self->is_draft = false;
        return;
    }
    head.is_guarded &= !self->is_unguarded;
    call_start(&self->call, options->syntax.calls, &head, options->tools,
               options->is_json || options->is_forced);
    self->call_at = self->in.at;
    self->in = *after;
    self->sent = 0;
    self->is_announced = false;
}

static bool is_in_word(const reply_splitter *self) {
    return match_is_in_word(self->previous) && self->previous != '.' &&
           match_is_in_word(self->in.text[self->in.at]);
}

static match_result take_call(reply_splitter *self) {
    matcher ahead = self->in;
    head_place place = {self->at_edge, self->after_call, self->in_reasoning,
                        is_exact(self) || is_in_word(self), self->after_broken};
    call_head head;
    match_result found = head_take(self->options.syntax.calls, place, &ahead, &head);
    if (found == MATCH_YES)
        open_call(self, head, &ahead);
    return found;
}

/* Markers and brackets that are left over from a whole call. */
static match_result take_leftover(reply_splitter *self) {
    const call_syntax *calls = self->options.syntax.calls;
    matcher *in = &self->in, ahead = *in;
    match_result found = self->after_call ? match_take_any(in, calls->closers) : MATCH_NO;
    if (found != MATCH_NO || is_exact(self))
        return found;
    if ((found = match_take(&ahead, calls->garbled->closers)) == MATCH_YES && !self->after_call)
        found = match_peek(&ahead, " " TURN_END);
    if (found == MATCH_NO && self->after_call) {
        found = match_take(&ahead, ONE("}" OR "]" OR ")" OR "," OR ";" OR WRAPPERS("</")));
        if (found == MATCH_NO && (found = match_take(&ahead, FENCE)) == MATCH_YES &&
            !self->is_wrapped)
            found = match_peek(&ahead, " " ONE(TURN_END OR "<" OR "}" OR FENCE));
        else if (found == MATCH_NO &&
                 (found = match_take(&ahead, calls->garbled->opener)) == MATCH_YES)
            found = match_peek(&ahead, " " TURN_END);
    }
    if (found == MATCH_YES) {
        self->is_wrapped &= in->text[in->at] != '`';
        *in = ahead;
    }
    return found;
}

static void announce(reply_splitter *self) {
    pass_marker(self, false);
    self->is_announced = true;
    ingle_event event = {INGLE_EVENT_CALL, .text = self->call.name.data,
                         .text_size = self->call.name.size, .call_index = self->call_count++};
    snprintf(event.call_id, sizeof event.call_id, "call_%016" PRIx64, system_random());
    emit(self, event);
}

static void send_arguments(reply_splitter *self, size_t end) {
    const buffer *json = &self->call.arguments.json;
    if (end > self->sent && !json->failed)
        emit(self,
             (ingle_event){INGLE_EVENT_CALL_ARGUMENTS, .text = json->data + self->sent,
                           .text_size = end - self->sent, .call_index = self->call_count - 1});
    self->sent = end;
}

/* What is not a good call is handed over as text, exactly as the model wrote it. */
static void close_call(reply_splitter *self, bool is_whole) {
    buffer *json = &self->call.arguments.json;
    if (self->is_announced && !self->sent) { /* clients take no arguments at all for "{}" */
        buffer_truncate(json, 0);
        buffer_add_byte(json, '{');
        send_arguments(self, json->size);
    }
    if (self->is_announced && !is_whole)
        literal_spoil(json, self->sent);
    if (self->is_announced && !json->failed)
        emit(self, (ingle_event){INGLE_EVENT_CALL_END, .text = json->data + self->sent,
                                 .text_size = json->size - self->sent,
                                 .call_index = self->call_count - 1, .call_is_whole = is_whole});
    if (is_whole) {
        self->after_call = true;
        self->drops_gap = !self->has_text;
        self->is_wrapped |= self->call.head.is_wrapped;
    } else {
        add_text(self, self->in.text + self->call_at, self->in.at - self->call_at);
        self->after_broken = self->is_announced || self->call.head.is_marked;
    }
    self->has_called = is_whole;
    self->out.failed |= call_lacks_memory(&self->call);
    call_free(&self->call);
}

static bool read_call(reply_splitter *self) {
    call_reader *call = &self->call;
    call_event event = call_read(call, &self->in);
    if (call_lacks_memory(call))
        return false;
    if (event == (call->head.is_tentative ? CALL_WHOLE : CALL_NAMED))
        announce(self);
    if (self->is_announced)
        send_arguments(self, call->settled);
    if (event == CALL_WHOLE || event == CALL_BROKEN)
        close_call(self, event == CALL_WHOLE);
    return event != CALL_MORE;
}

/* Whether calls are the last words of the reasoning and of the turn, but for the closing tag. */
static match_result peek_late_tag(reply_splitter *self, matcher ahead) {
    const chat_syntax *syntax = &self->options.syntax;
    match_result found = match_take(&ahead, syntax->calls->garbled->closers);
    if (found != MATCH_YES || (found = match_take(&ahead, " ")) != MATCH_YES)
        return found;
    if ((found = match_peek(&ahead, syntax->calls->garbled->opener)) != MATCH_NO)
        return found == MATCH_MORE ? MATCH_MORE : MATCH_NO;
    if ((found = match_take(&ahead, syntax->reasoning->close)) == MATCH_YES)
        found = match_peek(&ahead, " " TURN_END);
    self->is_draft = found == MATCH_NO;
    return found;
}

/* Reasoning may hold a draft of a call, but some models also begin a real one without ending their
 * reasoning. The closing tag tells the first, and the end of the turn the second. */
static bool resolve_doubt(reply_splitter *self) {
    matcher ahead = self->in;
    match_result closes = MATCH_NO, is_late = MATCH_NO;
    for (ahead.at += self->doubt_checked; ahead.at < ahead.size; ahead.at++, self->doubt_checked++)
        if ((closes = match_peek(&ahead, self->options.syntax.reasoning->close)) != MATCH_NO ||
            (ahead.text[ahead.at] == '<' && !self->is_draft && !is_exact(self) &&
             (is_late = peek_late_tag(self, ahead)) != MATCH_NO))
            break;
    if (closes != MATCH_YES && is_late != MATCH_YES && !ahead.is_end)
        return false;
    self->is_unguarded |= is_late == MATCH_YES;
    if (closes != MATCH_YES && ahead.has_ended)
        pass_marker(self, false);
    else
        self->doubt = DOUBT_DISMISSED;
    return true;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static match_result take_harmony_header(reply_splitter *self) {
    const call_syntax *calls = self->options.syntax.calls;
    matcher ahead = self->in;
    harmony_header header;
    match_result found =
        match_peek(&ahead, self->in_reasoning ? "<|end|>" : ONE("<|start|>assistant" OR "<|end|>"));
    if (found != MATCH_NO)
        return found == MATCH_MORE ? MATCH_MORE : MATCH_NO;
    if ((found = harmony_take(&ahead, self->at_edge, &header)) != MATCH_YES)
        return found;
    if (header.tool) {
        if (!calls || self->doubt != DOUBT_NONE)
            return MATCH_NO;
        call_head head = {calls->forms, header.tool, header.tool_size, true};
        head.is_guarded = head_is_exact(calls, &ahead, self->in.at, &head);
        open_call(self, head, &ahead);
    } else if (header.channel) {
        self->is_unguarded |= self->in_reasoning && header.channel == HARMONY_TEXT;
        self->in = ahead;
        pass_marker(self, header.channel == HARMONY_REASONING);
    } else {
        self->in = ahead;
    }
    return MATCH_YES;
}

/* A closing tag in the answer is left from reasoning that the model did not open, or closed twice,
 * unless the answer is about such tags. What came before it has been sent as text by now. */
static match_result take_stray_tag(reply_splitter *self) {
    const reasoning_syntax *tags = self->options.syntax.reasoning;
    bool is_placed =
        self->previous == '\n' || (!self->has_reasoned && !strchr(" \"'(", self->previous));
    match_result found = match_peek(&self->in, tags->open);
    self->quotes_tags |= found == MATCH_YES;
    if (found != MATCH_NO || !is_placed || self->quotes_tags)
        return found == MATCH_MORE ? MATCH_MORE : MATCH_NO;
    if ((found = match_take(&self->in, tags->close)) == MATCH_YES) {
        bool has_gap = match_is_space(self->previous) && !self->gap.size; /* and has sent it */
        pass_marker(self, false);
        self->drops_gap = has_gap;
    }
    return found;
}

/* Either tag counts at an edge, and the closing one in reasoning. Elsewhere the model is only
 * talking about tags. */
static match_result take_tag(reply_splitter *self) {
    const reasoning_syntax *tags = self->options.syntax.reasoning;
    match_result found = MATCH_NO;
    if (tags->is_harmony && !is_exact(self) && (found = take_harmony_header(self)) != MATCH_NO)
        return found;
    if (self->at_edge && !is_exact(self))
        found = match_take(&self->in, tags->garbled_open);
    if (self->at_edge && found == MATCH_NO)
        found = match_take(&self->in, tags->open);
    bool opens = found == MATCH_YES;
    if (found == MATCH_NO && (self->at_edge || self->in_reasoning))
        found = match_take(&self->in, tags->close);
    if (found == MATCH_NO && !self->in_reasoning)
        found = match_take_any(&self->in, tags->headers);
    if (found == MATCH_YES)
        pass_marker(self, opens);
    return found == MATCH_NO && !self->in_reasoning && !is_exact(self) ? take_stray_tag(self)
                                                                       : found;
}

/* Whether a marker may begin with this text, away from an edge. */
static bool opens_marker(const chat_syntax *syntax, matcher start, bool in_word) {
    const reasoning_syntax *tags = syntax->reasoning;
    if (tags && (match_peek(&start, tags->open) || match_peek(&start, tags->close) ||
                 match_take_any(&start, tags->headers) ||
                 (tags->is_harmony && harmony_take(&start, false, &(harmony_header){0}))))
        return true;
    return syntax->calls &&
           (match_peek(&start, syntax->calls->garbled->closers) ||
            head_take(syntax->calls, (head_place){.is_exact = in_word}, &start, &(call_head){0}));
}

/* Nearly all of prose is told from markers by a byte or two, and to learn that once is enough. */
static bool may_begin_marker(reply_splitter *self) {
    static const buffer any_name = {"\xFF", 2}; /* which only text that is yet to come may begin */
    const chat_syntax *syntax = &self->options.syntax;
    const char *text = self->in.text + self->in.at;
    uint8_t first = (uint8_t)text[0], second = (uint8_t)text[1];
    bool in_word = is_in_word(self);
    uint8_t *known = &self->openers[in_word][first];
    if (!*known)
        *known =
            1 + opens_marker(syntax, (matcher){(char[]){*text, 0}, 1, .names = &any_name}, in_word);
    if (*known == 1)
        return !in_word && self->name_starts[first] & (second ? 1u << second % 32 : ~0u) &&
               match_peek(&self->in, KNOWN) != MATCH_NO;
    uint32_t pair = (uint32_t)in_word << 16 | (uint32_t)first << 8 | second;
    uint32_t *place = &self->plain_pairs[pair % COUNT_OF(self->plain_pairs)];
    if (*place != pair && second && second < 0x80 &&
        !opens_marker(syntax, (matcher){(char[]){text[0], text[1], 0}, 2, .names = &self->names},
                      in_word))
        *place = pair;
    return *place != pair;
}

static match_result take_marker(reply_splitter *self) {
    const chat_syntax *syntax = &self->options.syntax;
    if ((self->options.is_json && self->has_text) || (!self->at_edge && !may_begin_marker(self)))
        return MATCH_NO;
    match_result found = syntax->reasoning ? take_tag(self) : MATCH_NO;
    bool awaits_fence = self->after_call && self->is_wrapped && self->in.text[self->in.at] == '`';
    if (found == MATCH_NO && syntax->calls && self->doubt == DOUBT_NONE && !awaits_fence)
        found = take_call(self);
    if (found == MATCH_NO && syntax->calls && self->has_called && !self->in_reasoning &&
        (found = take_leftover(self)) == MATCH_YES)
        buffer_truncate(&self->gap, 0);
    return found;
}

/* Takes the byte before the cursor, and as much of its word as is known to begin no marker. */
static void add_word(reply_splitter *self, const char *start) {
    matcher *in = &self->in;
    while (in->at < in->size && self->openers[true][(uint8_t)in->text[in->at]] == 1 &&
           is_in_word(self) && !self->hidden.data[in->at])
        self->previous = in->text[in->at++];
    add_text(self, start, (size_t)(in->text + in->at - start));
}

static bool step(reply_splitter *self) {
    matcher *in = &self->in;
    if (self->call.head.form)
        return read_call(self);
    if (self->doubt == DOUBT_WAITING)
        return resolve_doubt(self);
    if (in->at == in->size)
        return false;
    const char *byte = in->text + in->at;
    match_result found = match_is_space(*byte) ? MATCH_NO : take_marker(self);
    if (found != MATCH_NO)
        return found == MATCH_YES;
    if (self->hidden.data[in->at++] && !self->after_broken)
        return true;
    self->previous = *byte;
    if (match_is_space(*byte) &&
        (self->at_edge || self->in_reasoning || self->options.syntax.calls))
        buffer_add_byte(&self->gap, *byte);
    else
        add_word(self, byte);
    return true;
}

static bool check_memory(reply_splitter *self) {
    self->lacks_memory = self->pending.failed || self->hidden.failed || self->gap.failed ||
                         self->out.failed || self->names.failed || call_lacks_memory(&self->call);
    return !self->lacks_memory;
}

static void run(reply_splitter *self) {
    self->in.text = buffer_string(&self->pending);
    self->in.size = self->pending.size;
    self->in.names = &self->names;
    while (check_memory(self) && step(self)) {
    }
    if (self->in.is_end && !self->after_call)
        add_text(self, "", 0);
    if (!check_memory(self))
        return;
    flush(self);
    size_t done = self->call.head.form ? self->call_at : self->in.at;
    buffer_drop_front(&self->pending, done);
    buffer_drop_front(&self->hidden, done);
    self->in.at -= done;
    self->call_at = 0;
}

void split_start(reply_splitter *self, const split_options *options) {
    const chat_syntax *syntax = &options->syntax;
    *self = (reply_splitter){*options, options->in_reasoning && syntax->reasoning};
    self->at_edge = !options->continues && (syntax->reasoning || syntax->calls);
    self->drops_gap = self->in_reasoning;
    self->has_text = options->continues && !self->in_reasoning;
    self->has_reasoned = options->continues || self->in_reasoning;
    self->previous = options->continues ? ' ' : '\n';
    for (size_t i = 0; syntax->calls && i < json_length(options->tools); i++) {
        const char *name = json_get_string(typing_function_at(options->tools, i), "name");
        if (!name)
            continue;
        buffer_add(&self->names, name, strlen(name) + 1);
        self->name_starts[(uint8_t)*name] |= *name && name[1] ? 1u << (uint8_t)name[1] % 32 : ~0u;
    }
}

/* A control token that may open a call stays in sight if no call comes of it. */
void split_add(reply_splitter *self, const char *text, size_t size, bool is_control) {
    const call_syntax *calls = self->options.syntax.calls;
    buffer_add(&self->pending, text, size);
    char *marks = buffer_extend(&self->hidden, size);
    if (marks)
        memset(marks, is_control && !(calls && syntax_may_open_call(calls, text, size)), size);
    run(self);
}

size_t split_held_text(const reply_splitter *self) {
    size_t gap = self->at_edge && self->drops_gap ? 0 : self->gap.size;
    return self->in_reasoning ? 0 : gap + self->pending.size;
}

void split_finish(reply_splitter *self, bool has_ended) {
    self->in.is_end = true;
    self->in.has_ended = has_ended;
    run(self);
}

void split_free(reply_splitter *self) {
    buffer_free(&self->pending);
    buffer_free(&self->hidden);
    buffer_free(&self->gap);
    buffer_free(&self->out);
    buffer_free(&self->names);
    call_free(&self->call);
}
