"""Tiny random checkpoints that hear, sounds for them, and what transformers makes of those."""

import base64
import functools
import io
import wave
from pathlib import Path

import numpy as np

import checkpoints
import vision_checkpoints
import vision_oracle
from support import converse
from vision_checkpoints import FAMILIES, make_config, make_processor, picture

RATE = 16000
IMAGE = (75, 60)
SPOKEN = 21000  # the samples of both recordings, or transformers would pad one, and change it
# Too short for a chunk; exactly two; at the edges of frames and of rows; and past a window.
LENGTHS = [400, 4999, 32000, 16161, 20480, 57700]

CONFORMER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFORMER |= {"subsampling_conv_channels": [128, 4], "output_proj_dims": 96}
UNUSUAL = {"attention_chunk_size": 4, "attention_context_left": 9, "conv_kernel_size": 3}
UNUSUAL |= {"use_clipped_linears": False, "gradient_clipping": 2.0, "attention_logit_cap": 3.0}
AUT = {"d_model": 64, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 96}
AUT |= {"downsample_hidden_size": 6, "output_dim": 128, "num_mel_bins": 80}
QWEN_NAMES = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>"}
QWEN_NAMES |= {"audio_eos_token": "<|audio_end|>"}
QWEN_IDS = {"audio_token_id": "<|audio_pad|>", "audio_start_token_id": "<|audio_start|>"}


def with_audio(name, tower, outer=None, **changes):
    family = FAMILIES[name]
    return family._replace(outer=family.outer | {"audio_config": tower} | (outer or {}), **changes)


def omni(**tower):
    return with_audio(
        "qwen3_omni_moe",
        AUT | tower,
        QWEN_IDS,
        tokens=" ".join([vision_checkpoints.QWEN3.tokens, *QWEN_NAMES.values()]),
        names=FAMILIES["qwen3_omni_moe"].names | QWEN_NAMES,
    )


HEARERS = {
    "qwen3_omni_moe": omni(n_window_infer=200),
    "gemma4": with_audio("gemma4", CONFORMER),
    "gemma4-large": with_audio("gemma4-large", CONFORMER | UNUSUAL),
    "gemma4_unified": with_audio("gemma4_unified", {"audio_embed_dim": 640}),
}


def sound(count, seed=0):
    """So many 16-bit samples: tones that glide and swell, and noise."""
    dice, time = np.random.default_rng([count, seed]), np.arange(count) / RATE
    pitches, glides, swells = dice.uniform([100, -300, 1], [4000, 300, 9], (6, 3)).T[:, :, None]
    tones = np.sin(2 * np.pi * (pitches + glides * time) * time) * np.sin(swells * time + 1) ** 2
    return (tones.sum(axis=0) * 3000 + dice.normal(0, 200, count)).astype(np.int16)


def wav(samples, rate=RATE):
    with wave.open(file := io.BytesIO(), "wb") as out:
        out.setparams((1, 2, rate, len(samples), "NONE", ""))
        out.writeframes(samples.tobytes())
    return file.getvalue()


def encoded(samples):
    return base64.b64encode(wav(samples)).decode()


def audio_part(samples):
    return {"type": "input_audio", "input_audio": {"data": encoded(samples), "format": "wav"}}


def conversation(audio, image):
    """`audio(index)` makes a recording's part."""

    def text(words):
        return {"type": "text", "text": words}

    return [
        {"role": "user", "content": [text("Hark:"), audio(0), image, text(" what is it?")]},
        {"role": "assistant", "content": "Tones."},
        {"role": "user", "content": [text("And this?"), audio(1)]},
    ]


def messages():
    image = vision_oracle.image_part(picture(*IMAGE))
    return conversation(lambda index: audio_part(sound(SPOKEN, index)), image)


def processor_of(name, folder):
    processor = make_processor(HEARERS[name], folder)
    marker = "".join(map(QWEN_NAMES.get, ["audio_bos_token", "audio_token", "audio_eos_token"]))
    marker = marker if name.startswith("qwen") else "<|audio|>"
    processor.chat_template = processor.tokenizer.chat_template = processor.chat_template.replace(
        "{{ part.text }}", "{{ part.text }}{% elif part.type == 'audio' %}" + marker
    )
    return processor


