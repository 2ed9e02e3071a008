#include "server/job.h"

#include "base/hash.h"
#include "base/memory.h"
#include "base/system.h"

#include <string.h>
#include <strings.h>
#include <time.h>

enum { FEW_CHOICES = 8, ANSWER_PART = 4 };
static const double quick_seconds = 0.02; /* of a processor's time, for a small schema */

static bool is_wanted(job *self) {
    return !self->is_cancelled ||
           failure_set(&self->problem, 503, "cancelled", "the request was cancelled");
}

/* ---- Preparing ------------------------------------------------------------------------------- */

bool job_make_prompts(job *self, size_t count, const char *field) {
    if (count > JOB_MAX_CHOICES / (size_t)self->n)
        return failure_invalid(&self->problem, field,
                               "asks for %zu results, and the limit for one request is %d",
                               count * (size_t)self->n, JOB_MAX_CHOICES);
    self->prompt_field = field;
    self->prompts = arena_array(&self->memory, count, sizeof *self->prompts);
    self->choices = arena_array(&self->memory, count * (size_t)self->n, sizeof *self->choices);
    if (!self->prompts || !self->choices)
        return failure_memory(&self->problem);
    self->prompt_count = count;
    self->choice_count = (int32_t)count * self->n;
    for (int32_t i = 0; i < self->choice_count; i++)
        self->choices[i] = (job_choice){.index = i, .prompt = &self->prompts[i / self->n]};
    return true;
}

int32_t served_model_context(const served_model *self) {
    return MAX(self->whole_context, ingle_model_describe(self->model)->context);
}

bool job_outgrows(job *self, size_t tokens) {
    tokens = MIN(tokens, (size_t)self->served->whole_context);
    if (tokens <= (size_t)ingle_model_describe(self->served->model)->context)
        return false;
    self->wanted_context = (int32_t)tokens;
    return true;
}

/* With no limit on it, an answer is expected to take a part of the context that the model has. */
static size_t answer_tokens(const job *self) {
    int32_t most = self->options.max_tokens;
    return (size_t)(most >= 0 ? most
                              : ingle_model_describe(self->served->model)->context / ANSWER_PART);
}

/* The engine would refuse these too, but only on reaching them, when a stream may have begun. */
static bool check_prompt(job *self, const ingle_prompt *prompt) {
    size_t context = (size_t)served_model_context(self->served);
    bool answers = !self->options.embed && !self->options.rerank && self->options.max_tokens != 0;
    if (prompt->count == 0)
        return failure_invalid(&self->problem, self->prompt_field, "must not be empty");
    if (prompt->count + answers <= context)
        return !job_outgrows(self, prompt->count + (answers ? answer_tokens(self) : 0));
    if (self->protocol
            ->word_overflow) /* agents look for the first words, and compact their history */
        self->protocol->word_overflow(&self->problem.error, prompt->count, context);
    else
        error_write(&self->problem.error, INGLE_ERROR_CONTEXT,
                    "This model's maximum context length is %zu tokens, and the prompt has %zu "
                    "tokens%s. Shorten it, or start the server with a larger --max-model-len.",
                    context, prompt->count, answers ? ", which leaves no room for an answer" : "");
    return failure_from_error(&self->problem, self->prompt_field);
}

bool job_set_prompt(job *self, size_t index, const ingle_prompt *prompt) {
    if (!is_wanted(self) || !check_prompt(self, prompt))
        return false;
    ingle_prompt *copy = &self->prompts[index];
    int32_t *tokens = arena_array(&self->memory, prompt->count, sizeof *tokens);
    *copy = *prompt;
    copy->tools_json = NULL;
    copy->text = prompt->text ? arena_string(&self->memory, prompt->text, prompt->text_size) : NULL;
    if (!tokens || (prompt->text && !copy->text))
        return failure_memory(&self->problem);
    copy->tokens = memcpy(tokens, prompt->tokens, prompt->count * sizeof *tokens);
    self->usage.prompt_tokens += (int64_t)prompt->count;
    return true;
}

