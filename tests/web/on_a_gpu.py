"""The WebAssembly build on a real GPU. Its name keeps it out of `make test-web`, so name it."""

import pytest
from tokenizers import Tokenizer

import chromium
from browser_support import GREEDY, QUESTION
from checkpoints import tiny
from families import MODELS
from forward import log_softmax, logits
from static_site import Engine

TIE = 0.05  # between two log-probabilities, which rounding may then turn


@pytest.fixture(scope="module")
def engine(playwright, address):
    with (
        chromium.launch(playwright, *chromium.REAL_GPU) as browser,
        chromium.profile(browser) as context,
    ):
        yield Engine(context.new_page(), address)


def assert_greedy(engine, folder, **loading):
    """Each token is the one that the reference would choose after those before it."""
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(QUESTION).ids
    tokens = engine.generate(QUESTION, **GREEDY)["tokens"]
    rows = log_softmax(logits(folder, prompt + tokens[:-1], **loading))[len(prompt) - 1 :]
    assert len(tokens) == GREEDY["maxTokens"]
    assert max(row.max() - row[token] for row, token in zip(rows, tokens, strict=True)) < TIE


def test_auto_takes_the_gpu_after_its_self_test(engine):
    info = engine.load(tiny())
    assert info["device"].startswith("webgpu (") and info["deviceNote"] == ""
    stages = [each for each in engine.run("() => progress") if each["stage"] == "test"]
    assert [each["done"] for each in stages] == list(range(stages[0]["total"]))


@pytest.mark.parametrize("name", MODELS)
def test_family(engine, name):
    folder = tiny(**MODELS[name])
    engine.load(folder, device="webgpu")
    assert_greedy(engine, folder)


@pytest.mark.parametrize("device", ["webgpu", "webgpu:baseline"])
@pytest.mark.parametrize("name", ["qwen3", "gpt_oss"])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_weights(engine, device, name, bits):
    folder = tiny(**MODELS[name])
    engine.load(folder, device=device, quantize=str(bits))
    assert_greedy(engine, folder, quantize=bits)
