/* The head's steps, and the one that follows each of the model's. */
#include "engine/draft_head.h"

#include "base/memory.h"
#include "engine/proposer.h"

static bool allocate(head_step *self, const step_limits *limits) {
    step *batch = &self->batch;
    size_t tokens = (size_t)limits->tokens;
    batch->tokens = mem_array(tokens, sizeof *batch->tokens);
    batch->saves = mem_array(tokens, sizeof *batch->saves); /* no head has a state */
    batch->sequences = mem_array((size_t)limits->sequences, sizeof *batch->sequences);
    batch->outputs = mem_array((size_t)limits->logits, sizeof *batch->outputs);
    batch->recalled = self->recalled = mem_array(tokens, sizeof *self->recalled);
    self->rows = mem_array(tokens, sizeof *self->rows);
    return batch->tokens && batch->saves && batch->sequences && batch->outputs && self->recalled &&
           self->rows;
}

bool draft_head_init(engine *core) {
    const draft_head_traits *traits = &core->options.head;
    draft_head *self = &core->drafting.head;
    self->choices = (depths){traits->cost_estimate, traits->block ? 0 : traits->cost_estimate};
    self->cycle = 1;
    return !traits->name || (allocate(&self->steps[0], &core->options.limits) &&
                             allocate(&self->steps[1], &core->options.limits));
}

void draft_head_free(engine *core) {
    head_step *steps = core->drafting.head.steps;
    for (head_step *each = steps; each < steps + 2; each++) {
        free(each->batch.tokens);
        free(each->batch.saves);
        free(each->batch.sequences);
        free(each->batch.outputs);
        free(each->recalled);
        free(each->rows);
    }
}

head_step *head_step_begin(engine *core, program_part part) {
    draft_head *self = &core->drafting.head;
    self->latest = &self->steps[self->latest == self->steps];
    step *batch = &self->latest->batch;
    batch->token_count = batch->sequence_count = batch->output_count = batch->logits_count = 0;
    batch->rows = NULL;
    batch->part = part;
    return self->latest;
}

int32_t head_step_add(head_step *self, const engine_task *task, int32_t position, int32_t count) {
    const draft_head_traits *traits = &task->engine->options.head;
    const kv_sequence *text = &task->job.sequence;
    step *batch = &self->batch;
    int32_t first = batch->token_count;
    bool is_block = traits->block && batch->part == PART_DRAFT;
    batch->token_count += count;
    batch->sequences[batch->sequence_count++] =
        (step_sequence){first, count, position, text->page_table,
                        traits->stays ? text->swa.pages : text->page_table};
    for (int32_t i = 0; i < count; i++) {
        step_row *row = &self->rows[first + i];
        *row = step_plain_row(position + i + traits->stays);
        if (!task_media_is_plain(&task->images, position + i) && !traits->stays) {
            memcpy(row->rotary, task_media_row(&task->images, position + i, &(float){0}, 0).rotary,
                   sizeof row->rotary);
            batch->rows = self->rows;
        }
        row->span_first = is_block ? position : position + i;
        row->span_last = is_block ? position + count - 1 : position + i;
    }
    if (traits->stays || is_block)
        batch->rows = self->rows;
    return first;
}

/* ---- The next step's depth ------------------------------------------------------------------- */

/* Whether the head might draft for a task. Lookup is as it was before the present step. */
static bool is_candidate(const flight_part *part) {
    const engine_task *task = part->task;
    const engine *core = task->engine;
    return !task->retired && part->output_count > 0 && task->type->room && !task->wants_hidden &&
           task->type->room(task) + part->drafts > 2 &&
           !(proposer_lookup.is_present(core) &&
             proposer_lookup.chance(task) > depths_chance(&core->drafting.head.choices, 0));
}

static int32_t choose_depth(const flight *model) {
    engine *core = model->core;
    const engine_options *options = &core->options;
    int32_t sequences = model->report.sequences, candidates = 0;
    for (int32_t i = 0; i < sequences; i++)
        candidates += is_candidate(&model->parts[i]);
    if (!candidates || (model->report.prompt_tokens > 0 && !options->fixed_depth) ||
        model->batch.token_count > options->limits.logits)
        return 0;
    int32_t rows =
        MIN(options->limits.logits, options->limits.tokens - options->limits.span_tokens);
    int32_t most = MIN(rows / sequences - 1, DEPTHS_MOST);
    if (options->head.block)
        most = options->head.block * sequences <= options->limits.tokens
                   ? MIN(most, options->head.block - 1)
                   : 0;
    return options->fixed_depth ? MIN(options->fixed_depth, most)
                                : depths_choose(&core->drafting.head.choices, sequences, most);
}

/* A cycle whose answers got fewer drafts than were chosen counts as that much slower. */
static void time_cycle(const flight *model) {
    draft_head *self = &model->core->drafting.head;
    int32_t sequences = model->report.sequences, depth = model->head_depth;
    double seconds = model->core->landed_at - self->landed_at, tokens = 0;
    bool is_timed = model->report.prompt_tokens == 0 && model->report.decode_tokens == sequences;
    for (const flight_part *part = model->parts; part < model->parts + sequences; part++) {
        is_timed &= !part->task->retired && part->task->type->room &&
                    (part->drafts == 0 || part->task->drafts.source == &proposer_draft_head);
        tokens += depths_tokens(&self->choices, part->drafts);
    }
    seconds *= sequences * depths_tokens(&self->choices, depth) / tokens;
    depths_time(&self->choices, is_timed ? sequences : 0, depth, seconds);
    self->landed_at = model->core->landed_at;
}

