/* Putting the tokens of images and audio in a rendered prompt, and finding them once it is
 * tokenized. */
#include "base/memory.h"
#include "chat/media.h"
#include "image/image.h"

#include <string.h>

bool chat_bar_media_tokens(const senses *encoders, tokenizer *vocabulary, ingle_error *error) {
    static const int32_t sizes[][2] = {{4096, 4096}, {4096, 512}, {512, 4096}};
    if (!encoders || !vocabulary)
        return true;
    buffer text = {0};
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++) {
        const media_traits *traits = &senses_describe(encoders)[kind];
        if (!traits->marker)
            continue;
        buffer_add_format(&text, "%s%s%s", traits->opening, traits->marker, traits->closing);
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            media_item usual = {sizes[i][0], sizes[i][1], .kind = kind,
                                .sample_count = MEDIA_AUDIO_RATE};
            senses_lay_out(encoders, &usual, &(media_layout){0}, &text, NULL);
        }
    }
    tokenizer_find_markers(vocabulary, buffer_string(&text), text.size);
    bool ok = !text.failed;
    buffer_free(&text);
    return ok || error_memory(error);
}

static bool open_images(chat_media *media, ingle_error *error) {
    ingle_image *given = mem_array(media->count, sizeof *given);
    media_item **items = mem_array(media->count, sizeof(media_item *));
    size_t *places = mem_array(media->count, sizeof *places), count = 0, fault;
    bool ok = (given && items && places) || error_memory(error);
    for (size_t i = 0; ok && i < media->count; i++)
        if (media->all[i].kind == MEDIUM_IMAGE) {
            places[count] = i;
            given[count++] = media->all[i].given.image;
        }
    ok = ok &&
         (image_open_all(given, count, media->conversation->cache_scope, items, &fault, error) ||
          chat_item_locate(&media->all[places[fault]], error));
    for (size_t i = 0; ok && i < count; i++)
        media->all[places[i]].item = items[i];
    free(given);
    free(items);
    free(places);
    return ok;
}

static bool open_recordings(chat_media *media, ingle_error *error) {
    int32_t most_seconds = senses_describe(media->model->senses)[MEDIUM_AUDIO].most_seconds;
    size_t samples = 0;
    for (struct chat_item *at = media->all; at < media->all + media->count; at++) {
        if (at->kind != MEDIUM_AUDIO)
            continue;
        if (!(at->item = media_open_audio(&at->given.audio, most_seconds, error))) {
            if (error && error->status == INGLE_ERROR_LIMIT &&
                most_seconds < INGLE_MAX_CLIP_SECONDS)
                error_write(error, error->status,
                            "%s; this model hears a longer one in several parts", error->message);
            return chat_item_locate(at, error);
        }
        if ((samples += at->item->sample_count) > (size_t)INGLE_MAX_CLIP_SECONDS * MEDIA_AUDIO_RATE)
            return error_set(error, INGLE_ERROR_LIMIT,
                             "a conversation's recordings may last at most %d seconds together",
                             INGLE_MAX_CLIP_SECONDS);
    }
    return true;
}

/* ---- The text -------------------------------------------------------------------------------- */

static void add_own(chat_prompt *prompt, const char *text, size_t size) {
    buffer_add(&prompt->text, text, size);
    char *origins = buffer_extend(&prompt->origins, size);
    if (origins)
        memset(origins, TEXT_TRUSTED, size);
}

/* Some GGUF files lack the placeholder, and another token then stands in. */
static void add_layout(const chat_senses *model, const media_traits *traits, const char *layout,
                       chat_prompt *prompt) {
    size_t size;
    const char *spelling = tokenizer_bytes(model->vocabulary, traits->token, &size);
    for (const char *next; (next = strstr(layout, traits->placeholder));) {
        add_own(prompt, layout, (size_t)(next - layout));
        add_own(prompt, spelling, size);
        layout = next + strlen(traits->placeholder);
    }
    add_own(prompt, layout, strlen(layout));
}

static bool place(const chat_senses *model, struct chat_item *at, bool is_marked,
                  chat_prompt *prompt, ingle_error *error) {
    const media_traits *traits = &senses_describe(model->senses)[at->kind];
    media_layout layout;
    buffer text = {0};
    buffer_add_string(&text, is_marked ? "" : traits->opening);
    bool ok = senses_lay_out(model->senses, at->item, &layout, &text, error) ||
              chat_item_locate(at, error);
    buffer_add_string(&text, is_marked ? "" : traits->closing);
    ok = ok && ((!text.failed &&
                 MEM_GROW(prompt->images, prompt->image_capacity, prompt->image_count + 1)) ||
                error_memory(error));
    if (ok) {
        add_layout(model, traits, text.data, prompt);
        prompt->images[prompt->image_count++] =
            (media_span){.count = layout.rows, .item = media_keep(at->item)};
        prompt->images_end = prompt->text.size;
        at->is_placed = true;
    }
    buffer_free(&text);
    return ok &&
           (prompt->text.size <= TEMPLATE_MAX_TEXT_BYTES ||
            error_set(error, INGLE_ERROR_LIMIT,
                      "with the tokens of its images and audio, the prompt has more than %d bytes",
                      TEMPLATE_MAX_TEXT_BYTES));
}

