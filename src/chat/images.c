/* Taking images out of messages, and showing the template where they were. */
#include "chat/images.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/data_url.h"
#include "chat/probe.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define NOTE "[An image is left out: you can read only text.]"

/* ---- Taking ---------------------------------------------------------------------------------- */

static bool is_image(const json_object *part) {
    json_object *type = json_get(part, "type");
    return message_is_text(type, "image_url") || message_is_text(type, "image") ||
           message_is_text(type, "input_image");
}

/* Templates also know an image by its keys, so none stays. */
static bool become(json_object *part, const char *type, const char *text, ingle_error *error) {
    while (json_object_object_length(part))
        json_object_object_del(part, lh_entry_k(json_object_get_object(part)->head));
    return message_set_string(part, "type", type, error) &&
           (!text || message_set_string(part, "text", text, error));
}

static bool read_text(json_object *string, bool is_url, buffer *bytes, ingle_error *error) {
    const char *text = json_object_get_string(string);
    size_t size = (size_t)json_object_get_string_len(string), gap = strspn(text, " \t\r\n");
    if (data_url_is(text + gap))
        return data_url_read(text + gap, size - gap, bytes, error);
    if (!is_url)
        return data_url_read_base64(text, size, bytes, error);
    return MESSAGE_REFUSE(error, " names an image by a URL or a path, which is not fetched; send "
                                 "the image itself, as \"data:image/png;base64,...\"");
}

/* In OpenAI's spellings, transformers', and those of MCP and Anthropic. */
static const struct {
    const char *key, *inner;
    bool is_url;
} places[] = {{"image_url", "url", true}, {"url", NULL, true}, {"image", NULL, true},
              {"path", NULL, true},       {"base64"},          {"data"},
              {"source", "url", true},    {"source", "data"}};

/* A part that holds no image stands for the next of the conversation's own. */
static const ingle_image *take_own(chat_images *images, const json_object *part) {
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (json_get(part, places[i].key))
            return NULL;
    bool has_more = images->taken < images->conversation->image_count;
    return has_more ? &images->conversation->images[images->taken++] : NULL;
}

static bool read_part(chat_images *images, json_object *part, struct chat_image *found,
                      ingle_error *error) {
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        json_object *value = json_get(part, places[i].key);
        if (places[i].inner && !message_is_string(value))
            value = json_get(value, places[i].inner);
        if (!message_is_string(value))
            continue;
        bool ok = read_text(value, places[i].is_url, &found->decoded, error);
        found->given = (ingle_image){found->decoded.data, found->decoded.size};
        return ok;
    }
    const ingle_image *own = take_own(images, part);
    if (own)
        found->given = *own;
    return own || MESSAGE_REFUSE(error, " has no image: .image_url.url must be a data: URL");
}

static bool take_part(chat_images *images, json_object *part, size_t message, size_t index,
                      ingle_error *error) {
    if (images->count == INGLE_MAX_IMAGES)
        return error_set(error, INGLE_ERROR_LIMIT, "a conversation may have at most %d images",
                         INGLE_MAX_IMAGES);
    if (!MEM_GROW(images->all, images->capacity, images->count + 1))
        return error_memory(error);
    if (!images->count)
        snprintf(images->seal, sizeof images->seal, "IMAGE%016" PRIX64, system_random());
    char text[2 * sizeof images->seal];
    snprintf(text, sizeof text, "%s%zuX", images->seal, images->count);
    struct chat_image *found = &images->all[images->count++];
    *found = (struct chat_image){.message = message, .part = index};
    return read_part(images, part, found, error) && become(part, "text", text, error);
}

size_t images_read_seal(const chat_images *images, const char *text, size_t *index) {
    if (*text != *images->seal || !string_starts_with(text, images->seal))
        return 0;
    char *end;
    *index = strtoul(text + strlen(images->seal), &end, 10);
    return *end == 'X' && *index < images->count ? (size_t)(end + 1 - text) : 0;
}

bool images_locate(const struct chat_image *at, ingle_error *error) {
    return at->message == SIZE_MAX
               ? error_prefix(error, "images[%zu]", at->part)
               : error_prefix(error, "messages[%zu].content[%zu]", at->message, at->part);
}

static bool refuse_blind(const chat_sight *sight, ingle_error *error) {
    return MESSAGE_REFUSE(error, " is an image, but this model reads only text: %s",
                          sight->fault ? sight->fault : "it has no vision encoder");
}

static bool leave_note(chat_images *images, json_object *part, ingle_error *error) {
    take_own(images, part);
    return become(part, "text", NOTE, error);
}

