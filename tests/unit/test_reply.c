/* Tokens to text: stop strings, reasoning and whole characters, however the text is cut. */
#include "base/hash.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "chat/reply.h"
#include "pieces.h"

typedef struct example {
    const char *written;
    const char *reasoning;
    const char *text;
    const char *stops[3];
    bool stopped;
    chat_reply_options options;
    const char *parser; /* of reasoning */
} example;

typedef struct heard {
    buffer reasoning;
    buffer text;
} heard;

/* A vocabulary with a token for each stretch of whole characters in the text. */
static tokenizer *vocabulary_for(const char *text) {
    buffer pieces = {0}, key = {0};
    int id = FIRST_PIECE;
    for (const char *start = text; *start; start++)
        for (size_t size = 2; size <= strlen(start); size++) {
            buffer_truncate(&key, 0);
            buffer_add_string(&key, ", '");
            for (size_t i = 0; i < size; i++)
                buffer_add(&key, start[i] == '\n' ? "\\n" : start + i, 1 + (start[i] == '\n'));
            buffer_add_string(&key, "': ");
            bool is_special = strstr(key.data, "THINK]'");
            if (utf8_valid_size(start, size) == size && !is_special &&
                !strstr(buffer_string(&pieces), key.data))
                buffer_add_format(&pieces, "%s%d", key.data, id++);
        }
    tokenizer *vocabulary = vocabulary_with(&pieces);
    buffer_free(&pieces);
    buffer_free(&key);
    return vocabulary;
}

static void hear(void *user, const ingle_event *event) {
    heard *so_far = user;
    ingle_event_kind kind = event->kind;
    const char *text = event->text;
    size_t size = event->text_size;
    assert_true(size > 0);
    assert_int_equal(utf8_valid_size(text, size), size);
    assert_true(kind == INGLE_EVENT_TEXT || !so_far->text.size);
    buffer_add(kind == INGLE_EVENT_TEXT ? &so_far->text : &so_far->reasoning, text, size);
}

static chat_reply *begin(const tokenizer *vocabulary, const example *wanted, heard *so_far) {
    chat_reply_options options = wanted->options;
    options.vocabulary = vocabulary;
    assert_true(syntax_choose(wanted->parser, NULL, "", &options.syntax, NULL));
    options.stops = wanted->stops;
    while (options.stop_count < COUNT_OF(wanted->stops) && wanted->stops[options.stop_count])
        options.stop_count++;
    options.emit = hear;
    options.user = so_far;
    chat_reply *reply = chat_reply_new(&options, NULL);
    assert_non_null(reply);
    return reply;
}

/* As one token if there is one, and else byte by byte. */
static void feed(chat_reply *reply, const tokenizer *vocabulary, const char *text, size_t size) {
    int32_t id = tokenizer_find(vocabulary, text, size);
    if (id >= FIRST_PIECE)
        chat_reply_add(reply, id);
    for (size_t at = 0; id < FIRST_PIECE && at < size; at++)
        chat_reply_add(reply, FIRST_BYTE + (uint8_t)text[at]);
}

static void conclude(chat_reply *reply, const example *wanted, heard *so_far) {
    chat_reply_state last = chat_reply_finish(reply, true);
    assert_string_equal(buffer_string(&so_far->reasoning), wanted->reasoning);
    assert_string_equal(buffer_string(&so_far->text), wanted->text);
    assert_int_equal(last, wanted->stopped ? CHAT_REPLY_STOPPED : CHAT_REPLY_OPEN);
    chat_reply_free(reply);
    buffer_free(&so_far->reasoning);
    buffer_free(&so_far->text);
}

/* Cuts the text at every pair of bytes, and also into single bytes. */
static void check(const example *wanted) {
    tokenizer *vocabulary = vocabulary_for(wanted->written);
    const char *text = wanted->written;
    size_t size = strlen(text);
    for (size_t first = 0; first <= size; first++)
        for (size_t second = first; second <= size; second++) {
            heard so_far = {0};
            chat_reply *reply = begin(vocabulary, wanted, &so_far);
            feed(reply, vocabulary, text, first);
            feed(reply, vocabulary, text + first, second - first);
            feed(reply, vocabulary, text + second, size - second);
            conclude(reply, wanted, &so_far);
        }
    heard so_far = {0};
    chat_reply *reply = begin(vocabulary, wanted, &so_far);
    for (size_t at = 0; at < size; at++)
        feed(reply, vocabulary, text + at, 1);
    conclude(reply, wanted, &so_far);
    tokenizer_free(vocabulary);
}

