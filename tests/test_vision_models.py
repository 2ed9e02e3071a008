"""Each vision family from the image's file to log-probabilities, against transformers."""

import json

import numpy as np
import pytest

from adapters import changed, peft_adapter, tensors_of
from checkpoints import END, SIZES, edited, read_config
from encoders import error
from forward import IDS, Limit, log_softmax
from library import Refused, library
from support import slow_but_for
from vision_checkpoints import FAMILIES, picture, seeing
from vision_oracle import REPLY, SHOWN, answers, conversation, image_part

CPU_LIMIT = Limit(3e-6, 4e-5)
KINDS = [
    "idefics3",
    "qwen2_5_vl",
    "qwen3_vl",
    "gemma4",
    "gemma4-large",
]  # of what images ask
ADAPTED = ["q_proj", "qkv", "fc1", "down_proj", "projection.proj", "linear", "merging_layer"]
BYTES_ONLY = [[token, -100] for token in range(END, SIZES["vocab_size"])]
SCORED = {"temperature": 0, "logprobs": True, "prompt_logprobs": True, "top_logprobs": 20}
SCORED |= {"logit_bias": BYTES_ONLY}


def messages():
    return json.dumps(conversation(lambda index: image_part(picture(*SHOWN[index]))))


def likeliest(events, logits):
    """Our log-probabilities of the likeliest tokens, and transformers' of the same."""
    tops = np.array([event.top for event in events]).reshape(len(events), 20, 2)
    truth = log_softmax(logits[: len(events)])
    return tops[:, :, 1], np.take_along_axis(truth, tops[:, :, 0].astype(int), axis=1)


def converse_beside_text(name, device, adapter=None):
    """The prompt is cut into chunks, which it shares with a request that has no image."""
    arrays, _ = answers(name, adapter)
    options = {"loras": {"": adapter}} if adapter else {}
    with library(
        seeing(name), device=device, threads=2, max_num_batched_tokens=24, **options
    ) as api:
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


@pytest.mark.parametrize(
    "name",
    slow_but_for(["idefics3", "qwen3_vl", "gemma3", "gemma4", "mistral3", "llama4"], ["qwen3_vl"]),
)
def test_an_adapter_changes_both_halves(name):
    adapter = peft_adapter(seeing(name), only=ADAPTED)
    got, expected = converse_beside_text(name, "reference", adapter)
    assert np.abs(got - expected).max() < 1e-3
    assert error(answers(name, adapter)[0]["features"], answers(name)[0]["features"]) > 0.1


def test_a_named_adapter_may_not_change_the_encoder(tmp_path):
    adapter = peft_adapter(seeing("qwen3_vl"), only=ADAPTED)
    with library(seeing("qwen3_vl"), device="cpu", loras={"a": adapter}) as api:
        assert api.complete(IDS, max_tokens=1, lora="a").finish != "error"
        with pytest.raises(Refused, match="changes the vision encoder"):
            api.generate(messages=messages())
    tensors = tensors_of(adapter).items()
    idle = {key: 0 * values for key, values in tensors if "visual" in key and "lora_B" in key}
    loras = {"a": changed(adapter, tmp_path, idle)}
    with library(seeing("qwen3_vl"), device="cpu", loras=loras) as api:
        assert api.info.sees_images


def test_sections_that_do_not_fit_leave_a_text_model(tmp_path):
    config = read_config(seeing("qwen2_vl"))
    config["text_config"]["rope_parameters"]["mrope_section"] = [4, 4, 4]
    with library(edited(seeing("qwen2_vl"), tmp_path, config), device="cpu") as api:
        assert not api.info.sees_images and api.complete(IDS, max_tokens=1).finish != "error"
        with pytest.raises(Refused, match="mrope_section.* add up to 16"):
            api.generate(messages=messages())


def test_a_prompt_that_its_images_make_too_long_says_so():
    rows = len(answers("qwen3_vl")[0]["features"])
    with library(seeing("qwen3_vl"), device="cpu", max_model_len=64) as api:
        with pytest.raises(Refused, match=f"window of 64 tokens; images take {rows}, so send"):
            api.generate(messages=messages())
        with pytest.raises(Refused, match="window of 64 tokens$"):
            api.complete([1] * 65)
