/* What a test on loopback cannot reach. */
#include "server/gate.h"
#include "unit.h"

static int status_of(const gate *entrance, const char *host, const char *origin, const char *key) {
    gate_request request = {.host = host, .origin = origin, .api_key = key, .needs_key = true};
    failure problem;
    return gate_admit(entrance, &request, &(gate_pass){0}, &problem) ? 200 : problem.status;
}

TEST(beyond_loopback_any_host_will_do_until_some_are_listed) {
    gate entrance = {.own_host = "0.0.0.0"};
    assert_int_equal(status_of(&entrance, "node.example", NULL, NULL), 200);
    entrance.hosts = (name_list){{"llm.example"}, 1};
    assert_int_equal(status_of(&entrance, "node.example", NULL, NULL), 403);
    assert_int_equal(status_of(&entrance, "llm.example:8000", NULL, NULL), 200);
    assert_int_equal(status_of(&entrance, "192.0.2.1:8000", NULL, NULL), 200);
    entrance.is_loopback = true;
    assert_int_equal(status_of(&entrance, "192.0.2.1:8000", NULL, NULL), 403);
}

TEST(beyond_loopback_a_page_that_borrows_our_address_needs_a_key) {
    gate entrance = {.own_host = "0.0.0.0"};
    assert_int_equal(status_of(&entrance, "page.example", "http://page.example", NULL), 403);
    assert_int_equal(status_of(&entrance, "192.0.2.1", "http://192.0.2.1", NULL), 200);
    assert_true(keys_add(&entrance.keys, "name", "key", NULL));
    assert_int_equal(status_of(&entrance, "page.example", "http://page.example", NULL), 401);
    assert_int_equal(status_of(&entrance, "page.example", "http://page.example", "key"), 200);
    assert_int_equal(status_of(&entrance, "node.example", "http://page.example", "key"), 403);
    keys_free(&entrance.keys);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(beyond_loopback_any_host_will_do_until_some_are_listed),
        cmocka_unit_test(beyond_loopback_a_page_that_borrows_our_address_needs_a_key),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
