#include "chat/call.h"

#include <string.h>

/* Each stage reads on, and returns CALL_READING once it has handed over to another. */
enum { NAME, ENVELOPE, ENVELOPE_VALUE, ARGUMENTS, TAG, TAGGED_VALUE, TAIL };

static call_event go_to(call_reader *call, int stage) {
    call->stage = stage;
    return CALL_READING;
}

static call_event stall(match_result found) {
    return found == MATCH_MORE ? CALL_MORE : CALL_BROKEN;
}

static call_event announce(call_reader *call) {
    const char *prefix = call->syntax->name_prefix;
    if (prefix && string_starts_with(buffer_string(&call->name), prefix))
        buffer_drop_front(&call->name, strlen(prefix));
    const char *name = buffer_string(&call->name);
    if (!*name || strlen(name) < call->name.size || call->name.size > MATCH_MAX_RUN_BYTES)
        return CALL_BROKEN;
    call->function = typing_find_function(call->tools, name);
    if (!call->function && !call->any_name)
        return CALL_BROKEN;
    call_body body = call->form->body;
    call->stage = body == BODY_ENVELOPE ? ENVELOPE : body == BODY_TAGS ? TAG : ARGUMENTS;
    return CALL_NAMED;
}

/* The latest key of the outermost object. */
static const char *key_of(call_reader *call, const literal_reader *reader) {
    buffer_truncate(&call->text, 0);
    literal_unquote(&call->text, reader->json.data + reader->key_at,
                    reader->key_end - reader->key_at);
    return buffer_string(&call->text);
}

/* ---- Arguments that show their own types ----------------------------------------------------- */

/* A string is held back if it may yet have to lose its quotes. */
static void settle(call_reader *call) {
    const literal_reader *reader = &call->arguments;
    bool holds = reader->value_at && reader->json.data[reader->value_at] == '"' && call->types &&
                 !(call->types & TYPE_STRING);
    call->settled = holds ? reader->value_at : reader->json.size;
}

static literal_event read_object(call_reader *call, matcher *in) {
    literal_reader *reader = &call->arguments;
    if (!reader->json.size) {
        match_result opens = match_peek(in, reader->dialect == LITERAL_KEYWORDS ? "(" : " {");
        if (opens != MATCH_YES)
            return opens == MATCH_MORE ? LITERAL_MORE : LITERAL_BAD;
    }
    for (;;) {
        literal_event event = literal_read(reader, in);
        if (reader->json.failed)
            return LITERAL_BAD;
        if (event == LITERAL_KEY) {
            call->types = typing_allowed(call->function, key_of(call, reader));
        } else if (event == LITERAL_MEMBER) {
            typing_mend(&reader->json, reader->value_at, call->types);
        } else {
            settle(call);
            call->settled -= event == LITERAL_DONE;
            return event;
        }
    }
}

static call_event read_arguments(call_reader *call, matcher *in) {
    literal_event event = read_object(call, in);
    if (event == LITERAL_DONE)
        return go_to(call, call->form->body == BODY_ENVELOPE ? ENVELOPE : TAIL);
    return event == LITERAL_MORE ? CALL_MORE : CALL_BROKEN;
}

/* ---- A JSON object around the name and the arguments ----------------------------------------- */

typedef enum member { MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_IDLE, MEMBER_UNKNOWN } member;

static member member_of(call_reader *call) {
    const char *key = key_of(call, &call->envelope);
    if (strcmp(key, "name") == 0)
        return call->name.size ? MEMBER_UNKNOWN : MEMBER_NAME;
    if (strcmp(key, "arguments") == 0 || strcmp(key, "parameters") == 0)
        return call->has_arguments ? MEMBER_UNKNOWN : MEMBER_ARGUMENTS;
    return strcmp(key, "id") == 0 || strcmp(key, "type") == 0 ? MEMBER_IDLE : MEMBER_UNKNOWN;
}

static call_event take_member(call_reader *call) {
    const char *value = call->envelope.json.data + call->envelope.value_at;
    size_t size = call->envelope.json.size - call->envelope.value_at;
    member kind = member_of(call);
    if (kind == MEMBER_NAME) {
        if (*value == '"')
            literal_unquote(&call->name, value, size);
        return announce(call);
    }
    if (kind == MEMBER_ARGUMENTS) {
        call->has_arguments = true;
        if (*value == '"')
            literal_unquote(&call->early, value, size);
        else if (*value != 'n')
            buffer_add(&call->early, value, size);
    }
    return CALL_READING;
}

static call_event close_envelope(call_reader *call) {
    if (!call->name.size)
        return CALL_BROKEN;
    if (call->arguments.json.size)
        return go_to(call, TAIL);
    buffer_add_string(&call->early, call->early.size ? "" : "{}");
    matcher in = {buffer_string(&call->early), call->early.size, .is_end = true};
    bool is_whole =
        read_object(call, &in) == LITERAL_DONE && match_take(&in, " ") && in.at == in.size;
    return is_whole ? go_to(call, TAIL) : CALL_BROKEN;
}

/* Arguments stream only if they are an object and follow the name, as they nearly always do. */
static call_event read_envelope_value(call_reader *call, matcher *in) {
    match_result is_object = match_peek(in, " {");
    if (is_object != MATCH_YES)
        return is_object == MATCH_MORE ? CALL_MORE : go_to(call, ENVELOPE);
    call->has_arguments = true;
    literal_skip_value(&call->envelope);
    return go_to(call, ARGUMENTS);
}

