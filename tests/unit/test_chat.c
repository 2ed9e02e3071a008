/* What the Python tests cannot reach: plain messages, small stacks and failing allocations. */
#include "base/memory.h"
#include "chat/prompt.h"
#include "template/template.h"
#include "unit.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static const char source[] =
    "{% for turn in messages %}{{ '<' ~ turn.role ~ '>' + turn.content }}{% endfor %}"
    "{% if add_generation_prompt %}<think>{% endif %}";

/* Spells out only the names of parameters, and drops the text beside a call. */
static const char careless_source[] =
    "{% for t in tools or [] %}{{ t.function.name }}{{ t.function.parameters.properties|list }}"
    "{% endfor %}{% for turn in messages %}{% for c in turn.tool_calls %}"
    "{{ '[CALL]' ~ c.function.name ~ c.function.arguments|tojson }}"
    "{% else %}{{ turn.content }}{% endfor %};{% endfor %}";

static int name_template(void **state) {
    static char path[] = "/tmp/ingle-template-XXXXXX";
    int file = mkstemp(path);
    *state = path;
    return file < 0 || close(file);
}

static ingle_model_options choose(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_true(file && fputs(text, file) >= 0 && fclose(file) == 0);
    return (ingle_model_options){.chat_template = path};
}

static int remove_template(void **state) {
    return unlink(*state);
}

TEST(plain_messages_need_no_checkpoint) {
    ingle_model_options options = choose(*state, source);
    ingle_message messages[] = {{"user", "Hi"}, {"assistant", "So"}};
    ingle_conversation conversation = {messages, 2, .continue_final_message = true};
    chat_format *format;
    chat_prompt prompt = {0};
    ingle_error error;
    assert_true(chat_format_load(NULL, &options, &format, NULL));
    assert_true(chat_render(format, &conversation, (chat_senses){0}, &prompt, NULL));
    assert_string_equal(prompt.text.data, "<user>Hi<assistant>So");
    assert_memory_equal(prompt.origins.data, "\0\0\0\0\0\0\2\2\0\0\0\0\0\0\0\0\0\0\0\1\1", 21);
    assert_true(prompt.continues && !prompt.in_reasoning);
    chat_prompt_free(&prompt);

    messages[1].content = "So\xFF";
    assert_false(chat_render(format, &conversation, (chat_senses){0}, &prompt, &error));
    assert_string_equal(error.message, "messages[1].content is not valid UTF-8 at byte 2");
    chat_prompt_free(&prompt);
    chat_format_free(format);
}

TEST(any_allocation_may_fail) {
    ingle_model_options options = choose(*state, source);
    ingle_conversation conversation = {
        .messages_json =
            "[{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"A\"}]},"
            "{\"role\": \"assistant\", \"tool_calls\": [{\"function\": {\"name\": "
            "\"f\", \"arguments\": {\"n\": 100000000000000000000}}}]}]",
        .thinking = INGLE_THINKING_OFF};
    bool has_failed = true;
    for (long count = 0; has_failed; count++) {
        ingle_error error = {0};
        chat_format *format;
        chat_prompt prompt = {0};
        mem_fail_after(count);
        bool ok = chat_format_load(NULL, &options, &format, &error) &&
                  chat_render(format, &conversation, (chat_senses){0}, &prompt, &error);
        has_failed = mem_fail_after(-1);
        assert_int_equal(ok, !has_failed);
        assert_int_equal(error.status, has_failed ? INGLE_ERROR_MEMORY : INGLE_OK);
        if (ok)
            assert_string_equal(prompt.text.data,
                                "<user>A<assistant><tool_call>\n{\"name\": \"f\", \"arguments\": "
                                "{\"n\":100000000000000000000}}\n</tool_call><think></think>");
        chat_prompt_free(&prompt);
        chat_format_free(format);
    }
}

TEST(any_allocation_may_fail_while_a_history_is_mended) {
    ingle_model_options options = choose(*state, careless_source);
    ingle_conversation conversation = {
        .messages_json = "[{\"role\": \"tool\", \"content\": {}}, {\"role\": \"assistant\", "
                         "\"content\": \"A\"}, {\"role\": \"assistant\", \"content\": \"B\", "
                         "\"function_call\": {\"name\": \"f\", \"arguments\": \"{\"}}]",
        .tools_json = "[{\"function\": {\"name\": \"f\", \"parameters\": {\"type\": \"object\", "
                      "\"properties\": {\"type\": {\"oneOf\": [{\"const\": \"x\"}, {\"const\": "
                      "1}]}, \"p\": {\"$ref\": \"#\"}}}}}]"};
    chat_format *format;
    assert_true(chat_format_load(NULL, &options, &format, NULL));
    bool has_failed = true;
    for (long count = 0; has_failed; count++) {
        ingle_error error = {0};
        chat_prompt prompt = {0};
        mem_fail_after(count);
        bool ok = chat_render(format, &conversation, (chat_senses){0}, &prompt, &error);
        has_failed = mem_fail_after(-1);
        assert_int_equal(ok, !has_failed);
        assert_int_equal(error.status, has_failed ? INGLE_ERROR_MEMORY : INGLE_OK);
        if (ok)
            assert_contains(prompt.text.data, "A\n\nB[CALL]f{");
        chat_prompt_free(&prompt);
    }
    chat_format_free(format);
}

typedef struct attempt {
    const char *source;
    ingle_error error;
} attempt;

static void *render(void *argument) {
    attempt *self = argument;
    buffer text = {0}, origins = {0};
    template_tree *tree = template_parse(self->source, strlen(self->source), &self->error);
    if (tree)
        template_render(tree, NULL, &text, &origins, &self->error);
    template_free(tree);
    buffer_free(&text);
    buffer_free(&origins);
    return NULL;
}

TEST(the_deepest_render_fits_a_thread_on_macos) {
    static const char *const sources[] = {
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        "{% for a in 'x' recursive %}{{ loop(a) }}{% endfor %}",
        "{% set ns = namespace() %}{% set ns.a = ns %}{{ ns }}",
        "{{ ('{0:' * 1000).format(1) }}",
        "{{ 'a'|map(*['map'] * 1000) }}",
    };
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(__clang__)
    const size_t stack_bytes = 8 << 20; /* sanitizers need several times the room */
#else
    const size_t stack_bytes = 512 << 10;
#endif
    pthread_attr_t settings;
    assert_int_equal(pthread_attr_init(&settings), 0);
    assert_int_equal(pthread_attr_setstacksize(&settings, stack_bytes), 0);
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        pthread_t thread;
        attempt task = {sources[i]};
        assert_int_equal(pthread_create(&thread, &settings, render, &task), 0);
        assert_int_equal(pthread_join(thread, NULL), 0);
        assert_contains(task.error.message, "levels of depth");
    }
    pthread_attr_destroy(&settings);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_messages_need_no_checkpoint),
        cmocka_unit_test(any_allocation_may_fail),
        cmocka_unit_test(any_allocation_may_fail_while_a_history_is_mended),
        cmocka_unit_test(the_deepest_render_fits_a_thread_on_macos),
    };
    return cmocka_run_group_tests(tests, name_template, remove_template);
}