bool job_keep(job *self, const char *text, const char **copy) {
    *copy = text ? arena_string(&self->memory, text, strlen(text)) : NULL;
    return *copy || failure_memory(&self->problem);
}

size_t job_bare_size(const char *name, size_t size) {
    static const char tag[] = ":latest";
    bool has_tag =
        size > strlen(tag) && strncasecmp(name + size - strlen(tag), tag, strlen(tag)) == 0;
    return has_tag ? size - strlen(tag) : size;
}

bool job_names_match(const char *name, const char *other) {
    size_t size = job_bare_size(name, strlen(name));
    return size == job_bare_size(other, strlen(other)) && strncasecmp(name, other, size) == 0;
}

const char *job_find_lora(const ingle_lora *loras, size_t count, const char *text, size_t size) {
    for (size_t i = 0; i < count; i++)
        if (loras[i].name && strlen(loras[i].name) == size &&
            strncasecmp(loras[i].name, text, size) == 0)
            return loras[i].name;
    size_t bare = job_bare_size(text, size);
    return bare < size && job_bare_size(text, bare) == bare
               ? job_find_lora(loras, count, text, bare)
               : NULL;
}

/* Any name but an adapter's means the base model. */
static bool read_model(job *self, json_object *fields) {
    const ingle_model_info *info = ingle_model_describe(self->served->model);
    json_object *name = NULL;
    if (!field_typed(fields, "model", json_type_string, &name, &self->problem))
        return false;
    if (name)
        self->options.lora =
            job_find_lora(info->loras, info->lora_count, json_object_get_string(name),
                          (size_t)json_object_get_string_len(name));
    return true;
}

ingle_request_options job_defaults_for(job_defaults defaults, const ingle_model *model) {
    ingle_request_options options;
    ingle_request_defaults(model, &options);
    return defaults.get ? defaults.get(defaults.settings, model) : options;
}

/* Ollama, whose protocols alone peek, takes fields' names in any letter case. */
bool job_parse(job *self, const char *body, size_t size, json_object **fields) {
    return fields_parse(body, size, fields, &self->problem) &&
           (!self->protocol->peek || fields_fold_case(*fields, &self->problem));
}

bool job_takes_any_model(const job *self) {
    return self->protocol->takes_any_model || self->only_loads || self->errand != ERRAND_ANSWER;
}

bool job_check_purpose(job *self, ingle_purpose purpose, const char *name) {
    if (job_takes_any_model(self) ||
        ingle_purpose_check(purpose, self->protocol->purpose, name, &self->problem.error))
        return true;
    failure_write(&self->problem, 400, "wrong_model_kind", "model");
    return false;
}

bool job_prepare(job *self, const char *body, size_t size) {
    self->created = time(NULL);
    self->n = 1;
    self->schema_field = NULL;
    self->usage.prompt_tokens = 0;
    self->options = job_defaults_for(self->defaults, self->served->model);
    bool ok = job_check_purpose(self, ingle_model_describe(self->served->model)->purpose,
                                self->served->name) &&
              job_parse(self, body, size, &self->body) && read_model(self, self->body) &&
              field_integer(self->body, "priority", INT32_MIN, INT32_MAX, &self->options.priority,
                            &self->problem) &&
              is_wanted(self) && self->protocol->read(self, self->body);
    json_object_put(self->body);
    self->body = NULL;
    if (self->wanted_context)
        self->problem = (failure){0};
    if (!job_starts_again(self))
        media_free(&self->images);
    return ok;
}

/* ---- Running --------------------------------------------------------------------------------- */

bool job_is_slow_to_submit(const job *self) {
    return self->options.max_calls || self->options.bad_word_count ||
           self->choice_count > FEW_CHOICES;
}

