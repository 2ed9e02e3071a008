"""What a GGUF file's vocabulary and settings do in a model that runs."""

import json

import gguf
import numpy as np
import pytest

from library import Refused, library
from vocabularies import byte_metadata, write_metadata

WIDTH, IDS = 64, 264
TEXT = byte_metadata(["<|im_start|>", "<|im_end|>"], [f"[PAD{one}]" for one in range(258, IDS)])
TEXT["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
SIZES = {"block_count": 1, "context_length": 256, "attention.head_count": 2, "vocab_size": IDS}
SIZES |= {"embedding_length": WIDTH, "feed_forward_length": WIDTH}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-5}
MATRICES = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]


def model(path, text, **settings):
    """One layer of random weights."""
    writer, dice = gguf.GGUFWriter(path, "llama"), np.random.default_rng(1)
    values = {f"llama.{key}": value for key, value in (SIZES | settings).items()}
    values |= {key if "." in key else f"tokenizer.ggml.{key}": it for key, it in text.items()}
    for key, value in values.items():
        if key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {f"blk.0.{name}": (WIDTH, WIDTH) for name in MATRICES} | {"token_embd": (IDS, WIDTH)}
    shapes |= dict.fromkeys(["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"], WIDTH)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", dice.normal(0, 0.2, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_text(path, change=None, **settings):
    """The vocabulary has one merge, "ab", in place of its last byte."""
    tokens = [*TEXT["tokens"][:255], "ab", *TEXT["tokens"][256:]]
    return model(path, TEXT | {"tokens": tokens, "merges": ["a b"]} | (change or {}), **settings)


def test_without_a_vocabulary_only_text_is_refused(tmp_path):
    path = model(tmp_path / "bare.gguf", {"model": "no_vocab"})
    with library(path) as api:
        assert len(api.complete([1, 2], max_tokens=3).tokens) == 3
        with pytest.raises(Refused, match=r"bare.gguf has no vocabulary.*--tokenizer"):
            api.generate(text="a")
    with library(path, tokenizer=write_metadata(tmp_path / "text.gguf", TEXT)) as api:
        assert api.chat("a", max_tokens=3, ignore_eos=True).finish == "length"


def test_a_schema_is_kept_and_the_answer_ends(tmp_path):
    schema = {"type": "array", "items": {"enum": ["ab", "é"]}, "minItems": 2, "maxItems": 2}
    with library(with_text(tmp_path / "model.gguf")) as api:
        reply = api.chat("List", json_schema=json.dumps(schema), seed=1)
    assert reply.finish == "end"
    assert [item in ("ab", "é") for item in json.loads(reply.text)] == [True, True]


def test_a_draft_models_vocabulary_is_checked(tmp_path):
    path = with_text(tmp_path / "model.gguf")
    with library(path, draft_model=with_text(tmp_path / "same.gguf")) as api:
        assert api.complete([1, 2], max_tokens=1).tokens
    other = with_text(
        tmp_path / "other.gguf",
        {"tokens": [*TEXT["tokens"][:255], "ba", *TEXT["tokens"][256:]], "merges": ["b a"]},
    )
    with library() as api, pytest.raises(Refused, match="differ at token 255"):
        api.load(name=path, draft_model=other)


def test_suppressed_tokens_are_never_drawn(tmp_path):
    path = with_text(tmp_path / "model.gguf", {"suppress_tokens": [*range(7), *range(8, IDS)]})
    with library(path) as api:
        assert api.complete([1], max_tokens=4).tokens == [7] * 4


def test_pooling_types(tmp_path):
    def embed(kind, *prompts):
        with library(with_text(tmp_path / f"{kind}.gguf", pooling_type=int(kind))) as api:
            assert api.complete([1], max_tokens=1).tokens
            return [np.array(api.complete(ids, embed=True).last.embedding) for ids in prompts]

    first, second = embed(gguf.PoolingType.LAST, [1], [1, 2])
    assert not np.allclose(first, second, atol=0.01)
    assert embed(gguf.PoolingType.CLS, [1, 2])[0] == pytest.approx(first, abs=1e-5)
    (mean,) = embed(gguf.PoolingType.MEAN, [1, 2])
    shares, *_ = np.linalg.lstsq(np.stack([first, second], 1), mean)
    assert mean == pytest.approx(shares @ [first, second], abs=1e-5) and min(shares) > 0.3
    with pytest.raises(Refused, match="pooling type 4 is not supported"):
        embed(gguf.PoolingType.RANK, [1])
