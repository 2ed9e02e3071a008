#include "engine/task_media.h"

#include "base/error.h"
#include "base/memory.h"

static bool refuse(ingle_error *error) {
    return error_set(error, INGLE_ERROR_ARGUMENT,
                     "the prompt's images do not match its tokens; submit it as this model's "
                     "ingle_apply_template made it");
}

static bool add_image(task_media *self, const encoder_options *options, media_item *item,
                      ingle_error *error) {
    task_item *next = &self->images[self->image_count];
    if (!options->traits[item->kind].feature_width)
        return refuse(error);
    if (!options->lay_out(options->self, item, &next->layout, error))
        return false;
    int32_t rows = next->layout.rows, width = next->layout.grid_width;
    next->item = media_keep(item);
    next->shift_before = self->image_count++ ? next[-1].shift_after : 0;
    next->shift_after = next->shift_before + (width ? MAX(width, rows / width) - rows : 0);
    return true;
}

static bool lies_on_placeholders(const media_span *span, const ingle_prompt *prompt,
                                 int32_t token) {
    if (span->count <= 0 || (size_t)span->first + (size_t)span->count > prompt->count)
        return false;
    for (int32_t i = 0; i < span->count; i++)
        if (prompt->tokens[span->first + i] != token)
            return false;
    return true;
}

bool task_media_open(task_media *self, const encoder_options *options, const ingle_prompt *prompt,
                     int32_t count, ingle_error *error) {
    size_t total = prompt->images ? prompt->images->count : 0;
    if (total == 0)
        return true;
    if (!options->encode)
        return refuse(error);
    kv_span *spans = mem_array(total, sizeof *spans);
    *self = (task_media){{spans, .is_two_way = options->traits[MEDIUM_IMAGE].is_two_way},
                         mem_array(total, sizeof *self->feature_rows),
                         mem_array(total, sizeof *self->images)};
    if (!spans || !self->feature_rows || !self->images)
        return error_memory(error);
    int32_t rows_left = 0, end = 0;
    for (const media_span *span = prompt->images->spans; total-- > 0; span++) {
        if (rows_left == 0 && !add_image(self, options, span->item, error))
            return false;
        int32_t rows = self->images[self->image_count - 1].layout.rows;
        rows_left = rows_left ? rows_left : rows;
        if (span->first < end || span->feature_row != rows - rows_left || span->count > rows_left ||
            !lies_on_placeholders(span, prompt, options->traits[span->item->kind].token))
            return refuse(error);
        rows_left -= span->count;
        end = span->first + span->count;
        if (span->first >= count)
            continue;
        self->spans.end = MIN(end, count);
        self->feature_rows[self->spans.count] = span->feature_row;
        spans[self->spans.count++] =
            (kv_span){span->first, self->spans.end, self->image_count, span->item->digest,
                      span->item->kind == MEDIUM_AUDIO};
    }
    if (self->spans.count == 0) { /* nothing that is read comes after an image */
        task_media_free(self);
        *self = (task_media){0};
    }
    return rows_left == 0 || refuse(error);
}

void task_media_free(task_media *self) {
    for (int32_t i = 0; i < self->image_count; i++)
        media_release(self->images[i].item);
    free((void *)self->spans.items);
    free(self->feature_rows);
    free(self->images);
}

static step_row text_row(int32_t position, int32_t shift) {
    step_row row = step_plain_row(position + shift);
    row.span_first = row.span_last = position;
    return row;
}

step_row task_media_row(const task_media *self, int32_t position, const float *features,
                        int32_t width) {
    const kv_span *span = spans_from(&self->spans, position);
    if (!span)
        return text_row(position,
                        self->image_count ? self->images[self->image_count - 1].shift_after : 0);
    const task_item *next = &self->images[span->image - 1];
    step_row row = text_row(position, next->shift_before);
    int32_t index = position - span->first, columns = next->layout.grid_width;
    if (index < 0)
        return row;
    row.supplied =
        features + (ptrdiff_t)(self->feature_rows[span - self->spans.items] + index) * width;
    if (columns) {
        int32_t corner = span->first + next->shift_before;
        row.rotary[0] = corner;
        row.rotary[1] = corner + index / columns;
        row.rotary[2] = corner + index % columns;
    }
    if (self->spans.is_two_way && !span->is_causal) {
        row.span_first = span->first;
        row.span_last = span->end - 1;
    }
    return row;
}
