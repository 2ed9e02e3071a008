/* The disk cache, over a fake model in which any wrong page or state changes every later token. */
#include "base/file.h"
#include "engine/disk/folder.h"
#include "seer.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    DENSE,
    SLIDING,
    HYBRID,
    BOTH,
    KINDS,
    PAGE_BYTES = 16 * 8,
    ENTRY_SPACE = 4096 + 128,
    PLENTY = 1 << 30
};

static char outer[256], *folder;
static uint64_t most_bytes;
static disk_key model;
static _Atomic bool transfer_fails;
static viewer first, queued[8];

static bool transfer(void *argument, const step_transfer *copy, ingle_error *error) {
    rig *self = argument;
    uint64_t *items[] = {self->cache.slots, self->cache.swa_slots, self->cache.states};
    uint8_t *host = copy->bytes;
    assert_null(self->queued);
    for (int32_t i = 0; i < copy->count; i++)
        step_transfer_part(copy, &host, items[copy->pool], (size_t)copy->numbers[i],
                           copy->pool == POOL_STATES ? 8 : PAGE_BYTES);
    return !transfer_fails || error_set(error, INGLE_ERROR_DEVICE, "unplugged");
}

static void amend(engine_options *options) {
    seer_amend(options);
    options->disk = (disk_options){folder,
                                   most_bytes,
                                   &model,
                                   {PAGE_BYTES, PAGE_BYTES, 8},
                                   7 * (size_t)PAGE_BYTES,
                                   {.self = options->runner.self, .transfer = transfer}};
}

static rig *start_with(step_limits limits, int kind) {
    limits.sliding_window = kind & SLIDING ? 70 : 0;
    limits.swa_pages = kind & SLIDING ? limits.pages : 0;
    limits.state_slots = kind & HYBRID ? MIN(limits.pages, 64) : 0;
    limits = seer_start(SEER_GRID, 0, limits);
    rig_amend = amend;
    return rig_new(limits, UNLIMITED);
}

static rig *start(int kind) {
    return start_with(roomy, kind);
}

static rig *restart(rig *self, int kind) {
    rig_free(self);
    return start(kind);
}

/* Calls `visit` with the path of each file whose name ends so, and returns their number. */
static size_t each_file(const char *ending, int (*visit)(const char *path)) {
    file_list files;
    size_t count = 0;
    assert_true(file_list_open(folder, &files, NULL));
    for (size_t i = 0; i < files.count; i++) {
        char *path = file_join(folder, files.names[i]);
        count += string_ends_with(path, ending) && (!visit || visit(path) == 0);
        free(path);
    }
    file_list_close(&files);
    return count;
}

static void empty_folder(void) {
    each_file("", unlink);
    most_bytes = PLENTY;
}

static void send(rig *self, viewer *who, int32_t count, int32_t family, uint64_t scope) {
    viewer_add_text(viewer_clear(who), count, family);
    assert_true(viewer_submit(
        self, who, (ingle_request_options){.max_tokens = 40, .cache_scope = scope}, NULL));
}

static int32_t cached_of(rig *self, int32_t count, int32_t family, uint64_t scope) {
    send(self, &first, count, family, scope);
    return viewer_finish(&first);
}

TEST(a_prompt_its_next_turn_and_another_question_resume_after_a_restart) {
    for (int kind = 0; kind < KINDS; kind++) {
        empty_folder();
        rig *self = start(kind);
        assert_int_equal(cached_of(self, 1100, 0, 0), 0);
        self = restart(self, kind);
        assert_int_equal(cached_of(self, 1100, 0, 0), 1088);
        assert_int_equal(stats_of(self).disk_cached_tokens, 1088);
        assert_int_equal(cached_of(self, 1100, 0, 0), 1088);
        assert_int_equal(stats_of(self).disk_cached_tokens, 1088);

        self = restart(self, kind);
        viewer_add_text(&first, 20, 1);
        assert_true(viewer_submit(self, &first, (ingle_request_options){.max_tokens = 3}, NULL));
        assert_int_equal(viewer_finish(&first), 1136);

        for (int32_t question = 2; question < 4; question++) {
            self = restart(self, kind);
            viewer_add_text(viewer_clear(&first), 1060, 0);
            viewer_add_text(&first, 50, question);
            assert_true(
                viewer_submit(self, &first, (ingle_request_options){.max_tokens = 3}, NULL));
            assert_int_equal(viewer_finish(&first), kind & HYBRID && question == 2 ? 1024 : 1056);
        }
        assert_int_equal(stats_of(self).disk_faults, 0);
        rig_free(self);
    }
}

