"""Requests and sequences against transformers and sentence-transformers, and against themselves."""

import functools
import json
import math
import random

import numpy as np
import pytest

from checkpoints import (
    edited,
    read_safetensors,
    sentence_model,
    tiny,
    transformers_greedy,
    transformers_logits,
    write_safetensors,
)
from forward import IDS, log_softmax, mean_divergence, worst_error
from library import Refused, library, user_says
from puppets import END, asked, encode, puppet
from support import real_model

TOLERANCE = 1e-3
WEEK = "Mon Tue Wed Thu Fri"
ODD = "🦩ř鱻"
SAMPLED = {"temperature": 1.5, "top_k": 50, "top_p": 0.95, "ignore_eos": True}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 2, "frequency_penalty": 1}


@pytest.fixture
def exact():
    with library(tiny(), device="reference", max_model_len=256) as api:
        yield api


@pytest.fixture
def fast():
    with library(tiny(), max_model_len=256) as api:
        yield api


@pytest.fixture
def scripted():
    replies = {
        asked("week"): WEEK,
        asked("odd"): ODD,
        asked("why"): "<think>\nSo.\n</think>\n\nNo.",
    }
    with library(puppet(replies)) as api:
        yield api


@functools.cache
def expected_logits():
    return transformers_logits(tiny(), IDS)


# ---- Against transformers


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}])
def test_greedy_tokens(exact, settings):
    reply = exact.complete(IDS, temperature=0, max_tokens=40, **settings)
    assert reply.tokens == transformers_greedy(tiny(), IDS, 40, **settings)


def test_log_probabilities_cold_and_cached(exact):
    for _ in range(2):
        reply = exact.complete(
            IDS, prompt_logprobs=True, top_logprobs=3, max_tokens=5, seed=1, **SAMPLED
        )
        tokens = IDS + reply.tokens
        expected = log_softmax(transformers_logits(tiny(), tokens))[:-1]
        events = reply.of("prompt_token") + reply.of("token")
        assert [event.token for event in events] == tokens[1:]
        for event, row in zip(events, expected, strict=True):
            likeliest = np.argsort(-row)[:3]
            assert event.logprob == pytest.approx(row[int(event.token)], abs=TOLERANCE)
            assert event.top[::2] == likeliest.tolist()
            assert event.top[1::2] == pytest.approx(row[likeliest], abs=TOLERANCE)
        assert exact.complete(IDS, max_tokens=1).last.cached_tokens == 96


def test_a_prompt_that_fills_the_context_can_be_scored(fast):
    reply = fast.complete(list(range(256)), prompt_logprobs=True, max_tokens=0)
    assert (len(reply.of("prompt_token")), reply.tokens, reply.finish) == (255, [], "length")


@pytest.mark.slow
def test_a_real_chat():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(real_model())
    question = "What is the capital of France?"
    messages = json.loads(user_says(question))
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = transformers_greedy(real_model(), prompt, 20)
    with library(real_model()) as api:
        reply = api.chat(question, temperature=0)
    assert (reply.tokens, reply.finish) == (expected, "end")
    assert reply.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_int8_cache_is_smaller_and_close(fast):
    with library(tiny(), kv_cache_dtype="int8") as small:
        assert small.info.cache_bytes_per_token < 0.6 * fast.info.cache_bytes_per_token
        small.begin()
        small.feed(tokens=IDS)
        assert mean_divergence(np.array([small.logits().logits]), expected_logits()[-1:]) < 0.004


# ---- Embeddings


