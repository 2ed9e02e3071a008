/* A request, as its owner sees it. */
#include "engine/request.h"

#include "base/memory.h"
#include "base/system.h"
#include "engine/answer.h"

#include <time.h>

engine_task *request_task(ingle_request *request) {
    return &request->task;
}

void request_rules_free(request_rules *rules) {
    lexicon_free(rules->arranged);
    tokenizer_free(rules->vocabulary);
    free(rules->end_tokens.ids);
    buffer_free(&rules->embedding_prompts);
    json_object_put(rules->named_prompts);
    biases_free(&rules->biases);
    for (size_t i = 0; i < COUNT_OF(rules->stops); i++)
        free(rules->stops[i]);
}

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
        request->embedding = pooling_start(rules->pooling, sizes->hidden_size);
        request->embedding.first = rules->pooling.skips_prompt ? (int32_t)prompt->second_text : 0;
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
                                .emit = answer_emit,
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

/* Where attention is causal, the first token's state owes nothing to the rest. */
static int32_t count_to_read(const ingle_request *request, const ingle_prompt *prompt) {
    bool is_first = request->options.embed && request->rules->pooling.mode == POOLING_FIRST;
    return is_first && !request->task.engine->options.limits.reads_whole
               ? request->embedding.first + 1
               : (int32_t)prompt->count;
}

static bool enqueue(ingle_request *request, const ingle_prompt *prompt, ingle_error *error) {
    engine_task *task = &request->task;
    if (!error_pass(&task->engine->failure, error))
        return false;
    pooling_mode pooling = request->options.embed ? request->rules->pooling.mode : POOLING_LAST;
    int32_t count = count_to_read(request, prompt);
    bool every_row = request->options.prompt_logprobs || pooling != POOLING_LAST ||
                     task->engine->options.limits.reads_whole;
    task->job.sequence.spans = task->images.spans;
    request->answer_start = count;
    task->wants_hidden = request->options.embed;
    if (pooling == POOLING_LAST)
        request->embedding.first = count - 1;
    task->second_text = request->options.rerank ? (int32_t)prompt->second_text : 0;
    task->has_grammar = request->matcher != NULL;
    task->job.wanted_from = every_row ? 0 : count - 1;
    if (!kv_sequence_append(&task->job.sequence, prompt->tokens, count))
        return error_memory(error);
    mark_prompt(&task->job.sequence, prompt, count);
    engine_resume(task);
    if (engine_has_disk(task->engine))
        disk_search(task);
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
        !engine_add(core, task, &answer_task_type, (kv_scope){options->cache_scope, lora},
                    (scheduler_claim){options->share, options->priority}, error)) {
        answer_task_type.destroy(task);
        return NULL;
    }
    bool ok = task_media_open(&task->images, &core->options.images, prompt,
                              count_to_read(request, prompt), error);
    if (ok && engine_has_disk(core) &&
        !options->embed) /* a corpus would flush every conversation */
        ok = disk_prepare(task, prompt->tokens, (int32_t)prompt->count) || error_memory(error);
    engine_lock(task);
    ok = ok && enqueue(request, prompt, error);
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

/* Exchanges the request's images for the prompt's, if it succeeds. */
static bool replace_prompt(ingle_request *request, const ingle_prompt *prompt, task_media *images,
                           ingle_error *error) {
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
    job->sequence.spans = images->spans;
    task_media former = request->task.images;
    request->task.images = *images;
    *images = former;
    mark_prompt(&job->sequence, prompt, request->answer_start);
    job->wanted_from = sequence.count - 1;
    speculation_forget(&request->task);
    if (engine_has_disk(request->task.engine))
        disk_forget(&request->task);
    engine_resume(&request->task);
    return true;
}

bool request_continue(ingle_request *request, const ingle_prompt *prompt, ingle_error *error) {
    task_media images = {0};
    bool ok = task_media_open(&images, &request->task.engine->options.images, prompt,
                              (int32_t)MIN(prompt->count, INT32_MAX), error);
    engine_lock(&request->task);
    ok = ok && (request->context_is_full ||
                error_set(error, INGLE_ERROR_ARGUMENT,
                          "a request can be continued only after INGLE_EVENT_WINDOW_FULL"));
    if (ok && !request->task.retired) /* otherwise its finish event says what became of it */
        ok = replace_prompt(request, prompt, &images, error);
    engine_unlock(&request->task);
    task_media_free(&images);
    return ok;
}
