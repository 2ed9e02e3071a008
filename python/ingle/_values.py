"""Python's values as C's. ctypes would cut numbers and strings short without a word."""

import json
import numbers
import operator
import os
from collections.abc import Iterable, Mapping, Set
from ctypes import c_char_p, c_int32
from typing import Any

from ._errors import ArgumentError

INT32 = range(-(2**31), 2**31)
UINT64 = range(2**64)


def integer(name: str, value: Any, allowed: range = INT32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if number not in allowed:
        raise ArgumentError(f"{name} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return number


def real(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def in_order(rule: str, values: Any) -> list[Any]:
    """Bytes would pass for token ids, and a set has no order."""
    items = values.tolist() if hasattr(values, "ndim") else values
    if not isinstance(items, Iterable) or isinstance(items, bytes | bytearray | Mapping | Set):
        raise TypeError(f"{rule}, not {type(values).__name__}")
    return list(items)


def utf8(name: str, value: Any) -> bytes:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    try:
        return value.encode()
    except UnicodeEncodeError as cause:
        raise ArgumentError(f"{name} has a lone surrogate at {cause.start}") from None


def string(name: str, value: Any) -> bytes | None:
    """One that ends at its first NUL; or None."""
    if value is None:
        return None
    encoded = os.fsencode(value) if isinstance(value, os.PathLike) else utf8(name, value)
    if b"\0" in encoded:
        raise ArgumentError(f"{name} cannot hold a NUL character")
    return encoded


def strings(name: str, values: Iterable[str]) -> Any:
    encoded = [string(name, value) or utf8(name, value) for value in values]
    return (c_char_p * len(encoded))(*encoded)


def tokens(values: Iterable[int]) -> Any:
    ids = [integer("a token", value) for value in in_order("tokens must be a list", values)]
    return (c_int32 * len(ids))(*ids)


def as_json(name: str, value: Any) -> bytes | None:
    if value is None:
        return None
    try:
        return utf8(name, json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain))
    except (TypeError, ValueError, RecursionError) as cause:
        raise ArgumentError(f"{name} cannot be written as JSON: {cause}") from None


def plain(value: Any) -> Any:
    """Pydantic's models, such as the OpenAI SDK's messages, other mappings, and NumPy's values."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if hasattr(value, "keys"):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
