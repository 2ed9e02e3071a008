"""Whispers, recordings for them, and what transformers makes of those."""

import functools
import hashlib
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest

from support import INGLE, cached, output

RATE = 16000
VERSION = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
CODES = ["en", "zh", "de", "yue"]
SPECIALS = ["endoftext", "startoftranscript", *CODES, "translate", "transcribe", "startoflm"]
SPECIALS += ["startofprev", "nospeech", "notimestamps"]
IDS = {name: 256 + index for index, name in enumerate(SPECIALS)}
TINY = {
    "model_type": "whisper", "num_mel_bins": 80, "d_model": 64, "vocab_size": 256 + len(IDS) + 1501,
    "encoder_layers": 1, "encoder_attention_heads": 1, "encoder_ffn_dim": 64,
    "decoder_layers": 2, "decoder_attention_heads": 1, "decoder_ffn_dim": 128,
    "max_source_positions": 1500, "max_target_positions": 32, "tie_word_embeddings": False,
    "pad_token_id": 256, "bos_token_id": 256, "eos_token_id": 256, "decoder_start_token_id": 257,
}  # fmt: skip
# Like large-v3-turbo and the distilled ones: more bands, and fewer layers in the decoder.
TURBO = {"num_mel_bins": 128, "encoder_layers": 2, "decoder_layers": 1, "dtype": "float16"}
TURBO |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BASE = {"d_model": 512, "encoder_attention_heads": 8, "decoder_attention_heads": 8}
BASE |= {"encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048, "max_target_positions": 96}
ENGLISH = {"is_multilingual": False, "tie_word_embeddings": True}


def shapes_of(config):
    hidden = config["d_model"]
    shapes = {
        "encoder.conv1": (hidden, config["num_mel_bins"], 3),
        "encoder.conv2": (hidden, hidden, 3),
        "encoder.embed_positions": (1500, hidden),
        "decoder.embed_positions": (config["max_target_positions"], hidden),
        "decoder.embed_tokens": (config["vocab_size"], hidden),
    }
    for half, mixers in ("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"]):
        shapes[f"{half}.layer_norm"], inner = (hidden,), config[f"{half}_ffn_dim"]
        for layer in (f"{half}.layers.{i}" for i in range(config[f"{half}_layers"])):
            shapes |= {f"{layer}.fc1": (inner, hidden), f"{layer}.fc2": (hidden, inner)}
            shapes |= {f"{layer}.{name}_layer_norm": (hidden,) for name in ["final", *mixers]}
            for name in (f"{mixer}.{part}" for mixer in mixers for part in ["q", "k", "v", "out"]):
                shapes[f"{layer}.{name}_proj"] = (hidden, hidden)
    head = {} if config["tie_word_embeddings"] else {"proj_out": (config["vocab_size"], hidden)}
    return {f"model.{name}": shape for name, shape in shapes.items()} | head


def draw_weights(config):
    """Attention is sharp and logits are far apart, so that a wrong row changes the tokens."""
    random, tensors = np.random.default_rng(1), {}
    for name, shape in shapes_of(config).items():
        spread = 1 / np.sqrt(np.prod(shape[1:]))
        spread *= 4 if "embed" in name or name == "proj_out" else 2 if "q_proj" in name else 1
        values = random.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = 1 + values / 10 if len(shape) == 1 else values * spread
        if shape[0] == config["vocab_size"]:  # or the many timestamps would crowd the words out
            tensors[f"{name}.weight"][-1501:] *= 0.55
        if not any(word in name for word in ["embed", "k_proj", "proj_out"]):
            tensors[f"{name}.bias"] = random.standard_normal(shape[0], np.float32) / 10
    return {name: it.astype(config.get("dtype", "float32")) for name, it in tensors.items()}


def write_tokenizer(path):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{name}|>" for name in SPECIALS])
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(1501)])
    tokenizer.save(str(path))


def random_whisper(is_multilingual=True, **changes):
    config = TINY | changes
    generation = {name: value for name, value in config.items() if name.endswith("token_id")} | {
        "is_multilingual": is_multilingual,
        "no_timestamps_token_id": IDS["notimestamps"],
        "prev_sot_token_id": IDS["startofprev"],
        "max_initial_timestamp_index": 50,
        "max_length": config["max_target_positions"],
        "begin_suppress_tokens": [220, 256],
        "suppress_tokens": [*range(94, 220), *range(221, 256), *range(257, IDS["notimestamps"])],
    }
    if is_multilingual:
        generation["lang_to_id"] = {f"<|{code}|>": IDS[code] for code in CODES}
        generation["task_to_id"] = {task: IDS[task] for task in ["transcribe", "translate"]}

    def write(folder):
        from safetensors.numpy import save_file

        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "generation_config.json").write_text(json.dumps(generation))
        save_file(draw_weights(config), folder / "model.safetensors", {"format": "pt"})
        write_tokenizer(folder / "tokenizer.json")

    key = hashlib.sha256(json.dumps([config, generation]).encode()).hexdigest()[:8]
    return cached(f"whisper-{VERSION}-{key}", write)


