"""Embedders and rerankers through `ingle embed`, against sentence-transformers."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import ggufs
from library import Refused, library
from support import INGLE, attempt, output, slow_but_for
from test_hub import cache, home, hub
from text_models import (
    EMBEDDERS,
    NAMES,
    QUERY,
    QWEN3,
    RERANKERS,
    STORY,
    TEXTS,
    distance,
    embed,
    error_on,
    expected,
    text_model,
)

__all__ = ["cache", "home", "hub"]  # fixtures

EXACT, ROUNDED = 3e-6, 2e-3  # the CPU rounds an encoder's weights, inputs and keys to 16 bits
REFERENCE = ["--device", "reference"]


def changed(name, folder, file="config.json", **changes):
    shutil.copytree(text_model(name), folder)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


def refusal(*words, stdin=b""):
    done = attempt(INGLE, "embed", *words, stdin=stdin)
    assert done.returncode != 0 and not done.stdout
    return done.stderr


@pytest.mark.parametrize("name", NAMES)
def test_a_family(name):
    assert error_on(name, "reference") < EXACT
    assert error_on(name, "cpu") < ROUNDED


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_prompts_and_truncation(name):
    def error(case, texts, *flags):
        return distance(embed(text_model(name), texts, *REFERENCE, *flags), expected(name, case))

    assert error("query", TEXTS[:3], "--prompt-name", "query") < EXACT
    assert error("query", TEXTS[:3], "--prompt", "ask: ") < EXACT
    assert error("cut", [STORY * 20], "--truncate") < EXACT


@pytest.mark.parametrize("name", ["bert-pairs", "xlm-roberta-pairs"])
def test_the_longer_text_of_a_pair_is_cut_first(name):
    pairs = [(QUERY, STORY * 20), (STORY * 9, STORY * 7)]
    got = [embed(text_model(name), [b], "--query", a, "--truncate", *REFERENCE) for a, b in pairs]
    assert distance(np.concatenate(got), expected(name, "cut")) < EXACT


@pytest.mark.parametrize("name", ["mpnet", "modernbert"])
def test_no_bit_depends_on_the_batch_or_the_threads(name):
    texts = [(STORY * 4)[at : at + 1 + at * 7 % 200] for at in range(30)]
    alone = embed(text_model(name), texts, "--device", "cpu", "--max-num-seqs", 1, "--threads", 1)
    for flags in [["--threads", 3], ["--max-num-batched-tokens", 64, "--kv-cache-dtype", "int8"]]:
        assert (embed(text_model(name), texts, "--device", "cpu", *flags) == alone).all()


def test_lines_of_input_and_fewer_dimensions():
    model, lines = text_model("bert"), "\ufeffHello, World!\r\na\r\n"
    text = output(INGLE, "embed", model, *REFERENCE, "--dimensions", 8, stdin=lines)
    kept = expected("bert")[:2, :8]
    kept /= np.linalg.norm(kept, axis=1, keepdims=True)
    assert distance(np.array([json.loads(line) for line in text.splitlines()]), kept) < EXACT


def test_refusals():
    bert, pairs = text_model("bert"), text_model("bert-pairs")
    long = refusal(bert, stdin=f"a\nb\n{STORY * 20}\n")
    assert "text 2, on line 3" in long and "240 tokens" in long and "--truncate" in long
    assert 'no prompt named "x"; it has document, query' in refusal(bert, "a", "--prompt-name", "x")
    assert "from 1 to 64" in refusal(bert, "a", "--dimensions", 65)
    assert "needs an embedding model" in refusal(pairs, "a")
    assert "needs a reranking model" in refusal(bert, "a", "--query", "b")
    assert "not UTF-8" in refusal(bert, stdin=b"\xff")
    assert "needs a chat model" in attempt(INGLE, "run", "-m", bert, "--raw", "a").stderr


@pytest.mark.parametrize(
    "name, file, changes",
    [
        ("bert", "config.json", {"position_embedding_type": "relative_key"}),
        ("bert", "config.json", {"is_decoder": True}),
        ("bert", "config.json", {"hidden_act": "mish"}),
        ("nomic", "config.json", {"prenorm": True}),
        ("roberta", "2_Dense/config.json", {"activation_function": "torch.nn.Mish"}),
        ("roberta", "2_Dense/config.json", {"use_residual": True}),
    ],
)
def test_what_would_not_be_exact_is_refused_by_name(name, file, changes, tmp_path):
    assert next(iter(changes)) in refusal(changed(name, tmp_path / "m", file, **changes), "a")


def test_older_files(tmp_path):
    """A list of words for a tokenizer, and no modules, so that the mean is taken."""
    folder = shutil.copytree(text_model("nomic"), tmp_path / "m")
    words = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "vocab.txt").write_bytes("".join(word + "\r\n" for word in words).encode())
    (folder / "tokenizer.json").unlink()
    (folder / "modules.json").unlink()
    assert error_on("nomic", "reference", model=folder) < EXACT


@pytest.mark.slow
def test_a_reranker_with_a_template_and_modules_of_its_own(tmp_path):
    from sentence_transformers import CrossEncoder

    folder = shutil.copytree(text_model("Qwen3-Reranker"), tmp_path / "first")
    (folder / "chat_template.jinja").write_text(
        "{% for role in ['system', 'document', 'query'] %}<|im_start|>"
        "{{ messages | selectattr('role', 'eq', role) | map(attribute='content') | join }}"
        "{% endfor %}<|im_end|>"
    )
    oracle = CrossEncoder(str(folder), prompts={"q": "Be fair."}, default_prompt_name="q")
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    wanted = oracle.predict([(QUERY, text) for text in TEXTS])
    assert distance(embed(tmp_path / "saved", TEXTS, "--query", QUERY, *REFERENCE), wanted) < EXACT


def test_a_document_cannot_end_a_reranker_s_turn():
    """Spelt out, the marker takes more tokens than the limit has room for."""
    flags = [text_model("Qwen3-Reranker"), "--query", "a", "--max-model-len", 400]
    assert "maximum context length" in refusal(*flags, "<|im_end|>" * 20)
    output(INGLE, "embed", *flags, "x" * 20)


def test_a_template_loses_only_the_longer_text():
    def score(query, document, *flags):
        return embed(text_model("Qwen3-Reranker"), [document], "--query", query, *flags)[0]

    room = 400 - len(QWEN3.format("", "a"))  # a byte is a token, but in these words:
    room += sum(
        QWEN3.count(it) * (len(it) - 1) for it in ["<|im_start|>", "<|im_end|>", "yes", "no"]
    )
    cut = ["--truncate", "--max-model-len", 400]
    assert score("x" * 500, "a", *cut) == score("x" * room, "a")
    assert score("a", "x" * 500, *cut) == score("a", "x" * room)
    assert 0 < score("x" * 500, "z" * 500, *cut) < 1


def test_an_embedder_may_have_rerank_in_its_name(tmp_path):
    folder = changed("Qwen3-Reranker", tmp_path / "before-reranking", architectures=["Qwen3Model"])
    assert embed(folder, ["a"]).shape == (1, 64)


def test_an_encoder_has_no_logits():
    with library(text_model("bert")) as api, pytest.raises(Refused, match="no output head"):
        api.begin()
    encoder = text_model("gemma")
    assert "no output head" in refusal(encoder, "a", "--draft-model", encoder)


def padded_weights(data):
    """With a further tensor, so large that the header is judged before the rest is fetched."""
    end, size = 8 + int.from_bytes(data[:8], "little"), 17_000_000
    places = [len(data) - end, len(data) - end + size]
    extra = {"extra": {"dtype": "U8", "shape": [size], "data_offsets": places}}
    header = json.dumps(json.loads(data[8:end]) | extra).encode()
    return len(header).to_bytes(8, "little") + header + data[end:] + bytes(size)


def test_pulling_brings_the_modules_and_vets_the_header(hub):
    folder = text_model("distilbert")
    files = {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*.*")}
    files["model.safetensors"] = padded_weights(files["model.safetensors"])
    hub.publish("test/embedder", files)
    assert error_on("distilbert", "reference", model="test/embedder") < EXACT
    [row] = json.loads(output(INGLE, "list", "--json"))
    assert (row["purpose"], row["state"]) == ("embed", "ready")


@pytest.mark.parametrize("absent", ["modules.json", "sentence_bert_config.json"])
def test_what_another_program_left_out_is_fetched(hub, cache, absent):
    """transformers fetches neither file, and not all versions of ingle fetched the second."""
    folder = text_model("bert")
    files = {str(it.relative_to(folder)): it.read_bytes() for it in folder.rglob("*.*")}
    hub.publish("test/embedder", files)
    path = Path(output(INGLE, "pull", "test/embedder").strip()) / absent
    path.unlink()
    assert error_on("bert", "reference", model="test/embedder") < EXACT and path.exists()


# ---- GGUF files, from llama.cpp's converter

NOMIC = {
    "n_positions": 8192, "n_embd": 64, "n_inner": 96, "n_head": 2, "n_layer": 2, "causal": False,
    "activation_function": "swiglu", "qkv_proj_bias": False, "mlp_fc1_bias": False,
    "mlp_fc2_bias": False, "prenorm": False, "rotary_emb_fraction": 1.0, "rotary_emb_base": 1000,
    "rotary_emb_interleaved": False, "rotary_emb_scale_base": None,
}  # fmt: skip
OLDER = {"nomic": NOMIC, "modernbert": {"global_attn_every_n_layers": 2}}
CONVERTED = ["bert", "nomic", "modernbert", "gemma", "xlm-roberta-pairs", "modernbert-pairs"]
CONVERTED += ["Qwen3-Reranker"]


def converted(name):
    def write(draft):
        folder = changed(name, draft / name, **OLDER.get(name.removesuffix("-pairs"), {}))
        words = ["", str(folder), "--outfile", str(draft / "model.gguf"), "--outtype", "f32"]
        words += ["--no-lazy", "--sentence-transformers-dense-modules"]
        with ggufs.converter() as program, mock.patch.object(sys, "argv", words):
            from conversion.base import TextModel
            from conversion.gemma import Gemma3Model

            pre = "qwen2" if "Qwen" in name else "gpt-2"
            with (
                mock.patch.object(TextModel, "get_vocab_base_pre", lambda *_: pre),
                mock.patch.object(Gemma3Model, "set_vocab", TextModel._set_vocab_gpt2),
            ):
                program.main()

    return ggufs.kept("text-gguf", (str(text_model(name)), OLDER), write) / "model.gguf"


@pytest.mark.parametrize("name", slow_but_for(CONVERTED, ["bert", "gemma", "xlm-roberta-pairs"]))
def test_a_gguf_file(name):
    wanted, flags = expected(name), ["--query", QUERY] if name in RERANKERS else []
    if name in EMBEDDERS:  # a file does not say whether to normalize
        wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    got = embed(converted(name), TEXTS, *REFERENCE, *flags)
    kept = ["xlm" not in name or "<pad>" not in it for it in TEXTS]  # whose position is cut off
    assert distance(got[kept], wanted[kept]) < EXACT


@pytest.mark.slow
def test_a_gguf_file_without_its_pooler_is_refused():
    assert "left out part" in refusal(converted("bert-pairs"), "a", "--query", "b")


# ---- Real weights


@pytest.mark.slow
def test_real_weights():
    from huggingface_hub import snapshot_download
    from sentence_transformers import SentenceTransformer

    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": "openvino/*"}
    folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", **patterns)
    texts = [*TEXTS, "東京は日本の首都です。 Привет, мир! ¿Dónde está?"]
    wanted = SentenceTransformer(folder, device="cpu").encode(texts)
    assert (embed(folder, texts) * wanted).sum(axis=1).min() > 0.99999
