#include "chat/call.h"

#include "chat/fit.h"
#include "chat/pattern.h"
#include "chat/tags.h"

#include <string.h>

#define NAMESPACE "functions." /* which models that know it write in any syntax */

/* Each stage reads on, and returns CALL_READING once it has handed over to another. */
enum { NAME, BODY, ENVELOPE, ENVELOPE_VALUE, INNER_ENVELOPE, ARGUMENTS, TAG, TAGGED_VALUE, TAIL };

static call_event go_to(call_reader *call, int stage) {
    call->stage = stage;
    return CALL_READING;
}

static call_event stall(match_result found) {
    return found == MATCH_MORE ? CALL_MORE : CALL_BROKEN;
}

static bool is_envelope(const call_reader *call) {
    return call->head.form->body == BODY_ENVELOPE;
}

/* ---- The tool -------------------------------------------------------------------------------- */

/* A strict tool's grammar knows a call by a name that is plainly spelt, and comes first. */
static bool begins_plainly(const call_reader *call) {
    const buffer *json = &call->envelope.json;
    matcher in = {buffer_string(json), json->size, .is_end = true, .names = &call->name};
    return !call->envelope.is_mended && !call->is_reshaped &&
           match_take(&in, "{ " MAYBE("\"type\" : \"function\" , ") "\"name\" : \"" KNOWN "\"");
}

static void list_keys(call_reader *call) {
    json_object *schema = json_get(call->function, "parameters");
    json_object *properties = json_get(schema, "properties");
    json_object *others = json_get(schema, "additionalProperties");
    json_object_iter member;
    call->is_open = json_object_is_type(others, json_type_object) ||
                    json_object_get_boolean(others) || json_get(schema, "patternProperties") ||
                    !json_object_is_type(properties, json_type_object);
    if (json_object_is_type(properties, json_type_object)) {
        json_object_object_foreachC(properties, member) {
            buffer_add(&call->keys, member.key, strlen(member.key) + 1);
        }
    }
}

/* Without the marker between them, a call's id runs on from the name. A word would be another tool.
 */
static void drop_id(call_reader *call) {
    static const char digits[] = "0123456789";
    size_t size = call->syntax->garbled->id_bytes;
    if (!size || call->name.size <= size || is_envelope(call) ||
        typing_find_function(call->tools, call->name.data))
        return;
    char *id = call->name.data + call->name.size - size, first = *id;
    matcher in = {id, size, .is_end = true};
    bool is_id = match_take(&in, WORD) && in.at == size && !strpbrk(id, "_-.") &&
                 strcspn(id, digits) < size - 1;
    *id = '\0';
    if (is_id && typing_find_function(call->tools, call->name.data)) {
        buffer_truncate(&call->name, call->name.size - size);
        call->head.is_guarded = false;
    } else {
        *id = first;
    }
}

static call_event announce(call_reader *call) {
    const char *prefix = call->syntax->name_prefix, *whole = buffer_string(&call->name);
    if (!prefix && string_starts_with(whole, NAMESPACE) &&
        !typing_find_function(call->tools, whole) &&
        typing_find_function(call->tools, whole + strlen(NAMESPACE))) {
        prefix = NAMESPACE;
        call->head.is_guarded = false;
    }
    if (prefix && string_starts_with(buffer_string(&call->name), prefix))
        buffer_drop_front(&call->name, strlen(prefix));
    drop_id(call);
    const char *name = buffer_string(&call->name);
    if (!*name || strlen(name) < call->name.size || call->name.size > MATCH_MAX_RUN_BYTES)
        return CALL_BROKEN;
    call->function = typing_find_function(call->tools, name);
    if (!call->function && !call->head.is_marked)
        return CALL_BROKEN;
    call->is_strict = typing_is_strict(call->tools, name);
    call->head.is_guarded &= !is_envelope(call) || begins_plainly(call);
    call->is_exact |= call->is_strict && call->head.is_guarded;
    call->arguments.is_lenient = call->envelope.is_lenient = !call->is_exact;
    list_keys(call);
    call->stage = is_envelope(call) ? ENVELOPE : BODY;
    return CALL_NAMED;
}