/* Puts the request's name for the option at fault in place of the library's. */
static bool refuse_options(job *self) {
    ingle_error *error = &self->problem.error;
    const char *theirs = error->field, *ours = NULL;
    if (theirs)
        ours = strcmp(theirs, "tools") == 0 ? theirs
               : strcmp(theirs, "json_schema") == 0 || strcmp(theirs, "regex") == 0
                   ? self->schema_field
                   : "tool_choice";
    if (ours)
        error_write(error, error->status, "%s%s", ours, error->message + strlen(theirs));
    failure_write_error(&self->problem, ours);
    self->problem.field[strcspn(self->problem.field, ".")] = '\0';
    return false;
}

bool job_needs_grammar(const job *self) {
    const ingle_request_options *options = &self->options;
    return self->choice_count > 0 && !self->grammar &&
           (options->json_schema || options->regex || options->max_calls);
}

static double thread_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

typedef struct compiling {
    const job *work;
    double deadline; /* by thread_seconds, or 0 */
} compiling;

static bool stops_compiling(void *argument) {
    const compiling *self = argument;
    return self->work->is_cancelled || (self->deadline > 0 && thread_seconds() > self->deadline);
}

void job_compile(job *self, bool only_if_quick) {
    compiling attempt = {self, only_if_quick ? thread_seconds() + quick_seconds : 0};
    ingle_error *error = &self->problem.error;
    self->options.grammar = self->grammar = ingle_grammar_new(
        self->served->model, self->prompts, &self->options, stops_compiling, &attempt, error);
    if (!self->grammar && is_wanted(self) && error->status != INGLE_ERROR_CANCELLED)
        refuse_options(self);
}

bool job_submit(job *self) {
    if (self->submitted == 0)
        self->started_at = system_seconds();
    while (self->submitted < MIN(self->choice_count, self->finished + JOB_MAX_LIVE)) {
        if (!is_wanted(self))
            return false;
        job_choice *choice = &self->choices[self->submitted];
        ingle_request_options options = self->options;
        options.cache_scope ^= self->cache_scope; /* the salt's, and the key's */
        options.share = self->cache_scope;
        options.notify = self->notify;
        options.user = self->user;
        int32_t answer = choice->index % self->n;
        if (answer > 0)
            options.sampling.seed = hash_add(options.sampling.seed, (uint64_t)answer);
        choice->submitted_seconds = system_seconds() - self->started_at;
        choice->request =
            ingle_submit(self->served->model, choice->prompt, &options, &self->problem.error);
        if (!choice->request)
            return refuse_options(self);
        self->submitted++;
    }
    return true;
}

static void count_token(job *self, job_choice *choice, double seconds) {
    job_usage *usage = &self->usage;
    if (usage->generated_tokens++ == 0 || seconds < usage->first_token_seconds)
        usage->first_token_seconds = seconds;
    usage->last_token_seconds = MAX(usage->last_token_seconds, seconds);
    if (self->on_token)
        self->on_token(self->user, choice->generated_tokens == 0,
                       seconds - choice->last_token_seconds);
    choice->generated_tokens++;
    choice->last_token_seconds = seconds;
}

static bool count_finish(job *self, job_choice *choice, const ingle_event *event, double seconds) {
    if (event->finish == INGLE_FINISH_ERROR) {
        self->problem.error = *event->error;
        failure_write_error(&self->problem, NULL);
        if (self->problem.status == 400) /* the request was accepted, so it is not to blame */
            failure_write(&self->problem, 500, "model_error", NULL);
        return false;
    }
    if (choice->index % self->n == 0)
        self->usage.cached_tokens += event->usage.cached_tokens;
    self->usage.drafted_tokens += event->usage.drafted_tokens;
    self->usage.accepted_tokens += event->usage.accepted_tokens;
    if (self->usage.generated_tokens == 0)
        self->usage.first_token_seconds = self->usage.last_token_seconds = seconds;
    if (event->finish == INGLE_FINISH_LENGTH && self->options.max_tokens < 0 &&
        choice->generated_tokens) /* so that the next answer has room */
        job_outgrows(self, choice->prompt->count + (size_t)choice->generated_tokens + 1);
    choice->finish = event->finish;
    self->finished++;
    return true;
}

