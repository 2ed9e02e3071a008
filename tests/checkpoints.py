"""Tiny random checkpoints, written by transformers and mlx-lm, and those libraries' logits.

The makers return folders in the test cache, which must not be changed; `edited` makes a copy that
may be. The oracles are imported only when they are needed.
"""

import hashlib
import json
import struct
from pathlib import Path

from support import cached

CONTROL_TOKENS = ["<|im_end|>", "<|im_start|>"]
END = 256  # one token for each byte comes first
SIZES = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Just enough of an encoder, in the words of each family that has one.
ENCODER = {
    "depth": 1, "num_hidden_layers": 1, "encoder_layers": 1, "deepstack_visual_indexes": [],
    "num_heads": 2, "num_attention_heads": 2, "encoder_attention_heads": 2, "head_dim": 8,
    "num_key_value_heads": 2, "image_size": 28, "hidden_size": 16, "embed_dim": 16, "d_model": 16,
    "intermediate_size": 16, "out_hidden_size": 16, "vision_output_dim": 16, "output_dim": 16,
    "projector_input_dim": 16, "projector_output_dim": 16, "encoder_ffn_dim": 16,
    "downsample_hidden_size": 16, "num_position_embeddings": 16, "position_embedding_size": 16,
}  # fmt: skip


def made(label, recipe, write):
    """A cached folder, which is made anew when the recipe or this file changes."""
    digest = hashlib.sha256(repr(recipe).encode() + Path(__file__).read_bytes()).hexdigest()
    return cached(f"{label}-{digest[:12]}", write)


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE(dict(zip(letters, range(END), strict=True)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_config(family, settings):
    """`settings` are the language model's, wherever the family keeps them."""
    from transformers import CONFIG_MAPPING, AutoConfig

    parts = CONFIG_MAPPING[family].sub_configs
    if "text_config" not in parts and "thinker_config" not in parts:
        return AutoConfig.for_model(family, **settings)
    tied = settings.get("tie_word_embeddings", family.startswith("gemma"))
    outer = {"text_config": settings, "vision_config": dict(ENCODER), "tie_word_embeddings": tied}
    if "thinker_config" in parts:
        outer |= {"audio_config": dict(ENCODER), "vision_start_token_id": 151652}
        outer = {"thinker_config": outer, "enable_audio_output": False}
    return AutoConfig.for_model(family, **outer)


def model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM

    return AutoModelForCausalLM if config.get_text_config() is config else AutoModelForMultimodalLM


def mean_and_spread(family, name):
    adds_one = family.startswith(("gemma3", "qwen3_next", "qwen3_5")) and "linear_attn" not in name
    if name.endswith("router.scale"):
        return 8, 2
    if family.startswith("gemma4") and name.endswith("q_norm.weight"):  # no scale follows it
        return 0.15, 0.04
    if "norm" in name or name.endswith(("_scale", "_scalar")):
        return 0 if adds_one else 1, 0.25
    if name.endswith(("A_log", "sinks")):
        return -1 if name.endswith("A_log") else 2, 1
    return 0, 0.4 if "conv1d" in name else 0.25 if "bias" in name else 0.1


def tiny(family="qwen3", dtype="float32", shard_size="1GB", seed=0, **settings):
    """A checkpoint with a byte tokenizer. `settings` go to the family's config."""

    def write(folder):
        import torch

        ends = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": END}
        config = make_config(family, json.loads(json.dumps(SIZES | ends | settings)))
        model = model_class(config).from_config(config, dtype=torch.float32)
        random = torch.Generator().manual_seed(seed)
        # The usual start of training would hide mistakes: biases of 0, gains of 1, flat attention.
        saved = model.state_dict()
        for name, values in [*model.named_parameters(), *model.named_buffers()]:
            if name in saved and values.is_floating_point():
                values.data.normal_(*mean_and_spread(family, name), generator=random)
        model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
        save_tokenizer(folder)

    return made(f"tiny-{family}", (dtype, shard_size, seed, settings), write)


def mlx_copy(source, bits=4, group=64, overrides=None, mode="affine"):
    """`overrides` maps a module's path to False or to its own {"bits", "group_size"}."""

    def write(folder):
        from mlx_lm.utils import load_model, quantize_model, save_config, save_model

        def choose(path, _module):
            return (overrides or {}).get(path, True)

        model, config = load_model(source, model_config=older_spelling(read_config(source)))
        model, config = quantize_model(model, config, group, bits, mode, quant_predicate=choose)
        save_model(folder, model)
        save_config(config, folder / "config.json")
        for file in source.iterdir():
            if file.name.startswith(("tokenizer", "generation_config", "chat_template")):
                (folder / file.name).write_bytes(file.read_bytes())

    return made(f"mlx-{mode}-{bits}-{group}", (source.name, overrides), write)


def sentence_model(folder, mode, normalize):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    body = Transformer(str(tiny()))
    body.tokenizer.pad_token = body.tokenizer.eos_token
    body.tokenizer.chat_template = None
    body.save(str(folder))
    modules = [Transformer(str(folder)), Pooling(128, pooling_mode=mode)]
    model = SentenceTransformer(modules=modules + [Normalize()] * normalize, device="cpu")
    model.save(str(folder), create_model_card=False)
    return model


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def older_spelling(config):
    """The config as transformers 4 wrote it, which is how most published checkpoints have it."""
    older = dict(config)
    if rope := dict(older.pop("rope_parameters", {})):
        older["rope_theta"] = rope.pop("rope_theta")
        older["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    if "dtype" in older:
        older["torch_dtype"] = older.pop("dtype")
    return older


def edited(source, folder, config=None, without=(), **changes):
    """Copies a checkpoint into `folder`, with another config or with keys changed or left out."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in source.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = (config or read_config(source)) | changes
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def first_layers(source, folder, count):
    """Copies a checkpoint of one file into `folder`, without its later layers."""
    edited(source, folder, num_hidden_layers=count)
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)
    header, data = read_safetensors(source / "model.safetensors")
    kept, parts, size = {}, [], 0
    for name, entry in header.items():
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < count:
            parts.append(data[slice(*entry["data_offsets"])])
            kept[name] = entry | {"data_offsets": [size, size := size + len(parts[-1])]}
    write_safetensors(folder / "model.safetensors", kept, b"".join(parts))


def read_safetensors(path):
    """The header and the data."""
    content = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", content)[0]
    header = json.loads(content[8:start])
    header.pop("__metadata__", None)
    return header, content[start:]


def write_safetensors(path, header, data, misalign=0):
    text = json.dumps(header).encode()
    text += b" " * ((misalign - len(text)) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def transformers_logits(folder, ids):
    """[token, vocabulary], computed in float32."""
    import torch
    from transformers import AutoConfig

    model, loading = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not loading["missing_keys"]
    with torch.no_grad():
        return getattr(model, "thinker", model)(torch.tensor([ids])).logits[0].numpy()


def transformers_greedy(folder, ids, count, **settings):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([ids])
    settings |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    tokens = model.generate(ids, max_new_tokens=count, **settings)
    return tokens[0, ids.shape[1] :].tolist()


def mlx_logits(folder, ids):
    """[token, vocabulary], computed in float32."""
    import mlx.core as mx
    import numpy as np
    from mlx_lm.utils import load_model

    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return np.array(model(mx.array([ids]))[0])