static int32_t cached_of_image(rig *self, uint8_t colour) {
    viewer_add_text(viewer_clear(&first), 20, 0);
    viewer_add_image(&first, 10, 5, colour);
    viewer_add_text(&first, 30, 1);
    assert_true(viewer_submit(self, &first, (ingle_request_options){.max_tokens = 3}, NULL));
    return viewer_finish(&first);
}

TEST(entries_serve_only_their_own_model_scope_and_images) {
    empty_folder();
    rig *self = start(DENSE);
    cached_of_image(self, 1);
    self = restart(self, DENSE);
    assert_int_equal(cached_of_image(self, 1), 96);
    assert_int_equal(seer.begun, 0);
    self = restart(self, DENSE);
    assert_int_equal(cached_of_image(self, 2), 16);
    assert_int_equal(cached_of(self, 20, 0, 9), 0);
    rig_free(self);
    model.bytes[0]++;
    self = start(DENSE);
    assert_int_equal(cached_of_image(self, 1), 0);
    rig_free(self);
}

static int flip(const char *path) {
    int file = open(path, O_RDWR);
    uint8_t byte = 0;
    assert_int_equal(pread(file, &byte, 1, sizeof(entry_header) + 3), 1);
    assert_int_equal(pwrite(file, &(uint8_t){byte ^ 4}, 1, sizeof(entry_header) + 3), 1);
    return close(file);
}

static int cut(const char *path) {
    return truncate(path, sizeof(entry_header) + 7);
}

static int lengthen(const char *path) {
    return truncate(path, 1000);
}

/* Gives the file the contents of the one before, and the first its own. */
static int exchange(const char *path) {
    char *spare = file_join(outer, "spare"), *own = file_join(outer, "own");
    assert_int_equal(rename(path, own), 0);
    if (rename(spare, path) != 0)
        close(creat(path, 0600));
    int result = rename(own, spare);
    free(spare);
    free(own);
    return result;
}

TEST(damaged_entries_are_recomputed_and_replaced) {
    static int (*const harms[])(const char *) = {flip, cut, lengthen, exchange};
    static const char *const endings[] = {".page", ".window", ".state"};
    for (size_t i = 0; i < COUNT_OF(harms) * COUNT_OF(endings); i++) {
        empty_folder();
        rig *self = start(BOTH);
        cached_of(self, 200, (int32_t)i, 0);
        rig_free(self);
        assert_true(each_file(endings[i / COUNT_OF(harms)], harms[i % COUNT_OF(harms)]) > 0);
        self = start(BOTH);
        assert_int_equal(cached_of(self, 200, (int32_t)i, 0), 0);
        assert_true(stats_of(self).disk_faults > 0);
        self = restart(self, BOTH);
        assert_int_equal(cached_of(self, 200, (int32_t)i, 0), 192);
        rig_free(self);
    }
}

TEST(what_comes_before_a_damaged_page_still_serves) {
    for (int kind = 0; kind < KINDS; kind++) {
        empty_folder();
        rig *self = start(kind);
        cached_of(self, 1100, 0, 0);
        rig_free(self);
        disk_key keys[67];
        assert_true(entry_make_keys(&model, 0, first.tokens, &(kv_spans){0}, 16, 0, 67, keys));
        char *path = file_join(folder, entry_name_of(&(disk_entry){keys[66], POOL_PAGES}).text);
        flip(path);
        free(path);
        self = start(kind);
        assert_int_equal(cached_of(self, 1100, 0, 0), kind & HYBRID ? 1024 : 66 * 16);
        rig_free(self);
    }
}

