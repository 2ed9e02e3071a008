#include "server/blocks.h"

#include <string.h>

enum { CLOSED, NAME }; /* the choice's lists; its text is the open block's */

static void close_block(job *work, const block_writer *writer, block *self, bool is_whole) {
    job_choice *choice = work->choices;
    if (self->kind == BLOCK_NONE || choice->text.failed || choice->lists[NAME].failed)
        return;
    self->index += writer->close(work, self, is_whole, &choice->lists[CLOSED]);
    self->kind = BLOCK_NONE;
    buffer_truncate(&choice->text, 0);
    buffer_truncate(&choice->lists[NAME], 0);
}

static void open_block(job *work, const block_writer *writer, block *self, block_kind kind,
                       const ingle_event *event) {
    job_choice *choice = work->choices;
    close_block(work, writer, self, true);
    if (kind == BLOCK_CALL)
        buffer_add(&choice->lists[NAME], event->text, event->text_size);
    *self = (block){kind, self->index, &choice->text, buffer_string(&choice->lists[NAME])};
    memcpy(self->call_id, event->call_id, sizeof self->call_id);
    if (work->stream)
        writer->open(work, self);
}

void blocks_take(job *work, const block_writer *writer, block *self, const ingle_event *event) {
    block_kind kind = event->kind == INGLE_EVENT_TEXT        ? BLOCK_TEXT
                      : event->kind == INGLE_EVENT_REASONING ? BLOCK_REASONING
                                                             : BLOCK_CALL;
    switch (event->kind) {
    case INGLE_EVENT_CALL:
        open_block(work, writer, self, kind, event);
        break;
    case INGLE_EVENT_TEXT:
    case INGLE_EVENT_REASONING:
    case INGLE_EVENT_CALL_ARGUMENTS:
        if (self->kind != kind)
            open_block(work, writer, self, kind, event);
        buffer_add(&work->choices->text, event->text, event->text_size);
        if (work->stream)
            writer->add(work, self, event->text, event->text_size);
        break;
    case INGLE_EVENT_CALL_END:
        close_block(work, writer, self, event->call_is_whole);
        break;
    case INGLE_EVENT_FINISH:
        close_block(work, writer, self, event->finish != INGLE_FINISH_LENGTH);
        break;
    default:
        break;
    }
}

const buffer *blocks_closed(const job *work) {
    return &work->choices->lists[CLOSED];
}

void blocks_open_event(buffer *out, const char *prefix, const char *type) {
    buffer_add_format(out, "event: %s%s\ndata: {\"type\":\"%s%s\"", prefix, type, prefix, type);
}

void blocks_close_event(buffer *out) {
    buffer_add_string(out, "}\n\n");
}
