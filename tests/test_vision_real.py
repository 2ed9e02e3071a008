"""SmolVLM's real weights, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest

from forward import log_softmax
from library import library
from vision_checkpoints import made
from vision_oracle import image_part

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What word is written here?"}
TOKENS = 5


def sign():
    from PIL import Image, ImageDraw, ImageFont

    image = Image.new("RGB", (420, 200), "white")
    ImageDraw.Draw(image).text((40, 50), "HARBOR", "navy", ImageFont.load_default(80))
    return image


def write_case(source, folder, splits=False):
    """Links to the checkpoint, and what transformers says of the sign."""
    import torch
    from transformers import AutoModelForMultimodalLM, AutoProcessor

    folder.mkdir()
    for file in source.iterdir():
        if file.name == "preprocessor_config.json":
            settings = json.loads(file.read_text()) | {"do_image_splitting": splits}
            (folder / file.name).write_text(json.dumps(settings))
        else:
            (folder / file.name).symlink_to(file)
    processor = AutoProcessor.from_pretrained(folder, backend="pil")
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    inputs = processor(text=text, images=[sign()], return_tensors="pt")
    said = AutoModelForMultimodalLM.from_pretrained(folder, dtype=torch.float32).generate(
        **inputs, max_new_tokens=TOKENS, do_sample=False, output_logits=True,
        return_dict_in_generate=True,
    )  # fmt: skip
    np.savez(folder / "said.npz", prompt=inputs["input_ids"][0], logits=torch.cat(said.logits))


def check(folder):
    said = np.load(folder / "said.npz")
    messages = json.dumps([{"role": "user", "content": [image_part(sign()), QUESTION]}])
    with library(folder, device="cpu", threads=2) as api:
        assert api.apply_template(messages=messages).tokens == said["prompt"].tolist()
        reply = api.generate(messages=messages, temperature=0, max_tokens=TOKENS, logprobs=True)
    expected = log_softmax(said["logits"])[: len(reply.tokens)]
    assert reply.tokens == expected.argmax(axis=1).tolist() and "HARBOR" in reply.text.upper()
    error = np.abs([event.logprob for event in reply.of("token")] - expected.max(axis=1)).max()
    print(f"{len(said['prompt'])} tokens, {reply.text!r}, within {error:.2g}")
    assert error < 0.01


def test_the_prompt_and_the_first_tokens_are_transformers():
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    recipe = source, Path(__file__).read_bytes()
    check(made("smolvlm", recipe, lambda folder: write_case(source, folder)))