TEST(the_cap_evicts_the_least_recently_used_from_its_end_and_spares_other_files) {
    empty_folder();
    char *other = file_join(folder, "notes.page");
    close(creat(other, 0600));
    most_bytes = 8192 + 50 * ENTRY_SPACE;
    static const int32_t families[] = {0, 1, 0, 2}; /* of 22 pages each */
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        rig *self = start(DENSE);
        assert_int_equal(cached_of(self, 321, families[i], 0), i == 2 ? 320 : 0);
        rig_free(self);
        assert_true(each_file(".page", NULL) <= 1 + 50);
    }
    most_bytes = PLENTY;
    rig *self = start(DENSE);
    assert_int_equal(cached_of(self, 321, 0, 0), 320);
    assert_int_equal(cached_of(self, 321, 2, 0), 320);
    assert_in_range(cached_of(self, 321, 1, 0), 16, 6 * 16);
    rig_free(self);
    most_bytes = 8192 + 10 * ENTRY_SPACE;
    rig_free(start(DENSE));
    assert_in_range(each_file(".page", NULL), 1 + 8, 1 + 10);
    assert_true(file_exists(other));
    free(other);
}

TEST(a_folder_that_is_deleted_comes_back_private) {
    empty_folder();
    assert_int_equal(rmdir(folder), 0);
    rig *self = start(DENSE);
    cached_of(self, 100, 0, 0);
    self = restart(self, DENSE);
    assert_int_equal(cached_of(self, 100, 0, 0), 96);
    rig_free(self);
    struct stat status;
    assert_true(stat(folder, &status) == 0 && (status.st_mode & 0777) == 0700);
}

TEST(a_device_that_fails_in_a_copy_stops_the_engine) {
    empty_folder();
    rig *self = start(DENSE);
    cached_of(self, 100, 0, 0);
    self = restart(self, DENSE);
    transfer_fails = true;
    send(self, &first, 100, 0, 0);
    assert_false(viewer_read(&first));
    assert_contains(first.last.error->message, "unplugged");
    ingle_request_free(first.request);
    rig_free(self);
    transfer_fails = false;
}

TEST(any_traffic_on_a_small_cache_and_a_small_disk_gets_the_right_rows) {
    uint64_t read_tokens = 0, random = 0;
    empty_folder();
    for (int round = 0; round < 3 * KINDS; round++) {
        model.bytes[0] = (uint8_t)(round / 3);
        most_bytes = round % 3 == 2 ? 100 * ENTRY_SPACE : PLENTY;
        rig *self = start_with(
            (step_limits){64, 4, 8, .context = 800, .page_size = 16, .pages = 60}, round / 3);
        for (size_t turn = 0; turn < 4 * COUNT_OF(queued); turn++) {
            viewer *who = &queued[turn % COUNT_OF(queued)];
            if (turn >= COUNT_OF(queued) && random_below(&random, 5) == 0)
                ingle_request_free(who->request);
            else if (turn >= COUNT_OF(queued))
                viewer_finish(who);
            if (turn >= 3 * COUNT_OF(queued))
                continue;
            viewer_add_text(viewer_clear(who), 10 + 300 * random_below(&random, 3),
                            random_below(&random, 3));
            if (random_below(&random, 3) == 0)
                viewer_add_image(who, 10, 5, 1);
            viewer_add_text(who, 20, 5 + random_below(&random, 2));
            ingle_request_options options = {.max_tokens = 1 + random_below(&random, 40),
                                             .share = turn % 2};
            assert_true(viewer_submit(self, who, options, NULL));
        }
        read_tokens += stats_of(self).disk_cached_tokens;
        rig_free(self);
    }
    assert_true(read_tokens > 0);
}

int main(void) {
    const char *temporary = getenv("TMPDIR");
    snprintf(outer, sizeof outer, "%s/ingle-disk-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(outer) || !(folder = folder_prepare(outer, NULL)))
        return 1;
    const struct CMUnitTest tests[] = {
        BOTH_WAYS(a_prompt_its_next_turn_and_another_question_resume_after_a_restart),
        BOTH_WAYS(entries_serve_only_their_own_model_scope_and_images),
        cmocka_unit_test(damaged_entries_are_recomputed_and_replaced),
        cmocka_unit_test(what_comes_before_a_damaged_page_still_serves),
        cmocka_unit_test(
            the_cap_evicts_the_least_recently_used_from_its_end_and_spares_other_files),
        cmocka_unit_test(a_folder_that_is_deleted_comes_back_private),
        BOTH_WAYS(a_device_that_fails_in_a_copy_stops_the_engine),
        BOTH_WAYS(any_traffic_on_a_small_cache_and_a_small_disk_gets_the_right_rows),
    };
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    empty_folder();
    rmdir(folder);
    free(folder);
    folder = outer;
    empty_folder();
    rmdir(outer);
    return failures;
}
