/* An HTTP/1.1 request as it arrives, in pieces of any size. libevent's own reader cannot serve: it
 * shows no headers until it holds the whole body, and refuses chunk extensions. */
#pragma once

#include "base/buffer.h"
#include "server/failure.h"

enum { ARRIVAL_MAX_HEAD_BYTES = 64000 };

typedef enum arrival_stage {
    ARRIVAL_REQUEST_LINE,
    ARRIVAL_HEADERS,
    ARRIVAL_DATA, /* of the body, or of a chunk */
    ARRIVAL_CHUNK_SIZE,
    ARRIVAL_CHUNK_END,
    ARRIVAL_TRAILERS,
    ARRIVAL_WHOLE,
} arrival_stage;

/* A zeroed one is ready to read. */
typedef struct arrival {
    arrival_stage stage;
    const char *method; /* static; NULL until the request line has been read */
    buffer path, query; /* as they were sent */
    buffer authority;   /* of an absolute target */
    buffer headers;     /* names and values in turn, each ending in NUL */
    buffer body, line;
    size_t line_bytes;   /* of all lines since the last data */
    uint64_t data_bytes; /* that are still to come */
    bool is_old;         /* HTTP/1.0 */
    bool is_chunked, keeps_alive, awaits_continue;
    failure problem; /* after which nothing more is read */
} arrival;

/* Returns how many bytes it took. It stops at the end of the head, and at the end of the request.
 */
size_t arrival_read(arrival *self, const char *bytes, size_t size, size_t max_body_bytes);
bool arrival_has_begun(const arrival *self);
/* The first of that name, or NULL. An absolute target stands in for Host. */
const char *arrival_header(const arrival *self, const char *name);
/* Leaves it zeroed. */
void arrival_free(arrival *self);
