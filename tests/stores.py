"""GGUFs that speak, and models laid out as Ollama and LM Studio lay them out."""

import hashlib
import json
from pathlib import Path

from safetensors.numpy import load_file

import puppets
from support import cached

TENSORS = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "blk.0.attn_norm", "post_attention_layernorm": "blk.0.ffn_norm",
    "q_proj": "blk.0.attn_q", "k_proj": "blk.0.attn_k", "v_proj": "blk.0.attn_v",
    "o_proj": "blk.0.attn_output", "gate_proj": "blk.0.ffn_gate", "up_proj": "blk.0.ffn_up",
    "down_proj": "blk.0.ffn_down",
}  # fmt: skip


def write_puppet(source, path, family, tensors_a_part):
    import gguf

    file = gguf.GGUFWriter(path, family, split_max_tensors=tensors_a_part)
    config = json.loads((source / "config.json").read_text())
    file.add_block_count(1)
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(puppets.WIDTH)
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(puppets.MEMORY)
    file.add_head_count_kv(puppets.KV_HEADS)
    file.add_key_length(puppets.HEAD)
    file.add_value_length(puppets.HEAD)
    file.add_rope_freq_base(puppets.THETA)
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    plain = puppets.make_tokenizer()["model"]["vocab"]
    tokens = sorted(plain, key=plain.get) + puppets.MARKERS
    kinds = [1] * len(plain) + [3 if "|" in marker else 4 for marker in puppets.MARKERS]
    unused = [f"[PAD{n}]" for n in range(len(tokens), puppets.VOCABULARY)]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("gpt-2")
    file.add_token_list([*tokens, "~~", *unused[1:]])
    file.add_token_types([*kinds, 1] + [5] * len(unused[1:]))
    file.add_token_merges(["~ ~"])  # there must be one
    file.add_eos_token_id(puppets.END)
    file.add_chat_template(puppets.CHATML)
    for name, matrix in load_file(source / "model.safetensors").items():
        role = name.split(".")[-2]
        if role in ("q_proj", "k_proj"):
            halves = matrix.reshape(-1, 2, puppets.HEAD // 2, puppets.WIDTH)
            matrix = halves.swapaxes(1, 2).reshape(matrix.shape)
        file.add_tensor(f"{TENSORS[role]}.weight", matrix)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def speaking(replies, name="x.gguf", is_split=False, family="llama"):
    """A puppet as a GGUF: {file's name: bytes}, with the first part first."""
    source = puppets.puppet(replies)

    def fill(folder):
        folder.mkdir()
        write_puppet(source, folder / "@.gguf", family, 6 * is_split)

    recipe = Path(__file__).read_bytes() + ascii((source.name, is_split, family)).encode()
    parts = sorted(cached(f"speaking-{hashlib.sha256(recipe).hexdigest()[:12]}", fill).iterdir())
    return {part.name.replace("@", name.removesuffix(".gguf")): part.read_bytes() for part in parts}


def introducing(word, *settings, **more):
    return speaking({puppets.asked(): f"I am {word}."}, *settings, **more)


def download(folder, files):
    return [write(folder / name, data) for name, data in files.items()]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def ollama_blob(store, data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return write(store / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}", data)


def ollama_model(store, name, config=None, **layers):
    """`name` is NAME/TAG, with as much of HOST/OWNER before it as is not the default."""

    def describe(kind, data):
        blob = ollama_blob(store, data)
        digest = blob.name.replace("-", ":")
        return {"mediaType": kind, "digest": digest, "size": blob.stat().st_size}

    manifest = {
        "schemaVersion": 2,
        "config": describe("application/vnd.docker.container.image.v1+json", config or {}),
        "layers": [describe(f"application/vnd.ollama.image.{k}", v) for k, v in layers.items()],
    }
    defaults = ["registry.ollama.ai", "library"][: 3 - name.count("/")]
    return write(store.joinpath("manifests", *defaults, name), manifest)


def fingerprint(*folders):
    paths = [path for folder in folders for path in [folder, *folder.rglob("*")]]
    return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in paths}
