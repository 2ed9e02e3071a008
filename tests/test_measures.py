"""ingle eval and ingle inspect --fp16, against transformers."""

import json

import numpy as np
import pytest

from checkpoints import edited, mlx_copy, mlx_logits, tiny, transformers_logits
from families import MODELS
from forward import log_softmax
from layouts import read_floats, save
from library import Refused, library
from support import INGLE, ROOT, attempt, output, real_model

TEXT = (ROOT / "LICENSE").read_text()[400:1100]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    return tmp_path / "text.txt"


def encode(folder):
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids


def evaluate(model, text, *flags):
    return json.loads(output(INGLE, "eval", "--model", model, "--text", text, "--json", *flags))


def predictions(oracle, folder, chunks):
    """The log-probabilities at each place that has a next token, and the perplexity."""
    rows = np.concatenate([log_softmax(oracle(folder, ids))[:-1] for ids in chunks])
    targets = [token for ids in chunks for token in ids[1:]]
    return rows, np.exp(-rows[np.arange(len(rows)), targets].mean())


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_perplexity_is_that_of_transformers(text, name):
    model = tiny(**MODELS[name])
    ids = encode(model)
    rows, perplexity = predictions(transformers_logits, model, [ids[:400], ids[400:]])
    report = evaluate(model, text, "--context", 400)
    assert report["tokens"] == len(rows) and "kl" not in report
    assert report["perplexity"] == pytest.approx(perplexity, rel=1e-3)


@pytest.mark.slow
def test_perplexity_of_a_real_model(text):
    _, perplexity = predictions(transformers_logits, real_model(), [encode(real_model())])
    assert evaluate(real_model(), text)["perplexity"] == pytest.approx(perplexity, rel=1e-3)


def test_each_chunk_starts_with_bos(tmp_path, text):
    from tokenizers import Tokenizer, processors

    model = edited(tiny(), tmp_path / "model")
    ids, tokenizer = encode(model), Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 257)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    _, perplexity = predictions(transformers_logits, model, [[257, *ids[:399]], [257, *ids[399:]]])
    report = evaluate(model, text, "--context", 400)
    assert report["tokens"] == len(ids)
    assert report["perplexity"] == pytest.approx(perplexity, rel=1e-3)


def test_divergence_from_a_reference(text):
    model, ids = mlx_copy(tiny()), encode(tiny())[:201]
    own, perplexity = predictions(mlx_logits, model, [ids])
    truth, true_perplexity = predictions(transformers_logits, tiny(), [ids])
    divergences = (np.exp(truth) * (truth - own)).sum(axis=1)
    flags = ["--reference", tiny(), "--max-tokens", 200, "--device", "reference"]
    expected = {
        "perplexity": perplexity,
        "reference_perplexity": true_perplexity,
        "kl": divergences.mean(),
        "kl_p99": np.percentile(divergences, 99, method="inverted_cdf"),
        "top1": (own.argmax(axis=1) == truth.argmax(axis=1)).mean(),
    }
    report = evaluate(model, text, *flags)
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    table = output(INGLE, "eval", model, "--text", text, *flags)
    assert f"{report['kl']:.5f} on average" in table


def test_the_reference_cuts_the_text_for_both(tmp_path, text):
    model = edited(tiny(), tmp_path / "model")
    settings = json.loads((model / "tokenizer.json").read_text())
    settings["pre_tokenizer"]["add_prefix_space"] = True
    (model / "tokenizer.json").write_text(json.dumps(settings))
    text.write_text("Tide")
    assert evaluate(model, text)["tokens"] == 4
    report = evaluate(model, text, "--reference", tiny())
    assert (report["tokens"], report["kl"]) == (3, 0)
    ids = settings["model"]["vocab"]
    ids["T"], ids["U"] = ids["U"], ids["T"]
    (model / "tokenizer.json").write_text(json.dumps(settings))
    done = attempt(INGLE, "eval", model, "--text", text, "--reference", tiny())
    assert done.returncode == 1 and "another vocabulary" in done.stderr


def test_refusals(text):
    for flags, complaint in [
        ([], "--text FILE"),
        (["--text", text, "--context", 5000], "from 2 to 2048"),
        (["--text", text, "--max-model-len", 5000], "from 2 to 2048"),
        (["--text", text, "--reference", tiny(**MODELS["llama-odd"])], "another vocabulary"),
        (["--text", text, "--reference", text.parent], "the reference"),
    ]:
        done = attempt(INGLE, "eval", tiny(), *flags)
        assert done.returncode and complaint in done.stderr and not done.stdout


def test_models_that_do_not_fit_leave_their_experts_on_disk_or_are_refused():
    wide = {"moe_intermediate_size": 1024, "num_hidden_layers": 1}
    model = {"name": tiny(**MODELS["qwen3_moe"] | wide), "device": "cpu", "threads": 1}
    both = model | {"reference": model["name"], "text": "A short text."}
    with library() as api:
        info = api.inspect(**model)
        share = info.weight_bytes / info.memory_bytes
        assert api.evaluate(**both, memory_utilization=share) == api.evaluate(**both)
        with pytest.raises(Refused, match="this needs .* MB of memory, but may use"):
            api.evaluate(**both, memory_utilization=share / 8)


def ranges(model, *flags):
    return json.loads(output(INGLE, "inspect", model, "--fp16", "--json", *flags))


def test_a_stream_that_overflows_f16_is_found(tmp_path, text):
    import torch
    from transformers import AutoModelForCausalLM

    assert (ranges(tiny())["safe"], ranges(tiny())["scale"]) == (True, 1)
    floats = read_floats(tiny())
    floats["model.layers.1.mlp.down_proj.weight"] *= 5e4
    save(tiny(), tmp_path / "loud", floats)
    text.write_text(TEXT[:300])
    report = ranges(tmp_path / "loud", "--text", text)
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(tmp_path / "loud")
        states = model(torch.tensor([encode(tiny())[:300]]), output_hidden_states=True)
    peak = states.hidden_states[2].abs().max().item()
    assert report["layers"][1]["peak_activation"] == pytest.approx(peak, rel=1e-2)
    assert [layer["safe"] for layer in report["layers"]] == [True, False, False]
    assert not report["safe"] and 65504 / 4 < peak * report["scale"] <= 65504 / 2
    sizes = np.abs(
        np.concatenate([v.ravel() for k, v in floats.items() if "0." in k and v.ndim > 1])
    )
    found = [report["layers"][0][key] for key in ("least_weight", "largest_weight")]
    assert found == pytest.approx([sizes.min(), sizes.max()], rel=1e-4)
    assert "Not safe in f16" in output(INGLE, "inspect", tmp_path / "loud", "--fp16")
