#include "engine/request.h"

#include "base/memory.h"
#include "base/system.h"
#include "chat/reply.h"
#include "engine/events.h"
#include "engine/grammar_matcher.h"

#include <math.h>
#include <time.h>

/* For a row whose biases are not those of the whole answer. */
typedef struct row_settings {
    ingle_sampling sampling;
    bias_list biases;
} row_settings;

struct ingle_request {
    engine_task task;
    const request_rules *rules;
    ingle_request_options options; /* without what points to the caller's memory */
    bias_list biases;              /* the options' and the checkpoint's constant ones */
    model_biases bad_words;
    uint32_t *allowed; /* NULL, or a mask for every row that samples */
    int32_t *stop_tokens;
    row_settings rows[1 + SPECULATION_MAX_DRAFTS]; /* of the present step */
    chat_reply *reply;                             /* NULL if there is no text to make */
    grammar_matcher *matcher;                      /* NULL if nothing binds the answer */
    ingle_grammar *compiled;                       /* for both of those */
    pooling_state embedding;

    int32_t answer_start;   /* in the sequence */
    int32_t dropped_tokens; /* by request_continue; counted so that no noise is drawn twice */
    bool is_counted;        /* its prompt is in the engine's totals */
    bool context_is_full;
    bool lacks_memory; /* for a row's biases */
    double submitted_at;
    ingle_usage usage;

    event_queue events;
    ingle_event finish; /* apart from the queue, so that finishing needs no memory */
    ingle_error error;
    bool finish_taken;
};

static ingle_request *request_of(engine_task *task) {
    return (ingle_request *)task;
}

engine_task *request_task(ingle_request *request) {
    return &request->task;
}