static bool is_spelt(const chat_prompt *prompt, size_t at, const char *word, size_t size) {
    return size && prompt->text.data[at] == *word && size <= prompt->text.size - at &&
           memcmp(prompt->text.data + at, word, size) == 0;
}

/* An earlier answer may have any token that is not special, as some placeholders are not. */
static void disarm(const chat_senses *model, medium kind, chat_prompt *prompt) {
    size_t size;
    const char *spelling =
        tokenizer_bytes(model->vocabulary, senses_describe(model->senses)[kind].token, &size);
    for (size_t at = 0; at < prompt->text.size; at++)
        if (is_spelt(prompt, at, spelling, size) &&
            memchr(prompt->origins.data + at, TEXT_ASSISTANT, size))
            memset(prompt->origins.data + at, TEXT_USER, size);
}

static size_t read_marker(const chat_prompt *prompt, size_t at, const char *marker) {
    size_t size = marker && prompt->text.data[at] == *marker ? strlen(marker) : 0;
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

static bool expand(chat_media *media, const chat_prompt *rendered, chat_prompt *prompt,
                   ingle_error *error) {
    const media_traits *traits = senses_describe(media->model->senses);
    size_t marks[MEDIUM_COUNT] = {0}, from = 0;
    for (size_t at = 0; at < rendered->text.size;) {
        medium kind =
            read_marker(rendered, at, traits[MEDIUM_AUDIO].marker) ? MEDIUM_AUDIO : MEDIUM_IMAGE;
        size_t index = 0, size = read_marker(rendered, at, traits[kind].marker);
        bool is_marked = size;
        if (is_marked && marks[kind] == media->mark_counts[kind])
            return error_set(error, INGLE_ERROR_TEMPLATE,
                             "the chat template writes %s more often than there are %s",
                             traits[kind].marker, chat_media_words[kind].items);
        if (is_marked) {
            index = media->marked[kind][marks[kind]++];
        } else if (!(size = chat_media_read_seal(media, rendered->text.data + at, &index))) {
            at++;
            continue;
        }
        copy(rendered, from, at, prompt);
        if (!place(media->model, &media->all[index], is_marked, prompt, error))
            return false;
        from = at += size;
    }
    if (from)
        copy(rendered, from, rendered->text.size, prompt);
    return (!prompt->text.failed && !prompt->origins.failed) || error_memory(error);
}

bool chat_media_place(chat_media *media, chat_prompt *prompt, ingle_error *error) {
    if (!media->count)
        return true;
    for (medium kind = 0; kind < MEDIUM_COUNT; kind++)
        if (!senses_lack(media->model->senses, NULL, kind))
            disarm(media->model, kind, prompt);
    chat_prompt rendered = *prompt;
    prompt->text = prompt->origins = (buffer){0};
    bool ok = open_images(media, error) && open_recordings(media, error) &&
              expand(media, &rendered, prompt, error);
    chat_prompt_free(&rendered);
    for (size_t i = 0; ok && i < media->count; i++)
        ok = media->all[i].is_placed ||
             error_set(error, INGLE_ERROR_TEMPLATE,
                       "the chat template leaves %s out, so the model would not %s it",
                       chat_media_words[media->all[i].kind].item,
                       chat_media_words[media->all[i].kind].sense);
    return ok;
}

/* ---- The tokens ------------------------------------------------------------------------------ */

bool chat_find_spans(const chat_prompt *prompt, const senses *encoders, const token_list *tokens,
                     struct ingle_prompt_images *found, ingle_error *error) {
    const media_traits *all = senses_describe(encoders), *traits = all;
    size_t capacity = 0, done = 0, at = 0;
    for (int32_t row = 0; at < tokens->count; at++) {
        if (done < prompt->image_count)
            traits = &all[prompt->images[done].item->kind];
        int32_t placeholder = traits->token;
        if (tokens->ids[at] != placeholder)
            continue;
        if (done == prompt->image_count)
            break;
        if (!row || tokens->ids[at - 1] != placeholder) {
            if (!MEM_GROW(found->spans, capacity, found->count + 1))
                return error_memory(error);
            found->spans[found->count++] =
                (media_span){(int32_t)at, 0, media_keep(prompt->images[done].item), row};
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
                     traits->placeholder, traits->token);
}