@pytest.mark.parametrize(
    "mode, flag, normalize",
    [
        ("lasttoken", "lasttoken", True),
        ("mean", "mean_tokens", True),
        ("mean", "mean_tokens", False),
        ("cls", "cls_token", False),
        ("max", "max_tokens", False),
        ("weightedmean", "weightedmean_tokens", False),
        ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens", False),
    ],
)
def test_embeddings_in_each_spelling(mode, flag, normalize, tmp_path):
    text = "The cache must not hide any of these tokens from the pooling. " * 2
    expected = sentence_model(tmp_path, mode, normalize).encode(text)
    for _ in range(2):
        with library(tmp_path, device="reference") as api:
            for _ in range(2):
                reply = api.generate(text=text, embed=True)
                assert reply.last.embedding == pytest.approx(expected, rel=1e-4, abs=1e-4)
        older = {"pooling_mode_mean_tokens": False, f"pooling_mode_{flag}": True}
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps(older))


@pytest.mark.parametrize(
    "module, message",
    [
        ({"type": "sentence_transformers.models.LSTM", "path": "2_LSTM"}, "LSTM.* not supported"),
        ({"type": "sentence_transformers.models.Pooling", "path": "../up"}, "not inside"),
        ({"type": "sentence_transformers.models.Pooling", "path": "1_Gone"}, "1_Gone/config.json"),
    ],
)
def test_a_pooling_that_we_lack_refuses_embeddings_alone(module, message, tmp_path):
    (edited(tiny(), tmp_path) / "modules.json").write_text(json.dumps([module]))
    with library(tmp_path) as api:
        assert api.complete([1], max_tokens=1).tokens
        with pytest.raises(Refused, match=message):
            api.complete([1], embed=True)


# ---- Scheduling


def mixed_requests(count):
    dice, requests = random.Random(count), []
    for seed in range(count):
        tokens = IDS[: dice.randrange(100)] + dice.choices(range(256), k=dice.randrange(1, 60))
        extra = dice.choice([{}, PENALTIES, {"prompt_logprobs": True}, {"embed": True}])
        options = {"seed": seed, "max_tokens": dice.randrange(1, 90), "logprobs": True}
        requests.append({"tokens": tokens} | options | SAMPLED | extra)
    return requests


def results(replies):
    return [[(e.token, e.logprob, e.text, e.embedding) for e in reply.events] for reply in replies]


@pytest.mark.threads
@pytest.mark.parametrize("cache_type", ["auto", "int8"])
def test_tokens_do_not_depend_on_company_cache_or_preemption(cache_type):
    requests = mixed_requests(16)
    small = tiny(hidden_size=64, intermediate_size=64, head_dim=16, num_hidden_layers=2)
    options = {"max_model_len": 256, "kv_cache_dtype": cache_type}
    with library(small, **options, threads=1) as api:
        alone = [api.complete(**one, cache_scope=at) for at, one in enumerate(requests)]
        assert not any(reply.last.cached_tokens for reply in alone)
        cache_bytes = int(400 * api.info.cache_bytes_per_token)
    for more in ({}, {"kv_cache_bytes": cache_bytes, "max_num_batched_tokens": 37}):
        with library(small, **options, **more, threads=2) as api:
            for _ in range(2):
                replies = api.together(requests)
                assert results(replies) == results(alone)
                assert any(reply.last.cached_tokens for reply in replies)
            assert (api.stats().pages_used, api.stats().preemptions > 0) == (0, bool(more))


def test_requests_without_a_seed_differ(fast):
    first, second = fast.together([{"tokens": IDS, "max_tokens": 20} | SAMPLED] * 2)
    assert first.tokens != second.tokens


def test_the_context_limits_prompt_and_answer(fast):
    with pytest.raises(Refused, match="window is too small: prompt is too long: 600 .* 256"):
        fast.complete([1] * 600)
    with pytest.raises(Refused, match="256 tokens leave no room"):
        fast.complete([1] * 256)
    reply = fast.complete([1] * 20, max_tokens=30000, ignore_eos=True)
    assert (len(reply.tokens), reply.finish) == (236, "length")


