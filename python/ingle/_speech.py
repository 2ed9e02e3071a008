"""Transcribing recordings with Whisper."""

import array
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from ctypes import c_size_t, string_at
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from . import _capi, _values
from ._errors import ArgumentError, Error, call
from ._model import Model

Recording = str | os.PathLike[str] | bytes | tuple[Any, int]
Format = Literal["text", "json", "verbose_json", "srt", "vtt"]


class SpeechOptions(TypedDict, total=False):
    language: str | None
    """A code such as "de", or an English name. By default it is detected."""
    prompt: str | None
    """Text to go on from, which sets the style and the spelling of names."""
    translate: bool
    """Into English."""
    timestamps: bool
    """Without these, a recording of up to 30 seconds is one segment."""
    temperature: float
    seed: int | None
    on_progress: Callable[[float, float], object] | None
    """Gets the seconds that are done and those in all, on another thread."""


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str
    tokens: list[int] = field(repr=False)
    window_start: float = field(repr=False)
    mean_logprob: float = field(repr=False)
    no_speech_probability: float = field(repr=False)


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    language_name: str = field(repr=False)
    seconds: float
    segments: list[Segment] = field(repr=False)
    is_translation: bool = field(repr=False)
    temperature: float = field(repr=False)

    def format(self, name: Format) -> str:
        """As OpenAI's API has it. Subtitles of a short recording need `timestamps`."""
        segments = [
            _capi.Segment(
                **vars(each) | {"text": each.text.encode(), "tokens": _values.tokens(each.tokens)},
                token_count=len(each.tokens),
            )
            for each in self.segments
        ]
        fields = {k: v.encode() if isinstance(v, str) else v for k, v in vars(self).items()}
        fields["segments"] = (_capi.Segment * len(segments))(*segments)
        whole, size = _capi.Transcript(**fields, segment_count=len(segments)), c_size_t()
        text = call(_capi.lib.ingle_transcript_format, whole, _values.string("format", name), size)
        try:
            return string_at(text, size.value).decode()
        finally:
            _capi.lib.ingle_free(text)


def copied(kind: Any, source: Any, **own: Any) -> Any:
    values = {name: getattr(source, name) for name in kind.__annotations__.keys() - own.keys()}
    return kind(**{k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()}, **own)


def as_floats(samples: Any) -> bytes:
    if getattr(samples, "ndim", 1) != 1:
        raise ArgumentError("samples must be of one channel; average the others into it")
    if "int" in str(getattr(samples, "dtype", "")) or isinstance(samples, bytes | bytearray):
        raise ArgumentError("samples must be floats from -1 to 1; divide 16-bit ones by 32768")
    if hasattr(samples, "astype"):
        return bytes(samples.astype("float32", copy=False).tobytes())
    return array.array("f", samples.tolist() if hasattr(samples, "tolist") else samples).tobytes()


def as_audio(given: Any) -> Any:
    if isinstance(given, str | os.PathLike):
        return _capi.Audio(path=_values.string("a recording's path", given))
    if isinstance(given, tuple) and len(given) == 2:
        data, rate = as_floats(given[0]), _values.integer("the sample rate", given[1])
        if rate <= 0:
            raise ArgumentError(f"the sample rate must be above 0, not {rate}")
        return _capi.Audio(data, len(data), rate)
    data = given.read() if hasattr(given, "read") else given
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(
            "a recording must be a path, a file's bytes, a binary file or (samples, sample_rate), "
            f"not {type(given).__name__}"
        )
    return _capi.Audio(bytes(data), memoryview(data).nbytes)


def transcribe_one(model: Model, given: Any, asked: SpeechOptions, ended: threading.Event) -> Any:
    failures: list[BaseException] = []

    def report(_: Any, so_far: Any, total: float) -> bool:
        try:
            if listener := asked.get("on_progress"):
                listener(so_far.contents.seconds, total)
        except BaseException as failure:
            failures.append(failure)
        return not failures

    seed = asked.get("seed")
    options = _capi.TranscribeOptions(
        language=_values.string("language", asked.get("language")),
        prompt=_values.string("prompt", asked.get("prompt")),
        translate=bool(asked.get("translate")),
        timestamps=bool(asked.get("timestamps")),
        temperature=_values.real("temperature", asked.get("temperature") or 0),
        has_seed=seed is not None,
        seed=_values.integer("seed", seed or 0, _values.UINT64),
        on_progress=_capi.Heard(report),
        cancels=_capi.Cancels(lambda _: ended.is_set()),
    )
    try:
        made = call(_capi.lib.ingle_transcribe, model, as_audio(given), options)
    except Error:
        if failures:
            raise failures[0] from None
        raise
    try:
        parts = made.contents.segments[: made.contents.segment_count]
        segments = [copied(Segment, it, tokens=it.tokens[: it.token_count]) for it in parts]
        return copied(Transcript, made.contents, segments=segments)
    finally:
        _capi.lib.ingle_transcript_free(made)


def transcribe(model: Model, given: Any, asked: SpeechOptions) -> Any:
    """Works on other threads, so that a list is batched and Ctrl-C is heard."""
    recordings, ended = given if isinstance(given, list) else [given], threading.Event()
    with ThreadPoolExecutor(max(model.info["sequences"], 1)) as pool:
        try:
            results = [pool.submit(transcribe_one, model, it, asked, ended) for it in recordings]
            done = wait(results, return_when=FIRST_EXCEPTION).done
            for index, result in enumerate(results):
                if failure := result in done and result.exception():
                    if isinstance(failure, Error) and recordings is given:
                        failure.index = index
                    raise failure
        finally:
            ended.set()
            pool.shutdown(cancel_futures=True)
    transcripts = [result.result() for result in results]
    return transcripts if recordings is given else transcripts[0]
