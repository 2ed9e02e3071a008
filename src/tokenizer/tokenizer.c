/* Using a tokenizer. Encoding finds added tokens, normalizes what lies between them, finds the
 * added tokens that are normalized, splits the rest into words, and merges within each word. */
#include "base/memory.h"
#include "base/utf8.h"
#include "tokenizer/parts.h"
#include "tokenizer/unicode.h"

int32_t tokenizer_size(const tokenizer *vocabulary) {
    return (int32_t)vocabulary->tokens.count;
}

int32_t tokenizer_find(const tokenizer *vocabulary, const char *spelling, size_t size) {
    const added_token *token = added_find(&vocabulary->added, (slice){spelling, size});
    return token ? token->id : vocabulary_find(&vocabulary->tokens, (slice){spelling, size});
}

bool tokenizer_is_special(const tokenizer *vocabulary, int32_t id) {
    return vocabulary_has(&vocabulary->tokens, id) && vocabulary->tokens.entries[id].is_special;
}

const char *tokenizer_bytes(const tokenizer *vocabulary, int32_t id, size_t *size) {
    slice bytes = vocabulary_has(&vocabulary->tokens, id) ? decoder_bytes(&vocabulary->decoder, id)
                                                          : (slice){"", 0};
    *size = bytes.size;
    return bytes.data;
}

int32_t tokenizer_chat_opening(const tokenizer *vocabulary) {
    return vocabulary->opens_chats && vocabulary->opening.count ? vocabulary->opening.ids[0] : -1;
}

void tokenizer_find_markers(tokenizer *vocabulary, const char *source, size_t size) {
    added_bar_markers(&vocabulary->added, (slice){source, size});
}

size_t tokenizer_opening_size(const tokenizer *vocabulary) {
    return vocabulary->opening.count;
}

size_t tokenizer_closing_size(const tokenizer *vocabulary) {
    return vocabulary->closing.count;
}

const pair_frame *tokenizer_pair_frame(const tokenizer *vocabulary) {
    return &vocabulary->pair;
}

void tokenizer_ignore_case(tokenizer *vocabulary) {
    normalizer_lower_first(&vocabulary->normalizer);
}

typedef struct encoder {
    const tokenizer *parts;
    token_list *ids;
    ingle_error *error;
    uint8_t marks; /* of the text that is being split */
    normalizer_scratch normalizing;
    splitter_job splitting;
    bpe_scratch merging;
    unigram_scratch scoring;
} encoder;

static bool encode_word(void *user, slice word) {
    encoder *job = user;
    if (job->parts->kind == WORDS_BY_WORDPIECE)
        return wordpiece_encode(&job->parts->pieces, word, job->marks, job->ids, job->error);
    if (job->parts->kind == WORDS_BY_UNIGRAM)
        return unigram_encode(&job->parts->scored, word, job->marks, &job->scoring, job->ids,
                              job->error);
    return bpe_encode(&job->parts->model, word, job->marks, &job->merging, job->ids, job->error);
}

/* Added tokens that this text may have are gone from it, so merges must reach none that is barred
 * to any of it. */
static bool encode_plain(encoder *job, marked_text text) {
    size_t first_size = 0;
    while (first_size < text.size && text.marks[first_size] & MARK_FIRST)
        first_size++;
    job->marks = marked_text_marks(text, 0, text.size) & ~MARK_FIRST;
    return splitter_run(&job->splitting, (slice){text.data, text.size}, first_size);
}

static bool encode_text(encoder *job, marked_text text, bool is_normalized) {
    added_search search = {&job->parts->added, text, is_normalized};
    for (;;) {
        marked_text part;
        int32_t id = added_next(&search, &part);
        bool ok = !part.size || (is_normalized ? encode_plain(job, part)
                                               : normalizer_apply(&job->parts->normalizer, &part,
                                                                  &job->normalizing, job->error) &&
                                                     (!part.size || encode_text(job, part, true)));
        if (!ok || id < 0)
            return ok;
        if (!token_list_add(job->ids, id, job->error))
            return false;
    }
}

static bool encode_all(const tokenizer *parts, slice text, const uint8_t *origins, token_list *ids,
                       ingle_error *error) {
    if (!text.size)
        return true;
    uint8_t *marks = origins ? mem_copy(origins, text.size, 1) : mem_array(text.size, 1);
    if (!marks)
        return error_memory(error);
    size_t first_size = 0;
    unicode_next(text.data, &first_size);
    for (size_t i = 0; i < first_size; i++)
        marks[i] |= MARK_FIRST;
    encoder job = {parts, ids, error, .splitting = {&parts->splitter, encode_word, &job, error}};
    bool ok = encode_text(&job, (marked_text){text.data, marks, text.size}, false);
    normalizer_scratch_free(&job.normalizing);
    splitter_job_free(&job.splitting);
    bpe_scratch_free(&job.merging);
    free(job.scoring.paths);
    free(marks);
    return ok;
}

/* If the `size` ids from `start` come twice, drops one copy. */
static void drop_repeat(token_list *tokens, size_t start, size_t size) {
    if (!size || tokens->count - start < 2 * size)
        return;
    int32_t *ids = tokens->ids + start;
    if (memcmp(ids, ids + size, size * sizeof *ids) == 0) {
        tokens->count -= size;
        memmove(ids, ids + size, (tokens->count - start) * sizeof *ids);
    }
}

bool tokenizer_encode(const tokenizer *vocabulary, const char *text, size_t size,
                      const uint8_t *origins, bool add_special, token_list *tokens,
                      ingle_error *error) {
    if (size > TOKENIZER_MAX_TEXT_BYTES)
        return error_set(error, INGLE_ERROR_LIMIT, "the text is longer than the limit of %s",
                         string_bytes(TOKENIZER_MAX_TEXT_BYTES).text);
    size_t valid = utf8_valid_size(text, size), start = tokens->count;
    if (valid < size)
        return error_set(error, INGLE_ERROR_ARGUMENT,
                         "the text is not valid UTF-8 at byte %zu; convert it first", valid);
    const token_list none = {0};
    const token_list *opening = add_special ? &vocabulary->opening : &none;
    const token_list *closing = add_special ? &vocabulary->closing : &none;
    if (token_list_add_all(tokens, opening, error) &&
        encode_all(vocabulary, (slice){text, size}, origins, tokens, error)) {
        if (vocabulary->kind == WORDS_BY_BPE) /* no chat template writes the others' */
            drop_repeat(tokens, start, opening->count);
        if (token_list_add_all(tokens, closing, error))
            return true;
    }
    tokens->count = start;
    return false;
}

tokenizer_stream tokenizer_stream_start(const tokenizer *vocabulary, bool skip_special,
                                        bool at_start) {
    return (tokenizer_stream){vocabulary, skip_special, at_start};
}

void tokenizer_stream_add(tokenizer_stream *stream, int32_t id, buffer *text) {
    const tokenizer *parts = stream->vocabulary;
    if (vocabulary_has(&parts->tokens, id) &&
        !(stream->skip_special && tokenizer_is_special(parts, id)))
        decoder_stream_add(&parts->decoder, stream, id, text);
}

void tokenizer_stream_finish(tokenizer_stream *stream, buffer *text) {
    decoder_stream_finish(&stream->vocabulary->decoder, stream, text);
}
