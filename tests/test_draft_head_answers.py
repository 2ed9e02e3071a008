"""A draft head changes no answer, whatever else the engine does, and its acceptance is shown.

The engine chooses depths by timing. Its third choice rests on guesses alone, and is to draft."""

import json
import re

import pytest

import draft_heads
from adapters import plain_adapter
from checkpoints import tiny
from draft_heads import KINDS, PROMPT, mtp_model, run, with_mtp
from families import MODELS
from library import library
from serving import TEXT, serve
from support import INGLE, attempt, output, slow_but_for
from test_speculation import CONTEXT, requests, results

LOADING = {"device": "cpu", "threads": 2, "max_model_len": CONTEXT}
ASKING = {"max_tokens": 30, "ignore_eos": True, "top_logprobs": 2, "seed": 7, "temperature": 3}


def pair(kind):
    model, draft = draft_heads.all_kinds()[kind]()
    return model, {"draft_model": draft} if draft else {}


@pytest.mark.threads
@pytest.mark.parametrize("kind", slow_but_for(KINDS, ["qwen", "dflash"]))
def test_every_event_is_that_of_plain_decoding(kind):
    model, options = pair(kind)
    work = requests(12)
    work[3] |= {"json_schema": json.dumps({"type": "array", "items": {"type": "boolean"}})}
    work[3] |= {"temperature": 3}
    work[6] |= {"temperature": 3, "stop": ["a"], "no_repeat_ngram_size": 2, "min_tokens": 9}
    with library(model, no_speculation=True, **LOADING) as api:
        expected = [results(reply) for reply in api.together(work)]
    with library(model, **LOADING, **options) as api:
        api.complete(PROMPT, **ASKING)
        assert api.stats().draft_model_drafted > 0
        assert [results(api.complete(**one)) for one in work] == expected
        assert [results(reply) for reply in api.together(work)] == expected
        assert api.stats().pages_used == 0
        options["kv_cache_bytes"] = int(240 * api.info.cache_bytes_per_token)
    with library(model, max_num_batched_tokens=21, **LOADING, **options) as api:
        assert [results(reply) for reply in api.together(work)] == expected
        assert api.stats().pages_used == 0
        assert api.stats().preemptions > 0 or kind == "assistant"  # whose model holds little


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_do_not_depend_on_company_chunks_or_the_cache(kind):
    model, options = pair(kind)
    settings = {
        "draft": options.get("draft_model"),
        "device": "cpu",
        "temperature": 3,
        "tokens": 30,
    }
    answer, cycles = run(model, **settings)
    with library(model, no_speculation=True, **LOADING) as api:
        assert api.complete(PROMPT, **ASKING, top_k=0, top_p=1).tokens == answer
    assert sum(it.accepted for it in cycles) > 3
    assert run(model, chunk=16, **settings) == run(model, again=1, **settings) == (answer, cycles)
    assert run(model, mates=3, depth=2, **settings)[0] == answer
    assert run(model, depth=15, **settings)[0] == answer


@pytest.mark.slow
def test_images_and_adapters(tmp_path):
    from test_engine_images import image, request
    from vision_checkpoints import seeing

    base = seeing("qwen3_5")
    work = [request(image(200, 90), "What?", temperature=3), request("And", image(70, 160))]
    text = tiny(**MODELS["glm4_moe_lite"])
    adapted = {"loras": {"a": plain_adapter(text, tmp_path / "a", 4)}}
    with_adapter = [ASKING | {"tokens": PROMPT} | it for it in [{"lora": "a"}, {}]]
    for model, asked, options in [(base, work, {}), (text, with_adapter, adapted)]:
        options |= LOADING | {"max_model_len": 400}
        with library(model, **options) as api:
            expected = [results(reply) for reply in api.together(asked)]
        with library(with_mtp(model), **options) as api:
            assert [results(api.together([one])[0]) for one in asked] == expected
            assert [results(reply) for reply in api.together(asked)] == expected
            assert api.stats().draft_model_drafted > 0


def test_the_disk_cache_keeps_pages_with_a_head_apart(tmp_path):
    model, prompt = mtp_model("glm4_moe_lite"), PROMPT * 3

    def once(**options):
        with library(model, disk_cache=tmp_path, **LOADING, **options) as api:
            reply = api.complete(prompt, **ASKING)
        return reply.last.cached_tokens, reply.tokens

    _, tokens = once(no_speculation=True)
    assert [once(), once(), once(no_speculation=True)] == [(0, tokens), (96, tokens), (96, tokens)]


def test_replies_and_metrics_show_acceptance():
    with serve(mtp_model("qwen3_5_text"), "--device", "cpu") as server:
        reply = server.post(TEXT, prompt=PROMPT, max_tokens=30, temperature=2, ignore_eos=True)
        timings, metrics = reply["timings"], server.at_rest()
    assert timings["draft_n"] == metrics["ingle_drafted_tokens_total"] > 0
    assert timings["draft_n_accepted"] == metrics["ingle_accepted_tokens_total"]


def test_the_last_line_of_run_shows_acceptance():
    flags = ["--device", "cpu", "-t", 1, "-n", 20, "--temperature", 2]
    done = attempt(INGLE, "run", "Hi", "--model", mtp_model("qwen3_5_text"), "--seed", 1, *flags)
    assert re.search(r"\| drafts \d+ of \d+ accepted \| peak", done.stderr.splitlines()[-1])


def bench(model, *flags):
    flags = ["--device", "cpu", "-t", 1, "-p", 0, "-n", 40, "-r", 1, "--json", *flags]
    return json.loads(output(INGLE, "bench", model, *flags))


def test_forced_acceptance():
    model = mtp_model("glm4_moe")
    always, never = (bench(model, "--speculation", "--forced-acceptance", it) for it in (1, 0))
    assert always["accepted_tokens"] == always["drafted_tokens"] > 0
    assert never["drafted_tokens"] > never["accepted_tokens"] == 0
    assert (always["drafter"], always["forced_acceptance"], bench(model)["drafter"]) == (
        "mtp",
        1,
        "",
    )
    for other, flags, words in [
        (tiny(), [0.5], "needs a drafter"),
        (model, [1.5], "--forced-acceptance"),
        (model, [0.5, "--no-speculation"], "needs speculation"),
    ]:
        done = attempt(INGLE, "bench", other, "--device", "cpu", "--forced-acceptance", *flags)
        assert done.returncode and words in done.stderr
