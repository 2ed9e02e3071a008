/* Checks requests and hands them to the engine. */
#include "api/checks.h"
#include "api/model.h"
#include "base/memory.h"
#include "base/system.h"
#include "media/item.h"

#include <stdio.h>
#include <string.h>

void ingle_request_defaults(const ingle_model *model, ingle_request_options *options) {
    *options = model->rules.defaults;
}

static bool check_prompt(const ingle_prompt *prompt, int32_t vocab_size, ingle_error *error) {
    if (!prompt || prompt->count == 0)
        return error_set(error, INGLE_ERROR_ARGUMENT, "the prompt is empty; it needs a token");
    return check_tokens(prompt->tokens, prompt->count, vocab_size, error);
}

static bool check_room(const ingle_prompt *prompt, bool needs_answer, int32_t context,
                       ingle_error *error) {
    size_t count = prompt->count, in_images = 0, in_audio = 0;
    if (count + needs_answer <= (size_t)context)
        return true;
    for (size_t i = 0; prompt->images && i < prompt->images->count; i++)
        *(prompt->images->spans[i].item->kind == MEDIUM_AUDIO ? &in_audio : &in_images) +=
            (size_t)prompt->images->spans[i].count;
    char remedy[80] = "";
    if (in_audio > in_images)
        snprintf(remedy, sizeof remedy, "; audio takes %zu, so send less of it", in_audio);
    else if (in_images)
        snprintf(remedy, sizeof remedy, "; images take %zu, so send fewer or smaller ones",
                 in_images);
    return error_set(error, INGLE_ERROR_CONTEXT,
                     "prompt is too long: %zu tokens %s the context window of %d tokens%s", count,
                     count > (size_t)context ? "exceed" : "leave no room for an answer in", context,
                     remedy);
}

static bool check_use(const ingle_model *model, const ingle_prompt *prompt,
                      const ingle_request_options *options, ingle_error *error) {
    ingle_purpose own = model->info.purpose;
    if (options->rerank && (options->embed || options->prompt_logprobs || check_is_bound(options)))
        return error_set(error, INGLE_ERROR_ARGUMENT, "rerank gives a score, and nothing else");
    if (!options->embed && !options->rerank)
        return (!model->network->code.reads_whole && !model->network->reading.classifies
                    ? model_can_predict(model->network, error)
                    : ingle_purpose_check(own, INGLE_PURPOSE_GENERATE, NULL, error));
    const request_rules *rules = &model->rules;
    if (rules->pooling.skips_prompt && rules->embedding_prompts.size && !prompt->second_text &&
        !model->network->code.reads_whole)
        return error_set(error, INGLE_ERROR_UNSUPPORTED,
                         "with include_prompt false, the model must know where its prompt ends; "
                         "give it text, or use ingle_text_prompt");
    return ingle_purpose_check(own, options->rerank ? INGLE_PURPOSE_RERANK : INGLE_PURPOSE_EMBED,
                               NULL, error) &&
           error_pass(&model->pooling_fault, error) &&
           (prompt->second_text < prompt->count ||
            error_set(error, INGLE_ERROR_ARGUMENT, "second_text lies past the prompt's end"));
}

static bool check_request(const ingle_model *model, const ingle_prompt *prompt,
                          const ingle_request_options *options, ingle_error *error) {
    const ingle_model_info *info = &model->info;
    bool needs_text = options->stop_count || options->bad_word_count || check_is_bound(options);
    return api_has_engine(model, error) && check_prompt(prompt, info->vocab_size, error) &&
           check_request_options(options, info->vocab_size, error) &&
           (!needs_text || api_has_tokenizer(model, error)) &&
           check_use(model, prompt, options, error) &&
           check_room(prompt, !options->embed && !options->rerank && options->max_tokens,
                      info->context, error);
}

ingle_request *ingle_submit(ingle_model *model, const ingle_prompt *prompt,
                            const ingle_request_options *options, ingle_error *error) {
    ingle_request_options settled;
    if (options)
        settled = *options;
    else
        ingle_request_defaults(model, &settled);
    int32_t lora;
    if (!check_request(model, prompt, &settled, error) ||
        !loras_pick(&model->loras, settled.lora, &lora, error))
        return NULL;
    if (!settled.sampling.has_seed)
        settled.sampling.seed = system_random();
    settled.embed |= settled.rerank; /* to the engine, a score is an embedding of one value */
    settled.top_logprobs = MIN(settled.top_logprobs, model->info.vocab_size);
    return request_submit(model->core, &model->rules, prompt, &settled, lora, error);
}

bool ingle_request_next(ingle_request *request, int timeout_ms, ingle_event *event) {
    return request_next(request, timeout_ms, event);
}

bool ingle_request_continue(ingle_request *request, const ingle_prompt *prompt,
                            ingle_error *error) {
    return check_prompt(prompt, request_task(request)->engine->options.vocab_size, error) &&
           request_continue(request, prompt, error);
}

void ingle_request_cancel(ingle_request *request) {
    engine_cancel(request_task(request));
}

void ingle_request_free(ingle_request *request) {
    if (request)
        engine_drop(request_task(request));
}

/* ---- A request from start to finish ---------------------------------------------------------- */

/* Once the callback has cancelled, it hears of nothing but the finish. */
static bool stream_events(ingle_request *request, ingle_event_fn *on_event, void *user,
                          ingle_error *error) {
    bool listening = true;
    ingle_event event;
    while (ingle_request_next(request, -1, &event) && event.kind != INGLE_EVENT_FINISH)
        if (listening && on_event && !on_event(user, &event)) {
            listening = false;
            ingle_request_cancel(request);
        }
    if (!listening && event.finish != INGLE_FINISH_ERROR)
        event.finish = INGLE_FINISH_CANCELLED;
    if (on_event)
        on_event(user, &event);
    return !event.error || error_pass(event.error, error);
}

static bool run_prompt(ingle_model *model, const ingle_prompt *prompt,
                       const ingle_request_options *options, ingle_event_fn *on_event, void *user,
                       ingle_error *error) {
    if (options && options->pause_when_full)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "pause_when_full needs a request to continue; use ingle_submit");
    ingle_request *request = ingle_submit(model, prompt, options, error);
    bool ok = request && stream_events(request, on_event, user, error);
    ingle_request_free(request);
    return ok;
}

bool ingle_generate(ingle_model *model, const char *text, const ingle_request_options *options,
                    ingle_event_fn *on_event, void *user, ingle_error *error) {
    if (options && options->embed) {
        ingle_prompt *whole =
            ingle_text_prompt(model, (ingle_text){text, strlen(text)}, NULL, error);
        bool ok = whole && run_prompt(model, whole, options, on_event, user, error);
        ingle_prompt_free(whole);
        return ok;
    }
    ingle_prompt prompt = {0};
    int32_t *tokens =
        ingle_tokenize(model, text, strlen(text), INGLE_ADD_SPECIAL, &prompt.count, error);
    prompt.tokens = tokens;
    bool ok = tokens && run_prompt(model, &prompt, options, on_event, user, error);
    free(tokens);
    return ok;
}

bool ingle_chat(ingle_model *model, const ingle_conversation *conversation,
                const ingle_request_options *options, ingle_event_fn *on_event, void *user,
                ingle_error *error) {
    ingle_conversation scoped = *conversation;
    scoped.cache_scope = options ? options->cache_scope : 0;
    ingle_prompt *prompt = ingle_apply_template(model, &scoped, error);
    bool ok = prompt && run_prompt(model, prompt, options, on_event, user, error);
    ingle_prompt_free(prompt);
    return ok;
}