@functools.cache
def real_whisper(size="tiny"):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.safetensors"]
    return Path(snapshot_download(f"openai/whisper-{size}", allow_patterns=patterns))


# ---- Recordings ----------------------------------------------------------------------------------


def write_wav(path, samples, rate=RATE):
    """`samples` are [frames] or [frames][channels], from -1 to 1."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).round().astype("<i2").tobytes())
    return path


def read_wav(path):
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def recording(name, write):
    def fill(folder):
        folder.mkdir()
        write(folder / "sound.wav")

    return cached(f"whisper-{VERSION}-{name}", fill) / "sound.wav"


def warble(seconds):
    """A wandering tone over faint noise, which is loudest near its end."""

    def write(path):
        time = np.arange(round(seconds * RATE)) / RATE
        tone = np.sin(2 * np.pi * (900 * time + 150 * np.sin(time * 3)))
        noise = np.random.default_rng(2).standard_normal(len(time)) * 1e-4
        write_wav(path, tone * np.sin(time * 5) ** 2 * (time / seconds) ** 3 * 0.8 + noise)

    return recording(f"warble-{seconds}", write)


def spoken(text, voice="en-us"):
    def write(path):
        say = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
        sound = subprocess.run(say, capture_output=True, check=True).stdout
        output("ffmpeg", "-i", "-", "-ar", RATE, path, stdin=sound)

    return recording(hashlib.sha256(f"{voice} {text}".encode()).hexdigest()[:8], write)


# ---- Transcripts ---------------------------------------------------------------------------------


def flags_of(options):
    pairs = ([f"--{name}"] + ([] if value is True else [value]) for name, value in options.items())
    return [word for pair in pairs for word in pair]


def transcribed(model, path, format="verbose_json", **options):
    text = output(INGLE, "transcribe", model, path, *flags_of({"format": format} | options))
    return json.loads(text) if "json" in format else text


def expected(model, path, timestamps=True, language=None, translate=False, prompt=None):
    """transformers' text and segments, and the probabilities of its first window."""

    def write(folder):
        import tokenizers
        import torch
        from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

        network = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
        samples, rules = read_wav(path), network.generation_config
        whole = {"truncation": False, "padding": "longest"} if len(samples) > 30 * RATE else {}
        extractor = WhisperFeatureExtractor(network.config.num_mel_bins)
        features = extractor(samples, sampling_rate=RATE, return_tensors="pt", **whole)
        features = features.input_features
        task = "translate" if translate else "transcribe"
        options = {"language": language, "task": task} if rules.is_multilingual else {}
        earlier = tokenizer.encode(f"<|startofprev|> {prompt}", add_special_tokens=False).ids
        if prompt:
            options["prompt_ids"] = torch.tensor(earlier)
        options |= {"output_scores": True, "return_dict_in_generate": True} if timestamps else {}
        made = network.generate(
            features, return_timestamps=timestamps, return_segments=True, **options
        )
        start = torch.tensor([earlier * bool(prompt) + [rules.decoder_start_token_id]])
        with torch.no_grad():
            logits = network(features[..., :3000], decoder_input_ids=start).logits[0, -1]
        tokens = made["sequences"][0].tolist()
        result = {
            "text": tokenizer.decode([it for it in tokens if it < rules.eos_token_id]).lstrip(" "),
            "segments": [
                [round(float(it["start"]), 2), round(float(it["end"]), 2), it["tokens"].tolist()]
                for it in made["segments"][0]
            ],
            "no_speech": logits.softmax(-1)[rules.no_timestamps_token_id - 1].item(),
        }
        if timestamps:
            first = made["segments"][0][0]["result"]
            steps = len(first["scores"]) + (first["sequences"][-1] != rules.eos_token_id)
            total = sum(scores.log_softmax(-1).max() for scores in first["scores"])
            result["logprob"] = float(total / steps)
        folder.mkdir()
        (folder / "result.json").write_text(json.dumps(result))

    key = json.dumps([model.name, path.parent.name, timestamps, language, translate, prompt])
    name = f"whisper-{VERSION}-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
    return json.loads((cached(name, write) / "result.json").read_text())


def segments_of(transcript):
    return [[it["start"], it["end"], it["tokens"]] for it in transcript["segments"]]


def assert_like(device, other, model, **options):
    """Of the first window."""
    ours, theirs = (transcribed(model, warble(3), device=it, **options) for it in (device, other))
    assert ours["language"] == theirs["language"]
    ours, theirs = ours["segments"][0], theirs["segments"][0]
    assert ours["tokens"] == theirs["tokens"]
    assert ours["avg_logprob"] == pytest.approx(theirs["avg_logprob"], abs=0.01)


# ---- Over HTTP -----------------------------------------------------------------------------------

PATH = "/v1/audio/transcriptions"
FORM = {"Content_Type": 'multipart/form-data; charset=utf-8; boundary="a b"'}


def form(**fields):
    head = '--a b\r\ncontent-disposition: form-data; filename="; name=x"; name={}\r\n\r\n'
    values = {name: it if isinstance(it, bytes) else it.encode() for name, it in fields.items()}
    parts = [head.format(name).encode() + value + b"\r\n" for name, value in values.items()]
    return b"".join(parts) + b"--a b--"
