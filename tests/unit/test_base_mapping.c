/* Maps of files that other programs change. */
#include "base/mapping.h"
#include "unit.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { BYTES = 1 << 20, UNSAMPLED = 30000, HANDLED = 42 };

typedef struct subject {
    char path[32];
    int writer;
    file_map bytes;
    mapping *map;
} subject;

static subject make_file(void) {
    subject made = {"/tmp/ingle-test-XXXXXX"};
    made.writer = mkstemp(made.path);
    assert_int_equal(pwrite(made.writer, "z", 1, BYTES - 1), 1);
    return made;
}

static subject open_subject(void) {
    subject made = make_file();
    assert_non_null(made.map = mapping_open(made.path, &made.bytes, NULL));
    assert_true(mapping_check(made.map, NULL));
    return made;
}

static void close_subject(subject *self) {
    mapping_close(self->map);
    close(self->writer);
    unlink(self->path);
}

static char last_byte(const char *data) {
    return ((const volatile char *)data)[BYTES - 1];
}

TEST(new_attributes_and_names_change_nothing) {
    subject own = open_subject(), other = make_file();
    assert_int_equal(futimens(own.writer, NULL), 0);
    assert_true(mapping_check(own.map, NULL));
    assert_int_equal(futimens(own.writer, (struct timespec[]){{1}, {1}}), 0);
    assert_true(mapping_check(own.map, NULL));
    assert_int_equal(fchmod(own.writer, 0400), 0);
    assert_true(mapping_check(own.map, NULL));
    assert_int_equal(rename(other.path, own.path), 0);
    assert_int_equal(ftruncate(other.writer, 0), 0);
    mapping_forget(own.bytes.data + 1, BYTES - 1);
    assert_int_equal(last_byte(own.bytes.data), 'z');
    assert_true(mapping_check(own.map, NULL));
    close(other.writer);
    close_subject(&own);
}

TEST(one_written_byte_is_noticed_though_the_times_are_put_back) {
    subject own = open_subject();
    mapping *twin = mapping_open(own.path, &(file_map){0}, NULL);
    mapping_close(twin);
    assert_int_equal(futimens(own.writer, (struct timespec[]){{1}, {1}}), 0);
    assert_true(mapping_check(own.map, NULL));
    assert_int_equal(pwrite(own.writer, "x", 1, UNSAMPLED), 1);
    assert_int_equal(futimens(own.writer, (struct timespec[]){{1}, {1}}), 0);
    assert_non_null(twin = mapping_open(own.path, &(file_map){0}, NULL));
    ingle_error error;
    assert_false(mapping_check(own.map, &error));
    assert_contains(error.message, own.path);
    assert_false(mapping_check(own.map, NULL));
    assert_true(mapping_check(twin, NULL));
    mapping_close(twin);
    close_subject(&own);
}

#ifdef __linux__ /* where such a write sets the times at once */
TEST(a_write_through_a_map_is_noticed) {
    for (int hides = 0; hides < 2; hides++) {
        subject own = open_subject();
        assert_int_equal(futimens(own.writer, (struct timespec[]){{1}, {1}}), 0);
        assert_true(mapping_check(own.map, NULL));
        char *shared = mmap(NULL, BYTES, PROT_WRITE, MAP_SHARED, own.writer, 0);
        shared[hides ? 0 : UNSAMPLED] = 'x';
        munmap(shared, BYTES);
        if (hides)
            assert_int_equal(futimens(own.writer, NULL), 0);
        assert_false(mapping_check(own.map, NULL));
        close_subject(&own);
    }
}
#endif

/* A child opens a queue of notices of its own, and here has no descriptor left for it. */
TEST(without_notices_a_touch_is_still_told_from_a_write) {
    subject own = make_file();
    assert_int_equal(futimens(own.writer, (struct timespec[]){{1}, {1}}), 0);
    pid_t child = fork();
    if (child == 0) {
        int next = dup(own.writer);
        close(next);
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)next + 1, (rlim_t)next + 1});
        bool ok = (own.map = mapping_open(own.path, &own.bytes, NULL)) &&
                  futimens(own.writer, NULL) == 0 && mapping_check(own.map, NULL) &&
                  futimens(own.writer, (struct timespec[]){{2}, {2}}) == 0 &&
                  mapping_check(own.map, NULL);
        ok = ok && futimens(own.writer, (struct timespec[]){{2}, {2}}) == 0 &&
             pwrite(own.writer, "x", 1, UNSAMPLED) == 1;
        _exit(ok && !mapping_check(own.map, NULL) ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    close(own.writer);
    unlink(own.path);
    assert_int_equal(status, 0);
}

static void leave_as_handled(int number) {
    _exit(number == SIGBUS ? HANDLED : 1);
}

/* Each runs in a child, as cmocka has a handler of its own. */
static int status_after(void (*handler)(int), bool faults_elsewhere) {
    subject own = make_file(), other = make_file();
    pid_t child = fork();
    if (child == 0) {
        signal(SIGBUS, handler);
        own.map = mapping_open(own.path, &own.bytes, NULL);
        const char *foreign = mmap(NULL, BYTES, PROT_READ, MAP_PRIVATE, other.writer, 0);
        bool ok = ftruncate(own.writer, 0) == 0 && ftruncate(other.writer, 0) == 0 &&
                  last_byte(own.bytes.data) != 'x' && !mapping_check(own.map, NULL);
        _exit(ok && (!faults_elsewhere || last_byte(foreign) != 'x') ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    close(own.writer), close(other.writer);
    unlink(own.path), unlink(other.path);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

/* It must come before any other test has opened a map. */
TEST(only_faults_in_our_own_maps_are_absorbed) {
    assert_int_equal(status_after(SIG_DFL, false), 0);
    assert_int_equal(status_after(leave_as_handled, false), 0);
#ifdef __linux__
    assert_int_equal(status_after(SIG_DFL, true), -SIGBUS);
    assert_int_equal(status_after(leave_as_handled, true), HANDLED);
#endif
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_faults_in_our_own_maps_are_absorbed),
        cmocka_unit_test(new_attributes_and_names_change_nothing),
        cmocka_unit_test(without_notices_a_touch_is_still_told_from_a_write),
        cmocka_unit_test(one_written_byte_is_noticed_though_the_times_are_put_back),
#ifdef __linux__
        cmocka_unit_test(a_write_through_a_map_is_noticed),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
