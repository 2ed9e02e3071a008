/* Ollama's protocol: the paths below /api. */
#pragma once

#include "server/job.h"

extern const protocol ollama_chat_protocol, ollama_generate_protocol;
extern const protocol ollama_embed_protocol, ollama_embeddings_protocol;
/* These only name an errand. */
extern const protocol ollama_show_protocol, ollama_pull_protocol, ollama_delete_protocol;

typedef struct ollama_state {
    const char *model; /* as the request spelt it */
    bool is_chat;
    bool gives_context; /* which the job has `kept` so far */
} ollama_state;

/* ---- Requests: ollama_input.c and ollama_generate.c ------------------------------------------ */

/* `keep_alive`, for a protocol's `peek`. */
bool ollama_read_stay(job *self, json_object *body);
/* Makes the job's state. `window` is `num_ctx`, within the model's context window. */
bool ollama_read_model(job *self, json_object *body, size_t *window);
/* That, and all else that chat and generate share. */
bool ollama_read_answer(job *self, json_object *body, size_t *window);
/* Adds a message of that role, with the `images` and the text that `source` holds. */
bool ollama_add_message(job *self, json_object *messages, const char *role, json_object *source,
                        const char *text_name);
bool ollama_read_chat(job *self, json_object *body);
bool ollama_read_generate(job *self, json_object *body);
/* Whether the model takes a `suffix`. */
bool ollama_can_insert(const ingle_model *model);

/* ---- Replies: ollama.c ----------------------------------------------------------------------- */

/* As a string, in RFC 3339's form. */
void ollama_write_time(buffer *out, double unix_seconds);
double ollama_now(void);
/* Leaves an object that has the model's name open. */
void ollama_open_reply(job *self);
/* The members that every answer ends with: the whole time, the load's, and the prompt's length. */
void ollama_write_totals(job *self);
/* The whole reply to a request that has no prompt. `reason` is "load" or "unload". */
void ollama_write_moved(job *self, const char *model, const char *reason);
void ollama_write_error_line(buffer *out, const failure *problem);
