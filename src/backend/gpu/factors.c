#include "backend/gpu/factors.h"

#include "backend/gpu/forms.h"
#include "base/memory.h"

#include <string.h>

typedef struct word_writer {
    uint32_t *words; /* or NULL */
    uint64_t count;
} word_writer;

/* Returns where they start. */
static uint32_t put(word_writer *self, const void *values, uint64_t count) {
    if (!values)
        return 0;
    if (self->words)
        memcpy(self->words + self->count, values, (size_t)count * sizeof *self->words);
    self->count += count;
    return (uint32_t)(self->count - count);
}

uint64_t factors_write(const op_lora *lora, uint32_t *words) {
    _Static_assert(sizeof(gpu_lora_piece) == sizeof(lora_piece), "pieces are copied whole");
    const uint64_t term_words = sizeof(gpu_lora_term) / sizeof *words;
    const uint64_t terms = (uint64_t)lora->adapter_count * (uint64_t)lora->piece_count;
    word_writer table = {words};
    put(&table, lora->pieces, (uint64_t)lora->piece_count * sizeof(gpu_lora_piece) / sizeof *words);
    word_writer floats = {words, table.count + terms * term_words};
    for (uint64_t i = 0; i < terms; i++) {
        const lora_term *term = &lora->terms[i];
        lora_piece piece = lora->pieces[i % (uint64_t)lora->piece_count];
        gpu_lora_term placed = {(uint32_t)term->rank};
        placed.down = put(&floats, term->down, (uint64_t)term->rank * (uint64_t)piece.inputs);
        placed.up = put(&floats, term->up, (uint64_t)term->rank * (uint64_t)piece.outputs);
        placed.gain = put(&floats, term->gain, (uint64_t)piece.outputs);
        placed.bias = put(&floats, term->bias, (uint64_t)piece.outputs);
        put(&table, &placed, term_words);
    }
    return floats.count;
}

int32_t factors_widest_output(const op_lora *lora) {
    int32_t widest = 0;
    for (int32_t i = 0; i < lora->piece_count; i++)
        widest = MAX(widest, lora->pieces[i].outputs);
    return widest;
}

factors_survey factors_survey_of(const program *code) {
    factors_survey found = {0};
    for (const op *source = code->ops; source < code->ops + code->op_count; source++) {
        if (source->kind != OP_LORA)
            continue;
        uint64_t words = factors_write(&source->lora, NULL);
        found.words = MAX(found.words, words);
        found.inner_floats = MAX(found.inner_floats, lora_inner_floats(&source->lora));
        for (int32_t i = 0; i < source->lora.piece_count; i++)
            found.serves_all |= lora_term_of(&source->lora, 0, i)->rank > 0;
    }
    return found;
}
