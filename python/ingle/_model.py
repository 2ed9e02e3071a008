"""A loaded model, and the lifetimes of what the library hands out."""

import os
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import c_void_p
from typing import Any

from . import _capi
from ._errors import Error, call

OnProgress = Callable[[str, int, int], object]


def free_with(owner: object, free: Callable[[Any], None], handle: Any, needs: object = None) -> Any:
    """Frees a handle when its owner goes, or when the result is called, and keeps `needs` until
    then. Nothing is freed at exit, when other threads may be using it, or in a forked child, which
    has no engine."""

    def release(maker: int, _: object) -> None:
        if os.getpid() == maker:
            free(handle)

    finalizer: Any = weakref.finalize(owner, release, os.getpid(), needs)
    finalizer.atexit = False
    return finalizer


class Model:
    """ctypes takes it as the pointer. Requests hold it, so it outlives them."""

    def __init__(self, name: bytes | None, options: Any) -> None:
        self._handle = c_void_p(call(_capi.lib.ingle_model_load, name, options))
        self._process = os.getpid()
        free_with(self, _capi.lib.ingle_model_free, self._handle, options)
        info = _capi.lib.ingle_model_describe(self._handle).contents
        values = {name: getattr(info, name) for name, _ in info._fields_}
        self.info: dict[str, Any] = {
            name: value.decode(errors="replace") if isinstance(value, bytes) else value
            for name, value in values.items()
        }
        loras = info.loras[: info.lora_count]
        self.info["loras"] = [lora.name.decode() for lora in loras if lora.name]

    @property
    def _as_parameter_(self) -> Any:
        return self._handle

    def check_process(self) -> None:
        if os.getpid() != self._process:
            raise Error("a model does not survive a fork; load it in the process that uses it")


def load(name: bytes | None, options: Any, on_progress: OnProgress | None) -> Model:
    """Loads on another thread, so that Ctrl-C returns at once. It also stops a download."""
    loaded: Future[Model] = Future()
    abandoned = threading.Event()
    failures: list[BaseException] = []
    # The model keeps `report`. Were that to keep the callback, which may hold the model in turn,
    # neither would ever be freed.
    listeners = [on_progress] if on_progress else []

    def report(_: Any, file: bytes, done: int, total: int) -> bool:
        try:
            for listener in listeners if total else []:  # no size while it waits for the hub
                listener(file.decode(errors="replace"), done, total)
        except BaseException as failure:
            failures.append(failure)
        return not abandoned.is_set() and not failures

    def warn(_: Any, text: bytes) -> None:
        try:
            warnings.warn(text.decode(errors="replace"), stacklevel=1)
        except BaseException as failure:
            failures.append(failure)

    def work(result: Future[Model]) -> None:
        try:
            result.set_result(Model(name, options))
        except BaseException as failure:
            result.set_exception(failures[0] if failures else failure)

    options.progress = _capi.Progress(report)
    options.on_notice = _capi.Notice(warn)
    threading.Thread(target=work, args=[loaded], daemon=True).start()
    try:
        return loaded.result()
    finally:
        abandoned.set()
        listeners.clear()
