"""Tiny Llama checkpoints that give set replies, so that tests can script a model's output.

    puppet({asked(): "Hello.", asked("Ping"): "<think>\\nEasy.\\n</think>\\n\\nPong."})

Each key is a cue, a text that the prompt may end with, and the longest cue that matches wins. A
prompt that ends with no cue gets an empty reply. A token is one byte or one of MARKERS, and the
reply is the same at any ordinary temperature.

The weights are computed, not trained. Attention head h copies the token that lies h places back,
and each unit of the MLP recognizes one run of up to MEMORY tokens and names the token that follows.
So a reply that ends by repeating itself for more than MEMORY tokens, like "la " * 20, never stops.
"""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from support import cached

CONTROLS = ["<|im_end|>", "<|im_start|>"]
MARKERS = [*CONTROLS, "<think>", "</think>", "<tool_call>", "</tool_call>"]
END = 256
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)

MEMORY = 32  # tokens, and attention heads
VOCABULARY, WIDTH, HEAD, KV_HEADS, THETA = 320, 320, 32, 8, 100.0
# The residual stream holds a constant, then tokens as BITS values of +1 or -1: the present one, the
# next one, and what each head has copied. The constant is so large that RMS norm scales evenly.
BITS, CONSTANT = 9, 4096.0
PRESENT, NEXT, COPIES = slice(1, 1 + BITS), slice(1 + BITS, 1 + 2 * BITS), 1 + 2 * BITS
CODES = (np.arange(VOCABULARY)[:, None] >> np.arange(BITS) & 1) * 2.0 - 1
SHARPNESS = 32.0


def asked(question="", thinking=True):
    """The cue for a last message that ends with `question`, under CHATML or a Qwen template."""
    cue = f"{question}<|im_end|>\n<|im_start|>assistant\n"
    return cue if thinking else f"{cue}<think>\n\n</think>\n\n"


def encode(text, markers=MARKERS):
    """A puppet's token ids for a text. Lone surrogates stand for invalid bytes."""
    ids = []
    for part in re.split(f"({'|'.join(map(re.escape, markers))})", text):
        if part in markers:
            ids.append(END + markers.index(part))
        else:
            ids.extend(part.encode(errors="surrogateescape"))
    return ids


def make_rules(replies, markers=MARKERS):
    """{run of tokens: (next token, strength)}"""
    rules, endings = {}, {}
    for cue, reply in replies.items():
        strength = 4.0 ** sum(cue.endswith(other) for other in replies)
        seen = encode(cue, markers)
        for token in encode(reply, markers):
            if rules.setdefault(tuple(seen[-MEMORY:]), (token, strength))[0] != token:
                raise ValueError(f"the same {MEMORY} tokens go on in two ways, in {reply!r}")
            seen.append(token)
        endings[tuple(seen[-MEMORY:])] = (END, strength)
    return endings | rules


def attention_weights():
    query, out = np.zeros((MEMORY, HEAD, WIDTH)), np.zeros((WIDTH, MEMORY, HEAD))
    key, value = np.zeros((2, KV_HEADS, HEAD, WIDTH))
    key[:, : HEAD // 2, 0] = 1 / CONSTANT
    value[:, :BITS, PRESENT] = np.eye(BITS)
    frequencies = THETA ** (-np.arange(0, HEAD, 2) / HEAD)
    for back in range(MEMORY):
        # After RoPE, this query lines up with the key that lies `back` places earlier.
        direction = np.concatenate([np.cos(back * frequencies), -np.sin(back * frequencies)])
        query[back, :, 0] = direction * SHARPNESS * HEAD**0.5 / CONSTANT
        out[COPIES + back * BITS :][:BITS, back, :BITS] = np.eye(BITS)
    inputs = {"q_proj": query, "k_proj": key, "v_proj": value}
    weights = {name: matrix.reshape(-1, WIDTH) for name, matrix in inputs.items()}
    return weights | {"o_proj": out.reshape(WIDTH, -1)}


def mlp_weights(rules):
    gate, up, down = np.zeros((3, -(-len(rules) // 64) * 64, WIDTH))
    for unit, (run, (token, strength)) in enumerate(rules.items()):
        # The gate is SHARPNESS if every bit of the run matches, and -SHARPNESS or less if not.
        pattern = CODES[list(reversed(run))].ravel()
        gate[unit, COPIES : COPIES + pattern.size] = pattern * SHARPNESS
        gate[unit, 0] = (1 - pattern.size) * SHARPNESS / CONSTANT
        up[unit, 0] = 1 / SHARPNESS / CONSTANT
        down[unit, NEXT] = CODES[token] * strength
    return {"gate_proj": gate, "up_proj": up, "down_proj": down.T}


def make_weights(rules):
    embedding, head = np.zeros((2, VOCABULARY, WIDTH))
    embedding[:, 0], embedding[:, PRESENT], embedding[:, NEXT] = CONSTANT, CODES, CODES[END]
    head[:, NEXT] = CODES * SHARPNESS
    gain = np.full(WIDTH, CONSTANT / WIDTH**0.5)
    layer = {"input_layernorm": gain, "post_attention_layernorm": gain}
    layer |= {f"self_attn.{name}": matrix for name, matrix in attention_weights().items()}
    layer |= {f"mlp.{name}": matrix for name, matrix in mlp_weights(rules).items()}
    weights = {"model.embed_tokens": embedding, "model.norm": gain, "lm_head": head}
    weights |= {f"model.layers.0.{name}": matrix for name, matrix in layer.items()}
    return {f"{name}.weight": np.ascontiguousarray(w, np.float32) for name, w in weights.items()}


def make_tokenizer(markers=MARKERS):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocabulary = {chr(byte): byte for byte in visible}
    vocabulary |= {chr(256 + rank): byte for rank, byte in enumerate(hidden)}
    byte_level = {"type": "ByteLevel"}
    byte_level |= dict.fromkeys(["add_prefix_space", "trim_offsets", "use_regex"], False)
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": END + rank, "content": text, "special": "|" in text, **plain}
            for rank, text in enumerate(markers)
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }


def puppet(replies, template=CHATML, context=4096, markers=MARKERS, sliding=False):
    """The folder of a model that follows each cue with its reply; a base model if no template.

    The first of `markers` ends a turn, and those with a bar are control tokens. A model that is
    `sliding` looks no further back than it needs to, so that long prompts are cheap.
    """

    def write(folder):
        weights = make_weights(make_rules(replies, markers))
        config = {
            "model_type": "llama",
            "vocab_size": VOCABULARY,
            "hidden_size": WIDTH,
            "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
            "num_hidden_layers": 1,
            "num_attention_heads": MEMORY,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD,
            "rope_theta": THETA,
            "rms_norm_eps": 1e-6,
            "max_position_embeddings": context,
            "tie_word_embeddings": False,
            "bos_token_id": None,
            "eos_token_id": END,
        }
        if sliding:
            config |= {"model_type": "mistral", "sliding_window": MEMORY}
        folder.mkdir()
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text(json.dumps(make_tokenizer(markers)))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": markers[0]}))
        if template:
            (folder / "chat_template.jinja").write_text(template)

    settings = (replies, template, context, markers, sliding)
    recipe = Path(__file__).read_bytes() + ascii(settings).encode()
    return cached(f"puppet-{hashlib.sha256(recipe).hexdigest()[:12]}", write)