void request_rules_free(request_rules *rules) {
    lexicon_free(rules->arranged);
    tokenizer_free(rules->vocabulary);
    free(rules->end_tokens.ids);
    buffer_free(&rules->embedding_prompts);
    biases_free(&rules->biases);
    for (size_t i = 0; i < COUNT_OF(rules->stops); i++)
        free(rules->stops[i]);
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

/* ---- Making events, on the engine's thread --------------------------------------------------- */

static double age_seconds(const ingle_request *request) {
    return request->task.engine->now - request->submitted_at;
}

static void emit(ingle_request *request, ingle_event event) {
    event.seconds = age_seconds(request);
    events_add(&request->events, &event);
}

static void emit_part(void *request, const ingle_event *event) {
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
    if (state == CHAT_REPLY_NO_MEMORY || request->events.failed)
        return fail_for_memory(request);
    if (state == CHAT_REPLY_CALLED)
        return INGLE_FINISH_CALLS;
    return state == CHAT_REPLY_STOPPED ? INGLE_FINISH_STOP : INGLE_FINISH_NONE;
}

static void finish(ingle_request *request, ingle_finish reason) {
    if (reason != INGLE_FINISH_ERROR) {
        ingle_finish late = finish_for(
            request, request->reply ? chat_reply_finish(request->reply, reason == INGLE_FINISH_END)
                                    : CHAT_REPLY_OPEN);
        reason = late ? late : reason;
    }
    request->finish = (ingle_event){
        .kind = INGLE_EVENT_FINISH,
        .seconds = age_seconds(request),
        .finish = reason,
        .usage = request->usage,
        .embedding = reason == INGLE_FINISH_LENGTH ? request->embedding.values : NULL,
        .error = reason == INGLE_FINISH_ERROR ? &request->error : NULL,
        .stop_index = reason == INGLE_FINISH_STOP ? chat_reply_stop_index(request->reply) : 0,
    };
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

/* The settings for the token that follows `position`, which may hold a draft. */
static const ingle_sampling *sampling_after(ingle_request *request, int32_t position) {
    const ingle_request_options *options = &request->options;
    const token_list *ends = &request->rules->end_tokens;
    int32_t vocab_size = request->task.engine->options.vocab_size;
    step_output text = {.history = request->task.job.sequence.tokens,
                        .history_count = position + 1,
                        .answer_start = request->answer_start};
    int32_t written = text.history_count - text.answer_start;
    row_settings *row = &request->rows[written - request->usage.generated_tokens];
    row->sampling = options->sampling;
    row->biases.count = 0;
    step_output answer = {.history = text.history + text.answer_start, .history_count = written};
    bool ok = biases_add_varying(&row->biases, &request->rules->biases, &text, vocab_size) &&
              biases_add_varying(&row->biases, &request->bad_words, &answer, vocab_size) &&
              biases_ban_repeats(&row->biases, &text, options->no_repeat_ngram_size);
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
        return true;
    output->top_count = options->top_logprobs;
    output->answer_start = request->answer_start;
    if (position + 1 < request->answer_start) {
        output->token = task->job.sequence.tokens[position + 1];
        output->wants_logprob = true;
        return true;
    }
    output->wants_logprob = options->logprobs || options->top_logprobs > 0;
    output->token = forced_token(request);
    output->sampling = output->token < 0 ? sampling_after(request, position) : NULL;
    output->draw = (int32_t)(((int64_t)position + request->dropped_tokens) & INT32_MAX);
    return options->max_tokens != 0;
}

static void count_token(ingle_request *request) {
    ingle_usage *usage = &request->usage;
    double seconds = age_seconds(request);
    if (usage->generated_tokens++ == 0)
        usage->first_token_seconds = seconds;
    usage->decode_seconds = seconds - usage->first_token_seconds;
    request->task.engine->totals.generated_tokens++;
}

static ingle_finish take_answer_token(ingle_request *request, const step_output *output) {
    const ingle_request_options *options = &request->options;
    scheduler_job *job = &request->task.job;
    if (request->lacks_memory)
        return fail_for_memory(request);
    if (request->matcher && !grammar_matcher_take(request->matcher, output, &request->error))
        return INGLE_FINISH_ERROR;
    if (!kv_sequence_append(&job->sequence, &output->token, 1))
        return fail_for_memory(request);
    job->is_answering = true;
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
    if (output->sampling && forced_token(request) >= 0) /* the drafts' rows were sampled freely */
        speculation_forget(&request->task);
    if (request->usage.generated_tokens == options->max_tokens)
        return INGLE_FINISH_LENGTH;
    if (job->sequence.count == request->task.engine->options.limits.context) {
        if (!options->pause_when_full)
            return INGLE_FINISH_LENGTH;
        request->context_is_full = true;
        emit(request, (ingle_event){.kind = INGLE_EVENT_WINDOW_FULL});
    }
    return INGLE_FINISH_NONE;
}

static ingle_finish take_output(ingle_request *request, const step_output *output) {
    request->task.job.wanted_from++;
    if (output->hidden) {
        pooling_add(&request->embedding, output->hidden);
        return INGLE_FINISH_NONE;
    }
    if (output->token < 0)
        return fail_not_finite(request);
    if (output->history_count >= output->answer_start)
        return take_answer_token(request, output);
    emit_token(request, INGLE_EVENT_PROMPT_TOKEN, output);
    return INGLE_FINISH_NONE;
}

static ingle_finish finish_embedding(ingle_request *request) {
    return pooling_finish(&request->embedding) ? INGLE_FINISH_LENGTH : fail_not_finite(request);
}

static void count_prompt(ingle_request *request) {
    ingle_stats *totals = &request->task.engine->totals;
    request->is_counted = true;
    request->usage.cached_tokens = request->task.job.cached_tokens;
    totals->prompt_tokens += (uint64_t)request->usage.prompt_tokens;
    totals->cached_tokens += (uint64_t)request->usage.cached_tokens;
}

static void take(engine_task *task, const step_output *outputs, int32_t count) {
    ingle_request *request = request_of(task);
    const kv_sequence *sequence = &task->job.sequence;
    if (!request->is_counted)
        count_prompt(request);
    int32_t unread = request->events.count;
    ingle_finish reason = INGLE_FINISH_NONE;
    for (int32_t i = 0; i < count && !reason; i++)
        reason = take_output(request, &outputs[i]);
    if (!reason && request->events.failed)
        reason = fail_for_memory(request);
    if (!reason && sequence->computed == sequence->count) /* it was only to read the prompt */
        reason = task->wants_hidden ? finish_embedding(request) : INGLE_FINISH_LENGTH;
    if (reason) {
        finish(request, reason);
        return;
    }
    if (request->context_is_full || request->events.count >= INGLE_MAX_UNREAD_EVENTS)
        engine_pause(task);
    if (request->events.count > unread)
        announce(request);
}

static void stop(engine_task *task, const ingle_error *error) {
    if (error)
        request_of(task)->error = *error;
    finish(request_of(task), error ? INGLE_FINISH_ERROR : INGLE_FINISH_CANCELLED);
}

static void destroy(engine_task *task) {
    ingle_request *request = request_of(task);
    events_free(&request->events);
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
    if (forced_token(request) >= 0)
        return 1;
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

static const engine_task_type request_type = {ask, take, stop, destroy, room, mask};

/* ---- The owner's side ------------------------------------------------------------------------ */

static bool allow_only(ingle_request *request, const ingle_request_options *options,
                       int32_t vocab_size) {
    const int32_t *tokens = options->allowed_tokens;
    if (!options->allowed_token_count)
        return true;
    request->allowed = mem_array(DIV_UP((size_t)vocab_size, 32), sizeof *request->allowed);
    for (size_t i = 0; request->allowed && i < options->allowed_token_count; i++)
        request->allowed[tokens[i] / 32] |= 1u << tokens[i] % 32;
    return request->allowed != NULL;
}

static bool prepare(ingle_request *request, request_rules *rules, const ingle_prompt *prompt,
                    const ingle_request_options *options, const engine_options *sizes,
                    ingle_error *error) {
    request->options = *options;
    request->options.stop = NULL;
    request->options.stop_tokens = NULL;
    request->options.grammar = NULL;
    request->options.bad_words = NULL;
    request->options.allowed_tokens = NULL;
    request->options.json_schema = request->options.regex = request->options.called_tool = NULL;
    for (size_t i = 0; i < options->bad_word_count; i++)
        if (!biases_ban_word(&request->bad_words, rules->vocabulary, options->bad_words[i], error))
            return error_prefix(error, "bad_words");
    request->stop_tokens =
        mem_copy(options->stop_tokens, options->stop_token_count, sizeof *options->stop_tokens);
    if (!request->stop_tokens || !allow_only(request, options, sizes->vocab_size) ||
        !biases_add_constant(&request->biases, &request->bad_words, sizes->vocab_size) ||
        !biases_add_constant(&request->biases, &request->rules->biases, sizes->vocab_size) ||
        !biases_lend(&request->biases, &request->options.sampling))
        return error_memory(error);
    if (options->embed) {
        int32_t hidden_size = sizes->hidden_size;
        request->embedding = (pooling_state){request->rules->pooling, hidden_size,
                                             mem_array((size_t)hidden_size, sizeof(float))};
        return request->embedding.values || error_memory(error);
    }
    if (!request->rules->vocabulary)
        return true;
    request->compiled = compiled_grammar_for(rules, sizes->vocab_size, prompt, options, error);
    if (!request->compiled)
        return false;
    chat_reply_options reply = {.vocabulary = request->rules->vocabulary,
                                .is_chat = prompt->is_chat,
                                .in_reasoning = prompt->in_reasoning,
                                .continues = prompt->continues,
                                .stops = options->stop,
                                .stop_count = options->stop_count,
                                .min_tokens = options->min_tokens,
                                .syntax = request->rules->syntax,
                                .tools = compiled_grammar_tools(request->compiled),
                                .max_calls = options->max_calls,
                                .thinking_budget = options->thinking_budget,
                                .emit = emit_part,
                                .user = request,
                                .is_forced = options->must_call || options->called_tool,
                                .is_json = options->json_schema || options->regex};
    request->reply = chat_reply_new(&reply, error);
    return request->reply &&
           grammar_matcher_new(request->compiled, options, &request->matcher, error) &&
           (!request->matcher || !request->allowed ||
            error_set(error, INGLE_ERROR_ARGUMENT,
                      "allowed tokens cannot be given together with a schema, a pattern, or a "
                      "strict or forced call"));
}

/* The same prompt may come again, or a next turn. A raw one may end in a generation prompt too. */
static void mark_prompt(kv_sequence *sequence, const ingle_prompt *prompt, int32_t count) {
    enum { USUAL_GENERATION_PROMPT = 8 };
    kv_sequence_mark(sequence, count - 1);
    kv_sequence_mark(sequence, prompt->stable_count
                                   ? (int32_t)MIN(prompt->stable_count, (size_t)count)
                                   : MAX(0, count - USUAL_GENERATION_PROMPT));
}

static bool enqueue(ingle_request *request, const ingle_prompt *prompt, ingle_error *error) {
    engine_task *task = &request->task;
    if (!error_pass(&task->engine->failure, error))
        return false;
    pooling_mode pooling = request->options.embed ? request->rules->pooling.mode : POOLING_LAST;
    /* Attention is causal, so the first token's state owes nothing to the rest. */
    int32_t count = pooling == POOLING_FIRST ? 1 : (int32_t)prompt->count;
    bool every_row = request->options.prompt_logprobs || pooling != POOLING_LAST;
    request->answer_start = count;
    task->wants_hidden = request->options.embed;
    task->job.wanted_from = every_row ? 0 : count - 1;
    if (!kv_sequence_append(&task->job.sequence, prompt->tokens, count))
        return error_memory(error);
    mark_prompt(&task->job.sequence, prompt, count);
    engine_resume(task);
    return true;
}

ingle_request *request_submit(engine *core, request_rules *rules, const ingle_prompt *prompt,
                              const ingle_request_options *options, int32_t lora,
                              ingle_error *error) {
    ingle_request *request = mem_array(1, sizeof *request);
    if (!request) {
        (void)error_memory(error);
        return NULL;
    }
    request->rules = rules;
    request->submitted_at = system_seconds();
    request->usage.prompt_tokens = (int32_t)prompt->count;
    engine_task *task = &request->task;
    if (!prepare(request, rules, prompt, options, &core->options, error) ||
        !engine_add(core, task, &request_type, (kv_scope){options->cache_scope, lora}, error)) {
        destroy(task);
        return NULL;
    }
    engine_lock(task);
    bool ok = enqueue(request, prompt, error);
    engine_unlock(task);
    if (ok)
        return request;
    engine_drop(task);
    return NULL;
}

static void wait_for_event(ingle_request *request, int timeout_ms) {
    engine_task *task = &request->task;
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    int64_t nanoseconds = deadline.tv_nsec + (int64_t)timeout_ms * 1000000;
    deadline.tv_sec += (time_t)(nanoseconds / 1000000000);
    deadline.tv_nsec = (long)(nanoseconds % 1000000000);
    for (bool in_time = true; in_time && request->events.count == 0 && !task->retired;)
        in_time = engine_wait(task, timeout_ms < 0 ? NULL : &deadline);
}

bool request_next(ingle_request *request, int timeout_ms, ingle_event *event) {
    engine_task *task = &request->task;
    engine_lock(task);
    if (timeout_ms != 0)
        wait_for_event(request, timeout_ms);
    bool found = events_take(&request->events, event);
    if (!task->retired) {
        if (task->job.state == JOB_PAUSED && !request->context_is_full &&
            request->events.count <= INGLE_MAX_UNREAD_EVENTS / 2)
            engine_resume(task);
    } else if (!found && !request->finish_taken) {
        *event = request->finish;
        found = request->finish_taken = true;
    }
    engine_unlock(task);
    return found;
}

static bool replace_prompt(ingle_request *request, const ingle_prompt *prompt, ingle_error *error) {
    scheduler_job *job = &request->task.job;
    kv_sequence *old = &job->sequence;
    int32_t answer_count = old->count - request->answer_start;
    int32_t context = request->task.engine->options.limits.context;
    if (prompt->count >= (size_t)(context - answer_count))
        return error_set(error, INGLE_ERROR_CONTEXT,
                         "a prompt of %zu tokens and the %d of the answer so far leave no room in "
                         "the context window of %d tokens",
                         prompt->count, answer_count, context);
    kv_sequence sequence = kv_sequence_start(old->pools, old->scope);
    if (!kv_sequence_append(&sequence, prompt->tokens, (int32_t)prompt->count) ||
        !kv_sequence_append(&sequence, old->tokens + request->answer_start, answer_count)) {
        kv_sequence_free(&sequence);
        return error_memory(error);
    }
    request->dropped_tokens += old->count - sequence.count;
    request->answer_start = (int32_t)prompt->count;
    request->context_is_full = false;
    kv_sequence_free(old);
    job->sequence = sequence;
    mark_prompt(&job->sequence, prompt, request->answer_start);
    job->wanted_from = sequence.count - 1;
    speculation_forget(&request->task);
    engine_resume(&request->task);
    return true;
}

bool request_continue(ingle_request *request, const ingle_prompt *prompt, ingle_error *error) {
    engine_lock(&request->task);
    bool ok = request->context_is_full ||
              error_set(error, INGLE_ERROR_ARGUMENT,
                        "a request can be continued only after INGLE_EVENT_WINDOW_FULL");
    if (ok && !request->task.retired) /* otherwise its finish event says what became of it */
        ok = replace_prompt(request, prompt, error);
    engine_unlock(&request->task);
    return ok;
}
