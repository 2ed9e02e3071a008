/* The input is a text to calibrate on: prose, JSON or JSON Lines. */
#include "quantize/corpus.h"

#include "folder.h"

#include <string.h>

static const char vocabulary[] = "{\"model\": {\"vocab\": {\"a\": 0, \"?\": 1}, \"merges\": [],"
                                 " \"unk_token\": \"?\"}}";
static const char template[] = "{% for m in messages %}{{ m.content }}{% endfor %}";
static ingle_model *model;

int LLVMFuzzerInitialize(int *count, char ***words) {
    (void)count, (void)words;
    make_folder();
    write_file("tokenizer.json", vocabulary, strlen(vocabulary));
    write_file("chat_template.jinja", template, strlen(template));
    model = ingle_model_load(folder, &(ingle_model_options){.text_only = true}, NULL);
    assert(model);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    enum { CHUNK = 8 };
    corpus text = {0};
    ingle_error error = {0};
    bool ok = corpus_read(&text, model, (ingle_corpus){(const char *)data, size}, CHUNK, &error);
    assert(ok ? text.count > 0 : error.status != INGLE_OK && error.message[0]);
    for (size_t i = 0; i < text.count; i++)
        assert(corpus_length(&text, i) <= CHUNK);
    corpus_free(&text);
    return 0;
}
