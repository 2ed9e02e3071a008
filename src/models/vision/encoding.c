/* Running an encoder. Each tile is a sequence, and a step takes as many as fit. */
#include "models/vision/tower.h"

#include "base/memory.h"

enum { PAGE_SIZE_TOKENS = 64, STEP_TOKENS = 4096 /* that tiles are gathered up to */ };

/* ---- Sizes ----------------------------------------------------------------------------------- */

static bool plan_image(const senses *self, extent size, image_plan *plan, int32_t *rows,
                       ingle_error *error) {
    const processor *rules = &self->processor;
    if (!rules->plan(rules, size, plan, error))
        return false;
    *rows = plan_tiles(plan) * processor_tile_rows(rules, plan->tile);
    return true;
}

bool vision_lay_out(const senses *self, int32_t width, int32_t height, media_layout *layout,
                    buffer *text, ingle_error *error) {
    image_plan plan;
    if (!plan_image(self, (extent){width, height}, &plan, &layout->rows, error))
        return false;
    layout->grid_width = self->needs.mrope ? processor_grid(&self->processor, plan.tile).width : 0;
    if (text)
        processor_write(&self->processor, &plan, text);
    return !text || !text->failed || error_memory(error);
}

static bool lay_out_audio(const senses *self, const media_item *clip, media_layout *layout,
                          buffer *text, ingle_error *error) {
    *layout = (media_layout){audio_count_rows(&self->audio, clip->sample_count)};
    if (!layout->rows)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "the recording has %zu ms of sound, which is too short to be heard",
                         clip->sample_count * 1000 / MEDIA_AUDIO_RATE);
    if (!text)
        return true;
    buffer_add_string(text, self->audio_start ? self->audio_start : "");
    for (int32_t i = 0; i < layout->rows; i++)
        buffer_add_string(text, self->traits[MEDIUM_AUDIO].placeholder);
    buffer_add_string(text, self->audio_end ? self->audio_end : "");
    return !text->failed || error_memory(error);
}

bool senses_lay_out(const senses *self, const media_item *item, media_layout *layout, buffer *text,
                    ingle_error *error) {
    return item->kind == MEDIUM_AUDIO
               ? lay_out_audio(self, item, layout, text, error)
               : vision_lay_out(self, item->width, item->height, layout, text, error);
}

static int32_t count_tokens(const processor *rules, int32_t rows) {
    return rows * rules->merge * rules->merge + rules->has_class_row;
}

step_limits vision_limits(const senses *self, int32_t rows) {
    const processor *rules = &self->processor;
    int32_t each = rules->tile.width ? processor_tile_rows(rules, rules->tile) : rows;
    int32_t tokens = count_tokens(rules, each);
    int32_t tiles = MAX(MIN(rows / each, STEP_TOKENS / tokens), 1);
    return (step_limits){tiles * tokens,
                         tiles,
                         .context = tokens,
                         .page_size = PAGE_SIZE_TOKENS,
                         .pages = tiles * DIV_UP(tokens, PAGE_SIZE_TOKENS),
                         .outputs = tiles * each};
}

/* ---- The order of patches -------------------------------------------------------------------- */

typedef struct encoding {
    const senses *self;
    stage_runner where;
    bool is_abandoned;

    image_plan plan;
    extent grid;                 /* of a tile, in rows of features */
    int32_t tokens, rows, pages; /* of a tile */
    int32_t tiles;               /* of a full step */

    arena memory;
    int32_t *order; /* [y][x]: each patch's row in its tile */
    step_row *places;
    step batch;
    float *pixels, *positions;            /* reserved, as they are large and short-lived */
    size_t pixel_floats, position_floats; /* of a tile */
} encoding;

/* Gives the patches of one square consecutive rows, from `row` on. */
static int32_t place_square(encoding *job, int32_t left, int32_t top, int32_t row,
                            step_reach span) {
    int32_t merge = job->self->processor.merge, origin = job->self->rotary_origin;
    job->batch.outputs[top * job->grid.width + left].row = row;
    for (int32_t y = top * merge; y < (top + 1) * merge; y++)
        for (int32_t x = left * merge; x < (left + 1) * merge; x++, row++) {
            job->order[y * job->grid.width * merge + x] = row;
            job->places[row] = (step_row){NULL, {0, origin + y, origin + x}, span.first, span.last};
        }
    return row;
}

/* Window by window, and in each, square by square. */
static void place_patches(encoding *job) {
    const processor *rules = &job->self->processor;
    extent grid = job->grid;
    int32_t side = rules->window ? rules->window : MAX(grid.width, grid.height), row = 0;
    for (int32_t top = 0; top < grid.height; top += side)
        for (int32_t left = 0; left < grid.width; left += side) {
            int32_t bottom = MIN(top + side, grid.height), right = MIN(left + side, grid.width);
            step_reach span = {row, row + count_tokens(rules, (bottom - top) * (right - left)) - 1};
            for (int32_t y = top; y < bottom; y++)
                for (int32_t x = left; x < right; x++)
                    row = place_square(job, x, y, row, span);
        }
    if (rules->has_class_row)
        job->places[row] = (step_row){.span_last = row};
}

