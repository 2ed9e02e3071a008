"""Speculative decoding against plain decoding, which other tests hold to transformers."""

import json
import random

import pytest

from checkpoints import edited, mlx_copy, read_config, tiny
from library import Refused, library
from puppets import asked, puppet
from support import INGLE, ROOT, attempt, output, real_model

CONTEXT = 200
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.05},
    {"temperature": 0.3, "top_k": 20, "top_p": 0.9},
    {"temperature": 0.5, "min_p": 0.1, "presence_penalty": 0.5, "frequency_penalty": 0.05},
    {"temperature": 1, "logit_bias": [[7, 12], [8, 11]]},
    {"temperature": 0.7, "frequency_penalty": -2},
]


def requests(count):
    """Some share a prefix, some fill the context, and some fall into repeating themselves."""
    dice = random.Random(1)
    shared = dice.choices(range(256), k=70)
    return [
        {
            "tokens": shared[: dice.choice([0, 70])]
            + dice.choices(range(256), k=dice.randint(1, 60)),
            "max_tokens": dice.choice([-1, 1, 2, 50, 77]),
            "seed": at,
            "top_logprobs": 3,
            "prompt_logprobs": at % 5 == 4,
            **SETTINGS[at % len(SETTINGS)],
        }
        for at in range(count)
    ]


def results(reply):
    events = [(e.kind, e.token, e.logprob, e.top, e.text) for e in reply.events]
    return events, reply.finish, reply.last.generated_tokens


@pytest.mark.threads
@pytest.mark.parametrize("cache_type", ["auto", "int8"])
@pytest.mark.parametrize("source", ["ngram", "model"])
def test_every_event_is_that_of_plain_decoding(source, cache_type):
    work = requests(12)
    options = {"max_model_len": CONTEXT, "kv_cache_dtype": cache_type, "threads": 2}
    with library(tiny(), no_speculation=True, **options) as api:
        expected = [results(reply) for reply in api.together(work)]
        assert api.stats().drafted_tokens == 0
    if source == "model":
        options["draft_model"] = mlx_copy(tiny(), bits=8)
    with library(tiny(), **options) as api:
        assert [results(api.complete(**one)) for one in work] == expected
        assert [results(reply) for reply in api.together(work)] == expected
        stats = api.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
        assert (stats.draft_model_accepted > 0, stats.pages_used) == (source == "model", 0)
        options["kv_cache_bytes"] = int(240 * api.info.cache_bytes_per_token)
    with library(tiny(), max_num_batched_tokens=21, **options) as api:
        assert [results(reply) for reply in api.together(work)] == expected
        stats = api.stats()
        assert (stats.preemptions > 0, stats.accepted_tokens > 0, stats.pages_used) == (1, 1, 0)


def test_a_draft_model_shares_the_requests_noise():
    """At this temperature, independent draws would agree about once in 300."""
    with library(tiny(), draft_model=mlx_copy(tiny(), bits=8)) as api:
        api.complete([1, 2, 3], temperature=20, seed=1, max_tokens=60, ignore_eos=True)
        stats = api.stats()
    assert stats.draft_model_accepted > 0.7 * stats.draft_model_drafted > 0


def test_a_stop_string_among_the_drafts():
    text = "Mon Tue Wed Thu Fri 🦩ř鱻 Sat Sun"
    model = puppet({asked(): text})
    stops = ["hu Fr", "ř", "Sat", "never"]
    with library(model, no_speculation=True) as api:
        expected = [results(api.chat(text, stop=[stop], temperature=0)) for stop in stops]
    with library(model) as api:
        replies = [api.chat(text, stop=[stop], temperature=0) for stop in stops]
        assert api.stats().accepted_tokens > 0
    assert [reply.text for reply in replies] == [text.partition(stop)[0] for stop in stops]
    assert [results(reply) for reply in replies] == expected


@pytest.mark.parametrize(
    "sizes", [{"vocab_size": 384}, {"vocab_size": 264}, {"max_position_embeddings": 32}]
)
def test_a_draft_model_may_differ_in_family_padding_and_context(sizes):
    with library(tiny(), no_speculation=True) as api:
        expected = [results(api.complete(**one)) for one in work_past_the_tokenizer()]
    with library(tiny(), draft_model=tiny("llama", num_hidden_layers=1, **sizes)) as api:
        assert [results(api.complete(**one)) for one in work_past_the_tokenizer()] == expected
        assert api.stats().draft_model_drafted > 0


