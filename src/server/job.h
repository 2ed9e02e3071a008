/* The one internal request. A protocol reads a body into a job, and writes the job's events as its
 * reply. Nothing here knows of HTTP. A job belongs to one thread at a time. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "server/fields.h"
#include "server/media.h"
#include "server/store.h"

#include <stdatomic.h>

enum {
    JOB_MAX_N = 128,
    JOB_MAX_CHOICES = 2048,
    JOB_MAX_LIVE = 128, /* choices that are in the engine at once */
    JOB_MAX_REPLY_BYTES = 256000000,
};

typedef struct served_model {
    ingle_model *model;
    const char *name;
    int64_t created; /* Unix time */
    response_store *store;
    int32_t whole_context; /* 0, unless it was loaded with less, to leave room for other models */
} served_model;

/* The context window that requests can count on. */
int32_t served_model_context(const served_model *self);

/* The size of a model's name without the ":latest" that Ollama's clients add. */
size_t job_bare_size(const char *name, size_t size);
/* Whether they are the same but for that and their letter case. */
bool job_names_match(const char *name, const char *other);
/* The name of the adapter that `size` bytes of text name, in any letter case; or NULL. */
const char *job_find_lora(const ingle_lora *loras, size_t count, const char *text, size_t size);

/* Gives the options that a request starts from, which may point into `settings`. */
typedef struct job_defaults {
    ingle_request_options (*get)(const void *settings, const ingle_model *model);
    const void *settings;
} job_defaults;

ingle_request_options job_defaults_for(job_defaults defaults, const ingle_model *model);

/* One answer to one prompt. */
typedef struct job_choice {
    int32_t index;
    const ingle_prompt *prompt;
    ingle_request *request; /* NULL before it is submitted and after it has finished */
    ingle_finish finish;
    int32_t generated_tokens;
    int32_t placed_tokens; /* of those, how many had come when something was last released */
    double submitted_seconds, last_token_seconds; /* from the job's start */
    /* The protocol's. The buffers hold JSON that has not gone into the job's output yet. */
    bool is_open;
    size_t text_bytes, text_characters;
    int32_t shown_calls;
    buffer text, reasoning, lists[4];
} job_choice;

typedef struct job job;

/* What a request wants done with its model. */
typedef enum job_errand {
    ERRAND_ANSWER,
    ERRAND_UNLOAD,
    ERRAND_SHOW,
    ERRAND_PULL,
    ERRAND_DELETE,
} job_errand;

typedef struct protocol {
    /* Fills the job, and may take long. If it adds no prompt, `output` must be the whole reply. */
    bool (*read)(job *self, json_object *body);
    /* Takes each event of a choice, quickly. If the job streams, it writes to `output`. */
    void (*take)(job *self, job_choice *choice, const ingle_event *event);
    /* Ends the stream, or writes the whole reply. */
    void (*finish)(job *self);
    /* For streams that differ from OpenAI's chat: the events that open one, that break a silence
     * and that end it in failure. */
    void (*begin)(job *self);
    void (*keep_alive)(job *self);
    void (*fail)(job *self, const failure *problem);
    /* Words the refusal of a prompt that does not fit, if OpenAI's words will not do. */
    void (*word_overflow)(ingle_error *error, size_t tokens, size_t context);
    /* If it has one: reads the errand and the stay, before the job has a model. Without `read`, it
     * reads `stream` too. */
    bool (*peek)(job *self, json_object *body);
    bool streams_lines;    /* of JSON, rather than server-sent events */
    ingle_purpose purpose; /* of the model that it needs */
    bool takes_any_model;
} protocol;

typedef struct job_usage {
    int64_t prompt_tokens; /* each prompt once, however many answers it has */
    int64_t cached_tokens;
    int64_t generated_tokens;
    int64_t drafted_tokens, accepted_tokens;
    int64_t reasoning_tokens;   /* of generated_tokens */
    double first_token_seconds; /* from the start, to the first token of any choice */
    double last_token_seconds;
} job_usage;

