"""Models that are split between the CPU and the devices that INGLE_DEVICES names."""

import os

import pytest
from test_portable_models import LIMIT

from checkpoints import tiny
from families import MODELS
from forward import IDS
from gpus import LOGPROB_ERROR, assert_close, speaker
from serving import TEXT, serve
from splits import STEPS, dealt, tight_cap

pytestmark = pytest.mark.parametrize("device", os.environ["INGLE_DEVICES"].split(",")[:1])


def test_a_ragged_batch(device):
    model = tiny(**MODELS["gemma4_text"])
    way = {"chunk": 4, "prompt": 4, "mates": 1} | dealt(model, "cpu", device)
    assert_close(model, device, [way], IDS[:6], LIMIT)


def test_a_cap_sends_layers_to_the_cpu(device):
    cap, found = tight_cap(speaker(), device, *STEPS), []
    request = {"prompt": [5, 6, 7], "max_tokens": 3, "logprobs": 0, "logit_bias": {"65": 100}}
    for flags in [["reference"], [device, "--gpu-memory", cap]]:
        with serve(speaker(), *STEPS, "--device", *flags) as server:
            found.append(server.post(TEXT, **request)["choices"][0]["logprobs"]["token_logprobs"])
            log = server.log()
    assert " on cpu" in log and f" on {device}" in log
    assert found[1] == pytest.approx(found[0], abs=LOGPROB_ERROR)
