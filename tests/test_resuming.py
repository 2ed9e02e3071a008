"""Sliding-window, recurrent, latent and expert models get all that the engine has, bit for bit."""

import json
import random

import pytest

from checkpoints import edited, tiny
from families import MODELS
from library import Refused, library
from support import INGLE, output, slow_but_for

SLIDING, CHUNKED, HYBRID = "gemma3_text", "llama4_text", "qwen3_5_text"
ALL_SLIDING = "mistral"
PAGE = 16
# As Qwen's does, it opens the reasoning for an answer, and leaves that out of earlier ones.
REWRITING_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\nLet me see, now.\n{% endif %}"
)


def model(name, **more):
    return tiny(**MODELS[name], **more)


def text(count, seed=0):
    return random.Random(seed).choices(range(256), k=count)


def requests():
    """Some share a prefix, and some fall into a pattern that can be drafted."""
    settings = [{"temperature": 0.8}, {"temperature": 1, "logit_bias": [[7, 14], [8, 12]]}]
    common = {"max_tokens": 90, "ignore_eos": True, "top_logprobs": 2}
    prompts = [text(70)[: at % 3 * 35] + text(3 + 6 * at, at + 1) for at in range(8)]
    return [
        common | settings[at % 2] | {"tokens": prompt, "seed": at}
        for at, prompt in enumerate(prompts)
    ]


def results(replies):
    return [[(e.token, e.logprob, e.top) for e in reply.of("token")] for reply in replies]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.threads) for name in (SLIDING, HYBRID)]
    + slow_but_for([ALL_SLIDING, CHUNKED, "glm4_moe_lite", "qwen3_moe"], [CHUNKED]),
)
def test_tokens_do_not_depend_on_company_cache_chunks_preemption_or_drafts(name):
    work = requests()
    # So short a context has one pool of pages, and each request has a scope of its own.
    with library(model(name), max_model_len=208, no_speculation=True, threads=1) as api:
        alone = [api.complete(**one, cache_scope=at) for at, one in enumerate(work)]
        assert not api.info.window_tokens
        assert not any(reply.last.cached_tokens for reply in alone)
        few_bytes = int(208 * api.info.cache_bytes_per_token)
    options = {"max_model_len": 208, "max_num_batched_tokens": 37, "threads": 1}
    with library(model(name), **options) as api:
        assert bool(api.info.window_tokens) == (name in (SLIDING, ALL_SLIDING, CHUNKED))
        assert results(api.together(work)) == results(alone)
        again = [api.complete(**one) for one in work]
        assert results(again) == results(alone)
        assert all(r.last.prompt_tokens - r.last.cached_tokens <= PAGE for r in again)
        stats = api.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
    with library(model(name), **options, kv_cache_bytes=few_bytes) as api:
        assert results(api.together(work)) == results(alone)
        stats = api.stats()
        assert (stats.preemptions > 0, stats.pages_used, stats.others_used) == (True, 0, 0)


@pytest.mark.parametrize(
    ("name", "draft"), [(SLIDING, SLIDING), (HYBRID, HYBRID), (HYBRID, SLIDING), ("qwen3", HYBRID)]
)
def test_either_model_of_a_pair_may_have_sliding_windows_or_states(name, draft):
    work = requests()[:4]
    options = {"max_model_len": 208, "max_num_batched_tokens": 37, "threads": 1}
    with library(model(name), no_speculation=True, **options) as api:
        expected = results(api.together(work))
    with library(model(name), draft_model=model(draft, seed=1), **options) as api:
        assert results(api.complete(**one) for one in work) == expected
        stats = api.stats()
    assert 0 < stats.draft_model_accepted < stats.draft_model_drafted


@pytest.mark.parametrize("name", [SLIDING, HYBRID])
def test_a_next_turn_keeps_its_prefix_though_the_template_rewrites_the_answer(name, tmp_path):
    (tmp_path / "template.jinja").write_text(REWRITING_TEMPLATE)
    options = {"chat_template": tmp_path / "template.jinja", "max_num_seqs": 1, "threads": 1}
    settings = {"max_tokens": 100, "ignore_eos": True, "logprobs": True, "seed": 1}
    messages, stable = [], 0
    with library(model(name), **options) as api:
        for turn in range(3):
            messages.append({"role": "user", "content": f"Question {turn}. " * 11})
            reply = api.generate(messages=json.dumps(messages), **settings)
            assert reply.last.cached_tokens >= stable // PAGE * PAGE
            prompt = api.apply_template(messages=json.dumps(messages))
            stable = int(prompt.stable_count)
            assert api.detokenize(tokens=prompt.tokens[stable:]).text.startswith("<|im_end|>\n<|im")
            messages.append({"role": "assistant", "content": "An answer."})
        cold = api.complete(prompt.tokens, **settings, cache_scope=1)
        assert (cold.last.cached_tokens, results([cold])) == (0, results([reply]))
        longer = prompt.tokens + reply.tokens
        assert api.complete(longer + [1], max_tokens=1).last.cached_tokens >= len(longer) - PAGE


