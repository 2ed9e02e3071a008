/* Putting each image's tokens in a rendered prompt, and finding them once it is tokenized. */
#include "base/memory.h"
#include "chat/images.h"

#include <string.h>

bool chat_bar_image_tokens(const vision *eyes, tokenizer *vocabulary, ingle_error *error) {
    static const int32_t sizes[][2] = {{4096, 4096}, {4096, 512}, {512, 4096}};
    if (!eyes || !vocabulary)
        return true;
    const vision_traits *traits = vision_describe(eyes);
    buffer text = {0};
    buffer_add_format(&text, "%s%s%s", traits->opening, traits->marker, traits->closing);
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        vision_lay_out(eyes, sizes[i][0], sizes[i][1], &(vision_layout){0}, &text, NULL);
    tokenizer_find_markers(vocabulary, buffer_string(&text), text.size);
    bool ok = !text.failed;
    buffer_free(&text);
    return ok || error_memory(error);
}

static bool open_pictures(chat_images *images, ingle_error *error) {
    ingle_image *given = mem_array(images->count, sizeof *given);
    image **pictures = mem_array(images->count, sizeof(image *));
    size_t fault;
    bool ok = (given && pictures) || error_memory(error);
    for (size_t i = 0; ok && i < images->count; i++)
        given[i] = images->all[i].given;
    ok = ok && (image_open_all(given, images->count, images->conversation->cache_scope, pictures,
                               &fault, error) ||
                images_locate(&images->all[fault], error));
    for (size_t i = 0; ok && i < images->count; i++)
        images->all[i].picture = pictures[i];
    free(given);
    free(pictures);
    return ok;
}

/* ---- The text -------------------------------------------------------------------------------- */

static void add_own(chat_prompt *prompt, const char *text, size_t size) {
    buffer_add(&prompt->text, text, size);
    char *origins = buffer_extend(&prompt->origins, size);
    if (origins)
        memset(origins, TEXT_TRUSTED, size);
}

/* Some GGUF files lack the placeholder, and another token then stands in. */
static void add_layout(const chat_sight *sight, const char *layout, chat_prompt *prompt) {
    const vision_traits *traits = vision_describe(sight->vision);
    size_t size;
    const char *spelling = tokenizer_bytes(sight->vocabulary, traits->token, &size);
    for (const char *next; (next = strstr(layout, traits->placeholder));) {
        add_own(prompt, layout, (size_t)(next - layout));
        add_own(prompt, spelling, size);
        layout = next + strlen(traits->placeholder);
    }
    add_own(prompt, layout, strlen(layout));
}

static bool place(const chat_sight *sight, struct chat_image *at, bool is_marked,
                  chat_prompt *prompt, ingle_error *error) {
    const vision_traits *traits = vision_describe(sight->vision);
    vision_layout layout;
    buffer text = {0};
    buffer_add_string(&text, is_marked ? "" : traits->opening);
    bool ok = vision_lay_out(sight->vision, at->picture->width, at->picture->height, &layout, &text,
                             error) ||
              images_locate(at, error);
    buffer_add_string(&text, is_marked ? "" : traits->closing);
    ok = ok && ((!text.failed &&
                 MEM_GROW(prompt->images, prompt->image_capacity, prompt->image_count + 1)) ||
                error_memory(error));
    if (ok) {
        add_layout(sight, text.data, prompt);
        prompt->images[prompt->image_count++] =
            (image_span){.count = layout.rows, .picture = image_keep(at->picture)};
        prompt->images_end = prompt->text.size;
        at->is_placed = true;
    }
    buffer_free(&text);
    return ok && (prompt->text.size <= TEMPLATE_MAX_TEXT_BYTES ||
                  error_set(error, INGLE_ERROR_LIMIT,
                            "with its images' tokens, the prompt has more than %d bytes",
                            TEMPLATE_MAX_TEXT_BYTES));
}

static bool is_spelt(const chat_prompt *prompt, size_t at, const char *word, size_t size) {
    return size && prompt->text.data[at] == *word && size <= prompt->text.size - at &&
           memcmp(prompt->text.data + at, word, size) == 0;
}

