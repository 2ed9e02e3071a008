/* Messages to a prompt, through a checkpoint's chat template. A chat_format is read-only, and any
 * number of threads may use it. */
#pragma once

#include "base/json.h"
#include "chat/syntax.h"
#include "media/item.h"
#include "tokenizer/tokenizer.h"

typedef struct chat_format chat_format;

/* Finds the template wherever the checkpoint in `folder` keeps it, or reads the one that the
 * options name, and then `folder` may be NULL. Succeeds with *format NULL if there is none. */
bool chat_format_load(const char *folder, const ingle_model_options *options, chat_format **format,
                      ingle_error *error);
/* The same from a GGUF file. If that has none and `may_supply` is set, a chat model gets one of
 * ours. `modelfile` is NULL, or Ollama's settings for the model. */
bool chat_format_load_gguf(const gguf_file *file, const json_object *modelfile, bool may_supply,
                           const ingle_model_options *options, chat_format **format,
                           ingle_error *error);
/* Set-up: takes the "system" of `modelfile`, which may be NULL, for conversations that have no
 * system message, and its "messages" to begin every conversation. */
bool chat_format_set_preamble(chat_format *format, const json_object *modelfile,
                              ingle_error *error);
void chat_format_free(chat_format *format);

/* The source of the templates and the text that they put together, for tokenizer_find_markers. */
const char *chat_format_source(const chat_format *format, size_t *size);
chat_syntax chat_format_syntax(const chat_format *format);
/* Whether the template has a switch or markers for reasoning. */
bool chat_format_can_think(const chat_format *format);

enum { CHAT_END_COUNT = 4 };
/* The tokens with which the templates end an answer, and a turn with calls; -1 where none does. */
bool chat_format_find_ends(const chat_format *format, const tokenizer *vocabulary,
                           int32_t ends[CHAT_END_COUNT], ingle_error *error);

typedef struct chat_prompt {
    buffer text;
    buffer origins;     /* a text_origin for each byte of text */
    bool in_reasoning;  /* the text ends inside reasoning that the template opened */
    bool continues;     /* the text ends in the middle of the answer or of its reasoning */
    media_span *images; /* in order, each with its item and the count of all its rows */
    size_t image_count, image_capacity;
    size_t images_end; /* in the text, of the last */
} chat_prompt;

/* How a model sees and hears. Zeros stand for one that reads only text. */
typedef struct chat_senses {
    const struct senses *senses;
    const tokenizer *vocabulary;
    const ingle_error *fault; /* NULL, or why there is no vision */
} chat_senses;

/* Set-up: keeps users' text from spelling the tokens that stand for media. Takes NULL for either.
 */
bool chat_bar_media_tokens(const struct senses *encoders, tokenizer *vocabulary,
                           ingle_error *error);

/* Fills a zeroed prompt. Free it whether this succeeds or not. */
bool chat_render(const chat_format *format, const ingle_conversation *conversation,
                 chat_senses model, chat_prompt *prompt, ingle_error *error);
void chat_prompt_free(chat_prompt *prompt);

/* Adds where the prompt's images lie among its tokens, even if it then fails. */
bool chat_find_spans(const chat_prompt *prompt, const struct senses *encoders,
                     const token_list *tokens, struct ingle_prompt_images *found,
                     ingle_error *error);
