"""Models that see, and the disk cache, on the card."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from test_cuda_models import DEVICES, assert_clean

from families import MODELS, with_every_expert
from gpu_images import SMALL, about_images, restored_error, seen_error
from gpus import LOGPROB_ERROR, speaker
from serving import TEXT, serve
from support import driver
from vision_checkpoints import FAMILIES, seeing


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_sees(name, device):
    assert seen_error(seeing(name), device) < LOGPROB_ERROR


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_images_are_encoded_while_another_answer_runs(name):
    sizes = [(75 + 30 * i, 160) for i in range(6)]
    with serve(seeing(name), "--device", "reference", *SMALL) as server:
        expected = [about_images(server, [size]) for size in sizes]
    request = {"prompt": [1], "max_tokens": 400, "ignore_eos": True, "logit_bias": {"65": 100}}
    with serve(seeing(name), "--device", "cuda", *SMALL) as server, ThreadPoolExecutor() as pool:

        def answer():
            reply = server.post(TEXT, **request, logprobs=0)
            return np.array(reply["choices"][0]["logprobs"]["token_logprobs"])

        alone = answer()
        for size, right in zip(sizes, expected, strict=True):
            beside = pool.submit(answer)
            assert np.abs(about_images(server, [size]) - right).max() < LOGPROB_ERROR
            assert np.abs(beside.result() - alone).max() < LOGPROB_ERROR


@pytest.mark.parametrize("cache", ["auto", "int8"])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text", "glm4_moe_lite"])
def test_the_disk_cache(name, cache, tmp_path):
    model = speaker(**with_every_expert(MODELS[name]))
    assert restored_error(model, "cuda", tmp_path, "--kv-cache-dtype", cache) < LOGPROB_ERROR


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("test", ["layer_*", "supplied_*", "rotations_*", "masks", "encoders"])
def test_compute_sanitizer(test, tool, device, monkeypatch):
    monkeypatch.setenv("INGLE_DEVICES", device)
    assert_clean(tool, [driver("test_cuda_encoding"), test])