/* The step's other tiles are placed as its first is. */
static void repeat_tile(encoding *job, int32_t *pages) {
    step_output *outputs = job->batch.outputs;
    for (int32_t i = 0; i < job->tiles * job->pages; i++)
        pages[i] = i;
    for (int32_t tile = 0; tile < job->tiles; tile++, pages += job->pages) {
        int32_t first = tile * job->tokens;
        job->batch.sequences[tile] = (step_sequence){first, job->tokens, 0, pages, pages};
        if (!tile)
            continue;
        memcpy(job->places + first, job->places, (size_t)job->tokens * sizeof *job->places);
        for (int32_t i = 0; i < job->rows; i++)
            outputs[tile * job->rows + i].row = first + outputs[i].row;
        if (job->positions)
            memcpy(job->positions + (size_t)tile * job->position_floats, job->positions,
                   job->position_floats * sizeof(float));
    }
}

/* ---- Steps ----------------------------------------------------------------------------------- */

static size_t step_bytes(const encoding *job, size_t tile_floats) {
    return (size_t)job->tiles * tile_floats * sizeof(float);
}

static bool prepare(encoding *job) {
    const processor *rules = &job->self->processor;
    const position_table *table = &job->self->positions;
    size_t tiles = (size_t)job->tiles, tokens = (size_t)job->tokens, patch = (size_t)rules->patch;
    size_t width = table->kind ? (size_t)table->table->columns : 0, bytes;
    if (!size_multiply(tiles * tokens, MAX(3 * patch * patch, width) * sizeof(float), &bytes))
        return false;
    job->pixel_floats = tokens * 3 * patch * patch;
    job->position_floats = tokens * width;
    arena *memory = &job->memory;
    step *batch = &job->batch;
    int32_t *pages = arena_array(memory, tiles * (size_t)job->pages, sizeof *pages);
    if (!pages || !(job->order = arena_array(memory, tokens, sizeof *job->order)) ||
        !(batch->rows = job->places = arena_array(memory, tiles * tokens, sizeof *job->places)) ||
        !(batch->tokens = arena_array(memory, tiles * tokens, sizeof *batch->tokens)) ||
        !(batch->sequences = arena_array(memory, tiles, sizeof *batch->sequences)) ||
        !(batch->outputs =
              arena_array(memory, tiles * (size_t)job->rows, sizeof *batch->outputs)) ||
        !(job->pixels = mem_reserve(step_bytes(job, job->pixel_floats), true)) ||
        (width && !(job->positions = mem_reserve(step_bytes(job, job->position_floats), true))))
        return false;
    place_patches(job);
    extent patches = {job->grid.width * rules->merge, job->grid.height * rules->merge};
    if (width && !positions_write(table, patches, job->order, job->positions))
        return false;
    repeat_tile(job, pages);
    return true;
}

static bool goes_on(void *user) {
    encoding *job = user;
    job->is_abandoned |=
        job->where.pause && !job->is_abandoned && !job->where.pause(job->where.user);
    return !job->is_abandoned;
}

static bool run_steps(encoding *job, const resized_image *image, float *features,
                      ingle_error *error) {
    size_t tile_floats = (size_t)job->rows * (size_t)job->self->traits[MEDIUM_IMAGE].feature_width;
    int32_t all = plan_tiles(&job->plan);
    for (int32_t first = 0; first < all && goes_on(job); first += job->tiles) {
        int32_t count = MIN(job->tiles, all - first);
        for (int32_t i = 0; i < count; i++)
            processor_cut(&job->self->processor, &job->plan, image, first + i, job->order,
                          job->pixels + (size_t)i * job->pixel_floats);
        const step_port ports[] = {{PORT_PIXELS, job->pixels},
                                   {PORT_POSITIONS, job->positions},
                                   {PORT_FEATURES, features + (size_t)first * tile_floats}};
        step batch = job->batch;
        batch.token_count = count * job->tokens;
        batch.sequence_count = count;
        batch.output_count = count * job->rows;
        batch.ports = ports;
        batch.port_count = COUNT_OF(ports);
        batch.pause = job->where.pause ? goes_on : NULL;
        batch.user = job;
        if (!step_run(job->where.runner, &batch, error))
            return false;
    }
    return !job->is_abandoned || error_set(error, INGLE_ERROR_CANCELLED, "the image was abandoned");
}

bool vision_encode(const senses *self, const bitmap *picture, stage_runner where, float *features,
                   ingle_error *error) {
    const processor *rules = &self->processor;
    encoding job = {self, where};
    int32_t rows;
    if (!plan_image(self, (extent){picture->width, picture->height}, &job.plan, &rows, error))
        return false;
    step_limits limits = where.limits;
    job.grid = processor_grid(rules, job.plan.tile);
    job.rows = job.grid.width * job.grid.height;
    job.tokens = count_tokens(rules, job.rows);
    job.pages = DIV_UP(job.tokens, limits.page_size);
    job.tiles = MIN(MIN(plan_tiles(&job.plan), limits.sequences),
                    MIN(limits.tokens / job.tokens, limits.pages / job.pages));
    if (!job.tiles || job.tokens > limits.context)
        return error_set(error, INGLE_ERROR_LIMIT,
                         "the encoder has no room for an image of %d tokens", rows);
    resized_image image;
    bool ok = ((processor_resize(rules, &job.plan, picture, &image) && prepare(&job)) ||
               error_memory(error)) &&
              run_steps(&job, &image, features, error);
    resized_image_free(&image);
    if (job.pixels)
        mem_release(job.pixels, step_bytes(&job, job.pixel_floats));
    if (job.positions)
        mem_release(job.positions, step_bytes(&job, job.position_floats));
    arena_free(&job.memory);
    return ok;
}