/* SIZE_MAX if one of them has run out of memory. */
static size_t held_bytes(const job_choice *choice) {
    size_t bytes = choice->text.size + choice->reasoning.size;
    bool failed = choice->text.failed || choice->reasoning.failed;
    for (size_t i = 0; i < COUNT_OF(choice->lists); i++) {
        bytes += choice->lists[i].size;
        failed |= choice->lists[i].failed;
    }
    return failed ? SIZE_MAX : bytes;
}

static bool translate(job *self, job_choice *choice, const ingle_event *event) {
    self->held_bytes -= held_bytes(choice);
    self->protocol->take(self, choice, event);
    size_t bytes = held_bytes(choice);
    if (bytes == SIZE_MAX || self->output.failed)
        return failure_memory(&self->problem);
    self->held_bytes += bytes;
    return self->held_bytes <= JOB_MAX_REPLY_BYTES ||
           failure_set(&self->problem, 400, "reply_too_large",
                       "the reply is over the limit of %s; stream it, or ask for less at a time",
                       string_bytes(JOB_MAX_REPLY_BYTES).text);
}

static bool take(job *self, job_choice *choice, const ingle_event *event) {
    double seconds = choice->submitted_seconds + event->seconds;
    if (event->kind == INGLE_EVENT_TOKEN)
        count_token(self, choice, seconds);
    if (event->kind == INGLE_EVENT_REASONING)
        self->usage.reasoning_tokens += choice->generated_tokens - choice->placed_tokens;
    if (event->kind != INGLE_EVENT_TOKEN)
        choice->placed_tokens = choice->generated_tokens;
    if (event->kind != INGLE_EVENT_FINISH)
        return translate(self, choice, event);
    bool ok = count_finish(self, choice, event, seconds) && translate(self, choice, event);
    ingle_request_free(choice->request);
    choice->request = NULL;
    return ok && job_submit(self);
}

static job_state finish(job *self) {
    if (self->choice_count > 0)
        self->protocol->finish(self);
    return !self->output.failed || failure_memory(&self->problem) ? JOB_DONE : JOB_FAILED;
}

job_state job_pump(job *self, double seconds, size_t max_bytes) {
    double deadline = system_seconds() + seconds;
    if (self->problem.status || !job_submit(self))
        return JOB_FAILED;
    if (!self->has_begun && self->stream && self->protocol->begin)
        self->protocol->begin(self);
    self->has_begun = true;
    for (int32_t idle = 0; idle < self->submitted; idle++) {
        job_choice *choice = &self->choices[self->turn];
        self->turn = (self->turn + 1) % self->submitted;
        ingle_event event;
        if (!choice->request || !ingle_request_next(choice->request, 0, &event))
            continue;
        if (!take(self, choice, &event))
            return JOB_FAILED;
        if (self->finished == self->choice_count)
            break;
        if (self->output.size >= max_bytes || system_seconds() > deadline)
            return JOB_READY;
        idle = -1;
    }
    return self->finished == self->choice_count ? finish(self) : JOB_WAITING;
}

void job_free(job *self) {
    for (int32_t i = 0; i < self->submitted; i++) {
        job_choice *choice = &self->choices[i];
        ingle_request_free(choice->request);
        buffer_free(&choice->text);
        buffer_free(&choice->reasoning);
        for (size_t list = 0; list < COUNT_OF(choice->lists); list++)
            buffer_free(&choice->lists[list]);
    }
    ingle_grammar_free(self->grammar);
    ingle_prompt_free(self->rendered);
    media_free(&self->images);
    arena_free(&self->memory);
    buffer_free(&self->kept);
    buffer_free(&self->output);
}
