#include "engine/answer.h"

#include "base/memory.h"

#include <math.h>

static ingle_request *request_of(engine_task *task) {
    return (ingle_request *)task;
}

static bool is_among(const int32_t *tokens, size_t count, int32_t token) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] == token)
            return true;
    return false;
}

bool request_token_ends(const request_rules *rules, int32_t token) {
    return is_among(rules->end_tokens.ids, rules->end_tokens.count, token);
}

/* ---- Making events --------------------------------------------------------------------------- */

static double age_seconds(const ingle_request *request) {
    return request->task.engine->now - request->submitted_at;
}

static void emit(ingle_request *request, ingle_event event) {
    event.seconds = age_seconds(request);
    events_add(&request->news.events, &event);
}

void answer_emit(void *request, const ingle_event *event) {
    emit(request, *event);
}

static void emit_token(ingle_request *request, ingle_event_kind kind, const step_output *output) {
    emit(request, (ingle_event){.kind = kind,
                                .token = output->token,
                                .logprob = output->wants_logprob ? output->logprob : 0,
                                .top = output->top,
                                .top_count = output->top_count});
}

static void announce(ingle_request *request) {
    pthread_cond_signal(&request->task.changed);
    if (request->options.notify)
        request->options.notify(request->options.user);
}

static ingle_finish fail_for_memory(ingle_request *request) {
    (void)error_memory(&request->error);
    return INGLE_FINISH_ERROR;
}

static ingle_finish fail_not_finite(ingle_request *request) {
    engine_error_not_finite(&request->error);
    return INGLE_FINISH_ERROR;
}

static ingle_finish finish_for(ingle_request *request, chat_reply_state state) {
    if (state == CHAT_REPLY_NO_MEMORY || request->news.events.failed)
        return fail_for_memory(request);
    if (state == CHAT_REPLY_CALLED)
        return INGLE_FINISH_CALLS;
    return state == CHAT_REPLY_STOPPED ? INGLE_FINISH_STOP : INGLE_FINISH_NONE;
}

/* Emits the text that was held back, which may change the reason. */
static ingle_finish end_text(ingle_request *request, ingle_finish reason) {
    if (reason == INGLE_FINISH_ERROR)
        return reason;
    ingle_finish late = finish_for(
        request, request->reply ? chat_reply_finish(request->reply, reason == INGLE_FINISH_END)
                                : CHAT_REPLY_OPEN);
    return late ? late : reason;
}

static void finish(ingle_request *request, ingle_finish reason) {
    events_move(&request->events, &request->news.events);
    request->usage.drafted_tokens = request->task.drafts.all_drafted;
    request->usage.accepted_tokens = request->task.drafts.all_accepted;
    request->finish = (ingle_event){
        .kind = INGLE_EVENT_FINISH,
        .seconds = age_seconds(request),
        .finish = reason,
        .usage = request->usage,
        .embedding = reason == INGLE_FINISH_LENGTH ? request->embedding.values : NULL,
        .error = reason == INGLE_FINISH_ERROR ? &request->error : NULL,
        .stop_index = reason == INGLE_FINISH_STOP ? chat_reply_stop_index(request->reply) : 0,
    };
    if (request->options.rerank && request->finish.embedding) {
        request->finish.score = 1 / (1 + expf(-request->finish.embedding[0]));
        request->finish.embedding = NULL;
    }
    engine_retire(&request->task);
    announce(request);
}

/* ---- Rows and their results ------------------------------------------------------------------ */

static int32_t forced_token(const ingle_request *request) {
    return request->reply ? chat_reply_forced_token(request->reply) : -1;
}

static bool heeds_end_tokens(const ingle_request *request) {
    return !request->options.ignore_eos || request->matcher;
}

static bool ban(bias_list *biases, const int32_t *tokens, size_t count, int32_t vocab_size) {
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < vocab_size && !biases_add(biases, tokens[i], -INFINITY))
            return false;
    return true;
}