/* ---- Following ------------------------------------------------------------------------------- */

/* The token after a row of the model's. Where there is none, any will do. */
static int32_t next_token(const flight *model, const flight_part *part, int32_t position,
                          bool is_early) {
    const kv_sequence *text = &part->task->job.sequence;
    int32_t output = part->first_output + part->output_count - (text->count - position);
    if (position + 1 < text->count - part->drafts)
        return text->tokens[position + 1];
    if (part->output_count == 0 || output >= model->batch.logits_count)
        return text->tokens[position];
    return is_early ? step_pending_token(output) : MAX(model->batch.outputs[output].token, 0);
}

static void add_part(head_step *follower, const flight *model, const flight_part *part,
                     bool is_early) {
    const step_sequence *own = &model->batch.sequences[part - model->parts];
    step *batch = &follower->batch;
    int32_t drafts = is_early || !part->drafts ? part->drafts : part->used_outputs - 1;
    int32_t count = part->end - own->position + drafts;
    int32_t first = head_step_add(follower, part->task, own->position, count);
    for (int32_t i = 0; i < count; i++) {
        batch->tokens[first + i] = next_token(model, part, own->position + i, is_early);
        follower->recalled[first + i] = own->first_row + i;
    }
    if (batch->part != PART_DRAFT)
        return;
    part->task->drafts.head.output = batch->output_count;
    for (int32_t i = count - 1 - (is_early ? drafts : 0); i < count; i++)
        batch->outputs[batch->output_count++] = (step_output){first + i};
    batch->logits_count = batch->output_count;
}

static bool is_seeding(const engine *core) {
    return core->drafting.head.depth > 0 && !core->options.head.block;
}

/* NULL if no step is needed. */
static step *build_follower(const flight *model, bool is_early) {
    engine *core = model->core;
    if (!is_seeding(core) && !core->options.head.fills)
        return NULL;
    head_step *follower = head_step_begin(core, is_seeding(core) ? PART_DRAFT : PART_FILL);
    for (const flight_part *part = model->parts; part < model->parts + model->report.sequences;
         part++)
        if (!part->task->retired)
            add_part(follower, model, part, is_early);
    return follower->batch.token_count ? &follower->batch : NULL;
}

/* A seed is sampled as the token before it was, with the noise of its own position. */
static void plant_seed(const flight *model, const flight_part *part, bool is_early) {
    draft_head *self = &model->core->drafting.head;
    draft_seed *seed = &part->task->drafts.head;
    if (part->task->retired || part->used_outputs == 0)
        return;
    const step_output *last = &model->batch.outputs[part->first_output + part->used_outputs - 1];
    int32_t accepted = part->drafts ? part->used_outputs - 1 : 0;
    if (!last->sampling)
        return;
    seed->cycle = self->cycle;
    seed->position = part->end + accepted;
    if (!is_seeding(model->core))
        return;
    seed->output += is_early ? accepted : 0;
    step_output *output = &self->latest->batch.outputs[seed->output];
    *output = (step_output){output->row,
                            .sampling = last->sampling,
                            .history = last->history,
                            .history_count = last->history_count,
                            .answer_start = last->answer_start,
                            .draw = (int32_t)(((int64_t)last->draw + 1) & INT32_MAX)};
}

void draft_head_follow_early(flight *model) {
    engine *core = model->core;
    draft_head *self = &core->drafting.head;
    if (!core->options.head.name || core->failure.status != INGLE_OK)
        return;
    self->cycle++;
    model->head_depth = self->depth;
    self->depth = choose_depth(model);
    model->is_followed = flight_can_overlap(model);
    step *batch = model->is_followed ? build_follower(model, true) : NULL;
    if (!batch)
        return;
    self->is_running = batch->part == PART_DRAFT;
    pthread_mutex_unlock(&core->lock);
    core->options.runner.submit(core->options.runner.self, batch);
    pthread_mutex_lock(&core->lock);
}

void draft_head_follow(flight *model, bool went_ahead, bool is_sound) {
    engine *core = model->core;
    draft_head *self = &core->drafting.head;
    if (!core->options.head.name)
        return;
    time_cycle(model);
    if (went_ahead)
        return;
    step *batch = model->is_followed || !is_sound ? NULL : build_follower(model, false);
    for (int32_t i = 0; is_sound && self->depth > 0 && i < model->report.sequences; i++)
        plant_seed(model, &model->parts[i], model->is_followed);
    if (batch) {
        flight_run_draft(core, core->options.runner, batch, &(double){0});
    } else if (self->is_running) {
        pthread_mutex_unlock(&core->lock);
        core->options.runner.sample(core->options.runner.self, &self->latest->batch);
        pthread_mutex_lock(&core->lock);
    }
}