def mean_and_spread(kind, name):
    if "audio" not in name:
        return vision_checkpoints.mean_and_spread(kind, name)
    if name.endswith(("_min", "_max")):
        return 2 if name.endswith("_max") else -2, 0.25
    if name.endswith("weight") and ("norm" in name or "ln_post" in name):
        return 1, 0.25
    is_wide = any(word in name for word in ("bias", "scale", "conv2d", "depthwise"))
    return 0, 0.25 if is_wide else 0.1


def made(label, recipe, write):
    return vision_checkpoints.made(label, (Path(__file__).read_bytes(), recipe), write)


@functools.cache
def hearing(name):
    kind = name.partition("-")[0]

    def write(folder):
        import torch

        folder.mkdir()
        checkpoints.save_tokenizer(folder)
        processor = processor_of(name, folder)
        config = make_config(kind, HEARERS[name], processor.tokenizer)
        model = checkpoints.model_class(config).from_config(config, dtype=torch.float32)
        random, saved = torch.Generator().manual_seed(0), model.state_dict()
        for key, values in [*model.named_parameters(), *model.named_buffers()]:
            if key in saved and values.is_floating_point():
                values.data.normal_(*mean_and_spread(kind, key), generator=random)
        model.save_pretrained(folder)
        processor.save_pretrained(folder)

    return made(f"hearing-{name}", name, write)


def write_answers(name, adapter, folder):
    import torch
    from PIL import Image
    from transformers import AutoConfig

    source = hearing(name)
    processor = processor_of(name, source)
    model = checkpoints.model_class(AutoConfig.from_pretrained(source)).from_pretrained(
        source, dtype=torch.float32, attn_implementation="eager"
    )
    if adapter:
        import peft

        peft.PeftModel.from_pretrained(model, adapter)  # in place
    model, arrays = getattr(model, "thinker", model), {}

    def hear(count):
        """Alone, as in a batch a recording's features depend on the others' lengths."""
        part = [{"role": "user", "content": [{"type": "audio"}]}]
        text = processor.apply_chat_template(part, tokenize=False)
        return processor(text=[text], audio=[sound(count) / np.float32(32768)], return_tensors="pt")

    def features_of(inputs):
        mask = inputs.get("feature_attention_mask", inputs.get("input_features_mask"))
        hearer = model if hasattr(model, "get_audio_features") else model.model
        found = hearer.get_audio_features(inputs["input_features"].float(), mask, return_dict=True)
        rows = int((inputs["input_ids"] == model.config.audio_token_id).sum())
        return found.pooler_output.flatten(0, -2)[:rows]

    with torch.no_grad():
        for count in LENGTHS:
            arrays[str(count)] = features_of(hear(count))
        turns = conversation(lambda _: {"type": "audio"}, {"type": "image"})
        inputs = processor(
            text=[processor.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)],
            audio=[sound(SPOKEN, seed) / np.float32(32768) for seed in (0, 1)],
            images=[[Image.fromarray(picture(*IMAGE))]],
            return_tensors="pt",
        )
        inputs = {key: it.float() if it.is_floating_point() else it for key, it in inputs.items()}
        arrays |= {"ids": inputs["input_ids"][0], "logits": model(**inputs).logits[0]}
    folder.mkdir()
    np.savez(folder / "arrays.npz", **arrays)


@functools.cache
def answers(name, adapter=None):
    """By str(length), a recording's features; and the conversation's `ids` and `logits`."""
    recipe = hearing(name).name, adapter
    folder = made(f"heard-{name}", recipe, functools.partial(write_answers, name, adapter))
    return dict(np.load(folder / "arrays.npz"))


def features(model, device, lengths, scratch, **more):
    """The rows that ingle makes of each recording; or its error."""
    requests = []
    for count in lengths:
        (scratch / f"{count}.wav").write_bytes(wav(sound(count)))
        files = {"audio": str(scratch / f"{count}.wav"), "out": str(scratch / f"{count}.floats")}
        requests.append({"model": str(model), "device": device, **files, **more})
    return [
        reply.get("error") or np.fromfile(request["out"], np.float32).reshape(reply["rows"], -1)
        for request, reply in zip(requests, converse("hearing_driver", requests), strict=True)
    ]


def distance(found, expected):
    """The worst, as a share of the usual value. Any further columns, DeepStack's, must be zeros."""
    assert not isinstance(found, str), found
    width = expected.shape[1]
    assert len(found) == len(expected) and not found[:, width:].any()
    return np.abs(found[:, :width] - expected).max() / np.sqrt(np.mean(expected**2))
