"""ingle inspect on the settings and the tensors of published checkpoints."""

import json
import math
import re

import pytest

from checkpoints import write_safetensors
from layouts import text_config
from published import BILLIONS, CONFIGS, TENSORS
from support import INGLE, output

ONE = b"\x80\x3f"  # in bf16


def inspect(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return json.loads(output(INGLE, "inspect", folder, "--device", "cpu", "--json"))


def count_with_transformers(config):
    import torch
    from transformers import AutoConfig, AutoModel

    config = json.loads(json.dumps(config))
    config.pop("quantization_config", None)
    if "attn_temperature_tuning" in text_config(config):  # today's transformers wants a boolean
        text_config(config)["attn_temperature_tuning"] = True
    whole = AutoConfig.for_model(**config)
    text = whole.get_text_config()
    if text.model_type == "qwen3_omni_moe_text":  # which AutoModel does not know
        from transformers import Qwen3OmniMoeThinkerTextModel

        make = Qwen3OmniMoeThinkerTextModel
    else:
        make = AutoModel.from_config
    with torch.device("meta"):
        model = make(text)
    tensors = [values for name, values in model.state_dict().items() if "lm_head" not in name]
    head = 0 if getattr(whole, "tie_word_embeddings", False) else text.vocab_size * text.hidden_size
    return sum(values.numel() for values in tensors) + head


@pytest.mark.parametrize("name", CONFIGS)
def test_config(name, tmp_path):
    parameters = inspect(tmp_path, CONFIGS[name])["parameters"]
    assert parameters == count_with_transformers(CONFIGS[name])
    stated = BILLIONS.get(name) or float(re.search(r"-(\d+)[bB]", name)[1])
    assert parameters == pytest.approx(stated * 1e9, rel=0.1)


def write_hollow(path, shapes):
    """A sparse file, in which only the single numbers are not zeros."""
    header, size = {}, 0
    for name, shape in sorted(shapes.items(), key=lambda item: item[1] != [1]):
        kind, each = ("U8", 1) if name.endswith(("_blocks", "_scales")) else ("BF16", 2)
        span = [size, size := size + each * math.prod(shape)]
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": span}
    ones = ONE * list(shapes.values()).count([1])
    write_safetensors(path, header, ones)
    with path.open("ab") as file:
        file.truncate(file.tell() - len(ones) + size)


@pytest.mark.parametrize("name", TENSORS)
def test_every_tensor_is_found_and_none_is_left_over(name, tmp_path):
    shapes, path = TENSORS[name](), tmp_path / "model.safetensors"
    write_hollow(path, shapes)
    try:
        parameters = inspect(tmp_path, CONFIGS[name])["parameters"]
    finally:
        path.unlink()
    an_item = {"blocks": 2, "scales": 0}
    counts = [math.prod(shape) * an_item.get(key[-6:], 1) for key, shape in shapes.items()]
    assert parameters == sum(counts)


def test_experts_beyond_any_memory_are_said_to_stay_on_disk(tmp_path):
    sizes = {"num_experts": 1024, "moe_intermediate_size": 32768, "num_hidden_layers": 12}
    found = inspect(tmp_path, CONFIGS["Qwen3-30B-A3B"] | sizes | {"vocab_size": 1000})
    assert found["mapped_expert_bytes"] == 12 * 1024 * 3 * 32768 * 2048 * 2
    assert found["context"] > 0 and found["needed_bytes"] < found["memory_bytes"]
    assert "they stay on disk" in output(INGLE, "inspect", tmp_path, "--device", "cpu")
