"""Texts to embed, and documents to rank."""

import math
from collections.abc import Callable
from typing import Any, TypedDict

from . import _capi, _values
from ._errors import ArgumentError, ContextError, call
from ._model import Model
from ._requests import Stream


class TextOptions(TypedDict, total=False):
    truncate: bool
    """Cut an input that is too long for the model, rather than raise ContextError."""
    prompt_name: str | None
    """Which of the checkpoint's prompts goes before each text, such as "query"."""
    prompt: str | None
    """That prompt itself; for a reranker, its instruction."""
    lora: str | None
    progress: bool


def input_options(given: TextOptions) -> Any:
    return _capi.InputOptions(
        truncation=bool(given.get("truncate")),
        prompt_name=_values.string("prompt_name", given.get("prompt_name")),
        prompt=_values.string("prompt", given.get("prompt")),
    )


def text(name: str, value: Any) -> Any:
    encoded = _values.utf8(name, value)
    return _capi.Text(encoded, len(encoded))


def submit(model: Model, options: Any, make: Callable[..., Any], *arguments: Any) -> Stream:
    try:
        prompt = call(make, model, *arguments)
    except ContextError as failure:
        if str(failure).endswith("ask for truncation"):
            failure.args = (f"{failure} with truncate=True",)
        raise
    try:
        return Stream(model, prompt, options)
    finally:
        _capi.lib.ingle_prompt_free(prompt)


def start_embedding(model: Model, item: Any, inputs: Any, options: Any) -> Stream:
    if isinstance(item, str):
        return submit(model, options, _capi.lib.ingle_text_prompt, text("text", item), inputs)
    ids = _values.tokens(item)
    count = min(len(ids), model.info["context"]) if inputs.truncation else len(ids)
    return Stream(model, _capi.Prompt(ids, count), options)


def check_dimensions(model: Model, dimensions: int | None) -> None:
    size = model.info["embedding_size"]
    if dimensions is not None and not 1 <= _values.integer("dimensions", dimensions) <= size:
        raise ArgumentError(f"dimensions must be from 1 to {size}, not {dimensions}")


def shorten(vector: list[float], dimensions: int | None) -> list[float]:
    """One of length 1 keeps that length."""
    if dimensions in (None, len(vector)):
        return vector
    kept = vector[:dimensions]
    length = math.hypot(*kept) if abs(math.hypot(*vector) - 1) < 1e-5 else 0
    return [value / length for value in kept] if length else kept
