/* Each step either settles some text for good or waits for more, and markers are tried in a fixed
 * order. So what comes out does not depend on where the text was cut. */
#include "chat/split.h"

#include "base/system.h"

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
}

static void pass_marker(reply_splitter *self, bool in_reasoning) {
    flush(self);
    buffer_truncate(&self->gap, 0);
    self->in_reasoning = in_reasoning;
    self->at_edge = self->drops_gap = true;
    self->after_call = false;
    self->doubt = DOUBT_NONE;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static match_result take_head(const reply_splitter *self, matcher *in, const call_form **form,
                              bool *is_marked) {
    const call_syntax *calls = self->options.syntax.calls;
    matcher ahead = *in;
    match_result led = match_take_any(&ahead, calls->leads);
    if (led == MATCH_MORE)
        return MATCH_MORE;
    for (*form = calls->forms; (*form)->head; ++*form) {
        call_place place = (*form)->place;
        *is_marked = led || !(*form)->is_bare;
        if ((place == CALL_FIRST && !self->at_edge && !led) ||
            (place == CALL_NEXT && !self->after_call) || (self->in_reasoning && !*is_marked))
            continue;
        match_result found = match_take(&ahead, (*form)->head);
        if (found == MATCH_YES)
            *in = ahead;
        if (found != MATCH_NO)
            return found;
    }
    return MATCH_NO;
}

static match_result open_call(reply_splitter *self) {
    const call_form *form;
    bool is_marked;
    matcher ahead = self->in;
    match_result found = take_head(self, &ahead, &form, &is_marked);
    if (found == MATCH_YES && self->in_reasoning) {
        self->doubt = DOUBT_WAITING;
        self->doubt_checked = 0;
    } else if (found == MATCH_YES) {
        call_start(&self->call, self->options.syntax.calls, form, self->options.tools, is_marked,
                   &ahead);
        self->call_at = self->in.at;
        self->in = ahead;
        self->sent = 0;
        self->is_announced = false;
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

/* What is not a good call is handed over as text, exactly as the model wrote it. */
static void close_call(reply_splitter *self, bool is_whole) {
    if (self->is_announced && !self->sent) /* clients take no arguments at all for "{}" */
        emit(self, (ingle_event){INGLE_EVENT_CALL_ARGUMENTS, .text = "{", .text_size = 1,
                                 .call_index = self->call_count - 1});
    if (self->is_announced)
        emit(self, (ingle_event){INGLE_EVENT_CALL_END, .call_index = self->call_count - 1,
                                 .call_is_whole = is_whole});
    if (is_whole) {
        self->after_call = true;
        self->drops_gap = !self->has_text;
    } else {
        add_text(self, self->in.text + self->call_at, self->in.at - self->call_at);
    }
    call_free(&self->call);
}

static bool read_call(reply_splitter *self) {
    call_reader *call = &self->call;
    call_event event = call_read(call, &self->in);
    if (call_lacks_memory(call))
        return false;
    if (event == CALL_NAMED)
        announce(self);
    if (call->settled > self->sent)
        emit(self, (ingle_event){INGLE_EVENT_CALL_ARGUMENTS,
                                 .text = call->arguments.json.data + self->sent,
                                 .text_size = call->settled - self->sent,
                                 .call_index = self->call_count - 1});
    self->sent = call->settled;
    if (event == CALL_WHOLE || event == CALL_BROKEN)
        close_call(self, event == CALL_WHOLE);
    return event != CALL_MORE;
}

/* Reasoning may hold a draft of a call, but some models also begin a real one without ending their
 * reasoning. The closing tag tells the first, and the end of the turn the second. */
static bool resolve_doubt(reply_splitter *self) {
    matcher ahead = self->in;
    match_result closes = MATCH_NO;
    for (ahead.at += self->doubt_checked; ahead.at < ahead.size; ahead.at++, self->doubt_checked++)
        if ((closes = match_peek(&ahead, self->options.syntax.reasoning->close)) != MATCH_NO)
            break;
    if (closes != MATCH_YES && !ahead.is_end)
        return false;
    if (closes != MATCH_YES && self->has_ended)
        pass_marker(self, false);
    else
        self->doubt = DOUBT_DISMISSED;
    return true;
}

/* ---- Steps ----------------------------------------------------------------------------------- */

/* Either tag counts at an edge, and the closing one in reasoning. Elsewhere the model is only
 * talking about tags. */
static match_result take_tag(reply_splitter *self) {
    const reasoning_syntax *tags = self->options.syntax.reasoning;
    match_result found = self->at_edge ? match_take(&self->in, tags->open) : MATCH_NO;
    bool opens = found == MATCH_YES;
    if (found == MATCH_NO && (self->at_edge || self->in_reasoning))
        found = match_take(&self->in, tags->close);
    if (found == MATCH_NO && !self->in_reasoning)
        found = match_take_any(&self->in, tags->headers);
    if (found == MATCH_YES)
        pass_marker(self, opens);
    return found;
}

static match_result take_marker(reply_splitter *self) {
    const chat_syntax *syntax = &self->options.syntax;
    if (self->options.is_json && self->has_text)
        return MATCH_NO;
    match_result found = syntax->reasoning ? take_tag(self) : MATCH_NO;
    if (found == MATCH_NO && syntax->calls && self->doubt == DOUBT_NONE)
        found = open_call(self);
    if (found == MATCH_NO && syntax->calls && self->after_call &&
        (found = match_take_any(&self->in, syntax->calls->closers)) == MATCH_YES)
        buffer_truncate(&self->gap, 0);
    return found;
}

static bool step(reply_splitter *self) {
    matcher *in = &self->in;
    if (self->call.form)
        return read_call(self);
    if (self->doubt == DOUBT_WAITING)
        return resolve_doubt(self);
    if (in->at == in->size)
        return false;
    const char *byte = in->text + in->at;
    match_result found = match_is_space(*byte) ? MATCH_NO : take_marker(self);
    if (found != MATCH_NO)
        return found == MATCH_YES;
    if (self->hidden.data[in->at++])
        return true;
    if (match_is_space(*byte) &&
        (self->at_edge || self->in_reasoning || self->options.syntax.calls))
        buffer_add_byte(&self->gap, *byte);
    else
        add_text(self, byte, 1);
    return true;
}

static bool check_memory(reply_splitter *self) {
    self->lacks_memory = self->pending.failed || self->hidden.failed || self->gap.failed ||
                         self->out.failed || call_lacks_memory(&self->call);
    return !self->lacks_memory;
}

static void run(reply_splitter *self) {
    self->in.text = buffer_string(&self->pending);
    self->in.size = self->pending.size;
    while (check_memory(self) && step(self)) {
    }
    if (self->in.is_end && !self->after_call)
        add_text(self, "", 0);
    if (!check_memory(self))
        return;
    flush(self);
    size_t done = self->call.form ? self->call_at : self->in.at;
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
    self->has_ended = has_ended;
    run(self);
}

void split_free(reply_splitter *self) {
    buffer_free(&self->pending);
    buffer_free(&self->hidden);
    buffer_free(&self->gap);
    buffer_free(&self->out);
    call_free(&self->call);
}