void call_note_key(call_reader *call) {
    const char *key = buffer_string(&call->key);
    call->types = typing_allowed(call->function, key);
    if (!match_has_name(&call->keys, key, call->key.size))
        call->has_others = true;
    else if (!match_has_name(&call->given, key, call->key.size))
        buffer_add(&call->given, key, call->key.size + 1);
}

static bool has_required(const call_reader *call) {
    json_object *required = json_get(json_get(call->function, "parameters"), "required");
    for (size_t i = 0; i < json_length(required); i++) {
        json_object *item = json_object_array_get_idx(required, i);
        const char *key =
            json_object_is_type(item, json_type_string) ? json_object_get_string(item) : NULL;
        if (key && !match_has_name(&call->given, key, strlen(key)))
            return false;
    }
    return true;
}

/* Whether a parameter that has not come could be the one whose key was dropped. */
static bool may_have_lost_key(const call_reader *call) {
    for (size_t at = 0, size; call->stray_types && at < call->keys.size; at += size + 1) {
        const char *key = call->keys.data + at;
        size = strlen(key);
        unsigned types = typing_allowed(call->function, key);
        if ((!types || types & call->stray_types) && !match_has_name(&call->given, key, size))
            return true;
    }
    return false;
}

/* A tool's own definition looks like a call in which no key is one of its parameters. */
static call_event judge(call_reader *call) {
    bool is_definition = call->has_others && !call->given.size && !call->is_open;
    if ((call->is_unclosed && !has_required(call)) || may_have_lost_key(call) ||
        (call->head.is_tentative && is_definition) ||
        (call->is_strict && !call->head.is_guarded &&
         !fit_arguments(call->function, &call->arguments.json)))
        return CALL_BROKEN;
    call->settled = call->arguments.json.size;
    return CALL_WHOLE;
}

/* The latest key of the outermost object. */
static const char *key_of(call_reader *call, const literal_reader *reader) {
    buffer_truncate(&call->key, 0);
    literal_unquote(&call->key, reader->json.data + reader->key_at,
                    reader->key_end - reader->key_at);
    return buffer_string(&call->key);
}

/* Whether the model shows that it is done with a call that it has not closed. Where calls have a
 * closing marker, the mere end of the turn shows that only once the arguments are complete. */
