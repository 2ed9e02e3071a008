"""Times the first token about a decoded image, on Qwen3.5-4B's shape with random weights. It needs
ingle's Python package, but no model and no network."""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

import ingle
import throughput

SHAPE = "shape:qwen3.5-4b"
TOKENS = {"<|vision_start|>": 248053, "<|vision_end|>": 248054, "<|image_pad|>": 248056}
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "{% endfor %}"
)


def load(folder: Path, device: str) -> ingle.LLM:
    tokenizer, template = folder / "tokenizer.json", folder / "template.jinja"
    names = {number: name for name, number in TOKENS.items()}
    added = [
        {"id": number, "content": names.get(number, f"<|{number}|>"), "special": True}
        for number in range(throughput.VOCABULARY_SIZE, max(names) + 1)
    ]
    tokenizer.write_text(json.dumps(throughput.make_tokenizer() | {"added_tokens": added}))
    template.write_text(TEMPLATE)
    return ingle.LLM(
        SHAPE, device=device, tokenizer=tokenizer, chat_template=template, max_model_len=8192
    )


def ask(model: ingle.LLM, side: int, seed: int) -> float:
    """Each seed gives other pixels, so nothing is cached."""
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    parts = [{"type": "image", "image": pixels}, {"type": "text", "text": "Describe this image."}]
    began = time.perf_counter()
    model.chat([{"role": "user", "content": parts}], ingle.SamplingParams(max_tokens=1))
    return 1000 * (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--side", type=int, default=1024, help="of the image, in pixels")
    parser.add_argument("--repeat", type=int, default=9)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = load(Path(folder), given.device)
        first, *later = (ask(model, given.side, seed) for seed in range(1 + given.repeat))
    print(f"The first image, which loads the encoder: {first:.0f} ms")
    print(f"Later ones: {median(later):.1f} ms, from {min(later):.1f} to {max(later):.1f}")


if __name__ == "__main__":
    main()
