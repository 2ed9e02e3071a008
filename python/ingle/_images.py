"""Images in messages, as people pass them to vLLM and transformers."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from . import _capi
from ._errors import ArgumentError, Error, NotFoundError

KEYS = ("image_url", "image_pil", "image", "url", "path")
TYPES = ("image_url", "image_pil", "image", "input_image")
BYTES = (bytes, bytearray, memoryview)


def is_image(value: Any) -> bool:
    return (
        isinstance(value, (*BYTES, os.PathLike))
        or hasattr(value, "getexif")
        or getattr(value, "ndim", 0) == 3
    )


def read_file(path: Any) -> bytes:
    """No more than it takes for the library to see that it is too long."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(_capi.MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as cause:
        kind = NotFoundError if isinstance(cause, FileNotFoundError) else Error
        reason = getattr(cause, "strerror", None) or cause
        raise kind(f"cannot read the image {os.fsdecode(path)[:200]}: {reason}") from None


def from_pillow(picture: Any) -> Any:
    """As the library has a file: upright, with eight bits, and on white."""
    from PIL import Image, ImageOps  # whoever has such an image has Pillow

    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I;16"):
        levels = picture.convert("I").tobytes("raw", "I;16B")[::2]
        picture = Image.frombytes("L", picture.size, levels)
    if {"A", "a"} & set(picture.getbands()) or "transparency" in picture.info:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    rows = picture.convert("RGB").tobytes()
    return _capi.Image(rows, len(rows), *picture.size)


def from_array(array: Any) -> Any:
    if array.shape[2] != 3 or str(array.dtype) != "uint8":
        raise ArgumentError(
            "an image's array must be uint8, of the shape (height, width, 3), not "
            f"{array.dtype} of {tuple(array.shape)}"
        )
    rows = array.tobytes()
    return _capi.Image(rows, len(rows), array.shape[1], array.shape[0])


def load(value: Any) -> Any:
    if hasattr(value, "getexif"):
        return from_pillow(value)
    if not isinstance(value, (*BYTES, str, os.PathLike)):
        return from_array(value)
    data = bytes(value) if isinstance(value, BYTES) else read_file(value)
    return _capi.Image(data, len(data))


def take_part(part: Any, images: list[Any]) -> Any:
    """Only in transformers' spelling is a string a path, so OpenAI's messages read no file."""
    if is_image(part):
        images.append(load(part))
        return {"type": "image"}  # it stands for the conversation's next
    if not isinstance(part, Mapping):
        return part
    kind = part.get("type") or next((key for key in TYPES if key in part), None)
    if kind not in TYPES:
        return part
    value = next((part[key] for key in KEYS if part.get(key) is not None), None)
    value = value.get("url") if isinstance(value, Mapping) else value
    if isinstance(value, str):
        scheme = value[:16].strip().lower()
        if kind != "image" or scheme.startswith(("data:", "http://", "https://")):
            return {"type": "image_url", "image_url": value}
        images.append(load(unquote(urlsplit(value).path) if scheme.startswith("file:") else value))
        return {"type": "image"}
    if is_image(value):
        return take_part(value, images)
    if value is None and any(part.get(key) for key in ("base64", "data", "source")):
        return part
    raise ArgumentError(
        "an image must be a data: URL, a path, a file's bytes, a PIL image or an array, not "
        f"{type(value).__name__}"
    )


def take_message(message: Any, images: list[Any]) -> Any:
    if not isinstance(message, Mapping):
        return message
    content = message.get("content")
    if "images" in message and message["images"]:
        raise ArgumentError('put images in the content, as {"type": "image", "image": ...}')
    parts = [content] if is_image(content) else content
    if not isinstance(parts, list | tuple):
        return message
    return {**message, "content": [take_part(part, images) for part in parts]}


def take(messages: Any) -> tuple[Any, Any]:
    """The messages as JSON can hold them, and the array of ingle_image that they refer to."""
    images: list[Any] = []
    if isinstance(messages, list | tuple):
        messages = [take_message(message, images) for message in messages]
    return messages, (_capi.Image * len(images))(*images)
