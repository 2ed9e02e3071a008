/* The factors of LORA ops, in the form of forms.h. */
#pragma once

#include "program/program.h"

/* What the LORA ops of a program have in common. All zeros if it has none. */
typedef struct factors_survey {
    size_t inner_floats; /* the most of any */
    uint64_t words;      /* likewise */
    bool serves_all;     /* there are terms for the sequences that pick no adapter */
} factors_survey;

factors_survey factors_survey_of(const program *code);
int32_t factors_widest_output(const op_lora *lora);

/* Returns how many words they take, and writes them unless `words` is NULL. */
uint64_t factors_write(const op_lora *lora, uint32_t *words);
