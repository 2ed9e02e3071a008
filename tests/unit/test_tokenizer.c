/* What the tokenizer does beyond `tokenizers`: origins, refusals, limits and failing allocations.
 */
#include "base/memory.h"
#include "base/utf8.h"
#include "tokenizer/tokenizer.h"
#include "unit.h"

/* JSON is written here with ` for its quotes. Merges reach the special token <s> and the marker
 * <t>; the special token § is a character, which falls back to bytes. */
#define MODEL                                                                                   \
    "`model`: {`type`: `BPE`, `byte_fallback`: true, `ignore_merges`: true, `vocab`: {`<`: 0, " \
    "`s`: 1, `t`: 2, `>`: 3, ` `: 4, `<s`: 5, `<t`: 6, `<s>`: 7, `<t>`: 8, `\\u00a7`: 9, "      \
    "`<0xC2>`: 10, `<0xA7>`: 11}, `merges`: [`< s`, [`<`, `t`], `<s >`, `<t >`]}"
#define ADDED                                                                    \
    "`added_tokens`: [{`content`: `<s>`, `special`: true}, {`content`: `<t>`}, " \
    "{`content`: `§`, `special`: true}, {`content`: `  `}, {`content`: `tt`}, " \
    "{`content`: `tts`, `special`: true}, "                                      \
    "{`content`: `<ss>`, `special`: true, `normalized`: true}]"
#define WITH(part) "{" MODEL ", " part "}"
#define EVERYTHING                                                                                \
    WITH(ADDED ", `normalizer`: {`type`: `Sequence`, `normalizers`: [{`type`: `NFKC`}, "          \
               "{`type`: `Replace`, `pattern`: {`Regex`: `[-[\\\\p{Han}]]`}, `content`: ``}]}, "  \
               "`pre_tokenizer`: {`type`: `Metaspace`, `replacement`: ` `, `prepend_scheme`: "    \
               "`never`}, `post_processor`: {`type`: `BertProcessing`, `cls`: [``, 7], `sep`: "   \
               "[``, 8]}, `decoder`: {`type`: `Sequence`, `decoders`: [{`type`: `ByteFallback`}," \
               "{`type`: `Fuse`}, {`type`: `Strip`, `content`: ` `, `start`: 1}]}")

/* Parses an exact copy, so that a sanitizer sees any read past the end. */
static tokenizer *parse_part(const char *json, size_t size, ingle_error *error) {
    char *copy = malloc(size + !size);
    assert_non_null(copy);
    for (size_t i = 0; i < size; i++)
        copy[i] = json[i] == '`' ? '"' : json[i];
    tokenizer *result = tokenizer_parse(copy, size, error);
    free(copy);
    return result;
}

static tokenizer *parse(const char *json) {
    ingle_error error;
    tokenizer *result = parse_part(json, strlen(json), &error);
    if (!result)
        fail_msg("%s", error.message);
    return result;
}

static void check_refused(const char *json, ingle_status status, const char *cause) {
    ingle_error error = {0};
    assert_null(parse_part(json, strlen(json), &error));
    assert_contains(error.message, cause);
    assert_int_equal(error.status, status);
}

/* Each of `writers` is t, a or u for the origin of a byte; the last stands for the rest. */
static void check_ids(const tokenizer *vocabulary, const char *text, const char *writers,
                      bool add_special, const char *expected) {
    uint8_t origins[32];
    for (size_t i = 0; i < strlen(text); i++, writers += writers[1] != '\0')
        origins[i] = *writers == 'u' ? TEXT_USER : *writers == 'a' ? TEXT_ASSISTANT : TEXT_TRUSTED;
    token_list tokens = {0};
    assert_true(
        tokenizer_encode(vocabulary, text, strlen(text), origins, add_special, &tokens, NULL));
    buffer ids = {0};
    for (size_t i = 0; i < tokens.count; i++)
        buffer_add_format(&ids, "%s%d", i ? " " : "", tokens.ids[i]);
    assert_string_equal(buffer_string(&ids), expected);
    buffer_free(&ids);
    free(tokens.ids);
}

static void check_encoding_fails(const tokenizer *vocabulary, const char *text, size_t size,
                                 const uint8_t *origins, ingle_status status, const char *cause) {
    ingle_error error = {0};
    token_list tokens = {0};
    assert_false(tokenizer_encode(vocabulary, text, size, origins, true, &tokens, &error));
    assert_contains(error.message, cause);
    assert_int_equal(error.status, status);
    assert_int_equal(tokens.count, 0);
    free(tokens.ids);
}

