"""Prompts with images get all that the engine has, bit for bit."""

import io
import json
import os
import shutil

import pytest

from adapters import changed, plain_adapter, tensors_of
from library import library
from seeing import data_url
from stores import ollama_model
from support import slow_but_for
from test_projectors import converted
from vision_checkpoints import picture, seeing

TWO_WAY, HYBRID = "gemma3", "qwen3_5"
LOADING = {"device": "cpu", "threads": 1, "max_model_len": 400}
ASKING = {"max_tokens": 24, "ignore_eos": True, "top_logprobs": 2, "seed": 1}


def image(width, height, seed=0):
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(picture(width, height, seed)).save(file, "PNG")
    return {"type": "image_url", "image_url": {"url": data_url(file.getvalue())}}


def request(*parts, **options):
    content = [{"type": "text", "text": it} if isinstance(it, str) else it for it in parts]
    return ASKING | options | {"messages": json.dumps([{"role": "user", "content": content}])}


def results(replies):
    kinds = ("prompt_token", "token")
    assert {reply.finish for reply in replies} == {"length"}
    return [[(e.token, e.logprob, e.top) for e in r.events if e.kind in kinds] for r in replies]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.threads) for name in (TWO_WAY, HYBRID)]
    + slow_but_for(["gemma4-large", "qwen3_vl", "idefics3"], []),
)
def test_tokens_do_not_depend_on_company_chunks_caches_or_drafts(name, tmp_path):
    wide, other, tall = image(200, 90), image(200, 90, 1), image(70, 160)
    question = "What is there, and there, and there, and there, and there?"
    work = [request(it, question) for it in (wide, wide, other)]
    work += [request(wide, "and", tall, question), request(question)]
    work += [request("See", tall, wide, prompt_logprobs=True)]
    with library(seeing(name), **LOADING, no_speculation=True) as api:
        alone = [api.generate(**one, cache_scope=at) for at, one in enumerate(work)]
        few_bytes = int(400 * api.info.cache_bytes_per_token)
    expected = results(alone)
    assert expected[0] != expected[2]
    crowded = LOADING | {"max_num_batched_tokens": 7}
    with library(seeing(name), **crowded, disk_cache=tmp_path) as api:
        assert results(api.together(work)) == expected
        assert api.stats().encoded_images == 3
    with library(seeing(name), **crowded, disk_cache=tmp_path) as api:
        assert results(api.together(work[:5])) == expected[:5]
        assert api.stats().encoded_images == 0
    with library(seeing(name), **crowded, kv_cache_bytes=few_bytes) as api:
        assert results(api.together(work)) == expected
    with library(seeing(name), **crowded, draft_model=seeing(name)) as api:
        assert results(api.together(work)) == expected


def test_adapters_share_an_images_features_but_not_its_pages(tmp_path):
    whole = plain_adapter(seeing("qwen3_vl"), tmp_path / "whole", 2)
    left_out = {name: None for name in tensors_of(whole) if "visual" in name}
    adapter = changed(whole, tmp_path / "text", left_out)
    asked = request(image(200, 90), "What is there, and there, and there?")
    expected = []
    for options in ({}, {"loras": {"": adapter}}):
        with library(seeing("qwen3_vl"), **LOADING, **options) as api:
            expected += results([api.generate(**asked)])
    assert expected[0] != expected[1]
    options = {"loras": {"a": adapter}, "disk_cache": tmp_path / "cache"}
    for encodings in (1, 0):
        with library(seeing("qwen3_vl"), **LOADING, **options) as api:
            assert results(api.together([asked, asked | {"lora": "a"}])) == expected
            assert api.stats().encoded_images == encodings


def test_stored_pages_serve_only_the_projector_that_made_them(tmp_path):
    folder = converted("qwen2_5_vl")
    model, eyes = ((folder / f"{it}.gguf").read_bytes() for it in ("model", "mmproj"))
    one, other = (
        ollama_model(tmp_path, f"a/{at}", model=model, projector=it)
        for at, it in enumerate([eyes, eyes[:-256] + bytes(256)])
    )
    asked = request(image(90, 60), "What is there, and there, and there?", max_tokens=1)
    for name, encodings in [(one, 1), (other, 1), (one, 0)]:
        with library(name, **LOADING, disk_cache=tmp_path / "cache") as api:
            api.generate(**asked)
            assert api.stats().encoded_images == encodings


def test_an_embedding_has_every_row_of_a_two_way_span(tmp_path):
    folder = shutil.copytree(seeing(TWO_WAY), tmp_path / "model")
    (folder / "modules.json").write_text('[{"type": "models.Pooling", "path": "1_Pooling"}]')
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text('{"pooling_mode": "mean"}')
    found = []
    for rows, seed in ((512, 0), (3, 0), (3, 1)):
        with library(folder, **LOADING, max_num_batched_tokens=rows) as api:
            found.append(api.generate(**request(image(90, 60, seed), embed=True)).last.embedding)
    assert found[0] == found[1] != found[2]


@pytest.mark.slow
def test_the_encoder_grows_for_a_larger_image(tmp_path):
    folder = shutil.copytree(seeing("qwen3_vl"), tmp_path / "model")
    for file in folder.glob("*processor_config.json"):
        file.write_text(file.read_text().replace("40960", "4096000"))
    small, large = request(image(70, 70), max_tokens=1), request(image(1056, 1024), max_tokens=1)
    with library(folder, device="cpu", threads=1, max_model_len=1200) as api:
        first, second, third = (
            api.generate(**it, cache_scope=at) for at, it in enumerate((small, large, small))
        )
    assert second.last.prompt_tokens > 33 * 32 and second.finish == "length"
    assert results([first]) == results([third])


def test_weights_that_are_overwritten_before_the_first_image_are_noticed(tmp_path):
    folder = shutil.copytree(seeing(), tmp_path / "model")
    with library(folder, **LOADING) as api:
        os.truncate(folder / "model.safetensors", 0)
        api.submit(slot=0, **request(image(90, 60)))
        assert api.collect(slot=0).finish == "error"
        assert (api.stats().weights_changed, api.stats().encoded_images) == (True, 0)


def test_memory_is_set_aside_only_where_the_cache_would_take_it_all(tmp_path):
    blind = shutil.copytree(
        seeing(), tmp_path / "model", ignore=shutil.ignore_patterns("*processor*")
    )

    def loaded(folder, **options):
        with library(folder, device="cpu", threads=1, **options) as api:
            return api.info

    free, plain = loaded(seeing()), loaded(blind)
    assert (free.sees_images, plain.sees_images, plain.vision_bytes) == (True, False, 0)
    assert free.cache_bytes == plain.cache_bytes and free.vision_bytes > 0
    budget = free.total_bytes - free.cache_bytes / 2
    full = loaded(seeing(), memory_utilization=budget / free.memory_bytes)
    assert full.vision_bytes == free.vision_bytes
    assert 0.99 * budget < full.total_bytes <= budget