#define CHECK_ALL(examples)                         \
    for (size_t i = 0; i < COUNT_OF(examples); i++) \
    check(&(examples)[i])

#define BAD UTF8_REPLACEMENT /* this decoder gives one for each byte */
#define CHAT .options = {.is_chat = true}
#define OPENED .options = {.is_chat = true, .in_reasoning = true}

TEST(characters_stay_whole) {
    static const example examples[] = {
        {"a🦩ř鱻", "", "a🦩ř鱻"},
        {"<think>🦩ř</think>鱻", "🦩ř", "鱻", CHAT},
        {"ř\xF0\x9F\xA6", "", "ř" BAD BAD BAD},
        {"<think>\xE9\xB1", BAD BAD, "", CHAT},
        {"\x80x\xE9\xB1y", "", BAD "x" BAD BAD "y", CHAT},
    };
    CHECK_ALL(examples);
}

TEST(the_text_ends_before_the_earliest_stop_string) {
    static const example examples[] = {
        {"Mon Tue Wed Thu Fri", "", "Mon Tue Wed T", {"hu Fr"}, true},
        {"Wed Thu Fun", "", "Wed Thu Fun", {"hu Fr"}},
        {"Wed Thu F", "", "Wed Thu F", {"hu Fr"}},
        {"stop", "", "", {"stop"}, true, CHAT},
        {"aaabaaab!", "", "aaaba", {"aab!"}, true},
        {"xabcd", "", "x", {"bc", "abcd"}, true},
        {"xabce", "", "xa", {"bc", "abcd"}, true},
        {"xabc", "", "xa", {"bc", "abcd"}, true},
        {"ř鱻鱼🦩!", "", "ř鱻", {"鱼🦩"}, true},
        {"\n\nHi", "", "", {"\n"}, true, CHAT},
        {"<think>a.b</think>\n\nc.d", "a.b", "c", {".", "\n", "think"}, true, CHAT},
        {"<thinker>", "", "<thi", {"nker"}, true, CHAT},
    };
    CHECK_ALL(examples);
}

TEST(reasoning_is_split_off_and_no_tag_leaks) {
    static const example examples[] = {
        {"<think>\nA\n\nB\n</think>\n\nC \n", "A\n\nB", "C \n", CHAT},
        {"\n<think>\n\n</think>\n\nC", "", "C", CHAT},
        {"[THINK]A</think>[/THINK]C", "A</think>", "C", CHAT, .parser = "mistral"},
        {"<think>A</think>C", "", "<think>A</think>C", CHAT, .parser = "none"},
        {"<think>1 << 2 </th</think>C", "1 << 2 </th", "C", CHAT},
        {"<think>A </thi", "A </thi", "", CHAT},
        {"</think>\nC", "", "C", CHAT},
        {" C <think>A</think>", "", " C <think>A</think>", CHAT},
        {" <th", "", " <th", CHAT},
        {" \n", "", " \n", CHAT},
        {"\nA\n</think>\n\nC</think>", "A", "C</think>", OPENED},
        {"<think>\nA</think>C", "A", "C", OPENED},
        {"A", "A", "", OPENED},
        {"<think>A</think>C", "", "<think>A</think>C"},
        {" A</think> C", " A", "C",
         .options = {.is_chat = true, .in_reasoning = true, .continues = true}},
        {" <think>", "", " <think>", .options = {.is_chat = true, .continues = true}},
    };
    CHECK_ALL(examples);
}

TEST(special_tokens_are_tags_or_nothing) {
    tokenizer *vocabulary = vocabulary_for("");
    const int32_t tokens[] = {THINK,   FIRST_BYTE + 'A', FIRST_BYTE + '[',
                              UNTHINK, FIRST_BYTE + 'C', END,
                              THINK,   FIRST_BYTE + 'D'};
    static const example examples[] = {{"", "A[", "CD", CHAT, .parser = "mistral"},
                                       {"", "", "A[CD"}};
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        heard so_far = {0};
        chat_reply *reply = begin(vocabulary, &examples[i], &so_far);
        for (size_t at = 0; at < COUNT_OF(tokens); at++)
            chat_reply_add(reply, tokens[at]);
        conclude(reply, &examples[i], &so_far);
    }
    tokenizer_free(vocabulary);
}

