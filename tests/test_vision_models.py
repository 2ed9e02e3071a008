"""Each vision family from the image's file to log-probabilities, against transformers."""

import base64
import io
import json
import random

import numpy as np
import pytest

from checkpoints import END, SIZES, edited, read_config
from forward import IDS, Limit, log_softmax
from library import Refused, library
from support import INGLE, output, slow_but_for
from vision_checkpoints import FAMILIES, picture, seeing
from vision_oracle import REPLY, SHOWN, answers, conversation

CPU_LIMIT = Limit(1e-5, 2e-4)  # as for text
KINDS = ["idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "gemma4"]  # of language models' needs
BYTES_ONLY = [[token, -100] for token in range(END, SIZES["vocab_size"])]
SCORED = {"temperature": 0, "logprobs": True, "prompt_logprobs": True, "top_logprobs": 20}
SCORED |= {"logit_bias": BYTES_ONLY}


def part(pixels):
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def messages():
    return json.dumps(conversation(lambda index: part(picture(*SHOWN[index]))))


def likeliest(events, logits):
    """Our log-probabilities of the likeliest tokens, and transformers' of the same."""
    tops = np.array([event.top for event in events]).reshape(len(events), 20, 2)
    truth = log_softmax(logits[: len(events)])
    return tops[:, :, 1], np.take_along_axis(truth, tops[:, :, 0].astype(int), axis=1)


def converse_beside_text(name, device):
    """The prompt is cut into chunks, which it shares with a request that has no image."""
    arrays, _ = answers(name)
    with library(seeing(name), device=device, threads=2, max_num_batched_tokens=24) as api:
        seen, plain = api.together(
            [
                SCORED | {"messages": messages(), "max_tokens": REPLY},
                SCORED | {"tokens": IDS, "max_tokens": 1},
            ]
        )
    events = seen.of("prompt_token") + seen.of("token")
    assert [event.token for event in events] == arrays["ids"][1:].tolist()
    pairs = likeliest(events, arrays["logits"])
    others = likeliest(plain.of("prompt_token"), arrays["plain"])
    return (np.concatenate(both) for both in zip(pairs, others, strict=True))


@pytest.mark.parametrize("name", slow_but_for(FAMILIES, KINDS))
def test_the_reference_gives_transformers_log_probabilities(name):
    got, expected = converse_beside_text(name, "reference")
    print(f"at most {np.abs(got - expected).max():.2g}")
    assert np.abs(got - expected).max() < 1e-3


@pytest.mark.parametrize("name", slow_but_for(FAMILIES, KINDS))
def test_the_cpu_keeps_its_limits(name):
    got, expected = (
        np.column_stack([np.exp(it), 1 - np.exp(it).sum(axis=1)])  # the other tokens, as one
        for it in converse_beside_text(name, "cpu")
    )
    each = (expected * np.log(expected / got)).sum(axis=1)
    print(f"KL divergence: {each.mean():.2g} on average, and at most {each.max():.2g}")
    assert each.mean() < CPU_LIMIT.mean and each.max() < CPU_LIMIT.worst


def test_sections_that_do_not_fit_leave_a_text_model(tmp_path):
    config = read_config(seeing("qwen2_vl"))
    config["text_config"]["rope_parameters"]["mrope_section"] = [4, 4, 4]
    with library(edited(seeing("qwen2_vl"), tmp_path, config), device="cpu") as api:
        assert not api.info.sees_images and api.complete(IDS, max_tokens=1).finish != "error"
        with pytest.raises(Refused, match="mrope_section.* add up to 16"):
            api.generate(messages=messages())
