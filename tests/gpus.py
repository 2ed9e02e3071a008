"""What the tests of every GPU share: whole models and the engine, set against the reference."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checkpoints import tiny
from families import MODELS
from forward import IDS, logits, mean_divergence
from serving import TEXT, serve

LIMIT = 1e-4  # of the mean divergence on a tiny checkpoint
WAYS = [
    {"chunk": 100},
    {"chunk": 1},
    {"chunk": 40, "mates": 5, "shuffle": 1},
]


def is_routed(name):
    return any("experts" in key for key in MODELS[name])


def assert_close(folder, device, ways=WAYS, routed=False, ids=IDS, **settings):
    """Rounding can turn a near tie between two experts, so their models' worst tokens are left out.
    The C tests hold routing exactly, on scores that need no rounding."""
    expected = logits(folder, ids, **settings)
    for way in ways:
        got = logits(folder, ids, device=device, **way, **settings)
        each = sorted(map(mean_divergence, got, expected))
        assert np.mean(each[: -(len(ids) // 20) if routed else None]) < LIMIT, (way, each[-8:])


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3},
    {"temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5, "logit_bias": {"7": 3}},
    {"temperature": 1, "min_p": 0.05, "frequency_penalty": 0.2},
    {"temperature": 1, "logit_bias": {"65": 100, "66": 97}},  # easy to guess
]


def requests(count):
    dice = random.Random(0)
    shared = dice.choices(range(256), k=100)
    prompts = [
        shared[: dice.randrange(100)] + dice.choices(range(256), k=k) for k in range(1, 31, 3)
    ]
    common = {"prompt": prompts[:count], "max_tokens": 32, "logprobs": 0, "ignore_eos": True}
    return [common | settings | {"seed": seed} for seed, settings in enumerate(SETTINGS)]


def answers(*flags, clients, model=None, prompts=10):
    """Each prompt's tokens with their log-probabilities, and the server's metrics."""

    def answer(request):
        lists = [choice["logprobs"] for choice in server.post(TEXT, **request)["choices"]]
        return [list(zip(at["tokens"], at["token_logprobs"], strict=True)) for at in lists]

    with serve(model or tiny(), *flags) as server, ThreadPoolExecutor(clients) as pool:
        return sum(pool.map(answer, requests(prompts)), []), server.at_rest()


def assert_alike(got, expected):
    """Rounding may turn a near tie, after which two answers part."""
    same = 0
    for ours, theirs in zip(got, expected, strict=True):
        for (token, logprob), (right_token, right_logprob) in zip(ours, theirs, strict=True):
            if token != right_token:
                break
            assert logprob == pytest.approx(right_logprob, abs=0.05)
            same += 1
    assert same > 0.9 * sum(map(len, expected))