static match_result peek_done(const call_reader *call, const matcher *in, bool has_arguments) {
    const call_syntax *syntax = call->syntax;
    if (call->is_exact)
        return MATCH_NO;
    match_result found = match_peek(in, syntax->garbled->closers);
    if (found == MATCH_NO)
        found = match_peek(in, " " ONE("]" OR "; {" OR WRAPPER_CLOSE));
    if (found == MATCH_NO)
        found = match_peek(in, syntax->garbled->opener);
    bool has_closer = syntax->forms->tail || syntax->tags.end;
    return found == MATCH_NO && (has_arguments || !has_closer) ? match_peek(in, " " TURN_END)
                                                               : found;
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
    for (;;) {
        literal_event event = literal_read(reader, in);
        if (reader->json.failed)
            return LITERAL_BAD;
        if (event == LITERAL_KEY) {
            key_of(call, reader);
            call_note_key(call);
            reader->takes_bare_text = call->types == TYPE_STRING;
        } else if (event == LITERAL_MEMBER) {
            if (!call->is_strict || !call->is_exact) /* or else its grammar has seen to the type */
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
    if (event == LITERAL_BAD && literal_lacks_only_end(&call->arguments)) {
        match_result is_done = peek_done(call, in, false);
        if (is_done != MATCH_YES)
            return stall(is_done);
        buffer_add_byte(&call->arguments.json, '}');
        call->is_unclosed = true;
    } else if (event != LITERAL_DONE) {
        return event == LITERAL_MORE ? CALL_MORE : CALL_BROKEN;
    }
    return go_to(call, is_envelope(call) && !call->is_flat ? ENVELOPE : TAIL);
}

/* After the name. A model may write the arguments in another notation than its own, or none. */
static call_event read_body(call_reader *call, matcher *in) {
    const call_syntax *syntax = call->syntax;
    call_body body = call->head.form->body;
    matcher ahead = *in;
    ahead.names = &call->name;
    if ((!call->is_exact && (match_take(&ahead, syntax->garbled->joints) == MATCH_MORE ||
                             match_take(&ahead, " (@ {") == MATCH_MORE)) ||
        match_peek(&ahead, " ") == MATCH_MORE)
        return CALL_MORE;
    in->at = ahead.at;
    bool has_braces = match_peek(in, " {"), has_keywords = match_peek(in, " (");
    if (call->is_exact ? body == BODY_TAGS : syntax->tags.key && !has_braces && !has_keywords)
        return go_to(call, TAG);
    if (call->is_exact ? body == BODY_KEYWORDS ? has_keywords : has_braces
                       : has_braces || has_keywords) {
        call->arguments.dialect = syntax->forms->body == BODY_GEMMA ? LITERAL_GEMMA
                                  : has_keywords                    ? LITERAL_KEYWORDS
                                                                    : LITERAL_JSON;
        return go_to(call, ARGUMENTS);
    }
    match_result is_done = peek_done(call, in, false);
    if (is_done != MATCH_YES)
        return stall(is_done);
    buffer_add_string(&call->arguments.json, "{}");
    call->is_unclosed = true;
    return go_to(call, TAIL);
}

/* ---- A JSON object around the name and the arguments ----------------------------------------- */

typedef enum member {
    MEMBER_NAME,
    MEMBER_INNER, /* the name, or an envelope in this one */
    MEMBER_ARGUMENTS,
    MEMBER_IDLE,
    MEMBER_FLAT, /* an argument that lacks the object around it */
    MEMBER_UNKNOWN
} member;

static bool is_among(const buffer *key, const char *words) {
    matcher in = {buffer_string(key), key->size, .is_end = true};
    return match_take(&in, words) && in.at == in.size;
}

static member member_of(call_reader *call) {
    const char *key = key_of(call, &call->envelope);
    bool has_name = call->name.size;
    if (is_among(&call->key, ONE("arguments" OR "parameters")))
        return call->has_arguments ? MEMBER_UNKNOWN : MEMBER_ARGUMENTS;
    if (!call->is_exact && !call->has_arguments && match_has_name(&call->keys, key, call->key.size))
        return MEMBER_FLAT;
    if (is_among(&call->key, ONE("id" OR "type")))
        return MEMBER_IDLE;
    if (strcmp(key, "name") == 0 && !has_name)
        return MEMBER_NAME;
    if (call->is_exact || call->has_arguments)
        return MEMBER_UNKNOWN;
    if (has_name)
        return is_among(&call->key, ONE("args" OR "params" OR "input")) ? MEMBER_ARGUMENTS
                                                                        : MEMBER_UNKNOWN;
    return is_among(&call->key, ONE("function" OR "tool") MAYBE("_name" OR "_calls" OR "_call"))
               ? MEMBER_INNER
               : MEMBER_UNKNOWN;
}

static call_event take_member(call_reader *call) {
    const char *value = call->envelope.json.data + call->envelope.value_at;
    size_t size = call->envelope.json.size - call->envelope.value_at;
    member kind = member_of(call);
    if (kind == MEMBER_NAME || kind == MEMBER_INNER) {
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
    if (!call->name.size || (call->head.is_tentative && !call->has_arguments))
        return CALL_BROKEN;
    if (call->arguments.json.size)
        return go_to(call, TAIL);
    buffer_add_string(&call->early, call->early.size ? "" : "{}");
    matcher in = {buffer_string(&call->early), call->early.size, .is_end = true};
    bool is_whole = match_peek(&in, " {") && read_object(call, &in) == LITERAL_DONE &&
                    match_take(&in, " ") && in.at == in.size;
    return is_whole ? go_to(call, TAIL) : CALL_BROKEN;
}

/* Arguments stream only if they are an object and follow the name, as they nearly always do. */
static call_event read_envelope_value(call_reader *call, matcher *in) {
    match_result is_object =
        call->is_exact ? match_peek(in, " {") : match_take(in, " " MAYBE("{@{") "@{");
    if (is_object != MATCH_YES)
        return is_object == MATCH_MORE ? CALL_MORE : go_to(call, ENVELOPE);
    call->has_arguments = true;
    literal_skip_value(&call->envelope);
    return go_to(call, ARGUMENTS);
}

/* The brackets that close the outer one are dropped after the call, as any that are left over. */
static call_event read_inner_envelope(call_reader *call, matcher *in) {
    match_result is_object = match_take(in, " " MAYBE("[ ") "@{");
    if (is_object == MATCH_YES) {
        buffer_free(&call->envelope.json);
        call->envelope = (literal_reader){.is_lenient = true};
        call->is_reshaped = true;
    }
    return is_object == MATCH_MORE ? CALL_MORE : go_to(call, ENVELOPE);
}

static call_event take_key(call_reader *call) {
    const literal_reader *envelope = &call->envelope;
    switch (member_of(call)) {
    case MEMBER_UNKNOWN:
        return CALL_BROKEN;
    case MEMBER_INNER:
        return go_to(call, INNER_ENVELOPE);
    case MEMBER_ARGUMENTS:
        return call->name.size ? go_to(call, ENVELOPE_VALUE) : CALL_READING;
    case MEMBER_FLAT:
        if (!call->head.is_marked)
            return CALL_BROKEN;
        buffer_add_format(&call->early, "{%s", envelope->json.data + envelope->key_at);
        read_object(call, &(matcher){buffer_string(&call->early), call->early.size});
        call->is_flat = true;
        return go_to(call, ARGUMENTS);
    default:
        return CALL_READING;
    }
}

static call_event read_envelope(call_reader *call, matcher *in) {
    if (!call->envelope.json.size && !call->is_exact) {
        match_result is_doubled = match_take(in, "{@{");
        if (is_doubled == MATCH_MORE)
            return CALL_MORE;
        bool lacks_brace = match_peek(in, "\"") == MATCH_YES;
        if (lacks_brace)
            literal_read(&call->envelope, &(matcher){"{", 1});
        call->is_reshaped |= is_doubled || lacks_brace;
    }
    switch (literal_read(&call->envelope, in)) {
    case LITERAL_KEY:
        return take_key(call);
    case LITERAL_MEMBER:
        return take_member(call);
    case LITERAL_DONE:
        return close_envelope(call);
    case LITERAL_MORE:
        return CALL_MORE;
    default:
        break;
    }
    match_result is_done = literal_lacks_only_end(&call->envelope)
                               ? peek_done(call, in, call->has_arguments)
                               : MATCH_NO;
    if (is_done == MATCH_NO && !call->is_exact && call->has_arguments && call->envelope.depth == 1)
        is_done = match_peek(in, "{ \"name\"");
    call->is_unclosed |= is_done == MATCH_YES;
    return is_done == MATCH_YES ? close_envelope(call) : stall(is_done);
}

/* ---- Bare values between tags ---------------------------------------------------------------- */

static call_event read_tag(call_reader *call, matcher *in) {
    buffer *json = &call->arguments.json;
    match_result found = tags_take_key(call, in);
    call->settled = json->size;
    if (found == MATCH_YES)
        return go_to(call, TAGGED_VALUE);
    if (found == MATCH_NO && !call->is_exact &&
        (found = match_take(in, call->syntax->garbled->early_end)) == MATCH_YES)
        return CALL_READING;
    bool is_closed = found == MATCH_NO && (found = match_take(in, call->syntax->tags.end));
    if (found == MATCH_NO)
        found = peek_done(call, in, json->size || (call->function && !call->keys.size));
    if (found == MATCH_NO && !call->is_exact && json->size)
        found = match_peek(in, call->syntax->garbled->end);
    if (found != MATCH_YES)
        return stall(found);
    buffer_add_string(json, json->size ? "}" : "{}");
    call->is_unclosed |= !is_closed;
    return call->head.is_tentative && (!is_closed || call->head.is_wrapped) ? go_to(call, TAIL)
                                                                            : judge(call);
}

static call_event read_tagged_value(call_reader *call, matcher *in) {
    match_result ends = tags_take_value(call, in);
    call->settled = call->arguments.json.size;
    return ends == MATCH_YES ? go_to(call, TAG) : stall(ends);
}

/* ---- The whole call -------------------------------------------------------------------------- */

#define BRACKETS ANY(" " ONE("}" OR "]" OR ")"))

/* The beginning of the tail does as well, at the end of the text. */
static match_result take_own_tail(const call_reader *call, matcher *in) {
    bool is_end = in->is_end;
    in->is_end = false;
    match_result found = match_take(in, call->head.form->tail);
    in->is_end = is_end;
    if (found != MATCH_MORE || !is_end)
        return found;
    in->at = in->size;
    return MATCH_YES;
}

/* What looked like a call is one if a closing marker follows; or if it began the answer, and
 * nothing follows but more calls. */
static match_result peek_proof(const call_reader *call, const matcher *in) {
    matcher ahead = *in;
    match_result found = match_take(&ahead, BRACKETS);
    if (found == MATCH_YES &&
        (found = match_peek(&ahead, call->syntax->garbled->closers)) == MATCH_NO &&
        call->head.at_edge)
        found = match_peek(&ahead, ANY(" " ONE(WRAPPER_CLOSE)) " " MAYBE(", " OR "; ")
                                       ONE(TURN_END OR MAYBE(WRAPPER_OPEN OR WORD "\n") " " ONE(
                                           "{ \"name\" : \"" KNOWN "\"" OR KNOWN ONE("(" OR "{"))));
    return found;
}

/* With no marker to say so, the arguments may only seem to have ended, at a stray bracket. */
static match_result peek_no_more(const call_reader *call, const matcher *in) {
    matcher ahead = *in;
    if (match_take(&ahead, BRACKETS) == MATCH_MORE)
        return MATCH_MORE;
    match_result goes_on = match_peek(
        &ahead, ONE("\"" OR "'" OR " , " ONE("\"" OR "'" OR WORD " " ONE(":" OR "=" NOT("=")))));
    if (goes_on == MATCH_NO && is_envelope(call) && !call->has_arguments && !call->is_flat)
        goes_on = match_peek(&ahead, MAYBE(" ,") " { " NOT("\"name\""));
    if (goes_on != MATCH_NO)
        return goes_on == MATCH_MORE ? MATCH_MORE : MATCH_NO;
    if (!call->syntax->forms->tail || is_envelope(call) || ahead.at == ahead.size)
        return MATCH_YES;
    match_result found = peek_done(call, &ahead, true);
    return found == MATCH_NO ? match_peek(&ahead, ONE("\n" OR "\r")) : found;
}

static match_result take_tail(const call_reader *call, matcher *in) {
    const char *tail = call->head.form->tail;
    if (call->head.is_tentative)
        return peek_proof(call, in);
    match_result found = tail ? take_own_tail(call, in) : call->is_exact ? MATCH_YES : MATCH_NO;
    return found != MATCH_NO || call->is_exact ? found : peek_no_more(call, in);
}

static call_event read_tail(call_reader *call, matcher *in) {
    match_result found = take_tail(call, in);
    return found == MATCH_YES ? judge(call) : stall(found);
}

void call_start(call_reader *call, const call_syntax *syntax, const call_head *head,
                const json_object *tools, bool is_exact) {
    *call = (call_reader){syntax, *head, tools, is_exact};
    call->envelope.is_lenient = !is_exact;
    if (is_envelope(call))
        call->stage = ENVELOPE;
    else
        buffer_add(&call->name, head->name, head->name_size);
}

call_event call_read(call_reader *call, matcher *in) {
    static call_event (*const stages[])(call_reader *, matcher *) = {
        [BODY] = read_body,
        [ENVELOPE] = read_envelope,
        [ENVELOPE_VALUE] = read_envelope_value,
        [INNER_ENVELOPE] = read_inner_envelope,
        [ARGUMENTS] = read_arguments,
        [TAG] = read_tag,
        [TAGGED_VALUE] = read_tagged_value,
        [TAIL] = read_tail,
    };
    const buffer *tools = in->names;
    call_event event = call->stage == NAME ? announce(call) : CALL_READING;
    while (event == CALL_READING && !call_lacks_memory(call)) {
        in->names = call->stage == TAIL ? tools : &call->keys;
        event = stages[call->stage](call, in);
    }
    in->names = tools;
    return call_lacks_memory(call) ? CALL_MORE : event;
}

bool call_lacks_memory(const call_reader *call) {
    return call->name.failed || call->arguments.json.failed || call->keys.failed ||
           call->given.failed || call->key.failed || call->text.failed ||
           call->envelope.json.failed || call->early.failed;
}

void call_free(call_reader *call) {
    buffer_free(&call->name);
    buffer_free(&call->arguments.json);
    buffer_free(&call->keys);
    buffer_free(&call->given);
    buffer_free(&call->key);
    buffer_free(&call->text);
    buffer_free(&call->envelope.json);
    buffer_free(&call->early);
    *call = (call_reader){0};
}