TEST(text_is_held_back_only_while_it_may_be_a_stop_string) {
    static const example wanted = {"", "", "Thu T", {"hu Fr"}, true, CHAT};
    tokenizer *vocabulary = vocabulary_for("");
    heard so_far = {0};
    chat_reply *reply = begin(vocabulary, &wanted, &so_far);
    feed(reply, vocabulary, "Thu ", 4);
    assert_string_equal(so_far.text.data, "T");
    feed(reply, vocabulary, "Thu F", 5);
    assert_string_equal(so_far.text.data, "Thu T");
    assert_int_equal(chat_reply_add(reply, FIRST_BYTE + 'r'), CHAT_REPLY_STOPPED);
    assert_int_equal(chat_reply_add(reply, FIRST_BYTE + 'i'), CHAT_REPLY_STOPPED);
    conclude(reply, &wanted, &so_far);
    tokenizer_free(vocabulary);
}

TEST(a_stop_string_counts_only_if_it_ends_after_min_tokens) {
    static const example examples[] = {
        {"a.b.c", "", "a", {"."}, true, .options = {.min_tokens = 1}},
        {"a.b.c", "", "a.b", {"."}, true, .options = {.min_tokens = 2}},
        {"a.b.c", "", "a.b.c", {"."}, .options = {.min_tokens = 5}},
        {"abcd", "", "a", {"bc"}, true, .options = {.min_tokens = 2}},
        {"\na\nb", "", "\na", {"\n"}, true, .options = {.is_chat = true, .min_tokens = 1}},
    };
    tokenizer *vocabulary = vocabulary_for("");
    for (size_t i = 0; i < COUNT_OF(examples); i++) {
        heard so_far = {0};
        chat_reply *reply = begin(vocabulary, &examples[i], &so_far);
        feed(reply, vocabulary, examples[i].written, strlen(examples[i].written));
        conclude(reply, &examples[i], &so_far);
    }
    tokenizer_free(vocabulary);
}

static char *random_word(uint64_t *seed, char *word, int32_t longest) {
    int32_t size = 1 + random_below(seed, longest);
    for (int32_t i = 0; i < size; i++)
        word[i] = "ab"[random_below(seed, 2)];
    word[size] = '\0';
    return word;
}

TEST(random_stop_strings_agree_with_strstr) {
    uint64_t seed = 1;
    for (int trial = 0; trial < 300; trial++) {
        char written[16], text[16], stops[3][8];
        example wanted = {random_word(&seed, written, 14), "", text};
        size_t end = strlen(written);
        for (size_t i = 0; i < COUNT_OF(stops); i++) {
            wanted.stops[i] = random_word(&seed, stops[i], 7);
            const char *found = strstr(written, stops[i]);
            end = found ? MIN(end, (size_t)(found - written)) : end;
        }
        wanted.stopped = written[end];
        memcpy(text, written, end);
        text[end] = '\0';
        check(&wanted);
    }
}

TEST(bad_stop_strings_are_refused) {
    static const char *const stops[] = {"", "\xF0\x9F"};
    tokenizer *vocabulary = vocabulary_for("");
    for (size_t i = 0; i < COUNT_OF(stops); i++) {
        ingle_error error;
        chat_reply_options options = {vocabulary, .stops = &stops[i], .stop_count = 1};
        assert_null(chat_reply_new(&options, &error));
        assert_contains(error.message, "stop string");
    }
    tokenizer_free(vocabulary);
}

static void ignore(void *user, const ingle_event *event) {
    (void)user, (void)event;
}