@pytest.mark.parametrize("name", [SLIDING, HYBRID])
def test_a_rollback_resumes_and_gives_the_same_logits(name):
    with library(model(name), max_num_batched_tokens=16, threads=1) as api:
        api.begin()
        api.feed(tokens=text(200))
        point, expected = api.snapshot(), api.logits().logits
        for _ in range(60):
            api.step()
        api.rollback(length=point.length, digest=point.digest)
        steps = api.stats().steps
        assert api.logits().logits == expected
        assert api.stats().steps == steps + 1


def test_a_sliding_window_layer_costs_its_reach_however_long_the_text():
    options = {"max_model_len": 2048, "max_num_batched_tokens": 64, "threads": 1}
    with library(model(SLIDING), **options) as api:
        whole, swa = api.info.cache_bytes_per_token, api.info.window_bytes_per_token
        assert (swa, api.info.window_tokens) == (whole * 2 / 3, 9 * PAGE)
        expected = results([api.complete(text(2000), max_tokens=40, seed=1, logprobs=True)])
    size = int(2048 * (whole - swa) + 9 * PAGE * swa)
    with library(model(SLIDING), **options, kv_cache_bytes=size) as api:
        assert (api.info.cache_bytes, api.stats().window_pages) == (size, 9)
        assert results([api.complete(text(2000), max_tokens=40, seed=1, logprobs=True)]) == expected


def test_inspection_counts_a_sliding_window_once():
    """Gemma 3 4B has 5 layers that see all and 29 that see 1,024 tokens, each of 4 heads of 256."""
    info = json.loads(output(INGLE, "inspect", "shape:gemma3-4b", "--device", "cpu", "--json"))
    layer = 2 * 4 * 256 * 2
    assert info["cache_bytes_per_token"] == pytest.approx(34 * layer, rel=0.01)
    assert info["window_bytes_per_token"] == pytest.approx(29 * layer, rel=0.01)
    cache = info["needed_bytes"] - info["weight_bytes"] - info["scratch_bytes"]
    tokens = info["context"] or info["trained_context"]
    assert cache - 5 * layer * tokens == pytest.approx(29 * layer * 1200, rel=0.15)


def test_inspection_counts_one_state():
    info = json.loads(output(INGLE, "inspect", "shape:qwen3.5-4b", "--device", "cpu", "--json"))
    cache = info["cache_bytes_per_token"] * (info["context"] or info["trained_context"])
    assert 0 < info["needed_bytes"] - info["weight_bytes"] - cache - info["state_bytes"] < 2e8


def test_states_give_way_to_a_context_that_is_asked_for():
    options = {"name": model(HYBRID), "device": "cpu", "threads": 1, "max_model_len": 2048}
    with library() as api:
        one = api.inspect(**options, max_num_seqs=1)
        needed = one.weight_bytes + one.scratch_bytes + 2100 * one.cache_bytes_per_token
        options["memory_utilization"] = needed / one.memory_bytes
        assert api.load(**options).context == 2048
        api.unload()
        with pytest.raises(Refused, match="lower --max-num-seqs"):
            api.load(**options, max_num_seqs=64)


def test_a_context_that_takes_most_of_the_memory_still_has_snapshots(tmp_path):
    """A cache is touched only as it is used, so this one takes next to nothing."""
    vast = tiny(**MODELS[HYBRID] | {"num_key_value_heads": 4, "head_dim": 1024})
    options = {"device": "cpu", "threads": 1, "max_num_seqs": 1}
    with library() as api:
        info = api.inspect(name=vast, **options)
        length = min(int(0.6 * info.memory_bytes / info.cache_bytes_per_token), 2**24)
        folder = edited(vast, tmp_path, max_position_embeddings=length)
        api.load(name=folder, max_model_len=length, **options)
        cached = [api.complete(text(70), max_tokens=1).last.cached_tokens for _ in range(2)]
    assert cached == [0, 64]


def test_snapshots_come_out_of_the_cache():
    with library(model(HYBRID), max_num_seqs=2, kv_cache_bytes=3_000_000) as api:
        info, stats = api.info, api.stats()
    snapshots = stats.state_slots - 2
    pages = stats.pages_total * PAGE * info.cache_bytes_per_token
    assert snapshots > 2 and pages + snapshots * info.state_bytes == info.cache_bytes <= 3_000_000


@pytest.mark.parametrize("name", [SLIDING, ALL_SLIDING, HYBRID])
def test_a_cache_of_any_size_is_refused_or_serves_its_whole_context(name):
    dice, served = random.Random(0), 0
    with library() as api:
        for _ in range(25):
            size = int(2 ** dice.uniform(13, 22))
            options = {
                "max_model_len": dice.choice([0, 0, 50, 130, 400]),
                "max_num_batched_tokens": dice.choice([0, 5, 40]),
                "max_num_seqs": dice.choice([0, 1]),
                "page_size": dice.choice([16, 48]),
                "draft_model": dice.choice([None, None, model(SLIDING), model(HYBRID)]),
            }
            try:
                info = api.load(name=model(name), kv_cache_bytes=size, threads=1, **options)
            except Refused as refusal:
                assert "raise --kv-cache-size" in str(refusal)
                continue
            assert info.cache_bytes <= size and info.context >= options["max_model_len"]
            count = min(int(info.context), 400)
            assert len(api.complete(text(count - 9), max_tokens=9, ignore_eos=True).tokens) == 9
            api.unload()
            served += 1
    assert served > 5