TEST(messages_reach_no_special_token) {
    tokenizer *vocabulary = parse(EVERYTHING);
    static const char *const cases[][3] = {
        /* text, trusted, from a message */
        {"<s>", "7", "5 3"},         /* whole, or by merges */
        {"<-s>", "7", "5 3"},        /* by merges, once normalized */
        {"＜ｓｓ＞", "15", "5 1 3"}, /* as a normalized token */
        {"§", "9", "10 11"},         /* as a character */
        {"tts", "14", "13 1"},       /* a shorter token may match instead */
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        check_ids(vocabulary, cases[i][0], "t", false, cases[i][1]);
        check_ids(vocabulary, cases[i][0], "a", false, cases[i][2]);
        check_ids(vocabulary, cases[i][0], "u", false, cases[i][2]);
    }
    tokenizer_free(vocabulary);
}

TEST(one_byte_from_a_message_is_enough) {
    tokenizer *vocabulary = parse(EVERYTHING);
    check_ids(vocabulary, "<s>", "utt", false, "5 3");
    check_ids(vocabulary, "<s>", "tut", false, "5 3");
    check_ids(vocabulary, "<s>", "tta", false, "5 3");
    check_ids(vocabulary, "<s><s><s>", "tttuuut", false, "7 5 3 7");
    check_ids(vocabulary, "ｔ<ss>t", "uuuttttu", false, "2 15 2"); /* origins move with the text */
    tokenizer_free(vocabulary);
}

TEST(users_reach_no_marker) {
    tokenizer *vocabulary = parse(EVERYTHING);
    check_ids(vocabulary, "<t>  tt", "u", false, "8 12 13");
    const char source[] = "{{ '<t>' }}  \xff";
    tokenizer_find_markers(vocabulary, source, strlen(source));
    check_ids(vocabulary, "<t>  tt", "u", false, "6 3 12 13");
    check_ids(vocabulary, "<t>  tt", "a", false, "8 12 13");
    assert_false(tokenizer_is_special(vocabulary, 8));
    tokenizer_free(vocabulary);
}

TEST(a_character_that_cannot_be_spelt_is_an_error) {
    tokenizer *vocabulary = parse("{`model`: {`vocab`: {`a`: 0}, `merges`: []}, "
                                  "`added_tokens`: [{`content`: `a`, `special`: true}]}");
    check_encoding_fails(vocabulary, "a", 1, &(uint8_t){TEXT_USER}, INGLE_ERROR_ARGUMENT, "\"a\"");
    tokenizer_free(vocabulary);
    vocabulary = parse("{`model`: {`vocab`: {`a`: 0}, `merges`: [], `unk_token`: `?`}}");
    check_ids(vocabulary, "a", "t", false, "0");
    check_encoding_fails(vocabulary, "ab", 2, NULL, INGLE_ERROR_ARGUMENT, "\"b\"");
    tokenizer_free(vocabulary);
}

TEST(bos_is_added_once) {
    tokenizer *vocabulary = parse(EVERYTHING);
    check_ids(vocabulary, "s", "t", true, "7 1 8");
    check_ids(vocabulary, "<s>s", "t", true, "7 1 8");
    check_ids(vocabulary, "<s>", "u", true, "7 5 3 8");
    check_ids(vocabulary, "", "t", true, "7 8");
    tokenizer_free(vocabulary);
}

TEST(tokens_can_be_looked_up) {
    tokenizer *vocabulary = parse(EVERYTHING);
    assert_int_equal(tokenizer_size(vocabulary), 16);
    assert_int_equal(tokenizer_find(vocabulary, "<ss>", 4), 15);
    assert_int_equal(tokenizer_find(vocabulary, "<ss>", 2), 5);
    assert_int_equal(tokenizer_find(vocabulary, "<ss>", 3), -1);
    assert_int_equal(tokenizer_find(vocabulary, "", 0), -1);
    assert_true(tokenizer_is_special(vocabulary, 15));
    size_t size;
    assert_memory_equal(tokenizer_bytes(vocabulary, 10, &size), "\xC2", 1);
    assert_int_equal(size, 1);
    for (int32_t id = -1; id <= 16; id += 17) {
        assert_false(tokenizer_is_special(vocabulary, id));
        assert_non_null(tokenizer_bytes(vocabulary, id, &size));
        assert_int_equal(size, 0);
    }
    tokenizer_free(vocabulary);
}

TEST(streams_give_whole_characters) {
    tokenizer *vocabulary = parse(EVERYTHING);
    static const int32_t ids[] = {7, -1, 4, 4, 10, 7, 11, 11, 10, 1, 16, 10};
    for (int at_start = 0; at_start < 2; at_start++) {
        tokenizer_stream stream = tokenizer_stream_start(vocabulary, true, at_start);
        buffer text = {0};
        for (size_t i = 0; i < COUNT_OF(ids); i++) {
            tokenizer_stream_add(&stream, ids[i], &text);
            assert_int_equal(utf8_valid_size(text.data, text.size), text.size);
        }
        tokenizer_stream_finish(&stream, &text);
        assert_string_equal(text.data, &"  §\uFFFD\uFFFDs\uFFFD"[at_start]);
        buffer_free(&text);
    }
    tokenizer_free(vocabulary);
}