static void fail_each_allocation(const char *parser, const char *written) {
    static const char *const stop = "abc";
    tokenizer *vocabulary = vocabulary_for("");
    chat_reply_options options = {vocabulary,      true,
                                  .stops = &stop,  .stop_count = 1,
                                  .max_calls = -1, .thinking_budget = 99,
                                  .emit = ignore};
    json_object *tools = json_tokener_parse(
        "[{\"name\": \"f\", \"parameters\": {\"properties\": {\"n\": {\"type\": \"integer\"}}}},"
        "{\"name\": \"g\", \"strict\": true, \"parameters\": {\"required\": [\"n\"]}}]");
    options.tools = tools;
    assert_true(syntax_choose(NULL, parser, "", &options.syntax, NULL));
    bool has_failed = true;
    for (long count = 0; has_failed; count++) {
        mem_fail_after(count);
        chat_reply *reply = chat_reply_new(&options, NULL);
        for (size_t at = 0; reply && written[at]; at++)
            chat_reply_add(reply, FIRST_BYTE + written[at]);
        chat_reply_state last = reply ? chat_reply_finish(reply, true) : CHAT_REPLY_NO_MEMORY;
        has_failed = mem_fail_after(-1);
        assert_int_equal(last, has_failed ? CHAT_REPLY_NO_MEMORY : CHAT_REPLY_CALLED);
        chat_reply_free(reply);
    }
    json_object_put(tools);
    tokenizer_free(vocabulary);
}

TEST(any_allocation_may_fail) {
    fail_each_allocation(
        "hermes",
        "<think> A </think>ab! <tool_call>{\"arguments\": {\"n\": \"1\"}, \"name\": \"f\"}");
    fail_each_allocation("hermes", "<tool_call>{'function': {'name': 'f', 'n': 1}}");
    fail_each_allocation("hermes", "```\n{\"name\": \"f\", \"arguments\": {}}\n```");
    fail_each_allocation("qwen3_coder", "<function=f><parameter=n>1</function>");
    fail_each_allocation("hermes", "{\"name\": \"g\", \"arguments\": {\"n\": 1}}");
    fail_each_allocation("pythonic", "[f(n='1', m='a')]");
    fail_each_allocation("qwen3_coder", "<function=f><parameter=n>1</parameter></function>");
}

/* Plays a model that writes `written`, but for the tokens that it is forced to take instead. */
static void check_budget(const char *parser, const char *written, const char *wanted) {
    tokenizer *vocabulary = vocabulary_for("");
    chat_reply_options options = {vocabulary, true, true, .thinking_budget = 3, .emit = ignore};
    assert_true(syntax_choose(parser, NULL, "", &options.syntax, NULL));
    chat_reply *reply = chat_reply_new(&options, NULL);
    buffer all = {0};
    while (*written) {
        int32_t token = chat_reply_forced_token(reply);
        token = token < 0 ? FIRST_BYTE + (uint8_t)*written++ : token;
        size_t size;
        const char *bytes = tokenizer_bytes(vocabulary, token, &size);
        buffer_add(&all, bytes, size);
        chat_reply_add(reply, token);
    }
    assert_string_equal(all.data, wanted);
    buffer_free(&all);
    chat_reply_free(reply);
    tokenizer_free(vocabulary);
}

TEST(a_budget_closes_the_reasoning_between_characters_and_markers) {
    check_budget("think", "abcdefgh", "abc\n</think>defgh");
    check_budget("think", "ab鱻d", "ab鱻\n</think>d");
    check_budget("think", "ab</think>cdefgh", "ab</think>cdefgh");
    check_budget("think", "<<<<<<<<<<<x", "<<<<<<<<<<<\n</think>x");
    check_budget("mistral", "abcd", "abc[/THINK]d");
    check_budget("gemma4", "abcd", "abc\n<channel|>d");
    check_budget("harmony", "abc<|channel|>analysis<|message|>d",
                 "abc<|end|><|start|>assistant<|channel|>analysis<|message|>"
                 "<|end|><|start|>assistant<|channel|>final<|message|>d");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(characters_stay_whole),
        cmocka_unit_test(the_text_ends_before_the_earliest_stop_string),
        cmocka_unit_test(reasoning_is_split_off_and_no_tag_leaks),
        cmocka_unit_test(special_tokens_are_tags_or_nothing),
        cmocka_unit_test(text_is_held_back_only_while_it_may_be_a_stop_string),
        cmocka_unit_test(a_stop_string_counts_only_if_it_ends_after_min_tokens),
        cmocka_unit_test(random_stop_strings_agree_with_strstr),
        cmocka_unit_test(bad_stop_strings_are_refused),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(a_budget_closes_the_reasoning_between_characters_and_markers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
