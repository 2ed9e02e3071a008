"""Times Whisper on the CPU in ingle, whisper.cpp and faster-whisper, side by side.

    python bench/speech.py RECORDING --whisper-cpp FOLDER_OF_ITS_PROGRAMS

It needs ffmpeg, transformers and faster-whisper, and `make` to have been run. All three get the
same weights, threads and 16 kHz samples, and decode English greedily, with timestamps, with no
fallback and no earlier text. Loading is not timed.
"""

import argparse
import json
import os
import re
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from peer import run

ROOT = Path(__file__).resolve().parent.parent
# What each program calls a precision. CTranslate2 has no 16-bit floats on a CPU.
PRECISIONS = {"floats": (None, "f16", "float32"), "8 bits": ("8", "q8_0", "int8")}
GGML_NAMES = {
    "model.": "",
    "layers.": "blocks.",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}
GGML_SIZES = """vocab_size max_source_positions d_model encoder_attention_heads encoder_layers
    max_target_positions d_model decoder_attention_heads decoder_layers num_mel_bins"""

Trial = Callable[[], tuple[float, str]]  # gives seconds, and the text


def write_ggml(folder: Path, path: Path) -> None:
    from safetensors.numpy import load_file
    from transformers.audio_utils import mel_filter_bank

    config = json.loads((folder / "config.json").read_text())
    filters = mel_filter_bank(201, config["num_mel_bins"], 0, 8000, 16000, "slaney", "slaney").T
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in plain]
    byte_of = {chr(it): it for it in plain} | {chr(256 + i): it for i, it in enumerate(others)}
    words = json.loads((folder / "vocab.json").read_text())
    with path.open("wb") as file:
        file.write(struct.pack("12i", 0x67676D6C, *(config[it] for it in GGML_SIZES.split()), 1))
        file.write(struct.pack("2i", *filters.shape) + filters.astype("float32").tobytes())
        file.write(struct.pack("i", len(words)))
        for word in sorted(words, key=words.get):
            file.write(struct.pack("i", len(word)) + bytes(byte_of[letter] for letter in word))
        for name, values in load_file(folder / "model.safetensors").items():
            for ours, theirs in GGML_NAMES.items():
                name = name.replace(ours, theirs)
            is_half = values.ndim > 1 and "positional" not in name
            values = values[:, None] if "conv" in name and values.ndim == 1 else values
            sizes = [values.ndim, len(name), is_half, *values.shape[::-1]]
            file.write(struct.pack(f"{len(sizes)}i", *sizes) + name.encode())
            file.write(values.astype("float16" if is_half else "float32").tobytes())


def convert(folder: Path, work: Path, programs: Path) -> None:
    if (work / "ct2").exists():
        return
    from ctranslate2.converters import TransformersConverter

    write_ggml(folder, work / "f16.bin")
    run(programs / "whisper-quantize", work / "f16.bin", work / "q8_0.bin", "q8_0")
    converter = TransformersConverter(str(folder), copy_files=["tokenizer.json"])
    converter.convert(str(work / "ct2"))


def timed(work: Callable[[], str]) -> Trial:
    def trial() -> tuple[float, str]:
        began = time.perf_counter()
        text = work()
        return time.perf_counter() - began, text

    return trial


def ingle_trial(folder: Path, sound: Path, quantize: str | None, threads: int) -> Trial:
    os.environ.setdefault("INGLE_LIBRARY_FOLDER", str(ROOT / "build"))
    sys.path.insert(0, str(ROOT / "python"))
    import ingle

    settings: Any = {"device": "cpu", "threads": threads, "quantize": quantize}
    model = ingle.LLM(folder, **settings)
    return timed(lambda: model.transcribe(sound, language="en", timestamps=True).text)


def faster_whisper_trial(folder: Path, sound: Path, kind: str, threads: int) -> Trial:
    from faster_whisper import WhisperModel  # type: ignore[import-not-found, unused-ignore]

    model = WhisperModel(str(folder), "cpu", compute_type=kind, cpu_threads=threads)
    samples = np.frombuffer(sound.read_bytes()[44:], "<i2").astype("float32") / 32768
    options = {"beam_size": 1, "temperature": 0, "condition_on_previous_text": False}
    return timed(lambda: "".join(it.text for it in model.transcribe(samples, "en", **options)[0]))


def whisper_cpp_trial(programs: Path, model: Path, sound: Path, threads: int) -> Trial:
    options = f"-t {threads} -l en -bs 1 -bo 1 -nf -mc 0 -ng".split()

    def attempt(attention: str) -> tuple[float, str]:
        command: list[str | Path] = [
            programs / "whisper-cli",
            "-m",
            model,
            "-f",
            sound,
            *options,
            attention,
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        times = dict(re.findall(r"(load|total) time = *([\d.]+) ms", done.stderr))
        text = "".join(re.findall(r"^\[.*?\]  (.*)$", done.stdout, re.MULTILINE))
        return (float(times["total"]) - float(times["load"])) / 1000, text

    faster = min(["--flash-attn", "--no-flash-attn"], key=lambda flag: attempt(flag)[0])
    return lambda: attempt(faster)


def compare(precision: str, trials: dict[str, Trial], rounds: int) -> None:
    results = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    seconds = {name: statistics.median(it[name][0] for it in results) for name in trials}
    for name, (_, text) in results[0].items():
        ratio = seconds[name] / seconds["ingle"]
        print(f"| {precision} | {name} | {seconds[name]:.2f} | {ratio:.2f} | {len(text.split())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", type=Path, help="of English speech")
    parser.add_argument("--whisper-cpp", type=Path, required=True, help="has whisper-cli")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--precision", choices=list(PRECISIONS), action="append")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/ingle-bench")
    given = parser.parse_args()
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(snapshot_download(given.model, allow_patterns=patterns))
    work = given.cache / given.model.replace("/", "--")
    work.mkdir(parents=True, exist_ok=True)
    convert(folder, work, given.whisper_cpp)
    sound, plain = work / "sound.wav", ["-ar", "16000", "-ac", "1", "-map_metadata", "-1"]
    run("ffmpeg", "-y", "-i", given.recording, *plain, "-bitexact", sound)
    print("| precision | program | seconds | against ingle | words |\n|---|---|---|---|---|")
    for precision in given.precision or PRECISIONS:
        ours, ggml, ct2 = PRECISIONS[precision]
        trials = {
            "ingle": ingle_trial(folder, sound, ours, given.threads),
            "whisper.cpp": whisper_cpp_trial(
                given.whisper_cpp, work / f"{ggml}.bin", sound, given.threads
            ),
            "faster-whisper": faster_whisper_trial(work / "ct2", sound, ct2, given.threads),
        }
        compare(precision, trials, given.rounds)


if __name__ == "__main__":
    main()