def test_an_answer_goes_on_behind_a_shorter_prompt():
    long, short = encode("." * 60 + asked("week")), encode(asked("week"))
    with library(puppet({asked("week"): WEEK}), max_model_len=len(long) + 9) as api:
        start = api.complete(long, pause_when_full=True, stop=["e Weekend"])
        assert (start.text, start.last.kind) == ("Mon Tu", "window_full")
        with pytest.raises(Refused, match="token id 999"):
            api.resume(slot=0, tokens=[999])
        api.resume(slot=0, tokens=short)
        rest = api.collect(slot=0)
        assert (start.text + rest.text, rest.finish) == (WEEK, "end")


@pytest.mark.threads
def test_a_callback_cancels(fast):
    reply = fast.generate(text="Hi", ignore_eos=True, cancel_after=3)
    assert (len(reply.events), reply.finish, fast.stats().pages_used) == (4, "cancelled", 0)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tokens": []}, "prompt is empty"),
        ({"tokens": [1, -1]}, "token id -1, at index 1"),
        ({"tokens": [320]}, "ids are 0 to 319"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": math.nan}, "temperature must be"),
        ({"top_k": -2}, "top_k must be"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1, not 1.5"),
        ({"min_p": -0.1}, "min_p must be"),
        ({"repetition_penalty": 0}, "repetition_penalty must be"),
        ({"presence_penalty": math.inf}, "presence_penalty must be"),
        ({"frequency_penalty": -101}, "frequency_penalty must be"),
        ({"logit_bias": [[320, 1]]}, "token id in logit_bias"),
        ({"logit_bias": [[1, math.inf]]}, "value in logit_bias"),
        ({"logit_bias": [[1, 0]] * 321}, "length of logit_bias"),
        ({"top_logprobs": 21}, "top_logprobs must be from 0 to 20"),
        ({"stop": [""]}, "must not be empty"),
        ({"stop": [None]}, "must not be empty"),
        ({"stop": ["x"] * 65}, "limited to 64 strings"),
        ({"stop": ["x" * 1025]}, "limited to 1024 bytes"),
        ({"embed": True, "prompt_logprobs": True}, "do not go together"),
    ],
)
def test_bad_requests_are_named(fast, options, message):
    with pytest.raises(Refused, match=message):
        fast.complete(**{"tokens": [1]} | options)


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-45}, {"temperature": 1e-30, "top_p": 0.5}, {"top_p": 0}, {"min_p": 1}]
    + [{"temperature": 1e-42, "top_p": 0.5}, {"temperature": 1000, "top_k": 1}],
)
def test_settings_at_their_limits_are_greedy(fast, exact, settings):
    for api in (fast, exact):
        greedy = api.complete(IDS[:9], max_tokens=8, temperature=0)
        assert api.complete(IDS[:9], max_tokens=8, **settings).tokens == greedy.tokens


def test_an_infinite_bias_bans_a_token(fast):
    bans = [[token, -math.inf] for token in range(320) if token != 7]
    reply = fast.complete(IDS, max_tokens=5, logit_bias=bans, **SAMPLED, **PENALTIES)
    assert reply.tokens == [7] * 5


def test_damaged_weights_are_an_error(tmp_path):
    path = edited(tiny(), tmp_path) / "model.safetensors"
    header, data = read_safetensors(path)
    start = header["model.norm.weight"]["data_offsets"][0]
    write_safetensors(path, header, data[:start] + b"\xff" * 4 + data[start + 4 :])
    with library(tmp_path) as api:
        api.begin()
        api.feed(tokens=[1])
        for call in (api.logits, lambda: api.chat("Hi"), lambda: api.chat("Hi", embed=True)):
            with pytest.raises(Refused, match="NaN or infinite"):
                call()


# ---- Text


def test_stop_strings(scripted):
    stopped = scripted.chat("week", stop=["hu Fr"])
    assert (stopped.text, stopped.finish) == ("Mon Tue Wed T", "stop")
    for max_tokens, finish in ((-1, "end"), (17, "length")):
        reply = scripted.chat("week", stop=["hu Friday"], max_tokens=max_tokens)
        assert (reply.text, reply.finish) == (WEEK[: len(reply.tokens)], finish)


