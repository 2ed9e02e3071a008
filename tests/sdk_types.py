"""Values of the official SDKs' request types, made from their annotations."""

import collections.abc
import copy
import functools
import types
from typing import Literal, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict

WORD = "w"  # every free string, so that the ids of calls and results agree


@functools.cache
def fields_of(kind):
    return get_type_hints(kind)


def samples(kind, within=()):
    """Values with every field set, which between them take each branch of each union."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return [one for branch in inner for one in samples(branch, within)]
    if origin is Literal:
        return list(inner)
    if origin is dict or kind is object:
        return [{"key": WORD}]
    if isinstance(origin, type) and issubclass(origin, collections.abc.Iterable):
        return [[one] for one in samples(inner[0], within)]
    if is_typeddict(kind) and kind not in within:
        fields = {name: samples(one, (*within, kind)) for name, one in fields_of(kind).items()}
        fields = {name: values for name, values in fields.items() if values}
        count = max(map(len, fields.values()), default=1)
        return [{name: v[at % len(v)] for name, v in fields.items()} for at in range(count)]
    if getattr(origin, "__name__", "") == "SequenceNotStr":
        return [[WORD]]
    # Nulls are left out, and so are files and the SDKs' classes for replies.
    return {str: [WORD], int: [1], float: [1.0], bool: [False]}.get(kind, [])


def words_in(value, route=(), label=""):
    """For each free string: the keys that lead to it, and those with the types that they pass."""
    if value == WORD:
        yield route, label
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from words_in(item, (*route, at), label)
    elif isinstance(value, dict):
        kind = f"<{value['type']}>" if "type" in value else ""
        for key, item in value.items():
            yield from words_in(item, (*route, key), f"{label}{kind}.{key}")


def replaced(value, route, text):
    if not route:
        return text
    result = copy.copy(value)
    result[route[0]] = replaced(value[route[0]], route[1:], text)
    return result
