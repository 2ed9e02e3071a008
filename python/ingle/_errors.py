"""The library's errors as exceptions."""

from collections.abc import Callable
from typing import Any

from . import _capi


class Error(Exception):
    """Whatever ingle refuses or fails at. The message gives the cause, and any remedy."""

    index: int | None = None
    """In a batch, that of the prompt at fault."""


class ArgumentError(Error, ValueError):
    """A setting, a message or a schema is not valid, or passes a limit."""


class ContextError(ArgumentError):
    """The prompt leaves no room in the context window."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such model, file or device."""


class OutOfMemoryError(Error, MemoryError):
    """The model or its cache does not fit."""


class DeviceError(Error):
    """The GPU failed."""


BY_STATUS: dict[int, type[Error]] = {
    1: ArgumentError,
    2: OutOfMemoryError,
    4: NotFoundError,
    7: ArgumentError,  # a limit
    9: ArgumentError,  # the chat template's refusal
    10: ContextError,
    12: DeviceError,
}


def exception(fault: Any) -> Error:
    return BY_STATUS.get(fault.status, Error)(fault.message.decode(errors="replace"))


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function whose last argument is an ingle_error."""
    fault = _capi.Fault()
    result = function(*arguments, fault)
    if not result:
        raise exception(fault)
    return result