def work_past_the_tokenizer():
    settings = {"temperature": 1, "seed": 1, "max_tokens": 60}
    known = [[token, 9] for token in range(200)]
    return [
        {"tokens": [1, 2], "logit_bias": known, **settings},
        {"tokens": [1, 2], **settings},
        {"tokens": [1, 319], **settings},
        {"tokens": [1, 2], "logit_bias": [[319, 1]], **settings},
    ]


# ---- Loading


def test_a_draft_model_of_another_vocabulary_is_refused(tmp_path):
    swapped = edited(tiny(), tmp_path / "swapped")
    content = json.loads((swapped / "tokenizer.json").read_text())
    ids = content["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(content))
    larger = edited(tiny(), tmp_path / "larger")
    ids |= {f"word{id}": id for id in range(256, 598)}  # tokenizer_config.json adds one
    content["added_tokens"] = []
    (larger / "tokenizer.json").write_text(json.dumps(content))
    with library() as api:
        for draft, cause in [
            (swapped, f"its vocabulary is not the main model's: they differ at token {ids['b']};"),
            (larger, "its vocabulary has 599 tokens, but the main model's has 258;"),
            ("shape:qwen3-0.6b", "its vocabulary has 151936 tokens, but the main model's has 320;"),
            (tmp_path / "absent", ""),
        ]:
            with pytest.raises(Refused, match=f"cannot use the draft model {draft}: {cause}"):
                api.load(name=tiny(), draft_model=draft)
        with pytest.raises(Refused, match="no use with speculation off"):
            api.load(name=tiny(), draft_model=tiny(), no_speculation=True)


def test_a_draft_model_counts_towards_memory():
    small = tiny("llama", num_hidden_layers=1)
    with library() as api:
        parts = [api.inspect(name=name) for name in (tiny(), small)]
        options = {"name": tiny(), "draft_model": small, "kv_cache_bytes": 10**6}
        for both in (api.inspect(**options), api.load(**options)):
            for size in ("weight_bytes", "cache_bytes_per_token"):
                assert vars(both)[size] == sum(vars(part)[size] for part in parts)
        assert api.stats().pages_total * 16 * both.cache_bytes_per_token == both.cache_bytes < 10**6


def test_running_out_of_memory_while_loading_a_draft_model_is_an_error():
    small = tiny("llama", num_hidden_layers=1)
    with library() as api:
        for count in range(10_000):
            try:
                loaded = api.load(name=small, draft_model=small, fail_after=count, threads=1)
            except Refused as refusal:
                assert "out of memory" in str(refusal)
                continue
            api.unload()
            if not loaded.starved:
                break
    assert 40 < count < 9_999


# ---- The command line


def test_run_gives_one_answer_however_it_speculates():
    command = [INGLE, "run", "Hello", "-m", tiny(), "--seed", 3, "-n", 80]
    kinds = [[], ["--no-speculation"], ["--draft-model", mlx_copy(tiny(), bits=8)]]
    assert len({output(*command, *flags) for flags in kinds}) == 1
    done = attempt(*command, "--draft-model", "shape:qwen3-0.6b")
    assert done.returncode != 0 and "its vocabulary has 151936 tokens" in done.stderr


def test_bench_speculates_only_when_asked():
    """The draft tokens are sure ones, which are made however the steps happen to be timed."""

    def bench(model, *flags):
        sizes = ["-p", 0, "-n", 100, "-r", 1, "--profile", "--json"]
        report = json.loads(output(INGLE, "bench", model, *sizes, *flags))
        assert report["repetitions"][0]["decode_tokens"] == 100
        head = next(op for op in report["decode_profile"] if op["kind"] == "MATMUL_HEAD")
        return report["speculation"], head["bytes"] / (320 * read_config(model)["hidden_size"] * 4)

    monotone = puppet({"a": "b"})  # which gives its end token for ever
    assert bench(monotone) == (False, 100)
    for words in ([monotone, "--speculation"], [tiny(), "--draft-model", mlx_copy(tiny(), bits=8)]):
        speculates, steps = bench(*words)
        assert speculates and steps < 100


@pytest.mark.slow
def test_a_real_model_copies_a_file_in_few_steps():
    text = (ROOT / "bench/copied.txt").read_text()
    prompt = f"A file:\n```python\n{text}```\nAn exact copy of that file:\n```python\nimport csv"
    request = {"text": prompt, "temperature": 0.2, "seed": 1, "top_logprobs": 2, "max_tokens": 150}
    with library(real_model(), no_speculation=True) as api:
        expected = results(api.generate(**request))
    with library(real_model()) as api:
        assert results(api.generate(**request)) == expected
        assert api.stats().accepted_tokens > 50