struct job {
    /* Set by the caller, in a zeroed job. */
    const protocol *protocol;
    const served_model *served;
    uint64_t id;
    uint64_t cache_scope; /* the key's, which also names its share of the engine */
    /* Called on the engine's thread when job_pump has something to do. */
    void (*notify)(void *user);
    /* Called by job_pump for each token: with the time since the start, or since the last one. */
    void (*on_token)(void *user, bool is_first, double seconds);
    void *user;
    job_defaults defaults; /* if zeroed, the model's own */
    media images;          /* only its `hosts` */
    double arrived_at;     /* by system_seconds */
    double ready_at;       /* when it got its model */

    /* Set by `peek`. */
    job_errand errand;
    bool only_loads; /* its model, which may then be of any kind */
    bool sets_stay;
    double stay_seconds; /* for which the model stays loaded once it is idle; may be INFINITY */

    /* Set by the protocol. What these point to lies in `memory`. */
    ingle_prompt *prompts;
    size_t prompt_count;
    const char *prompt_field; /* to blame for a prompt that does not fit */
    const char *schema_field; /* to blame for options.json_schema or options.regex */
    int32_t n;                /* choices for each prompt */
    ingle_request_options options;
    bool stream;
    struct {
        bool include_usage, echo, base64, normalizes;
        int32_t dimensions;
    } format;
    void *state; /* whatever else it needs */
    arena memory;
    ingle_prompt *rendered; /* NULL, or the prompt that holds the images of `prompts` */
    buffer kept;       /* text that grows with the request, so that `finish` need not copy it */
    json_object *body; /* while it is being read */

    atomic_bool is_cancelled; /* any thread may set it, to cut the slow steps short */
    ingle_grammar *grammar;   /* that all the choices share; or NULL */
    job_choice *choices;
    int32_t choice_count, submitted, finished, turn;
    bool has_begun;
    int32_t wanted_context; /* 0, or the model should be loaded anew with at least so many tokens */
    size_t held_bytes;      /* in the choices' buffers */
    int64_t created;        /* Unix time */
    double started_at;      /* by system_seconds */
    job_usage usage;
    buffer output;
    failure problem;
};

typedef enum job_state {
    JOB_WAITING, /* for `notify` */
    JOB_READY,   /* to be pumped again */
    JOB_DONE,
    JOB_FAILED,
} job_state;

bool job_takes_any_model(const job *self);
/* Fails if the protocol needs another kind of model. */
bool job_check_purpose(job *self, ingle_purpose purpose, const char *name);
/* Parses a body (json_object_put, also after a failure). */
bool job_parse(job *self, const char *body, size_t size, json_object **fields);
/* Parses, renders and tokenizes, which may take seconds. If it sets `images.is_wanted`, call it
 * again after media_fetch; if `wanted_context`, once the model has been loaded anew. */
bool job_prepare(job *self, const char *body, size_t size);
static inline bool job_starts_again(const job *self) {
    return self->images.is_wanted || self->wanted_context;
}
/* Sets `wanted_context` if the model has fewer tokens than these, and could have more. */
bool job_outgrows(job *self, size_t tokens);
/* Whether it has a schema, a regex or tools that job_compile has yet to compile. */
bool job_needs_grammar(const job *self);
/* If `only_if_quick`, it gives up after some milliseconds, and leaves no problem. */
void job_compile(job *self, bool only_if_quick);
/* Whether to submit it may take long too. */
bool job_is_slow_to_submit(const job *self);
/* Does the first submitting for job_pump, which reports any failure. */
bool job_submit(job *self);
/* Submits choices, and hands their events to the protocol, until there is nothing to do, `seconds`
 * have passed, or `output` holds `max_bytes`. */
job_state job_pump(job *self, double seconds, size_t max_bytes);
/* Cancels whatever is still running. */
void job_free(job *self);

/* What replies call the model: the name of the adapter that the request picked, or else its own. */
static inline const char *job_model_name(const job *self) {
    return self->options.lora ? self->options.lora : self->served->name;
}

/* For protocols. Copies a prompt, with its text but not its tools, into the job. */
bool job_set_prompt(job *self, size_t index, const ingle_prompt *prompt);
bool job_make_prompts(job *self, size_t count, const char *field);
/* Copies a string into the job. NULL means that memory has already run out. */
bool job_keep(job *self, const char *text, const char **copy);