/* An earlier answer may have any token that is not special, as some placeholders are not. */
static void disarm(const chat_sight *sight, chat_prompt *prompt) {
    size_t size;
    const char *spelling =
        tokenizer_bytes(sight->vocabulary, vision_describe(sight->vision)->token, &size);
    for (size_t at = 0; at < prompt->text.size; at++)
        if (is_spelt(prompt, at, spelling, size) &&
            memchr(prompt->origins.data + at, TEXT_ASSISTANT, size))
            memset(prompt->origins.data + at, TEXT_USER, size);
}

static size_t read_marker(const chat_prompt *prompt, size_t at, const char *marker, size_t size) {
    if (!is_spelt(prompt, at, marker, size))
        return 0;
    for (size_t i = 0; i < size; i++)
        if (prompt->origins.data[at + i] != TEXT_TRUSTED)
            return 0;
    return size;
}

static void copy(const chat_prompt *from, size_t start, size_t end, chat_prompt *to) {
    buffer_add(&to->text, from->text.data + start, end - start);
    buffer_add(&to->origins, from->origins.data + start, end - start);
}

static bool expand(chat_images *images, const chat_prompt *rendered, chat_prompt *prompt,
                   ingle_error *error) {
    const char *marker = vision_describe(images->sight->vision)->marker;
    size_t marker_size = strlen(marker), marks = 0, from = 0;
    for (size_t at = 0; at < rendered->text.size;) {
        size_t index = 0, size = read_marker(rendered, at, marker, marker_size);
        bool is_marked = size;
        if (is_marked && marks == images->mark_count)
            return error_set(error, INGLE_ERROR_TEMPLATE,
                             "the chat template writes %s more often than there are images",
                             marker);
        if (is_marked) {
            index = images->marked[marks++];
        } else if (!(size = images_read_seal(images, rendered->text.data + at, &index))) {
            at++;
            continue;
        }
        copy(rendered, from, at, prompt);
        if (!place(images->sight, &images->all[index], is_marked, prompt, error))
            return false;
        from = at += size;
    }
    if (from)
        copy(rendered, from, rendered->text.size, prompt);
    return (!prompt->text.failed && !prompt->origins.failed) || error_memory(error);
}

bool images_place(chat_images *images, chat_prompt *prompt, ingle_error *error) {
    if (!images->count)
        return true;
    disarm(images->sight, prompt);
    chat_prompt rendered = *prompt;
    prompt->text = prompt->origins = (buffer){0};
    bool ok = open_pictures(images, error) && expand(images, &rendered, prompt, error);
    chat_prompt_free(&rendered);
    for (size_t i = 0; ok && i < images->count; i++)
        ok = images->all[i].is_placed ||
             error_set(error, INGLE_ERROR_TEMPLATE,
                       "the chat template leaves an image out, so the model would not see it");
    return ok;
}

/* ---- The tokens ------------------------------------------------------------------------------ */

bool chat_find_spans(const chat_prompt *prompt, const vision *eyes, const token_list *tokens,
                     struct ingle_prompt_images *found, ingle_error *error) {
    int32_t placeholder = vision_describe(eyes)->token, row = 0;
    size_t capacity = 0, done = 0, at = 0;
    for (; at < tokens->count; at++) {
        if (tokens->ids[at] != placeholder)
            continue;
        if (done == prompt->image_count)
            break;
        if (!row || tokens->ids[at - 1] != placeholder) {
            if (!MEM_GROW(found->spans, capacity, found->count + 1))
                return error_memory(error);
            found->spans[found->count++] =
                (image_span){(int32_t)at, 0, image_keep(prompt->images[done].picture), row};
        }
        found->spans[found->count - 1].count++;
        if (++row == prompt->images[done].count) {
            done++;
            row = 0;
        }
    }
    return (at == tokens->count && done == prompt->image_count) ||
           error_set(error, INGLE_ERROR_FORMAT,
                     "the tokenizer does not have %s as its token %d, where the model expects it",
                     vision_describe(eyes)->placeholder, placeholder);
}
