/* POST /v1/audio/transcriptions and /v1/audio/translations. Their bodies are forms, and each is
 * answered on a thread of its own, which the library batches with the others. */
#pragma once

#include "server/call.h"

extern const protocol transcriptions_protocol, translations_protocol;

static inline bool transcription_is(const protocol *spoken) {
    return spoken == &transcriptions_protocol || spoken == &translations_protocol;
}

/* Hands the call to a reader, which finds the name of its model. */
void transcription_read(call *owner);
/* Each time that `prepared` is activated, once the call has its model. */
void transcription_advance(call *owner);
/* When `wake` is: charges for the windows so far, and streams their text. */
void transcription_report(call *owner);
void transcription_free(struct transcription *self);
