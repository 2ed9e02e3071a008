"""What every back end must refuse by name. drivers/refusal_driver.c plants the faults."""

from checkpoints import tiny
from families import MODELS
from support import driver, output

PLANTED = {
    "new-op": "an unknown op",
    "new-format": "EMBED with an unknown weight format",
    "new-gate": "EXPERTS with an unknown gate",
    "new-epilogue": "MATMUL with an unknown epilogue",
    "new-shared-expert": "EXPERTS with an unknown shared expert",
}
# The ops and the options that each model uses.
USED = {
    "gpt_oss": "EMBED NORM MATMUL ROPE KV_WRITE ATTEND GATHER EXPORT SAMPLE EXPERTS bias sinks "
    "sliding_window GATE_CLAMPED MATMUL_STORE MATMUL_ADD SHARED_NONE normalizes",
    "gemma4_text": "GATE GATE_GELU MATMUL_SWIGLU scale adds soft_cap stays_mapped",
    "glm4_moe_lite": "HEADS kept values_in_keys sigmoid router.bias groups scales SHARED_PLAIN",
    "llama4_text": "chunked growth weighs_input",
    "qwen3_next": "DELTA_NET GATE_SILU GATE_SIGMOID SHARED_GATED",
}


def refusals(name, device, faults, env):
    """What `measure` says that the device lacks. `compile` must say the same."""
    said = output(driver("refusal_driver"), tiny(**MODELS[name]), device, *faults, env=env)
    lines, start = said.splitlines(), f"the {device.split(':')[0]} back end lacks "
    assert lines[::2] == lines[1::2]
    lacked = [line.removeprefix(start).split(";")[0] for line in lines[::2]]
    return dict(zip(faults, lacked, strict=True))


def assert_refuses_by_name(device, env=None):
    assert refusals("gpt_oss", device, PLANTED, env) == PLANTED
    for name, words in USED.items():
        lacked = refusals(name, device, words.split(), env)
        assert [text.split(" with ")[-1] for text in lacked.values()] == words.split()
    assert refusals("llama", device, ["sinks"], env) == {"sinks": "no refusal"}
    lacked = "no refusal" if device == "reference" else "EMBED with f16"
    assert refusals("llama-tied-f16", device, ["f16"], env) == {"f16": lacked}
