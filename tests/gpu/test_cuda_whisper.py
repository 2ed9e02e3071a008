"""Whisper on the card, against the reference, or where that is slow the CPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from serving import serve
from whispers import BASE, ENGLISH, FORM, PATH, TURBO, assert_like, form, random_whisper, warble

CASES = {
    "tiny": ({}, {}),
    "turbo": (TURBO, {"prompt": "Hello there"}),
    "english": (ENGLISH, {}),
    "base": (BASE, {"prompt": "A long prompt. " * 20}),
    "quantized": ({}, {"quantize": "8"}),
}


@pytest.mark.parametrize("case", CASES)
def test_transcripts_are_the_references(case):
    changes, options = CASES[case]
    assert_like(
        "cuda", "cpu" if changes is BASE else "reference", random_whisper(**changes), **options
    )


def test_a_batch_gives_what_each_gets_alone():
    sound = warble(3).read_bytes()
    bodies = [form(file=sound, response_format="verbose_json", prompt="a" * n) for n in range(12)]
    with serve(random_whisper(), "--device", "cuda", "--max-num-seqs", 8) as server:

        def ask(body):
            return server.ask(PATH, body, **FORM).data["segments"][0]

        with ThreadPoolExecutor(len(bodies)) as pool:
            together = list(pool.map(ask, bodies))
        for ours, alone in zip(together, map(ask, bodies), strict=True):
            assert ours["tokens"] == alone["tokens"]
            assert ours["avg_logprob"] == pytest.approx(alone["avg_logprob"], abs=0.01)