/* The settings for the token that follows a row's history, which may end in drafts. */
static const ingle_sampling *sampling_after(ingle_request *request, const step_output *text) {
    const ingle_request_options *options = &request->options;
    const token_list *ends = &request->rules->end_tokens;
    int32_t vocab_size = request->task.engine->options.vocab_size;
    int32_t written = text->history_count - text->answer_start;
    row_settings *row = &request->rows[written - request->usage.generated_tokens];
    row->sampling = options->sampling;
    row->biases.count = 0;
    step_output answer = {.history = text->history + text->answer_start, .history_count = written};
    bool ok = biases_add_varying(&row->biases, &request->rules->biases, text, vocab_size) &&
              biases_add_varying(&row->biases, &request->bad_words, &answer, vocab_size) &&
              biases_ban_repeats(&row->biases, text, options->no_repeat_ngram_size);
    if (ok && written < options->min_tokens)
        ok =
            ban(&row->biases, ends->ids, heeds_end_tokens(request) ? ends->count : 0, vocab_size) &&
            ban(&row->biases, request->stop_tokens, options->stop_token_count, vocab_size);
    request->lacks_memory |=
        !ok || (row->biases.count && !biases_lend(&row->biases, &row->sampling));
    return &row->sampling;
}

static bool ask(engine_task *task, int32_t position, step_output *output) {
    ingle_request *request = request_of(task);
    const ingle_request_options *options = &request->options;
    if (options->embed)
        return pooling_wants(&request->embedding, position);
    output->top_count = options->top_logprobs;
    output->answer_start = request->answer_start;
    if (position + 1 < request->answer_start) {
        output->token = task->job.sequence.tokens[position + 1];
        output->wants_logprob = true;
        return true;
    }
    output->wants_logprob = options->logprobs || options->top_logprobs > 0;
    request->news.unread = request->events.count;
    output->draw = (int32_t)(((int64_t)position + request->dropped_tokens) & INT32_MAX);
    return options->max_tokens != 0;
}

static bool is_for_answer(const step_output *output) {
    return !output->hidden && output->history_count >= output->answer_start;
}

static void set_sampling(engine_task *task, step_output *output) {
    if (!is_for_answer(output))
        return;
    output->token = forced_token(request_of(task));
    output->sampling = output->token < 0 ? sampling_after(request_of(task), output) : NULL;
}

static void count_token(ingle_request *request) {
    ingle_usage *usage = &request->usage;
    double seconds = age_seconds(request);
    if (usage->generated_tokens++ == 0)
        usage->first_token_seconds = seconds;
    usage->decode_seconds = seconds - usage->first_token_seconds;
    request->news.tokens++;
}

static ingle_finish read_answer_token(ingle_request *request, const step_output *output) {
    const ingle_request_options *options = &request->options;
    if (request->lacks_memory)
        return fail_for_memory(request);
    if (request->matcher && !grammar_matcher_take(request->matcher, output, &request->error))
        return INGLE_FINISH_ERROR;
    request->news.last_token = output->token;
    count_token(request);
    emit_token(request, INGLE_EVENT_TOKEN, output);
    if ((heeds_end_tokens(request) && request_token_ends(request->rules, output->token)) ||
        (output->sampling && /* a budget's forced tokens only close the reasoning */
         is_among(request->stop_tokens, options->stop_token_count, output->token)))
        return INGLE_FINISH_END;
    if (request->reply) {
        ingle_finish reason = finish_for(request, chat_reply_add(request->reply, output->token));
        if (reason)
            return reason;
    }
    if (request->matcher && grammar_matcher_is_done(request->matcher))
        return INGLE_FINISH_END;
    request->news.spoils_drafts = output->sampling && forced_token(request) >= 0;
    if (request->usage.generated_tokens == options->max_tokens)
        return INGLE_FINISH_LENGTH;
    if (request->answer_start + request->usage.generated_tokens ==
        request->task.engine->options.limits.context) {
        if (!options->pause_when_full)
            return INGLE_FINISH_LENGTH;
        request->news.fills_context = true;
        emit(request, (ingle_event){.kind = INGLE_EVENT_WINDOW_FULL});
    }
    return INGLE_FINISH_NONE;
}

static ingle_finish read_output(ingle_request *request, const step_output *output) {
    if (output->hidden) {
        pooling_add(&request->embedding, output->hidden);
        return INGLE_FINISH_NONE;
    }
    if (output->token < 0)
        return fail_not_finite(request);
    if (is_for_answer(output))
        return read_answer_token(request, output);
    emit_token(request, INGLE_EVENT_PROMPT_TOKEN, output);
    return INGLE_FINISH_NONE;
}

static ingle_finish finish_embedding(ingle_request *request) {
    return pooling_finish(&request->embedding) ? INGLE_FINISH_LENGTH : fail_not_finite(request);
}

/* The row of each draft that was right is read as if it had had a step of its own, so an answer
 * ends or pauses just where it would have without drafts. */
