"""A real model that sees, and a picture of a word that it can read."""

import base64
import functools
import io
import json
from pathlib import Path

from support import cached

SEEING_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORD = "HELLO"
QUESTION = "What word is written in this picture?"


@functools.cache
def seeing_model():
    """Its folder, with images left whole: one is then a single tile to encode, not seventeen."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.jinja", "model.safetensors"]
    source = Path(snapshot_download(SEEING_MODEL, allow_patterns=patterns))

    def write(folder):
        folder.mkdir()
        for file in source.iterdir():
            if file.name == "preprocessor_config.json":
                settings = json.loads(file.read_text()) | {"do_image_splitting": False}
                (folder / file.name).write_text(json.dumps(settings))
            elif file.is_file():
                (folder / file.name).symlink_to(file.resolve())

    return cached(f"seeing-{source.name[:12]}", write)


@functools.cache
def picture(word=WORD, kind="PNG"):
    """The bytes of a file."""
    from PIL import Image, ImageDraw, ImageFont

    image, file = Image.new("RGB", (512, 384), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((256, 192), word, "black", ImageFont.load_default(120), "mm")
    image.save(file, kind)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"
