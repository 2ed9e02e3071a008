"""Where draft heads are found, what `ingle quantize` keeps, and what is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import draft_heads
from checkpoints import edited, read_config, tiny
from draft_heads import copied, deep_model, mtp_gguf, mtp_model, mtp_tensors, run
from families import MODELS
from library import Refused, library
from support import INGLE, attempt, output, slow_but_for
from test_hub import cache, home, hub

__all__ = ["cache", "home", "hub"]  # fixtures

QWEN, GLM = "qwen3_5_text", "glm4_moe_lite"
SHORT = {"temperature": 3, "tokens": 8}


def base(name):
    return tiny(**MODELS[name])


def assert_same_drafts(got, expected, limit=0):
    assert got[0] == expected[0] and [it.drafts for it in got[1]] == [
        it.drafts for it in expected[1]
    ]
    tops = [[sorted(top.values()) for it in side[1] for top in it.tops] for side in (got, expected)]
    assert tops[0] and np.abs(np.subtract(*tops)).max() <= limit


def assert_like_floats(got, expected):
    got, expected = got[1][0], expected[1][0]
    assert got.text == expected.text
    assert got.tops[0][got.drafts[0]] == pytest.approx(expected.tops[0][got.drafts[0]], abs=0.3)


def complaint(model, *flags, fails=True):
    done = attempt(INGLE, "run", "Hi", "--model", model, "--device", "cpu", "-n", 3, *flags)
    assert bool(done.returncode) == fails, done.stderr
    return " ".join(done.stderr.split())


@pytest.mark.parametrize("name", [QWEN, GLM])
def test_a_separate_file_or_one_beside_the_shards(name, tmp_path):
    expected, file = run(mtp_model(name), **SHORT), tmp_path / "Head.SafeTensors"
    save_file(mtp_tensors(base(name)), file)
    assert_same_drafts(run(base(name), draft=file, **SHORT), expected)
    beside = edited(base(name), tmp_path / "model")
    file.rename(beside / "mtp.safetensors")
    assert_same_drafts(run(beside, **SHORT), expected)
    assert (
        json.loads(output(INGLE, "inspect", beside, "--device", "cpu", "--json"))["drafter"]
        == "mtp"
    )


def test_a_layer_that_mlx_vlm_split_off(tmp_path):
    """Its names have no prefix, and its gains have their offset."""
    tensors = mtp_tensors(base(QWEN)).items()
    tensors = {name.removeprefix("mtp."): it + np.float32(it.ndim == 1) for name, it in tensors}
    config = {"model_type": "qwen3_5_mtp", "text_config": read_config(base(QWEN))}
    draft_heads.write_head(tmp_path, config, tensors)
    assert_same_drafts(run(base(QWEN), draft=tmp_path, **SHORT), run(mtp_model(QWEN), **SHORT))


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, "qwen3_next", "glm4_moe", GLM])
def test_gguf_files(name):
    folder = mtp_model(name)
    expected, apart = run(folder, **SHORT), mtp_gguf(folder, "--mtp")
    assert_same_drafts(run(mtp_gguf(folder), **SHORT), expected, 1e-4)
    assert_same_drafts(run(base(name), draft=apart, **SHORT), expected, 1e-4)
    assert "give it with --draft-model" in complaint(apart)


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", GLM])
def test_a_quantized_copy_keeps_the_layer(name, tmp_path):
    """In a file of its own, so the rest is what it would be without."""
    output(INGLE, "quantize", mtp_model(name), "-o", tmp_path / "with")
    output(INGLE, "quantize", base(name), "-o", tmp_path / "without")
    for file in ["model.safetensors", "model.safetensors.index.json"]:
        assert (tmp_path / "with" / file).read_bytes() == (tmp_path / "without" / file).read_bytes()
    expected, file = run(mtp_model(name), quantize=4, **SHORT), tmp_path / "with/mtp.safetensors"
    assert_same_drafts(run(tmp_path / "with", **SHORT), expected, 1e-4)
    assert_same_drafts(run(tmp_path / "without", draft=file, **SHORT), expected, 1e-4)
    output(INGLE, "quantize", base(name), "-o", tmp_path / "with", "--force")
    assert not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize("is_separate", [False, True])
def test_an_fp8_checkpoint_has_its_layer(is_separate, tmp_path):
    model = draft_heads.with_mtp(tiny(**MODELS["glm4_moe"] | {"intermediate_size": 256}))
    if is_separate:
        output(INGLE, "quantize", model, "-o", model := tmp_path / "floats", "--format", "none")
        assert (model / "mtp.safetensors").exists()
    output(INGLE, "quantize", model, "-o", tmp_path / "copy", "--format", "fp8")
    assert_like_floats(run(tmp_path / "copy", tokens=4), run(model, tokens=4))


@pytest.mark.slow
def test_mlx_lm_ignores_that_file(tmp_path):
    from mlx_lm.utils import load_model

    usual = tiny(**MODELS["qwen3_next"] | {"num_hidden_layers": 4, "layer_types": None})
    output(INGLE, "quantize", draft_heads.with_mtp(usual), "-o", tmp_path / "copy")
    assert (tmp_path / "copy/mtp.safetensors").exists()
    load_model(tmp_path / "copy", strict=True)


def test_a_float_layer_serves_an_mlx_checkpoint(tmp_path):
    save_file(mtp_tensors(base(QWEN)), file := tmp_path / "mtp.safetensors")
    output(INGLE, "quantize", base(QWEN), "-o", tmp_path / "copy", "--bits", 8)
    got = run(tmp_path / "copy", draft=file, tokens=4)
    assert_like_floats(got, run(mtp_model(QWEN), tokens=4))


def test_heads_come_from_the_hub(hub, tmp_path):
    def files(folder):
        return {it.name: it.read_bytes() for it in folder.iterdir()}

    def drafter(model, *flags):
        flags = ["--device", "cpu", "-p", 0, "-n", 2, "-r", 1, "--json", "--speculation", *flags]
        return json.loads(output(INGLE, "bench", model, *flags))["drafter"]

    save_file(mtp_tensors(base(QWEN)), tmp_path / "mtp.safetensors")
    hub.publish(
        "a/model",
        files(base(QWEN)) | {"mtp.safetensors": (tmp_path / "mtp.safetensors").read_bytes()},
    )
    hub.publish("a/head", files(draft_heads.dflash("z-lab")))
    assert [drafter("a/model"), drafter("a/model", "--draft-model", "a/head")] == ["mtp", "dflash"]


def test_a_damaged_layer_is_left_out_with_a_note(tmp_path):
    tensors = load_file(edited(mtp_model(QWEN), tmp_path) / "model.safetensors")
    del tensors["mtp.layers.0.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    note = complaint(tmp_path, fails=False)
    assert "MTP layer is not used" in note and "mtp.layers.0.mlp.up_proj" in note


def test_a_model_that_fits_only_without_its_layer_runs_without():
    def loaded(model, **options):
        with library(model, device="cpu", threads=1, max_num_seqs=1, **options) as api:
            return api.info

    options = {"max_model_len": 2048, "max_num_batched_tokens": 16}
    plain = loaded(base(GLM), **options)
    options["kv_cache_bytes"] = int(2048 * plain.cache_bytes_per_token)
    assert loaded(mtp_model(GLM), **options).weight_bytes == plain.weight_bytes
    options["kv_cache_bytes"] *= 2
    assert loaded(mtp_model(GLM), **options).weight_bytes > plain.weight_bytes


def test_heads_that_do_not_fit_are_refused(tmp_path):
    eagle, flash = draft_heads.eagle3("speculators"), draft_heads.dflash("muse")
    save_file(mtp_tensors(base(QWEN)), qwens := tmp_path / "qwen.safetensors")
    save_file({"other": np.zeros(1, np.float32)}, other := tmp_path / "other.safetensors")
    tensors = load_file(flash / "model.safetensors") | {"markov_head.w1": np.zeros(1, np.float32)}
    draft_heads.write_head(tmp_path / "dspark", read_config(flash), tensors)
    tensors = load_file(eagle / "model.safetensors")
    draft_heads.write_head(
        tmp_path / "d2t", read_config(eagle), tensors | {"d2t": tensors["d2t"] + 9}
    )
    for model, draft, words in [
        (tiny(), qwens, "serves Qwen3-Next"),
        (base(GLM), qwens, "is missing"),
        (base(QWEN), other, "has no MTP layer"),
        (tiny(), eagle, "of the main model's 3 layers"),
        (deep_model(), tmp_path / "d2t", "vocabulary of 320 lacks"),
        (deep_model(), copied(eagle, tmp_path / "a", target_hidden_size=64), "is 64, but"),
        (deep_model(), copied(flash, tmp_path / "b", mask_token_id=320), "mask_token_id"),
        (deep_model(), copied(flash, tmp_path / "c", model_type="gemma4_assistant"), "Gemma 4"),
        (deep_model(), tmp_path / "dspark", "markov_head"),
    ]:
        message = complaint(model, "--draft-model", draft)
        assert "cannot use the draft model" in message and words in message
    assert "give it with --draft-model" in complaint(flash)


@pytest.mark.parametrize("kind", slow_but_for(["assistant", "dflash", "eagle3"], ["eagle3"]))
def test_running_out_of_memory_while_loading_is_an_error(kind):
    model, draft = draft_heads.all_kinds()[kind]()
    options = {"device": "cpu", "threads": 1, "max_model_len": 64} | (
        {"draft_model": draft} if draft else {}
    )
    with library() as api:
        for count in range(10_000):
            try:
                loaded = api.load(name=model, fail_after=count, **options)
            except Refused as refusal:
                assert "out of memory" in str(refusal), count
                continue
            api.unload()
            if not loaded.starved:
                break
    assert 40 < count < 9_999
