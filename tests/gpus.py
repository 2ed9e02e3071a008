"""What the tests of every GPU share: whole models and the engine, set against the reference."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import tiny
from forward import IDS, MARGIN, Limit, assert_within, clear_of_ties, logits
from serving import TEXT, serve

LIMIT = Limit(6e-5, 6e-4)  # on a tiny checkpoint
LOGPROB_ERROR = 0.05
WAYS = [
    {"chunk": 100},
    {"chunk": 1},
    {"chunk": 40, "mates": 5, "shuffle": 1},
]


def assert_close(folder, device, ways=WAYS, ids=IDS, limit=LIMIT, **settings):
    """A prompt and the tokens that are decoded after it are judged apart."""
    ids = clear_of_ties(folder, ids, **settings)
    expected = logits(folder, ids, **settings)
    for way in ways:
        got = logits(folder, ids, device=device, **way, **settings)
        cut = way.get("prompt")
        for part in [slice(cut), slice(cut, None)] if cut else [slice(None)]:
            assert_within(limit, got[part], expected[part])


def speaker(**settings):
    """A tiny model in which each token has a text of its own."""
    return tiny(**settings, vocab_size=258)


SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3},
    {"temperature": 1.2, "top_p": 0.9, "presence_penalty": 0.5, "logit_bias": {"7": 3}},
    {"temperature": 1, "min_p": 0.05, "frequency_penalty": 0.2},
    {"temperature": 1, "logit_bias": {"65": 99, "66": 96}},  # easy to guess
]


def requests(count):
    dice = random.Random(0)
    shared = dice.choices(range(256), k=100)
    prompts = [
        shared[: dice.randrange(100)] + dice.choices(range(256), k=k) for k in range(1, 31, 3)
    ]
    common = {
        "top_k": 0,
        "top_p": 1,
        "prompt": prompts[:count],
        "max_tokens": 32,
        "logprobs": 0,
        "ignore_eos": True,
    }
    return [common | settings | {"seed": seed} for seed, settings in enumerate(SETTINGS)]


def answer(server, request):
    """Each prompt's tokens, with their log-probabilities."""
    lists = [choice["logprobs"] for choice in server.post(TEXT, **request)["choices"]]
    return [list(zip(at["tokens"], at["token_logprobs"], strict=True)) for at in lists]


def answers(*flags, clients, model, prompts=10):
    """Each prompt's request and answer, and the server's metrics."""
    with serve(model, *flags) as server, ThreadPoolExecutor(clients) as pool:
        asked = requests(prompts)
        got = sum(pool.map(lambda request: answer(server, request), asked), [])
        singles = [each | {"prompt": prompt} for each in asked for prompt in each["prompt"]]
        return list(zip(singles, got, strict=True)), server.at_rest()


def is_near_tie(reference, request, tokens, passed_over):
    """Whether the reference gives these tokens too, once the last is a little more favoured."""
    ids = {"prompt": list(range(258)), "echo": True, "logprobs": 0, "max_tokens": 0}
    names = [name for name, _ in answer(reference, ids)[0]]
    top_p = request.get("top_p", 1)
    for name, sign in [(tokens[-1], 1), (passed_over, -1)]:
        biases, token = request.get("logit_bias", {}), str(names.index(name))
        nudged = request | {"logit_bias": biases | {token: biases.get(token, 0) + sign * MARGIN}}
        for edge in [top_p, top_p - 0.002, top_p + 0.002] if top_p < 1 else [1]:
            (got,) = answer(reference, nudged | {"top_p": edge, "max_tokens": len(tokens)})
            if [name for name, _ in got] == tokens:
                return True
    return False


def assert_alike(model, *flags, clients, prompts=10):
    """Returns the server's metrics. An answer may part from the reference's only at a near tie."""
    got, metrics = answers(*flags, clients=clients, model=model, prompts=prompts)
    same = 0
    with serve(model, "--device", "reference", "--no-speculation") as reference:
        for request, ours in got:
            (theirs,) = answer(reference, request)
            for at, (own, right) in enumerate(zip(ours, theirs, strict=True)):
                if own[0] != right[0]:
                    tokens = [name for name, _ in ours[: at + 1]]
                    assert is_near_tie(reference, request, tokens, right[0]), (request, at)
                    break
                assert own[1] == pytest.approx(right[1], abs=LOGPROB_ERROR)
                same += 1
    assert same > 0.9 * sum(len(ours) for _, ours in got)
    return metrics
