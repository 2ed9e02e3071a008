/* Taking images and audio out of messages, and showing the template where they were. */
#include "chat/media.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/data_url.h"
#include "chat/probe.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const medium_words chat_media_words[MEDIUM_COUNT] = {
    {"image", "images", "an image", "images", "see", "image_url", "image/png",
     "[An image is left out: you can read only text.]"},
    {"audio", "audio", "a recording", "recordings", "hear", "audio_url", "audio/wav",
     "[A recording is left out: you cannot hear.]"},
};

/* ---- Taking ---------------------------------------------------------------------------------- */

/* MEDIUM_COUNT for any other part. */
static medium medium_of(const json_object *part) {
    static const char *const types[MEDIUM_COUNT][3] = {{"image_url", "image", "input_image"},
                                                       {"audio_url", "audio", "input_audio"}};
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++)
        for (size_t i = 0; i < COUNT_OF(*types); i++)
            if (message_is_text(json_get(part, "type"), types[kind][i]))
                return kind;
    return MEDIUM_COUNT;
}

static bool is_taken(const chat_media *media, medium kind) {
    return !senses_lack(media->model->senses, NULL, kind);
}

static size_t own_count(const chat_media *media, medium kind) {
    const ingle_conversation *conversation = media->conversation;
    return kind == MEDIUM_AUDIO ? conversation->audio_count : conversation->image_count;
}

/* Templates also know an image by its keys, so none stays. */
static bool become(json_object *part, const char *type, const char *text, ingle_error *error) {
    while (json_object_object_length(part))
        json_object_object_del(part, lh_entry_k(json_object_get_object(part)->head));
    return message_set_string(part, "type", type, error) &&
           (!text || message_set_string(part, "text", text, error));
}

static bool read_text(json_object *string, bool is_url, struct chat_item *found,
                      ingle_error *error) {
    const medium_words *words = &chat_media_words[found->kind];
    buffer *bytes = &found->decoded;
    const char *text = json_object_get_string(string);
    size_t size = (size_t)json_object_get_string_len(string), gap = strspn(text, " \t\r\n");
    if (data_url_is(text + gap))
        return data_url_read(text + gap, size - gap, bytes, error);
    if (!is_url)
        return data_url_read_base64(text, size, bytes, error);
    return MESSAGE_REFUSE(error,
                          " names %s by a URL or a path, which is not fetched; send the %s itself, "
                          "as \"data:%s;base64,...\"",
                          words->item, words->type, words->example);
}

/* In OpenAI's spellings, transformers', and those of MCP and Anthropic. */
static const struct {
    const char *key, *inner;
    bool is_url;
} places[] = {{"image_url", "url", true}, {"url", NULL, true},  {"image", NULL, true},
              {"path", NULL, true},       {"base64"},           {"data"},
              {"source", "url", true},    {"source", "data"},   {"input_audio", "data"},
              {"audio_url", "url", true}, {"audio", NULL, true}};

/* A part that holds nothing stands for the next of the conversation's own. */
static bool take_own(chat_media *media, const json_object *part, struct chat_item *found) {
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (json_get(part, places[i].key))
            return false;
    size_t *taken = &media->taken[found->kind];
    if (*taken == own_count(media, found->kind))
        return false;
    if (found->kind == MEDIUM_AUDIO)
        found->given.audio = media->conversation->audio[(*taken)++];
    else
        found->given.image = media->conversation->images[(*taken)++];
    return true;
}

static bool read_part(chat_media *media, json_object *part, struct chat_item *found,
                      ingle_error *error) {
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        json_object *value = json_get(part, places[i].key);
        if (places[i].inner && !message_is_string(value))
            value = json_get(value, places[i].inner);
        if (!message_is_string(value))
            continue;
        bool ok = read_text(value, places[i].is_url, found, error);
        if (found->kind == MEDIUM_AUDIO)
            found->given.audio = (ingle_audio){found->decoded.data, found->decoded.size};
        else
            found->given.image = (ingle_image){found->decoded.data, found->decoded.size};
        return ok;
    }
    const medium_words *words = &chat_media_words[found->kind];
    return take_own(media, part, found) ||
           MESSAGE_REFUSE(error, " has no %s: .%s.url must be a data: URL%s", words->type,
                          words->url_key,
                          found->kind == MEDIUM_AUDIO ? ", or .input_audio.data base64" : "");
}

