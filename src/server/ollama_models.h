/* Models as Ollama describes them. */
#pragma once

#include "server/httpd.h"
#include "server/routes.h"

/* Apps find Ollama by its words at /, where the page is. Returns false, and sends nothing, unless
 * the request is such an app's. */
bool ollama_reply_to_probe(httpd_connection *connection);

/* GET /api/tags, /api/ps and /api/version */
bool ollama_answer_tags(const server_view *view, buffer *reply, failure *problem);
bool ollama_answer_ps(const server_view *view, buffer *reply, failure *problem);
bool ollama_answer_version(const server_view *view, buffer *reply, failure *problem);

/* The reply to POST /api/show. `model` need have no weights. */
void ollama_write_show(buffer *reply, const catalog_entry *entry, const ingle_model *model,
                       job_defaults defaults);
/* 64 hexadecimal digits that stand for a version of a name, and not for any file's bytes. */
void ollama_add_digest(buffer *out, const char *name, uint64_t version);