static call_event read_envelope(call_reader *call, matcher *in) {
    switch (literal_read(&call->envelope, in)) {
    case LITERAL_KEY:
        if (member_of(call) == MEMBER_UNKNOWN)
            return CALL_BROKEN;
        return member_of(call) == MEMBER_ARGUMENTS && call->name.size ? go_to(call, ENVELOPE_VALUE)
                                                                      : CALL_READING;
    case LITERAL_MEMBER:
        return take_member(call);
    case LITERAL_DONE:
        return close_envelope(call);
    case LITERAL_MORE:
        return CALL_MORE;
    default:
        return CALL_BROKEN;
    }
}

/* ---- Bare values between tags ---------------------------------------------------------------- */

static call_event read_tag(call_reader *call, matcher *in) {
    buffer *json = &call->arguments.json;
    match_result found = match_take(in, call->syntax->tags.key);
    if (found == MATCH_YES) {
        buffer_add_string(json, json->size ? ", " : "{");
        literal_quote(json, in->kept, in->kept_size);
        buffer_add_string(json, ": ");
        call->settled = json->size;
        buffer_truncate(&call->text, 0);
        buffer_add(&call->text, in->kept, in->kept_size);
        call->types = typing_allowed(call->function, buffer_string(&call->text));
        buffer_truncate(&call->text, 0);
        call->in_quotes = false;
        return go_to(call, TAGGED_VALUE);
    }
    if (found == MATCH_MORE || (found = match_take(in, call->syntax->tags.end)) != MATCH_YES)
        return stall(found);
    buffer_add_string(json, json->size ? "}" : "{}");
    return go_to(call, TAIL);
}

/* A closing tag belongs to the value unless another key or the end of the call follows it. */
static match_result take_value_end(const call_syntax *syntax, matcher *in) {
    matcher ahead = *in;
    match_result found = match_take(&ahead, syntax->tags.value_end);
    if (found == MATCH_YES && (found = match_peek(&ahead, syntax->tags.key)) == MATCH_NO)
        found = match_peek(&ahead, syntax->tags.end);
    if (found == MATCH_YES)
        *in = ahead;
    return found;
}

static call_event read_tagged_value(call_reader *call, matcher *in) {
    buffer *json = &call->arguments.json;
    match_result ends;
    while ((ends = take_value_end(call->syntax, in)) == MATCH_NO && in->at < in->size) {
        buffer_add_byte(&call->text, in->text[in->at++]);
        if (!call->in_quotes && !typing_is_string(call->types, call->text.size))
            continue;
        buffer_add_string(json, call->in_quotes ? "" : "\"");
        call->in_quotes = true;
        literal_escape(json, call->text.data, call->text.size);
        buffer_truncate(&call->text, 0);
    }
    if (ends == MATCH_YES && call->in_quotes)
        buffer_add_byte(json, '"');
    else if (ends == MATCH_YES)
        typing_add_text(json, call->types, &call->text);
    call->settled = json->size;
    return ends == MATCH_YES ? go_to(call, TAG) : stall(ends);
}

/* ---- The whole call -------------------------------------------------------------------------- */

static call_event read_tail(call_reader *call, matcher *in) {
    bool is_end = in->is_end;
    in->is_end = false;
    match_result found = call->form->tail ? match_take(in, call->form->tail) : MATCH_YES;
    in->is_end = is_end;
    if (found == MATCH_MORE && is_end)
        in->at = in->size;
    else if (found != MATCH_YES)
        return stall(found);
    call->settled = call->arguments.json.size;
    return CALL_WHOLE;
}

void call_start(call_reader *call, const call_syntax *syntax, const call_form *form,
                const json_object *tools, bool any_name, const matcher *in) {
    *call = (call_reader){syntax, form, tools, any_name};
    call->arguments.dialect = form->body == BODY_KEYWORDS ? LITERAL_KEYWORDS
                              : form->body == BODY_GEMMA  ? LITERAL_GEMMA
                                                          : LITERAL_JSON;
    if (form->body == BODY_ENVELOPE)
        call->stage = ENVELOPE;
    else
        buffer_add(&call->name, in->kept, in->kept_size);
}

call_event call_read(call_reader *call, matcher *in) {
    static call_event (*const stages[])(call_reader *, matcher *) = {
        [ENVELOPE] = read_envelope,         [ENVELOPE_VALUE] = read_envelope_value,
        [ARGUMENTS] = read_arguments,       [TAG] = read_tag,
        [TAGGED_VALUE] = read_tagged_value, [TAIL] = read_tail,
    };
    call_event event = call->stage == NAME ? announce(call) : CALL_READING;
    while (event == CALL_READING && !call_lacks_memory(call))
        event = stages[call->stage](call, in);
    return call_lacks_memory(call) ? CALL_MORE : event;
}

bool call_lacks_memory(const call_reader *call) {
    return call->name.failed || call->arguments.json.failed || call->text.failed ||
           call->envelope.json.failed || call->early.failed;
}

void call_free(call_reader *call) {
    buffer_free(&call->name);
    buffer_free(&call->arguments.json);
    buffer_free(&call->text);
    buffer_free(&call->envelope.json);
    buffer_free(&call->early);
    *call = (call_reader){0};
}