static bool take_part(chat_media *media, json_object *part, medium kind, size_t message,
                      size_t index, ingle_error *error) {
    static const int limits[MEDIUM_COUNT] = {INGLE_MAX_IMAGES, INGLE_MAX_CLIPS};
    if (media->counts[kind]++ == (size_t)limits[kind])
        return error_set(error, INGLE_ERROR_LIMIT, "a conversation may have at most %d %s",
                         limits[kind], chat_media_words[kind].items);
    if (!MEM_GROW(media->all, media->capacity, media->count + 1))
        return error_memory(error);
    if (!media->count)
        snprintf(media->seal, sizeof media->seal, "MEDIA%016" PRIX64, system_random());
    char text[2 * sizeof media->seal];
    snprintf(text, sizeof text, "%s%zuX", media->seal, media->count);
    struct chat_item *found = &media->all[media->count++];
    *found = (struct chat_item){kind, .message = message, .part = index};
    return read_part(media, part, found, error) && become(part, "text", text, error);
}

size_t chat_media_read_seal(const chat_media *media, const char *text, size_t *index) {
    if (*text != *media->seal || !string_starts_with(text, media->seal))
        return 0;
    char *end;
    *index = strtoul(text + strlen(media->seal), &end, 10);
    return *end == 'X' && *index < media->count ? (size_t)(end + 1 - text) : 0;
}

bool chat_item_locate(const struct chat_item *at, ingle_error *error) {
    return at->message == SIZE_MAX
               ? error_prefix(error, "%s[%zu]", chat_media_words[at->kind].field, at->part)
               : error_prefix(error, "messages[%zu].content[%zu]", at->message, at->part);
}

static bool refuse_medium(const chat_media *media, medium kind, ingle_error *error) {
    const char *lack = senses_lack(media->model->senses, media->model->fault, kind);
    return kind == MEDIUM_AUDIO
               ? MESSAGE_REFUSE(error, " is audio, but this model cannot hear: %s", lack)
               : MESSAGE_REFUSE(error, " is an image, but this model %s: %s",
                                media->model->senses ? "cannot see" : "reads only text", lack);
}

static bool leave_note(chat_media *media, json_object *part, medium kind, ingle_error *error) {
    take_own(media, part, &(struct chat_item){kind});
    return become(part, "text", chat_media_words[kind].note, error);
}

static bool take_message(chat_media *media, json_object *message, size_t at, bool is_newest,
                         bool is_last, ingle_error *error) {
    json_object *content = json_get(message, "content");
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        medium kind = medium_of(part);
        if (kind == MEDIUM_COUNT)
            continue;
        bool is_asked = is_newest && (is_last || kind == MEDIUM_IMAGE);
        bool ok = is_taken(media, kind) ? take_part(media, part, kind, at, i, error)
                  : is_asked            ? refuse_medium(media, kind, error)
                                        : leave_note(media, part, kind, error);
        if (!ok)
            return message_locate(error, ".content", i);
    }
    return true;
}

/* Appends those of the conversation's own items that no part has taken. */
static bool append_rest(chat_media *media, medium kind, json_object *parts, ingle_error *error) {
    bool ok = true;
    while (ok && media->taken[kind] < own_count(media, kind)) {
        json_object *part = json_object_new_object();
        size_t index = media->taken[kind];
        ok = message_append(parts, part, error) &&
             ((is_taken(media, kind) ? take_part(media, part, kind, SIZE_MAX, index, error)
                                     : refuse_medium(media, kind, error)) ||
              message_locate(error, chat_media_words[kind].field, index));
    }
    return ok;
}

/* Images go before a message's content and audio after it, as their models were trained. */
static bool take_rest(chat_media *media, json_object *message, ingle_error *error) {
    if (!message)
        return MESSAGE_REFUSE(error, "images and audio need a message of the user's to go with");
    json_object *content = json_get(message, "content"), *parts = json_object_new_array();
    bool ok = append_rest(media, MEDIUM_IMAGE, parts, error);
    bool is_list = json_object_is_type(content, json_type_array);
    if (ok && content && !is_list && !message_is_text(content, ""))
        ok = message_append(parts, json_object_get(content), error);
    for (size_t i = 0; ok && i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        ok = message_append(parts, part ? json_object_get(part) : json_object_new_object(), error);
    }
    ok = ok && append_rest(media, MEDIUM_AUDIO, parts, error);
    return message_set(message, "content", parts, ok ? error : NULL) && ok;
}