static bool take_message(chat_images *images, json_object *message, size_t at, bool is_newest,
                         ingle_error *error) {
    json_object *content = json_get(message, "content");
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        if (!is_image(part))
            continue;
        bool ok = images->sight->vision ? take_part(images, part, at, i, error)
                  : is_newest           ? refuse_blind(images->sight, error)
                                        : leave_note(images, part, error);
        if (!ok)
            return message_locate(error, ".content", i);
    }
    return true;
}

/* Puts those of the conversation's own images that no part has taken before a message's content. */
static bool take_rest(chat_images *images, json_object *message, ingle_error *error) {
    if (!message)
        return MESSAGE_REFUSE(error, "images need a message of the user's to go with");
    json_object *content = json_get(message, "content"), *parts = json_object_new_array();
    bool ok = true;
    while (ok && images->taken < images->conversation->image_count) {
        json_object *part = json_object_new_object();
        size_t index = images->taken;
        ok = message_append(parts, part, error) &&
             ((images->sight->vision ? take_part(images, part, SIZE_MAX, index, error)
                                     : refuse_blind(images->sight, error)) ||
              message_locate(error, "images", index));
    }
    bool is_list = json_object_is_type(content, json_type_array);
    if (ok && content && !is_list && !message_is_text(content, ""))
        ok = message_append(parts, json_object_get(content), error);
    for (size_t i = 0; ok && i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        ok = message_append(parts, part ? json_object_get(part) : json_object_new_object(), error);
    }
    return message_set(message, "content", parts, ok ? error : NULL) && ok;
}

/* Once the model has answered or called a tool, a refusal would end the conversation for good. */
bool images_take(chat_images *images, json_object *messages, ingle_error *error) {
    const ingle_conversation *conversation = images->conversation;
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
    for (size_t at = 0; at < count; at++) {
        json_object *message = json_object_array_get_idx(messages, at);
        if (!take_message(images, message, at, message == newest && !is_answered, error))
            return message_locate(error, "messages", at);
    }
    return images->taken == conversation->image_count || take_rest(images, newest, error);
}

/* ---- Showing --------------------------------------------------------------------------------- */

#define PARTS                                                            \
    "[{\"type\":\"text\",\"text\":\"FIRST_TEXT\"},{\"type\":\"image\"}," \
    "{\"type\":\"text\",\"text\":\"SECOND_TEXT\"}]"

static bool has_one_marker(const prober *probe, const char *marker) {
    const char *found = strstr(buffer_string(&probe->text), marker);
    return found && !strstr(found + 1, marker) && probe_has(probe, "FIRST_TEXT") &&
           probe_has(probe, "SECOND_TEXT");
}

static bool show_turn(chat_images *images, json_object *turn, ingle_error *error) {
    json_object *content = json_get(turn, "content");
    for (size_t i = 0; i < json_length(content); i++) {
        json_object *part = json_object_array_get_idx(content, i);
        const char *text = json_get_string(part, "text");
        size_t index, size = text ? images_read_seal(images, text, &index) : 0;
        if (!size || text[size])
            continue;
        images->marked[images->mark_count++] = index;
        if (!become(part, "image", NULL, error))
            return false;
    }
    return true;
}

bool images_show(chat_images *images, const chat_format *format, const chat_template *template,
                 json_object *turns, ingle_error *error) {
    if (!images->count)
        return true;
    if (!(images->marked = mem_array(images->count, sizeof *images->marked)))
        return error_memory(error);
    const char *marker = vision_describe(images->sight->vision)->marker;
    prober probe = {format, template, template->caps.needs_tools, .forgives_limits = true};
    bool in_user =
        probe_render(&probe, "[" TURN("user", PARTS) "]") && has_one_marker(&probe, marker);
    call_trial call = probe_usual_call(&template->caps);
    call.result = PARTS;
    probe.with_tools = true;
    bool in_tool = probe_shows_call(&probe, call) && has_one_marker(&probe, marker);
    bool ok = probe_finish(&probe, error);
    for (size_t i = 0; ok && i < json_length(turns); i++) {
        json_object *turn = json_object_array_get_idx(turns, i);
        if (message_has_role(turn, "user") ? in_user : in_tool && message_has_role(turn, "tool"))
            ok = show_turn(images, turn, error);
    }
    return ok;
}

void images_free(chat_images *images) {
    for (size_t i = 0; i < images->count; i++) {
        buffer_free(&images->all[i].decoded);
        image_release(images->all[i].picture);
    }
    free(images->all);
    free(images->marked);
}