static int32_t read_outputs(engine_task *task, const step_output *outputs, int32_t count,
                            int32_t end) {
    ingle_request *request = request_of(task);
    ingle_finish reason = INGLE_FINISH_NONE;
    int32_t used = 0;
    for (bool goes_on = true; goes_on && used < count;) {
        reason = read_output(request, &outputs[used++]);
        bool pauses = request->news.unread + request->news.events.count >= INGLE_MAX_UNREAD_EVENTS;
        goes_on = !reason && !request->news.spoils_drafts && !(pauses && request->news.tokens);
    }
    if (!reason && request->news.events.failed)
        reason = fail_for_memory(request);
    if (!reason && end == request->answer_start && !request->usage.generated_tokens)
        reason = task->wants_hidden ? finish_embedding(request) : INGLE_FINISH_LENGTH;
    request->news.finish = reason ? end_text(request, reason) : reason;
    return used;
}

static void count_prompt(ingle_request *request) {
    ingle_stats *totals = &request->task.engine->totals;
    request->is_counted = true;
    request->usage.cached_tokens = request->task.job.cached_tokens;
    totals->prompt_tokens += (uint64_t)request->usage.prompt_tokens;
    totals->cached_tokens += (uint64_t)request->usage.cached_tokens;
    totals->disk_cached_tokens +=
        (uint64_t)MIN(request->task.disk.read_tokens, request->usage.cached_tokens);
}

static void take(engine_task *task, __attribute__((unused)) const step_output *outputs,
                 __attribute__((unused)) int32_t count) {
    ingle_request *request = request_of(task);
    if (!request->is_counted)
        count_prompt(request);
    task->engine->totals.generated_tokens += (uint64_t)request->news.tokens;
    if (!request->news.finish && request->news.tokens &&
        !engine_add_token(task, request->news.last_token))
        request->news.finish = fail_for_memory(request);
    if (request->news.finish) {
        finish(request, request->news.finish);
        return;
    }
    if (request->news.spoils_drafts)
        speculation_forget(task);
    task->drafts.is_forced = forced_token(request) >= 0;
    request->context_is_full = request->news.fills_context;
    bool has_events = request->news.events.count > 0;
    events_move(&request->events, &request->news.events);
    request->news.tokens = 0;
    request->news.fills_context = request->news.spoils_drafts = false;
    if (request->context_is_full || request->events.count >= INGLE_MAX_UNREAD_EVENTS)
        engine_pause(task);
    if (has_events)
        announce(request);
}

static void stop(engine_task *task, const ingle_error *error) {
    if (error)
        request_of(task)->error = *error;
    ingle_finish reason = error ? INGLE_FINISH_ERROR : INGLE_FINISH_CANCELLED;
    finish(request_of(task), end_text(request_of(task), reason));
}

static void destroy(engine_task *task) {
    ingle_request *request = request_of(task);
    events_free(&request->events);
    events_free(&request->news.events);
    chat_reply_free(request->reply);
    grammar_matcher_free(request->matcher);
    compiled_grammar_release(request->compiled);
    free(request->biases.items);
    biases_free(&request->bad_words);
    free(request->allowed);
    free(request->stop_tokens);
    for (size_t i = 0; i < COUNT_OF(request->rows); i++)
        free(request->rows[i].biases.items);
    free(request->embedding.values);
    free(request);
}

static int32_t room(const engine_task *task) {
    const ingle_request *request = (const ingle_request *)task;
    int32_t room = task->engine->options.limits.context - task->job.sequence.count;
    int32_t cap = request->options.max_tokens;
    return cap < 0 ? room : MIN(room, cap - request->usage.generated_tokens);
}

/* Penalties count all of the history that a row has. */
static void shorten_history(step_output *output, int32_t kept) {
    int32_t dropped = kept ? MAX(0, output->history_count - kept) : 0;
    output->history += dropped;
    output->history_count -= dropped;
    output->answer_start = MAX(0, output->answer_start - dropped);
}

static void mask(engine_task *task, step_output *outputs, int32_t count) {
    ingle_request *request = request_of(task);
    if (request->matcher)
        grammar_matcher_mask(request->matcher, outputs, count);
    for (step_output *output = outputs; output < outputs + count; output++) {
        if (!output->sampling)
            continue;
        shorten_history(output, request->options.repeat_last_n);
        if (request->allowed)
            output->mask = request->allowed;
    }
}

const engine_task_type answer_task_type = {ask,  set_sampling, mask,    read_outputs,
                                           take, stop,         destroy, room};
