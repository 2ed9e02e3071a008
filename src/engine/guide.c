#include "engine/guide.h"

#include "base/memory.h"
#include "chat/shape.h"
#include "grammar/mask.h"

struct answer_guide {
    grammar rules;
    reply_shape shape;
    masker masks;
    term state;
    uint32_t *bits; /* a mask for each row of the step */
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

bool guide_new(request_rules *rules, int32_t vocab_size, const ingle_prompt *prompt,
               const ingle_request_options *options, answer_guide **guide, ingle_error *error) {
    answer_guide *self = mem_array(1, sizeof *self);
    if (!self)
        return error_memory(error);
    shape_model model = {rules->vocabulary, &rules->end_tokens, rules->syntax, rules->can_think};
    bool ok = shape_build(&self->rules, &model, prompt, options, &self->shape, error);
    if (ok && self->shape.start != TERM_NEVER) {
        self->state = self->shape.start;
        self->masks.reader.rules = &self->rules;
        if ((self->masks.tokens = lexicon_of(rules, vocab_size))) {
            *guide = self;
            return true;
        }
        ok = error_memory(error);
    }
    guide_free(self);
    return ok;
}

void guide_free(answer_guide *self) {
    if (!self)
        return;
    masker_free(&self->masks);
    grammar_free(&self->rules);
    free(self->bits);
    free(self);
}

/* Rows after a draft that is not allowed need no mask: the row before cannot sample that draft. */
void guide_mask(answer_guide *self, step_output *outputs, int32_t count) {
    size_t words = self->masks.tokens->words;
    for (; count > 0 && !outputs->sampling; count--)
        outputs++;
    if (count == 0 || !workshop_grow(&self->rules.shop, &self->bits, &self->capacity,
                                     (size_t)count * words, sizeof *self->bits))
        return;
    term state = self->state = masker_tidy(&self->masks, self->state, MASKER_SPARE_TERMS);
    for (int32_t i = 0; i < count; i++) {
        step_output *output = &outputs[i];
        if (i > 0 &&
            !(state = masker_step(&self->masks, state, output->history[output->history_count - 1])))
            return;
        masker_fill(&self->masks, state, self->bits + (size_t)i * words);
        output->mask = self->bits + (size_t)i * words;
    }
}

bool guide_take(answer_guide *self, const step_output *output, ingle_error *error) {
    self->state = output->sampling ? masker_step(&self->masks, self->state, output->token)
                                   : self->shape.after_cut;
    if (!error_pass(&self->rules.shop.fault, error))
        return error_prefix(error, "the answer's schema");
    return self->state != TERM_NEVER ||
           error_set(error, INGLE_ERROR_ARGUMENT,
                     "no token can go on with the answer as its schema requires: logit_bias bans "
                     "them all, or the vocabulary has none");
}

bool guide_is_done(answer_guide *self) {
    return masker_is_done(&self->masks, self->state);
}
