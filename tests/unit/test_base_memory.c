/* Allocation, arenas, buffers and strings. */
#include "base/arena.h"
#include "base/buffer.h"
#include "base/hash.h"
#include "base/memory.h"
#include "unit.h"

TEST(sizes_that_overflow_are_refused) {
    size_t size, capacity = 0;
    assert_false(size_add(SIZE_MAX, 1, &size));
    assert_true(size_multiply(6, 7, &size));
    assert_int_equal(size, 42);
    size_t wraps = SIZE_MAX / 8 + 2; /* times 8, this would be 8 */
    assert_null(mem_array(wraps, 8));
    assert_null(mem_resize(NULL, wraps, 8));
    assert_null(mem_string_sized("", SIZE_MAX));
    uint64_t *items = NULL;
    assert_false(MEM_GROW(items, capacity, wraps));
    assert_int_equal(capacity, 0);
    arena pool = {0};
    assert_null(arena_array(&pool, wraps, 8));
    assert_null(arena_array(&pool, SIZE_MAX - 1, 1));
    assert_null(arena_string(&pool, "", SIZE_MAX));
}

TEST(exactly_one_allocation_fails_on_request) {
    mem_fail_after(1);
    char *first = mem_string("a"), *second = mem_string("b"), *third = mem_array(0, 1);
    assert_true(mem_fail_after(5));
    assert_false(mem_fail_after(-1));
    assert_string_equal(first, "a");
    assert_null(second);
    assert_non_null(third);
    free(first);
    free(second);
    free(third);
}

TEST(a_growing_array_survives_a_failure) {
    int *items = NULL;
    size_t capacity = 0;
    for (int i = 0; i < 1000; i++) {
        assert_true(MEM_GROW(items, capacity, (size_t)i + 1));
        items[i] = i;
    }
    mem_fail_after(0);
    assert_false(MEM_GROW(items, capacity, capacity + 1));
    for (int i = 0; i < 1000; i++)
        assert_int_equal(items[i], i);
    free(items);
}

TEST(reserved_memory_is_zeroed_and_aligned) {
    size_t bytes = (size_t)1 << 28;
    char *memory = mem_reserve(bytes, false);
    assert_non_null(memory);
    assert_int_equal((uintptr_t)memory % 4096, 0);
    assert_int_equal(memory[0] | memory[bytes - 1], 0);
    mem_release(memory, bytes);
}

TEST(arena_pieces_are_zeroed_aligned_and_apart) {
    enum { PIECES = 200 };
    arena pool = {0};
    uint8_t *pieces[PIECES];
    size_t sizes[PIECES];
    uint64_t seed = 1;
    for (int i = 0; i < PIECES; i++) {
        sizes[i] = (size_t)random_below(&seed, i % 20 ? 300 : 2000000);
        pieces[i] = arena_array(&pool, sizes[i], 1);
        assert_int_equal((uintptr_t)pieces[i] % 16, 0);
        for (size_t at = 0; at < sizes[i]; at++)
            pieces[i][at] += (uint8_t)i;
    }
    size_t wrong = 0;
    for (int i = 0; i < PIECES; i++)
        for (size_t at = 0; at < sizes[i]; at++)
            wrong += pieces[i][at] != i;
    assert_int_equal(wrong, 0);
    assert_string_equal(arena_string(&pool, "abcdef", 3), "abc");
    arena_free(&pool);
    mem_fail_after(0);
    assert_null(arena_array(&pool, 1, 1));
    assert_int_equal(pool.total_bytes, 0);
}

TEST(a_buffer_is_always_a_string) {
    buffer text = {0};
    buffer_truncate(&text, 0);
    buffer_drop_front(&text, 3);
    assert_string_equal(buffer_string(&text), "");
    buffer_add_string(&text, "one");
    buffer_add_byte(&text, ' ');
    buffer_add_format(&text, "%s %03d", "two", 3);
    assert_string_equal(text.data, "one two 003");
    buffer_drop_front(&text, 4);
    buffer_truncate(&text, 100);
    buffer_truncate(&text, 3);
    char *taken = buffer_take(&text), *empty = buffer_take(&text);
    assert_string_equal(taken, "two");
    assert_string_equal(empty, "");
    free(taken);
    free(empty);
}

TEST(a_buffer_can_be_added_to_itself) {
    buffer text = {0};
    buffer_add_string(&text, "ab");
    for (int i = 0; i < 17; i++)
        buffer_add(&text, text.data, text.size);
    assert_int_equal(text.size, 2 << 17);
    assert_int_equal(strspn(text.data, "ab"), text.size);
    buffer_free(&text);
}

TEST(a_buffer_remembers_its_failure) {
    buffer text = {0};
    buffer_add_string(&text, "kept");
    assert_null(buffer_extend(&text, SIZE_MAX - 2));
    buffer_add_string(&text, "lost");
    assert_string_equal(buffer_string(&text), "kept");
    assert_null(buffer_take(&text));
    mem_fail_after(0);
    assert_null(string_format("%d", 1));
}

TEST(prefixes_and_suffixes) {
    assert_true(string_starts_with("model", "mod") && string_ends_with("model", "del"));
    assert_true(string_starts_with("", "") && string_ends_with("a", ""));
    assert_false(string_starts_with("mod", "model") || string_ends_with("del", "model"));
}

TEST(sizes_read_well) {
    assert_string_equal(string_bytes(0).text, "0 B");
    assert_string_equal(string_bytes(999).text, "999 B");
    assert_string_equal(string_bytes(99960).text, "100 kB");
    assert_string_equal(string_bytes(999600).text, "1.0 MB");
    assert_string_equal(string_bytes(1440000000).text, "1.4 GB");
    assert_string_equal(string_bytes(UINT64_MAX).text, "18.4 EB");
}

TEST(random_numbers_are_splitmix64_and_stay_in_range) {
    uint64_t seed = 0;
    assert_int_equal(random_next(&seed), 0xE220A8397B1DCDAFu);
    assert_int_equal(random_next(&seed), 0x6E789E6AA1B965F4u);
    unsigned seen = 0;
    for (int i = 0; i < 1000; i++) {
        seen |= 1u << random_below(&seed, 7);
        float value = random_signed(&seed);
        assert_true(value >= -1 && value < 1);
    }
    assert_int_equal(seen, 0x7F);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sizes_that_overflow_are_refused),
        cmocka_unit_test(exactly_one_allocation_fails_on_request),
        cmocka_unit_test(a_growing_array_survives_a_failure),
        cmocka_unit_test(reserved_memory_is_zeroed_and_aligned),
        cmocka_unit_test(arena_pieces_are_zeroed_aligned_and_apart),
        cmocka_unit_test(a_buffer_is_always_a_string),
        cmocka_unit_test(a_buffer_can_be_added_to_itself),
        cmocka_unit_test(a_buffer_remembers_its_failure),
        cmocka_unit_test(prefixes_and_suffixes),
        cmocka_unit_test(sizes_read_well),
        cmocka_unit_test(random_numbers_are_splitmix64_and_stay_in_range),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