def test_text_comes_in_whole_characters(scripted):
    assert [event.text for event in scripted.chat("odd").of("text")] == list(ODD)
    assert scripted.chat("odd", max_tokens=7).text == "🦩ř\ufffd"


def test_reasoning_is_apart_in_a_chat_alone(scripted):
    reply = scripted.chat("why")
    assert (reply.reasoning.strip(), reply.text, reply.tokens[-1]) == ("So.", "No.", END)
    assert scripted.generate(text=asked("why")).text.startswith("<think>")


# ---- Sequences


def test_a_sequence_goes_back_and_forth(exact):
    exact.begin()
    dice, points = random.Random(0), [exact.snapshot()]
    for _ in range(60):
        if dice.random() < 0.4:
            del points[dice.randrange(1, len(points) + 1) :]
            exact.rollback(**vars(points[-1]))
            if dice.random() < 0.5:
                exact.feed(tokens=dice.choices(range(256), k=dice.randrange(1, 20)))
                exact.logits()
                exact.rollback(**vars(points[-1]))
        start = points[-1].length
        exact.feed(tokens=IDS[start : start + dice.choice([not start, 1, 1, 7, 16])])
        points.append(exact.snapshot())
        length = points[-1].length
        assert (points[-1].tokens, points[-1].room) == (IDS[:length], 256 - length)
        got = np.array(exact.logits().logits)
        assert worst_error(got, expected_logits()[length - 1]) < TOLERANCE


def test_a_sequence_samples_as_a_request_does_at_a_step_a_token(fast):
    settings = SAMPLED | PENALTIES | {"seed": 3}
    expected = fast.complete(IDS, max_tokens=40, **settings).tokens
    fast.begin()
    fast.feed(tokens=IDS)
    start = fast.snapshot()
    for _ in range(2):
        steps = fast.stats().steps
        assert [fast.logits() and fast.step(**settings).token for _ in range(40)] == expected
        assert fast.stats().steps == steps + 40
        fast.rollback(**vars(start))


@pytest.mark.threads
def test_a_sequence_survives_losing_its_pages(fast):
    cache_bytes = int(256 * fast.info.cache_bytes_per_token)
    with library(tiny(), kv_cache_bytes=cache_bytes) as small:
        for api in (fast, small):
            api.begin()
            api.feed(tokens=IDS)
            api.step(temperature=0)
            api.complete([5] * 250, max_tokens=1)
        assert small.stats().preemptions == 1
        assert small.logits() == fast.logits()


def test_a_sequence_refuses_and_stays_as_it_was(fast):
    fast.begin()
    with pytest.raises(Refused, match="sequence is empty"):
        fast.step()
    empty = fast.snapshot()
    fast.feed(tokens=[1])
    lost = fast.snapshot()
    fast.rollback(**vars(empty))
    fast.feed(tokens=[2] * 64)
    fast.feed(itself=True)
    before = fast.snapshot()
    for call, arguments, message in [
        (fast.rollback, vars(lost), "no longer begins"),
        (fast.rollback, vars(before) | {"length": 129}, "no longer begins"),
        (fast.feed, {"tokens": [1, 999]}, "token id 999"),
        (fast.feed, {"tokens": [1] * 129}, "129 more would exceed the context window of 256"),
        (fast.feed, {"tokens": [1], "fail_after": 0}, "out of memory"),
        (fast.step, {"top_p": 2}, "top_p must be"),
    ]:
        with pytest.raises(Refused, match=message):
            call(**arguments)
        assert fast.snapshot() == before and before.tokens == [2] * 128
    fast.feed(itself=True)
    assert len(fast.logits().logits) == 320
    with pytest.raises(Refused, match="window is too small"):
        fast.step()
