#include "api/reader.h"

#include "api/model.h"
#include "api/modules.h"
#include "base/file.h"
#include "base/memory.h"
#include "chat/format.h"

#include <string.h>

/* The prompt that Qwen3-Reranker was trained with. */
static const char qwen3_template[] =
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages | length > 2 else 'Given a "
    "web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}";

void pair_format_free(pair_format *format) {
    if (format->owns_tree)
        template_free(format->tree);
    free(format->variables);
}

static bool names_role(const char *source, const char *role) {
    for (const char *at = source; (at = strstr(at, role)); at++)
        if (at > source && strchr("'\"", at[-1]) && at[strlen(role)] == at[-1])
            return true;
    return false;
}

/* sentence-transformers keeps some of a template's variables with its first module. */
static bool take_own_template(ingle_model *model, const char *folder, ingle_error *error) {
    const chat_template *own = &model->format->templates[CHAT_DEFAULT];
    json_object *variables = chat_variables(model->format), *settings = NULL;
    bool ok = error_pass(&own->fault, error) &&
              json_read_object(folder, TRANSFORMER_FILE, false, &settings, error) &&
              (json_put(variables, "add_generation_prompt", json_object_new_boolean(false)) ||
               error_memory(error));
    json_object *more = json_get(json_get(settings, "processing_kwargs"), "chat_template");
    if (ok && json_object_is_type(more, json_type_object))
        for (struct lh_entry *entry = json_object_get_object(more)->head; ok && entry;
             entry = entry->next)
            ok = !lh_entry_v(entry) ||
                 json_put(variables, lh_entry_k(entry), json_object_get(lh_entry_v(entry))) ||
                 error_memory(error);
    const char *text = ok ? json_object_to_json_string(variables) : NULL;
    model->pairs = (pair_format){own->tree, .variables = text ? mem_string(text) : NULL};
    json_object_put(variables);
    json_object_put(settings);
    return ok && (model->pairs.variables || error_memory(error));
}

/* transformers gives the types of tokens only with a tokenizer that lists them among its inputs. */
static bool read_use_of_types(const char *folder, pair_format *pairs, ingle_error *error) {
    json_object *settings;
    if (!json_read_object(folder, "tokenizer_config.json", false, &settings, error))
        return false;
    const char *class = json_get_string(settings, "tokenizer_class");
    const char *inputs = json_object_get_string(json_get(settings, "model_input_names"));
    pairs->ignores_types = inputs ? !strstr(inputs, "token_type_ids")
                                  : class && (strcmp(class, "TokenizersBackend") == 0 ||
                                              strcmp(class, "PreTrainedTokenizerFast") == 0);
    json_object_put(settings);
    return true;
}

static bool choose_pair_format(ingle_model *model, const char *folder, ingle_error *error) {
    const char *source = model->format ? chat_format_source(model->format, &(size_t){0}) : "";
    if (model->format && names_role(source, "query") && names_role(source, "document"))
        return take_own_template(model, folder, error);
    if (!string_starts_with(model->info.family, "qwen3"))
        return read_use_of_types(folder, &model->pairs, error);
    model->pairs = (pair_format){template_parse(qwen3_template, strlen(qwen3_template), error),
                                 true, mem_string("{}")};
    return model->pairs.tree && (model->pairs.variables || error_memory(error));
}

/* The difference of two logits is one product with the last hidden state. */
static bool add_verdict(ingle_model *model, verdict_tokens verdicts, ingle_error *error) {
    model_network *network = model->network;
    const tokenizer *vocabulary = model->rules.vocabulary;
    if (verdicts.yes < 0 && vocabulary)
        verdicts = (verdict_tokens){tokenizer_find(vocabulary, "yes", 3),
                                    tokenizer_find(vocabulary, "no", 2)};
    if (!model_can_predict(network, error) || !api_has_tokenizer(model, error))
        return false;
    const op *last = network->code.ops + network->code.op_count - 1;
    while (last->kind != OP_SAMPLE)
        last--;
    if (verdicts.yes < 0 || MAX(verdicts.yes, verdicts.no) >= model->info.vocab_size)
        return error_set(error, INGLE_ERROR_FORMAT,
                         "the vocabulary lacks the reranker's token for yes or for no");
    if (last[-1].kind != OP_MATMUL || last->soft_cap != 0)
        return error_set(
            error, INGLE_ERROR_UNSUPPORTED,
            "ingle does not rerank by logits that are capped, or that an adapter changes");
    readout_add_difference(&network->reading.head, network->source, last[-1].matmul.parts->matrix,
                           NULL, verdicts.yes, verdicts.no);
    return error_pass(&network->source->fault, error);
}

static bool read_pooling(ingle_model *model, const char *path, ingle_error *error) {
    static const pooling_mode modes[] = {[CLASSIFIES_FIRST] = POOLING_FIRST,
                                         [CLASSIFIES_MEAN] = POOLING_MEAN,
                                         [CLASSIFIES_LAST] = POOLING_LAST};
    text_reading *reading = &model->network->reading;
    pooling_rule *pooling = &model->rules.pooling;
    const char *folder = path && file_is_folder(path) ? path : NULL;
    verdict_tokens verdicts = {-1, -1};
    if (model->network->code.reads_whole && (folder || !model->rules.is_embedder))
        *pooling = (pooling_rule){POOLING_MEAN, .normalize = !folder};
    if (reading->classifies)
        pooling->mode = modes[reading->classifies];
    else if (folder && !modules_read(folder, pooling, &reading->head, &verdicts, error))
        return false;
    pooling->head = &reading->head;
    if (model->info.purpose != INGLE_PURPOSE_RERANK) {
        model->info.embedding_size = reading->head.size;
        return true;
    }
    pooling->normalize = pooling->skips_prompt = false;
    if (!reading->head.count && !model->network->code.reads_whole &&
        !add_verdict(model, verdicts, error))
        return false;
    return (reading->head.size == 1 ||
            error_set(error, INGLE_ERROR_UNSUPPORTED,
                      "this reranker does not give one score for a pair of texts")) &&
           choose_pair_format(model, folder, error);
}

bool reader_prepare(ingle_model *model, const char *path, ingle_error *error) {
    ingle_error *fault = &model->pooling_fault;
    model->info.embedding_size = model->info.hidden_size;
    if (model->network->reading.classifies)
        *fault = (ingle_error){0};
    if (fault->status == INGLE_OK && read_pooling(model, path, fault))
        return true;
    bool has_other_use =
        model->info.purpose != INGLE_PURPOSE_RERANK && !model->network->code.reads_whole;
    return (has_other_use && fault->status != INGLE_ERROR_MEMORY) || error_pass(fault, error);
}
