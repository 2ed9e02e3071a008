/* Files, folders and what the system reports. The tests run in a temporary folder. */
#include "base/file.h"
#include "base/json.h"
#include "base/memory.h"
#include "base/system.h"
#include "unit.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static char scratch[] = "/tmp/ingle-test-XXXXXX";

static int enter_scratch(void **state) {
    (void)state;
    return mkdtemp(scratch) ? chdir(scratch) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static int remove_scratch(void **state) {
    (void)state;
    return nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

TEST(names_that_leave_a_folder_are_unsafe) {
    static const char *const safe[] = {"a", "a/b", ".a", "..a", "a..", "...", "a b/é"};
    static const char *const unsafe[] = {"",     ".",      "..",  "/a",  "a/",
                                         "a//b", "a/../b", "./a", "a\\b"};
    for (size_t i = 0; i < COUNT_OF(safe); i++)
        assert_true(file_name_is_safe(safe[i]));
    for (size_t i = 0; i < COUNT_OF(unsafe); i++)
        assert_false(file_name_is_safe(unsafe[i]));
}

TEST(text_is_read_up_to_a_limit) {
    write_file("text", "\xEF\xBB\xBF"
                       "hello");
    buffer text = {0};
    ingle_error error;
    buffer_add_string(&text, ">");
    assert_true(file_read_text("text", 8, &text, &error));
    assert_string_equal(text.data, ">hello");
    assert_false(file_read_text("text", 7, &text, &error));
    assert_int_equal(error.status, INGLE_ERROR_LIMIT);
    assert_false(file_read_text("absent", 8, &text, &error));
    assert_int_equal(error.status, INGLE_ERROR_NOT_FOUND);
    assert_false(file_read_text(".", 8, &text, &error));
    buffer_free(&text);
}

TEST(an_lfs_pointer_is_named) {
    write_file("pointer", "version https://git-lfs.github.com/spec/v1\n");
    buffer text = {0};
    file_map map;
    ingle_error read_error, map_error;
    assert_false(file_read_text("pointer", 1000, &text, &read_error));
    assert_false(file_map_open("pointer", &map, &map_error));
    assert_contains(read_error.message, "git lfs pull");
    assert_contains(map_error.message, "git lfs pull");
}

TEST(only_regular_files_are_mapped) {
    write_file("full", "abcdef");
    write_file("empty", "");
    assert_int_equal(mkfifo("pipe", 0600), 0);
    file_map map;
    assert_true(file_map_open("full", &map, NULL));
    assert_int_equal(map.size, 6);
    assert_memory_equal(map.data, "abcdef", 6);
    file_map_close(&map);
    assert_true(file_map_open("empty", &map, NULL));
    assert_int_equal(map.size, 0);
    assert_false(file_map_open("pipe", &map, NULL));
    assert_false(file_map_open(".", &map, NULL));
}

TEST(folders_are_made_and_listed) {
    assert_true(file_make_folders("tree//b/deep/", NULL));
    assert_true(file_make_folders("tree/b", NULL));
    write_file("tree/c", "");
    write_file("tree/a", "");
    assert_true(file_is_folder("tree/b/deep") && file_exists("tree/a"));
    ingle_error error;
    assert_false(file_make_folders("tree/a/below", &error));
    assert_contains(error.message, "cannot create tree/a");
    file_list list;
    for (long count = 0;; count++) {
        mem_fail_after(count);
        bool ok = file_list_open("tree", &list, &error);
        assert_int_equal(mem_fail_after(-1), !ok);
        if (ok)
            break;
        assert_int_equal(error.status, INGLE_ERROR_MEMORY);
    }
    assert_int_equal(list.count, 3);
    for (size_t i = 0; i < list.count; i++)
        assert_int_equal(list.names[i][0], "abc"[i]);
    file_list_close(&list);
}

TEST(a_json_file_must_hold_an_object) {
    write_file("good.json", "\xEF\xBB\xBF{\r\n\"a\": Infinity}\r\n");
    write_file("array.json", "[]");
    write_file("cut.json", "{");
    json_object *object;
    ingle_error error;
    assert_true(json_read_object("./", "good.json", true, &object, &error));
    assert_true(json_is_number(json_get(object, "a")));
    json_object_put(object);
    assert_true(json_read_object(".", "absent.json", false, &object, &error));
    assert_null(object);
    assert_false(json_read_object(".", "absent.json", true, &object, &error));
    assert_false(json_read_object(".", "array.json", false, &object, &error));
    assert_string_equal(error.message, "./array.json must hold a JSON object");
    assert_false(json_read_object("./", "cut.json", false, &object, &error));
    assert_contains(error.message, "./cut.json: invalid JSON");
}

TEST(the_system_reports_possible_figures) {
    assert_in_range(system_core_count(), 1, sysconf(_SC_NPROCESSORS_ONLN));
    size_t bytes = 32 << 20;
    char *memory = mem_reserve(bytes, false);
    assert_non_null(memory);
    double start = system_seconds();
    memset(memory, 1, bytes);
    assert_true(system_seconds() > start);
    assert_in_range(system_peak_rss_bytes(), bytes / 2, system_memory_bytes());
    mem_release(memory, bytes);
    assert_int_not_equal(system_random(), system_random());
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(names_that_leave_a_folder_are_unsafe),
        cmocka_unit_test(text_is_read_up_to_a_limit),
        cmocka_unit_test(an_lfs_pointer_is_named),
        cmocka_unit_test(only_regular_files_are_mapped),
        cmocka_unit_test(folders_are_made_and_listed),
        cmocka_unit_test(a_json_file_must_hold_an_object),
        cmocka_unit_test(the_system_reports_possible_figures),
    };
    return cmocka_run_group_tests(tests, enter_scratch, remove_scratch);
}
