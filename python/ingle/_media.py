"""Images and audio in messages, as people pass them to vLLM and transformers."""

import array
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote, urlsplit

from . import _capi
from ._errors import ArgumentError, Error, NotFoundError

KEYS = ("image_url", "image_pil", "image", "url", "path")
TYPES = ("image_url", "image_pil", "image", "input_image")
AUDIO_KEYS = ("audio_url", "audio", "url", "path")
AUDIO_TYPES = ("audio_url", "audio", "input_audio")
AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".m4a", ".aac", ".aiff", ".webm")
AUDIO_RATE = 16000  # of samples that come without one, as in transformers
BYTES = (bytes, bytearray, memoryview)


def is_image(value: Any) -> bool:
    return (
        isinstance(value, (*BYTES, os.PathLike))
        or hasattr(value, "getexif")
        or getattr(value, "ndim", 0) == 3
    )


def is_audio(value: Any) -> bool:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value).lower().endswith(AUDIO_ENDINGS)
    start = bytes(value[:12]) if isinstance(value, BYTES) else b""
    return (
        start.startswith((b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3"))
        or start[8:] == b"WAVE"
    )


def read_file(path: Any, kind: str = "image", limit: int = _capi.MAX_IMAGE_BYTES) -> bytes:
    """No more than it takes for the library to see that it is too long."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return file.read(limit + 1)
    except (OSError, ValueError) as cause:
        failure = NotFoundError if isinstance(cause, FileNotFoundError) else Error
        reason = getattr(cause, "strerror", None) or cause
        raise failure(f"cannot read the {kind} {os.fsdecode(path)[:200]}: {reason}") from None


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


def from_array(pixels: Any) -> Any:
    if pixels.shape[2] != 3 or str(pixels.dtype) != "uint8":
        raise ArgumentError(
            "an image's array must be uint8, of the shape (height, width, 3), not "
            f"{pixels.dtype} of {tuple(pixels.shape)}"
        )
    rows = pixels.tobytes()
    return _capi.Image(rows, len(rows), pixels.shape[1], pixels.shape[0])


def load(value: Any) -> Any:
    if hasattr(value, "getexif"):
        return from_pillow(value)
    if not isinstance(value, (*BYTES, str, os.PathLike)):
        return from_array(value)
    data = bytes(value) if isinstance(value, BYTES) else read_file(value)
    return _capi.Image(data, len(data))


def load_audio(value: Any) -> Any:
    """A file, or samples: alone, or with their rate as vLLM and `datasets` pair them."""
    rate = AUDIO_RATE
    if isinstance(value, str | os.PathLike):
        value = read_file(value, "recording", _capi.MAX_CLIP_BYTES)
    if isinstance(value, BYTES):
        data = bytes(value)
        return _capi.Audio(data, len(data))
    if isinstance(value, Mapping) and "array" in value:
        value, rate = value["array"], value.get("sampling_rate", rate)
    elif isinstance(value, tuple) and len(value) == 2 and hasattr(value[0], "__len__"):
        value, rate = value
    if getattr(value, "ndim", None) != 1 or "float" not in str(value.dtype) or int(rate) <= 0:
        raise ArgumentError(
            "audio must be a data: URL, a path, a file's bytes, or an array of floats with one "
            "dimension, alone at 16 kHz or as (samples, rate)"
        )
    data = array.array("f", value.tolist()).tobytes()
    return _capi.Audio(data, len(data), int(rate))


def path_in(text: str, may_be_path: bool) -> str | None:
    scheme = text[:16].strip().lower()
    if not may_be_path or scheme.startswith(("data:", "http://", "https://")):
        return None
    return unquote(urlsplit(text).path) if scheme.startswith("file:") else text


def take_audio(part: Any, kind: str, clips: list[Any]) -> Any:
    value = next((part[key] for key in AUDIO_KEYS if part.get(key) is not None), None)
    if kind != "audio" or value is None:
        return {**part, "type": kind}
    if isinstance(value, str):
        if (path := path_in(value, True)) is None:
            return {"type": "audio_url", "audio_url": value}
        value = path
    clips.append(load_audio(value))
    return {"type": "audio"}


def take_part(part: Any, images: list[Any], clips: list[Any]) -> Any:
    """Only in transformers' spelling is a string a path, so OpenAI's messages read no file."""
    if is_audio(part):
        return take_audio({"audio": part}, "audio", clips)
    if is_image(part):
        images.append(load(part))
        return {"type": "image"}  # it stands for the conversation's next
    if not isinstance(part, Mapping):
        return part
    kind = part.get("type") or next((key for key in TYPES + AUDIO_TYPES if key in part), None)
    if kind in AUDIO_TYPES:
        return take_audio(part, kind, clips)
    if kind not in TYPES:
        return part
    value = next((part[key] for key in KEYS if part.get(key) is not None), None)
    value = value.get("url") if isinstance(value, Mapping) else value
    if isinstance(value, str):
        if (path := path_in(value, kind == "image")) is None:
            return {"type": "image_url", "image_url": value}
        images.append(load(path))
        return {"type": "image"}
    if is_image(value):
        return take_part(value, images, clips)
    if value is None and any(part.get(key) for key in ("base64", "data", "source")):
        return part
    raise ArgumentError(
        "an image must be a data: URL, a path, a file's bytes, a PIL image or an array, not "
        f"{type(value).__name__}"
    )


def take_message(message: Any, images: list[Any], clips: list[Any]) -> Any:
    if not isinstance(message, Mapping):
        return message
    content = message.get("content")
    if "images" in message and message["images"]:
        raise ArgumentError('put images in the content, as {"type": "image", "image": ...}')
    parts = [content] if is_image(content) else content
    if not isinstance(parts, list | tuple):
        return message
    return {**message, "content": [take_part(part, images, clips) for part in parts]}


def take(messages: Any) -> tuple[Any, Any, Any]:
    """The messages as JSON can hold them, and the ingle_image and ingle_audio that they name."""
    images: list[Any] = []
    clips: list[Any] = []
    if isinstance(messages, list | tuple):
        messages = [take_message(message, images, clips) for message in messages]
    return messages, (_capi.Image * len(images))(*images), (_capi.Audio * len(clips))(*clips)
