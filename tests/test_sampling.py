"""What a checkpoint says about sampling, and where an answer may end: in the library and `run`."""

import json
import re

import pytest

from checkpoints import END, edited, tiny, transformers_greedy
from library import Refused, library
from puppets import asked, puppet
from support import INGLE, output

PROMPT = [5, 6, 7, 8]
NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
FALLBACK = {"temperature": 0.6, "top_p": 0.9}
# What transformers 4 wrote into every nested config.
BOILERPLATE = {"do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0}


def checkpoint(folder, settings, source=None, **config):
    file = edited(source or tiny(), folder, **config) / "generation_config.json"
    file.unlink(missing_ok=True)
    if settings is not None:
        file.write_text(json.dumps(settings))
    return folder


def stepped(api, count, **sampling):
    api.begin()
    api.feed(tokens=PROMPT)
    return [int(api.step(**sampling).token) for _ in range(count)]


@pytest.mark.parametrize(
    "settings, config, expected",
    [
        (None, {}, FALLBACK),
        ({"do_sample": True, "eos_token_id": 2}, {}, FALLBACK),
        ({"repetition_penalty": 1.25}, {}, FALLBACK | {"repetition_penalty": 1.25}),
        ({"temperature": 1.0, "top_p": 1.0}, {}, {"top_k": 50}),
        ({"top_p": 0.5}, {}, {"top_p": 0.5}),
        ({"top_k": 0}, {}, {}),
        (None, {"do_sample": True, "temperature": 0.5}, {"temperature": 0.5, "top_k": 50}),
        (None, {"do_sample": False}, {"temperature": 0, "top_k": 50}),
        ({"top_k": 3}, {"temperature": 0.5}, {"top_k": 3}),
        (None, BOILERPLATE, FALLBACK),
        (None, {"top_k": 2}, FALLBACK),
    ],
)
def test_no_default_draws_from_the_whole_distribution_by_accident(
    settings, config, expected, tmp_path
):
    with library(checkpoint(tmp_path, settings, **config)) as api:
        got = {key: value for key, value in vars(api.defaults()).items() if key in NEUTRAL}
    assert got == pytest.approx(NEUTRAL | expected)


def test_requests_sequences_and_run_share_the_fallback(tmp_path):
    folder = checkpoint(tmp_path, None)
    with library(folder) as api:
        request = {"seed": 1, "max_tokens": 24, "ignore_eos": True}
        expected = api.complete(PROMPT, **request, **NEUTRAL | FALLBACK).tokens
        assert expected != api.complete(PROMPT, **request, **NEUTRAL).tokens
        assert api.complete(PROMPT, **request).tokens == stepped(api, 24, seed=1) == expected
        text = api.chat("hi", seed=1, max_tokens=24, temperature=2).text
    flags = ["-m", folder, "-n", 24, "--seed", 1, "--temperature", 2]
    assert output(INGLE, "run", "hi", *flags).split() == text.split()


@pytest.mark.parametrize("seed", [-1, 2**32 - 1])
def test_a_seed_of_minus_one_is_random(seed):
    flags = ["-m", tiny(), "-n", 24, "--seed", seed, "--temperature", 9, f"--logit-bias={END}=-100"]
    assert output(INGLE, "run", "hi", *flags) != output(INGLE, "run", "hi", *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"]
)
def test_bans_and_biases_are_those_of_transformers(key, tmp_path):
    with library(tiny(), device="reference") as api:
        plain = api.complete(PROMPT, temperature=0, max_tokens=16).tokens
    value = {
        "suppress_tokens": [plain[0], plain[3], 9999],
        "begin_suppress_tokens": [plain[0], plain[3]],
        "bad_words_ids": [plain[1:4], [PROMPT[0], plain[0]], [END]],
        "sequence_bias": [[[PROMPT[-1], 77], 50.0], [[77, 78], 50.0], [[plain[5]], -1.0]],
    }[key]
    folder = checkpoint(tmp_path, {key: value, "eos_token_id": END})
    expected = transformers_greedy(folder, PROMPT, 16)
    assert expected != plain
    with library(folder, device="reference") as api:
        assert api.complete(PROMPT, temperature=0, max_tokens=16).tokens == expected
        assert stepped(api, len(expected), temperature=0) == expected


def test_a_suppressed_token_outlasts_any_bias_and_mask(tmp_path):
    a, b, c = b"abc"
    settings = {"suppress_tokens": [a], "begin_suppress_tokens": [b]}
    wish = {"logit_bias": [[a, 1e6], [b, 1e5], [c, 1e4]], "seed": 1}
    with library(checkpoint(tmp_path, settings, puppet({asked(): "Hi"}))) as api:
        assert api.complete(PROMPT, max_tokens=4, **wish).text == "cbbb"
        assert api.complete(PROMPT, regex="[abd]{4}", **wish).text == "dbbb"
        assert bytes(stepped(api, 4, **wish)) == b"cbbb"


@pytest.mark.parametrize("drafts", ["none", "ngram", "model"])
def test_each_drafted_row_has_its_own_bans(drafts, tmp_path):
    a, b = b"ab"
    folder = checkpoint(tmp_path, {"bad_words_ids": [[a] * 12]})
    options = {"none": {"no_speculation": True}, "ngram": {}, "model": {"draft_model": tiny()}}
    wish = {"temperature": 0, "logit_bias": [[END, 400], [1, 300], [a, 200], [b, 100]]}
    with library(folder, **options[drafts]) as api:
        for least in range(30, 45):
            prompt = [*([a] * 11 + [b]) * 8]
            reply = api.complete(prompt, min_tokens=least, stop_tokens=[1], **wish)
            assert reply.tokens == [*prompt[:least], END]
        assert (api.stats().accepted_tokens > 0) == (drafts != "none")


def test_stop_tokens_and_min_tokens():
    with library(puppet({asked("week"): "Mon Tue Wed Thu Fri"})) as api:
        for more in ({}, {"ignore_eos": True}, {"regex": "[A-Za-z ]+"}, {"min_tokens": 4}):
            reply = api.chat("week", stop_tokens=[ord("W"), ord("T")], **more)
            assert (reply.text, reply.finish, len(reply.tokens)) == ("Mon ", "end", 5)
        assert api.chat("week", stop=[" "], min_tokens=5).text == "Mon Tue"
        reply = api.chat("week", min_tokens=25, regex="[A-Za-z ]+")
        assert re.fullmatch("Mon Tue Wed Thu Fri[A-Za-z ]{6}", reply.text)
        assert api.chat("week", min_tokens=25, regex="Mon").text == "Mon"
        for bad, words in [
            ({"stop_tokens": [320]}, "stop_tokens"),
            ({"min_tokens": -1}, "min_tokens"),
            ({"regex": "a", "json_schema": "{}"}, "not both"),
        ]:
            with pytest.raises(Refused, match=words):
                api.chat("week", **bad)


def test_a_checkpoint_may_say_where_answers_end(tmp_path):
    source = puppet({asked("week"): "Mon Tue Wed Thu Fri"})
    with library(checkpoint(tmp_path, {"stop_strings": " ", "min_new_tokens": 5}, source)) as api:
        assert api.chat("week").text == "Mon Tue"
        assert api.chat("week", stop=["Thu"]).text == "Mon Tue Wed "
    assert output(INGLE, "run", "week", "-m", tmp_path) == "Mon Tue\n"


@pytest.mark.parametrize(
    "key, value",
    [
        ("suppress_tokens", 5),
        ("begin_suppress_tokens", ["a"]),
        ("bad_words_ids", [5]),
        ("sequence_bias", [[[], 1.0]]),
        ("stop_strings", [""]),
    ],
)
def test_a_bad_list_names_its_file(key, value, tmp_path):
    with library() as api, pytest.raises(Refused, match=f'generation_config.json: "{key}" must'):
        api.load(name=checkpoint(tmp_path, {key: value}))
