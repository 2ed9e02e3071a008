#include "engine/grammar_matcher.h"

#include "base/memory.h"
#include "chat/reply_grammar.h"
#include "grammar/mask.h"

#include <stdatomic.h>
#include <string.h>

/* About what the rows and terms of a matcher come to, in a long answer. */
enum { READING_BYTES = 1 << 20 };
enum { PARSED_FACTOR = 10 }; /* about what tools take once parsed, for each byte of their text */

/* Nothing in it changes but the count. */
struct ingle_grammar {
    atomic_int users;
    const request_rules *owner;
    buffer key;
    grammar rules;
    reply_grammar roots;
    const lexicon *tokens; /* NULL if nothing binds the answer */
};

struct grammar_matcher {
    const ingle_grammar *compiled;
    masker masks;
    text_state state;
    token_list stops; /* which end the answer, and so may come just where an end token may */
    uint32_t *bits;   /* a mask for each row of the step */
    size_t capacity;
};

static const lexicon *lexicon_of(request_rules *rules, int32_t vocab_size) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (!rules->arranged)
        rules->arranged = lexicon_new(rules->vocabulary, &rules->end_tokens, vocab_size);
    const lexicon *tokens = rules->arranged;
    pthread_mutex_unlock(&lock);
    return tokens;
}

static reply_grammar_model model_of(const request_rules *rules) {
    return (reply_grammar_model){rules->vocabulary, &rules->end_tokens, rules->syntax,
                                 rules->can_think};
}

ingle_grammar *compiled_grammar_new(request_rules *rules, int32_t vocab_size,
                                    const ingle_prompt *prompt,
                                    const ingle_request_options *options, ingle_cancel_fn *cancels,
                                    void *user, ingle_error *error) {
    ingle_grammar *made = mem_array(1, sizeof *made);
    if (!made) {
        (void)error_memory(error);
        return NULL;
    }
    atomic_init(&made->users, 1);
    made->owner = rules;
    made->rules.memory = (grammar_arena){.cancels = cancels, user};
    reply_grammar_model model = model_of(rules);
    reply_grammar_add_key(&model, prompt, options, &made->key);
    if ((!made->key.failed || error_memory(error)) &&
        (!rules->vocabulary ||
         reply_grammar_build(&made->rules, &model, prompt, options, &made->roots, error)) &&
        (!made->roots.start || (made->tokens = lexicon_of(rules, vocab_size)) ||
         error_memory(error)))
        return made;
    compiled_grammar_release(made);
    return NULL;
}

const json_object *compiled_grammar_tools(const ingle_grammar *compiled) {
    return compiled->roots.tools;
}

void compiled_grammar_release(ingle_grammar *compiled) {
    if (!compiled || atomic_fetch_sub(&compiled->users, 1) > 1)
        return;
    json_object_put(compiled->roots.tools);
    buffer_free(&compiled->key);
    grammar_free(&compiled->rules);
    free(compiled);
}

uint64_t compiled_grammar_bytes(const ingle_grammar *compiled, int32_t matchers) {
    uint64_t each = compiled->tokens ? sizeof(grammar_matcher) + READING_BYTES : 0;
    return sizeof *compiled + compiled->key.size * (compiled->roots.tools ? PARSED_FACTOR : 1) +
           grammar_bytes(&compiled->rules) + each * (uint64_t)MAX(matchers, 0);
}

ingle_grammar *compiled_grammar_for(request_rules *rules, int32_t vocab_size,
                                    const ingle_prompt *prompt,
                                    const ingle_request_options *options, ingle_error *error) {
    ingle_grammar *given = (ingle_grammar *)options->grammar;
    if (!given)
        return compiled_grammar_new(rules, vocab_size, prompt, options, NULL, NULL, error);
    reply_grammar_model model = model_of(rules);
    buffer key = {0};
    reply_grammar_add_key(&model, prompt, options, &key);
    bool fits = (!key.failed || error_memory(error)) &&
                ((given->owner == rules && key.size == given->key.size &&
                  memcmp(key.data, given->key.data, key.size) == 0) ||
                 error_set(error, INGLE_ERROR_ARGUMENT,
                           "grammar: it was made for another model, other tools, other options "
                           "that bind the answer, or a prompt that ends otherwise"));
    buffer_free(&key);
    if (fits)
        atomic_fetch_add(&given->users, 1);
    return fits ? given : NULL;
}

bool grammar_matcher_new(const ingle_grammar *compiled, const ingle_request_options *options,
                         grammar_matcher **result, ingle_error *error) {
    grammar_matcher *self = compiled->tokens ? mem_array(1, sizeof *self) : NULL;
    if (!self)
        return !compiled->tokens || error_memory(error);
    self->compiled = compiled;
    self->stops = (token_list){
        mem_copy(options->stop_tokens, options->stop_token_count, sizeof *options->stop_tokens),
        options->stop_token_count};
    *result = self;
    if (!self->stops.ids)
        return error_memory(error);
    self->masks.stops = &self->stops;
    if (masker_start(&self->masks, compiled->tokens, &compiled->rules))
        self->state = masker_enter(&self->masks, compiled->roots.start);
    return error_pass(&self->masks.rules.memory.fault, error);
}

void grammar_matcher_free(grammar_matcher *self) {
    if (!self)
        return;
    masker_free(&self->masks);
    free(self->stops.ids);
    free(self->bits);
    free(self);
}

/* Rows after a draft that is not allowed need no mask: the row before cannot sample that draft. */
void grammar_matcher_mask(grammar_matcher *self, step_output *outputs, int32_t count) {
    size_t words = self->masks.tokens->words;
    for (; count > 0 && !outputs->sampling; count--)
        outputs++;
    if (count == 0 || !grammar_arena_grow(&self->masks.rules.memory, &self->bits, &self->capacity,
                                          (size_t)count * words, sizeof *self->bits))
        return;
    masker_tidy(&self->masks, &self->state, MASKER_SPARE_TERMS);
    text_state state = self->state;
    for (int32_t i = 0; i < count; i++) {
        step_output *output = &outputs[i];
        if (i > 0 && !masker_step(&self->masks, &state, output->history[output->history_count - 1]))
            return;
        masker_fill(&self->masks, &state, self->bits + (size_t)i * words);
        output->mask = self->bits + (size_t)i * words;
    }
}

bool grammar_matcher_take(grammar_matcher *self, const step_output *output, ingle_error *error) {
    bool is_allowed = !output->sampling || masker_step(&self->masks, &self->state, output->token);
    if (!output->sampling)
        self->state = masker_enter(&self->masks, self->compiled->roots.after_cut);
    if (!error_pass(&self->masks.rules.memory.fault, error))
        return error_prefix(error, "the answer's schema");
    return (is_allowed && self->state.rest != TERM_NEVER) ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "no token can go on with the answer as its schema requires: logit_bias bans "
                     "them all, they are stop tokens, or the vocabulary has none");
}

bool grammar_matcher_is_done(grammar_matcher *self) {
    return masker_is_done(&self->masks, &self->state);
}
