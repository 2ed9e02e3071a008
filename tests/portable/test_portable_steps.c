/* Submitting a step and waiting for it, on the back ends of src/backend/gpu. */
#include "gpu.h"

#include "backend/gpu/driver.h"

enum { WIDTH = 8, DEVICES = 2 };

static const gpu_driver_type *real;
static int submissions, waits;

static void count_submit(gpu_driver *self, const gpu_read *reads, size_t count) {
    submissions++;
    real->submit(self, reads, count);
}

static void count_wait(gpu_driver *self, const gpu_read *reads, size_t count) {
    waits++;
    real->wait(self, reads, count);
}

TEST(two_devices_have_steps_in_flight_at_once) {
    uint64_t seed = 1;
    program code = {0};
    const float *values = random_floats(&code, (size_t)DEVICES * WIDTH, 1, &seed);
    add_export(&code, add_inputs(&code, values, DEVICES, WIDTH));
    device_name name;
    gpu_device(0, &name);
    gpu_driver_type watched;
    backend *devices[DEVICES];
    float got[DEVICES * WIDTH];
    int32_t tokens[DEVICES] = {0, 1}, page = 0;
    step_sequence sequence = {0, 1, 0, &page};
    step_output outputs[DEVICES] = {{0, got}, {0, got + WIDTH}};
    step steps[DEVICES];
    for (int i = 0; i < DEVICES; i++) {
        devices[i] =
            open_device(name.text, (backend_options){1}, &code, (step_limits){1, 1, 1, 16, 16, 1});
        gpu_driver *driver = gpu_driver_of(devices[i]);
        watched = *(real = driver->type);
        watched.submit = count_submit;
        watched.wait = count_wait;
        driver->type = &watched;
        steps[i] = (step){1, &tokens[i], 1, &sequence, 1, 0, &outputs[i]};
        devices[i]->type->submit(devices[i], &steps[i]);
    }
    assert_int_equal(submissions, DEVICES);
    assert_int_equal(waits, 0);
    for (int i = DEVICES; i-- > 0;) {
        assert_true(devices[i]->type->wait(devices[i], &steps[i], NULL));
        backend_close(devices[i]);
    }
    assert_near("rows", got, values, COUNT_OF(got), 1e-3f);
    program_free(&code);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(two_devices_have_steps_in_flight_at_once)};
    return cmocka_run_group_tests(tests, hold_card, free_card);
}
