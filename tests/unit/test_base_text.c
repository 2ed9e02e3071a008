/* UTF-8, error messages and JSON. */
#include "base/hash.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "unit.h"

#include <errno.h>
#include <utf8proc.h>

TEST(every_character_is_decoded_as_it_was_encoded) {
    for (uint32_t code = 0; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
        char bytes[4];
        uint32_t decoded;
        int length = utf8_encode(code, bytes);
        assert_int_equal(utf8_decode(bytes, (size_t)length, &decoded), length);
        assert_int_equal(decoded, code);
        assert_true(length == 1 || utf8_decode(bytes, (size_t)length - 1, &decoded) == 0);
    }
}

TEST(random_bytes_are_judged_as_utf8proc_does) {
    uint64_t seed = 1;
    for (int i = 0; i < 200000; i++) {
        uint64_t bytes = random_next(&seed) | 0x80808080u;
        uint32_t code;
        int32_t expected;
        long length = utf8proc_iterate((const uint8_t *)&bytes, 4, &expected);
        assert_int_equal(MAX(utf8_decode((const char *)&bytes, 4, &code), 0), MAX(length, 0));
    }
}

TEST(a_bad_beginning_is_measured) {
    uint32_t code;
    assert_int_equal(utf8_decode("\xC0\x80", 2, &code), -1);
    assert_int_equal(utf8_decode("\xED\xA0\x80", 3, &code), -1);
    assert_int_equal(utf8_decode("\xF0\x9F\xA6!", 4, &code), -3);
    assert_int_equal(utf8_valid_size("a\xC5\x99\xF0\x9F", 5), 3);
    assert_int_equal(utf8_bom_size("\xEF\xBB\xBF", 3), 3);
    assert_int_equal(utf8_bom_size("\xEF\xBB\xBF", 2), 0);
}

TEST(messages_are_printable) {
    ingle_error error;
    assert_false(error_set(&error, INGLE_ERROR_FORMAT, "%s", "ř\n\x1B[2J\xFF\xC2\x9B"));
    assert_false(error_prefix(&error, "file %d", 1));
    assert_string_equal(error.message, "file 1: ř ?[2J???");
    assert_int_equal(error.status, INGLE_ERROR_FORMAT);
    error_write(&error, INGLE_ERROR_LIMIT, "%1021s🦩", "");
    assert_int_equal(utf8_valid_size(error.message, strlen(error.message)), 1023);
    assert_false(error_memory(NULL));
}

TEST(errno_chooses_the_status) {
    ingle_error error;
    errno = ENOENT;
    assert_false(error_errno(&error, "open", "x"));
    assert_int_equal(error.status, INGLE_ERROR_NOT_FOUND);
    assert_contains(error.message, "cannot open x: No such file");
    assert_string_equal(ingle_status_text(INGLE_ERROR_CANCELLED), "cancelled");
    assert_string_equal(ingle_status_text((ingle_status)-1), "unknown status");
}

static bool parses(const char *text, json_dialect dialect, ingle_error *error) {
    json_object *value;
    bool ok = json_parse(text, strlen(text), dialect, &value, error);
    assert_true(ok || !value);
    json_object_put(value);
    return ok;
}

TEST(json_is_accepted) {
    static const char *const texts[] = {
        "null",
        "0",
        "-0",
        "-0.5e-07",
        "1E+02",
        "1e02",
        "-100",
        "[10,0.01]",
        " true\r\n",
        "\xEF\xBB\xBF{}",
        "\"NaN's: 01\"",
        "{\"a\":\"\\u0000\",\"b\":1}",
        "{\"\\\\u0000\":\"\\\"\"}",
        "[false]",
    };
    ingle_error error;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (!parses(texts[i], JSON_STRICT, &error))
            fail_msg("%s: %s", texts[i], error.message);
    assert_true(parses("[NaN, Infinity, -Infinity]", JSON_PYTHON, NULL));
}

TEST(what_is_not_json_is_refused) {
    static const char *const texts[] = {
        "",         " ",   "{",      "[1,]",    "{\"a\":1,}", "{'a':1}", "{a:1}",
        "1 2",      "{}x", "/**/1",  "True",    "nul",        "NaN",     "-Infinity",
        "infinity", "nan", "\"\n\"", "\"\\x\"", "\"\xFF\"",   "\"a",     "{\"\\u0000\":1}",
        "01",       "-01", "00",     "[1.]",    "[-.5]",      "[1.e3]",  "[1e]",
        "[1e+]",    "[-]", "+1",     "[01.5]",  "0x1",        "[1-2]",
    };
    int accepted = 0;
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        if (parses(texts[i], JSON_STRICT, NULL)) {
            print_error("accepted: %s\n", texts[i]);
            accepted++;
        }
    assert_int_equal(accepted, 0);
    ingle_error error;
    assert_false(parses("{\n  'a': 1}", JSON_PYTHON, &error));
    assert_contains(error.message, "line 2, column 3");
}

TEST(json_nests_to_its_limit) {
    for (int filled = 0; filled < 2; filled++)
        for (int depth = JSON_MAX_DEPTH; depth <= JSON_MAX_DEPTH + 1; depth++) {
            char text[2 * JSON_MAX_DEPTH + 8] = "";
            memset(text, '[', (size_t)depth);
            text[depth] = filled ? '1' : ' ';
            memset(text + depth + 1, ']', (size_t)depth);
            ingle_error error = {0};
            assert_int_equal(parses(text, JSON_STRICT, &error), depth == JSON_MAX_DEPTH);
            assert_int_equal(error.status, depth == JSON_MAX_DEPTH ? INGLE_OK : INGLE_ERROR_LIMIT);
        }
}

TEST(json_surrogate_pairs_are_read_in_every_plane) {
    const char text[] = "{\"\\ud836\\udc00\": \"\\\\ud836\\n\\uD877\\uDFFF\\ud83e\\udda9\"}";
    json_object *object;
    assert_true(json_parse(text, sizeof text - 1, JSON_STRICT, &object, NULL));
    assert_string_equal(json_get_string(object, "\U0001D800"), "\\ud836\n\U0002DFFF\U0001F9A9");
    json_object_put(object);
}

TEST(json_getters_take_any_value) {
    static const char text[] = "{\"s\":\"x\",\"n\":1.5,\"a\":[1,2],\"z\":null}";
    json_object *object;
    assert_true(json_parse(text, sizeof text - 1, JSON_STRICT, &object, NULL));
    assert_string_equal(json_get_string(object, "s"), "x");
    assert_null(json_get_string(object, "n"));
    assert_null(json_get(json_get(object, "z"), "s"));
    assert_null(json_get(json_get(object, "a"), "s"));
    assert_true(json_is_number(json_get(object, "n")));
    assert_false(json_is_number(json_get(object, "s")));
    assert_int_equal(json_length(json_get(object, "a")), 2);
    assert_int_equal(json_length(object), 0);
    json_object_put(object);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_character_is_decoded_as_it_was_encoded),
        cmocka_unit_test(random_bytes_are_judged_as_utf8proc_does),
        cmocka_unit_test(a_bad_beginning_is_measured),
        cmocka_unit_test(messages_are_printable),
        cmocka_unit_test(errno_chooses_the_status),
        cmocka_unit_test(json_is_accepted),
        cmocka_unit_test(what_is_not_json_is_refused),
        cmocka_unit_test(json_nests_to_its_limit),
        cmocka_unit_test(json_surrogate_pairs_are_read_in_every_plane),
        cmocka_unit_test(json_getters_take_any_value),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