TEST(malformed_files_are_refused) {
    static const char *const cases[][2] = {
        {"[]", "expected an object at line 1"},
        {"{}", "not a BPE tokenizer.json"},
        {"{" MODEL "} x", "the end of the file"},
        {"{" MODEL ", " MODEL "}", "\"vocab\" is given twice"},
        {"{`model`: {`vocab`: {`a`: 0,\n}}}", "a string at line 2"},
        {"{`model`: {`vocab`: {`a`: -1}}}", "a whole number"},
        {"{`model`: {`vocab`: {`a`: 0.5}}}", "a comma"},
        {"{`model`: {`vocab`: {`\xff`: 0}}}", "UTF-8"},
        {"{`model`: {`vocab`: {`\\q`: 0}}}", "an escape"},
        {"{`model`: {`vocab`: {`\\ud83e.`: 0}}}", "surrogate"},
        {"{`model`: {`vocab`: {`a`: 0, `b`: 0}}}", "two tokens have the id 0"},
        {"{`model`: {`vocab`: {`a`: 0, `a`: 1}}}", "\"a\" is listed twice"},
        {"{`model`: {`vocab`: {`a`: 0}, `merges`: [`a a`]}}", "merge 1 needs \"aa\""},
        {"{`model`: {`vocab`: {`a`: 0}, `merges`: [`a`]}}", "merge 1 is not a pair"},
        {"{`model`: {`vocab`: {`a`: 0}, `merges`: [[`a`, `a`, `a`]]}}", "not a pair"},
        {"{`model`: {`vocab`: {}, `merges`: [], `fuse_unk`: 1}}", "\"fuse_unk\" must be true"},
        {"{`model`: {`vocab`: {`a`: 1}, `merges`: []}, `added_tokens`: [{`content`: `b`}]}",
         "gaps"},
        {WITH("`added_tokens`: [7]"), "added_tokens: a token lacks"},
        {WITH("\n`normalizer`: {`type`: nul}"), "begins at line 2"},
        {WITH("`normalizer`: {}"), "normalizer: a step lacks its \"type\""},
        {WITH("`decoder`: {`type`: `Sequence`}"), "\"decoders\""},
        {WITH("`pre_tokenizer`: {`type`: `Split`}"), "\"pattern\""},
        {WITH("`pre_tokenizer`: {`type`: `Metaspace`, `replacement`: `ab`}"), "one character"},
        {WITH("`post_processor`: {`type`: `TemplateProcessing`}"), "lacks the text"},
        {WITH("`post_processor`: {`type`: `BertProcessing`, `cls`: [``, 12]}"), "an id that"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_refused(cases[i][0], INGLE_ERROR_FORMAT, cases[i][1]);
    ingle_error error;
    assert_null(tokenizer_load("absent/tokenizer.json", &error));
    assert_contains(error.message, "absent/tokenizer.json");
}

TEST(a_file_cut_anywhere_is_refused) {
    for (size_t size = 0; size < strlen(EVERYTHING); size++) {
        ingle_error error = {0};
        assert_null(parse_part(EVERYTHING, size, &error));
        assert_int_equal(error.status, INGLE_ERROR_FORMAT);
    }
}

#define SPLIT(expression) \
    WITH("`pre_tokenizer`: {`type`: `Split`, `pattern`: {`Regex`: `" expression "`}}")

TEST(what_is_not_supported_is_named) {
    static const char *const cases[][2] = {
        {"{`model`: {`vocab`: {}, `type`: `WordLevel`}}", "WordLevel"},
        {"{`model`: {`vocab`: {}, `merges`: [], `dropout`: 0.1}}", "dropout"},
        {WITH("`normalizer`: {`type`: `Nmt`}"), "normalizer: the type Nmt"},
        {WITH("`pre_tokenizer`: {`type`: `UnicodeScripts`}"), "UnicodeScripts"},
        {WITH("`pre_tokenizer`: {`type`: `Punctuation`, `behavior`: `Kept`}"), "Kept"},
        {WITH("`post_processor`: {`type`: `Other`}"), "Other"},
        {WITH("`decoder`: {`type`: `CTC`}"), "CTC"},
        {WITH("`decoder`: {`type`: `Replace`, `pattern`: {`Regex`: `a`}}"), "Replace"},
        {WITH("`decoder`: {`type`: `Sequence`, `decoders`: [{`type`: `Fuse`}, "
              "{`type`: `Strip`, `content`: ` `, `stop`: 1}]}"),
         "Strip"},
        {SPLIT("[[:alpha:]]"), "POSIX"},
        {SPLIT("(a)\\\\1"), "back reference"},
        {SPLIT("(?x)a"), "option"},
        {SPLIT("(a"), "not closed"},
        {SPLIT("a)"), "closes nothing"},
        {SPLIT("\\\\p{Nothing}"), "does not compile"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        check_refused(cases[i][0], INGLE_ERROR_UNSUPPORTED, cases[i][1]);
}

/* Refuses `shape` with its @ replaced by `count` copies of `unit`. */
static void check_limit(const char *shape, const char *unit, int count, const char *cause) {
    const char *at = strchr(shape, '@');
    buffer json = {0};
    buffer_add(&json, shape, (size_t)(at - shape));
    for (int i = 0; i < count; i++)
        buffer_add_string(&json, unit);
    buffer_add_string(&json, at + 1);
    check_refused(json.data, INGLE_ERROR_LIMIT, cause);
    buffer_free(&json);
}

TEST(files_have_limits) {
    check_limit("{`model`: {`vocab`: {`a`: @}}}", "9", 30, "4194303");
    check_limit("{`model`: {`vocab`: {`@`: 0}}}", "a", 4097, "4096 bytes");
    check_limit("{`model`: {`vocab`: {}, `merges`: [`a @`]}}", "a", 4096, "4096 bytes");
    check_limit(WITH("`added_tokens`: [{`content`: `@`}]"), "a", 257, "256 bytes");
    check_limit(WITH("`padding`: [@0]"), "0,", 500000, "1.0 MB");
    check_limit(SPLIT("@"), "a", 16385, "16384 bytes");
    check_limit(WITH("`decoder`: {`type`: `Sequence`, `decoders`: [@{`type`: `Fuse`}]}"),
                "{`type`: `Fuse`},", 16, "16 steps");
}

TEST(texts_have_limits) {
    tokenizer *vocabulary = parse(EVERYTHING);
    check_encoding_fails(vocabulary, "st\xC2", 3, NULL, INGLE_ERROR_ARGUMENT, "at byte 2");
    check_encoding_fails(vocabulary, "", TOKENIZER_MAX_TEXT_BYTES + 1, NULL, INGLE_ERROR_LIMIT,
                         "256 MB");
    tokenizer_free(vocabulary);

    char text[1000];
    memset(text, 's', sizeof text);
    vocabulary = parse(SPLIT("(s|ss)+\\\\d"));
    check_encoding_fails(vocabulary, text, sizeof text, NULL, INGLE_ERROR_LIMIT, "backtracks");
    tokenizer_free(vocabulary);
    vocabulary = parse(WITH("`normalizer`: {`type`: `Replace`, `pattern`: {`String`: `s`}, "
                            "`content`: `tttttttttttttttttttttttttttttttttttttttt`}"));
    check_encoding_fails(vocabulary, text, sizeof text, NULL, INGLE_ERROR_LIMIT, "32 times");
    tokenizer_free(vocabulary);
}

TEST(any_allocation_may_fail) {
    const char text[] = "<s>ｓ-t <t<s \U00011F04§<ss>";
    bool has_failed = true;
    for (long count = 0; has_failed; count++) {
        ingle_error error = {0};
        token_list tokens = {0};
        mem_fail_after(count);
        tokenizer *vocabulary = parse_part(EVERYTHING, strlen(EVERYTHING), &error);
        bool ok = vocabulary &&
                  tokenizer_encode(vocabulary, text, strlen(text), NULL, true, &tokens, &error);
        has_failed = mem_fail_after(-1);
        assert_int_equal(ok, !has_failed);
        assert_int_equal(error.status, has_failed ? INGLE_ERROR_MEMORY : INGLE_OK);
        free(tokens.ids);
        tokenizer_free(vocabulary);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_reach_no_special_token),
        cmocka_unit_test(one_byte_from_a_message_is_enough),
        cmocka_unit_test(users_reach_no_marker),
        cmocka_unit_test(a_character_that_cannot_be_spelt_is_an_error),
        cmocka_unit_test(bos_is_added_once),
        cmocka_unit_test(tokens_can_be_looked_up),
        cmocka_unit_test(streams_give_whole_characters),
        cmocka_unit_test(malformed_files_are_refused),
        cmocka_unit_test(a_file_cut_anywhere_is_refused),
        cmocka_unit_test(what_is_not_supported_is_named),
        cmocka_unit_test(files_have_limits),
        cmocka_unit_test(texts_have_limits),
        cmocka_unit_test(any_allocation_may_fail),

    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