/* Once the model has answered or called a tool, a refusal would end the conversation for good. */
bool chat_media_take(chat_media *media, json_object *messages, ingle_error *error) {
    const ingle_conversation *conversation = media->conversation;
    size_t count = json_length(messages);
    json_object *newest = NULL;
    bool is_answered = false;
    for (size_t at = count; !newest && at-- > 0;) {
        json_object *message = json_object_array_get_idx(messages, at);
        newest = message_has_role(message, "user") ? message : NULL;
        is_answered |= !newest && !message_is_system(message) &&
                       (at + 1 < count || !conversation->continue_final_message);
    }
    if (conversation->image_count && !conversation->images)
        return MESSAGE_REFUSE(error, "images is NULL, but image_count is not 0");
    if (conversation->audio_count && !conversation->audio)
        return MESSAGE_REFUSE(error, "audio is NULL, but audio_count is not 0");
    for (size_t at = 0; at < count; at++) {
        json_object *message = json_object_array_get_idx(messages, at);
        if (!take_message(media, message, at, message == newest && !is_answered, at + 1 == count,
                          error))
            return message_locate(error, "messages", at);
    }
    return (media->taken[MEDIUM_IMAGE] == conversation->image_count &&
            media->taken[MEDIUM_AUDIO] == conversation->audio_count) ||
           take_rest(media, newest, error);
}

/* ---- Showing --------------------------------------------------------------------------------- */

#define PARTS(type)                                                         \
    "[{\"type\":\"text\",\"text\":\"FIRST_TEXT\"},{\"type\":\"" type "\"}," \
    "{\"type\":\"text\",\"text\":\"SECOND_TEXT\"}]"

static bool has_one_marker(const prober *probe, const char *marker) {
    const char *found = strstr(buffer_string(&probe->text), marker);
    return found && !strstr(found + 1, marker) && probe_has(probe, "FIRST_TEXT") &&
           probe_has(probe, "SECOND_TEXT");
}

static bool show_turn(chat_media *media, json_object *turn, medium kind, ingle_error *error) {
    json_object *content = json_get(turn, "content");
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        const char *text = json_get_string(part, "text");
        size_t index, size = text ? chat_media_read_seal(media, text, &index) : 0;
        if (!size || text[size] || media->all[index].kind != kind)
            continue;
        media->marked[kind][media->mark_counts[kind]++] = index;
        if (!become(part, chat_media_words[kind].type, NULL, error))
            return false;
    }
    return true;
}

static bool show_medium(chat_media *media, medium kind, const chat_format *format,
                        const chat_template *template, json_object *turns, ingle_error *error) {
    static const char *const results[MEDIUM_COUNT] = {PARTS("image"), PARTS("audio")};
    static const char *const questions[MEDIUM_COUNT] = {"[" TURN("user", PARTS("image")) "]",
                                                        "[" TURN("user", PARTS("audio")) "]"};
    if (!media->counts[kind])
        return true;
    if (!(media->marked[kind] = mem_array(media->count, sizeof(size_t))))
        return error_memory(error);
    const char *marker = senses_describe(media->model->senses)[kind].marker;
    prober probe = {format, template, template->caps.needs_tools, .forgives_limits = true};
    bool in_user = probe_render(&probe, questions[kind]) && has_one_marker(&probe, marker);
    call_trial call = probe_usual_call(&template->caps);
    call.result = results[kind];
    probe.with_tools = true;
    bool in_tool = probe_shows_call(&probe, call) && has_one_marker(&probe, marker);
    bool ok = probe_finish(&probe, error);
    for (size_t i = 0; ok && i < json_length(turns); i++) {
        json_object *turn = json_object_array_get_idx(turns, i);
        if (message_has_role(turn, "user") ? in_user : in_tool && message_has_role(turn, "tool"))
            ok = show_turn(media, turn, kind, error);
    }
    return ok;
}

bool chat_media_show(chat_media *media, const chat_format *format, const chat_template *template,
                     json_object *turns, ingle_error *error) {
    return show_medium(media, MEDIUM_IMAGE, format, template, turns, error) &&
           show_medium(media, MEDIUM_AUDIO, format, template, turns, error);
}

void chat_media_free(chat_media *media) {
    for (size_t i = 0; i < media->count; i++) {
        buffer_free(&media->all[i].decoded);
        media_release(media->all[i].item);
    }
    free(media->all);
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++)
        free(media->marked[kind]);
}
