"""The class that users meet."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from ctypes import c_char_p, c_double, c_int32, c_size_t, c_uint64, string_at
from typing import Any, Literal, TypedDict, Unpack, overload

from . import _capi, _media, _sampling, _speech, _texts, _values
from ._batches import run_all
from ._errors import ArgumentError, Error, call
from ._model import Model, OnProgress, load
from ._outputs import Output, Ranked
from ._requests import Stream
from ._sampling import SamplingParams
from ._server import Server
from ._speech import Recording, SpeechOptions, Transcript
from ._texts import TextOptions

Path = str | os.PathLike[str]
Params = SamplingParams | Sequence[SamplingParams] | None
Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]


class Settings(TypedDict, total=False):
    """The engine's, named as the flags of `ingle serve` are."""

    lora: Path | Mapping[str, Path]
    """An adapter for every request; or several by name, of which SamplingParams.lora picks one."""
    device: str
    threads: int
    quantize: int | str
    quantize_rules: Mapping[str, int | str] | Sequence[str]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    page_size: int
    kv_cache_bytes: int
    kv_cache_dtype: Literal["auto", "int8"]
    disk_cache: Path
    """A folder in which cached prefixes outlast the model."""
    disk_cache_bytes: int
    memory_utilization: float
    gpu_memory_bytes: int
    """The most to take of each GPU. What does not fit runs from main memory."""
    draft_model: Path
    no_speculation: bool
    tokenizer: Path
    chat_template: Path
    tool_parser: str
    reasoning_parser: str


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    """In OpenAI's format."""
    tool_choice: str | Mapping[str, Any] | None
    """"auto", "none", "required", or the tool to call: its name, or in OpenAI's format."""
    parallel_tool_calls: bool | None
    json_schema: Mapping[str, Any] | type | None
    """A JSON Schema or a Pydantic class, which the answer will satisfy."""
    thinking: bool | None
    reasoning_effort: str | None
    template_variables: Mapping[str, Any] | None
    continue_final_message: bool
    progress: bool
    """On a terminal, a batch shows its progress unless this is False."""


def refuse_unknown(given: Mapping[str, Any], known: type) -> None:
    for name in given.keys() - known.__annotations__.keys():
        if name in SamplingParams.__annotations__:
            raise TypeError(f"{name} belongs in SamplingParams")
        raise TypeError(
            f"there is no option {name!r}; choose from {', '.join(known.__annotations__)}"
        )


def plain_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    refuse_unknown(given, Settings)
    settings = {name: value for name, value in given.items() if value is not None}
    if "quantize" in settings:
        settings["quantize"] = str(settings["quantize"])
    if "no_speculation" in settings:
        settings["no_speculation"] = bool(settings["no_speculation"])
    rules = settings.get("quantize_rules")
    if isinstance(rules, Mapping):
        rules = [f"{pattern}={spec}" for pattern, spec in rules.items()]
    if rules is not None:
        settings["quantize_rules"] = [rules] if isinstance(rules, str) else list(rules)
    return settings


def model_options(settings: Mapping[str, Any]) -> Any:
    options, kinds = _capi.ModelOptions(), dict(_capi.ModelOptions._fields_)
    for name, value in settings.items():
        if name == "quantize_rules":
            options.quantize_rule_count = len(value)
            value = _values.strings("a rule", value)
        elif name == "lora":
            pairs = value.items() if isinstance(value, Mapping) else [(None, value)]
            loras = [
                (_values.string("an adapter's name", key), _values.string("lora", path))
                for key, path in pairs
            ]
            options.lora_count = len(loras)
            name, value = "loras", (_capi.Lora * len(loras))(*loras)
        elif kinds[name] is c_char_p:
            value = _values.string(name, value)
        elif kinds[name] is c_int32:
            value = _values.integer(name, value)
        elif kinds[name] is c_uint64:
            value = _values.integer(name, value, _values.UINT64)
        elif kinds[name] is c_double:
            value = _values.real(name, value)
        setattr(options, name, value)
    return options


def one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if not isinstance(params, Sequence):
        return [SamplingParams() if params is None else params] * count
    if len(params) != count:
        raise ArgumentError(f"there are {count} prompts, but {len(params)} SamplingParams")
    return params


def schema_json(schema: Any) -> bytes | None:
    is_class = hasattr(schema, "model_json_schema")
    return _values.as_json("json_schema", schema.model_json_schema() if is_class else schema)


def request_options(model: Model, params: SamplingParams, schema: Any = None) -> Any:
    options = _capi.RequestOptions()
    _capi.lib.ingle_request_defaults(model, options)
    _sampling.apply(params, options)
    options.json_schema = schema_json(schema)
    return options


def encode(model: Model, text: str, flags: int) -> list[int]:
    encoded, count = _values.utf8("text", text), c_size_t()
    ids = call(_capi.lib.ingle_tokenize, model, encoded, len(encoded), flags, count)
    try:
        return list(ids[: count.value])
    finally:
        _capi.lib.ingle_free(ids)


def start(model: Model, prompt: Prompt, options: Any) -> Stream:
    ids = _values.tokens(
        encode(model, prompt, _capi.ADD_SPECIAL) if isinstance(prompt, str) else prompt
    )
    return Stream(model, _capi.Prompt(ids, len(ids)), options)


def allow_calls(chat: ChatOptions, options: Any) -> None:
    match choice := chat.get("tool_choice"):
        case "none":
            return
        case None | "auto":
            pass
        case "required":
            options.must_call = True
        case str(name) | {"function": {"name": str(name)}}:
            options.called_tool = _values.string("tool_choice", name)
        case _:
            raise ArgumentError(f"tool_choice names no tool: {choice!r}")
    if chat.get("tools"):
        parallel = chat.get("parallel_tool_calls") in (None, True)
        options.max_calls = -1 if parallel and options.called_tool is None else 1
    elif choice not in (None, "auto"):
        raise ArgumentError(f"tool_choice is {choice!r}, but there are no tools")


def start_chat(model: Model, messages: Any, params: SamplingParams, chat: ChatOptions) -> Stream:
    options = request_options(model, params, chat.get("json_schema"))
    allow_calls(chat, options)
    if (thinking := chat.get("thinking")) not in (None, True, False):
        raise TypeError(f"thinking must be True, False or None, not {thinking!r}")
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    continues = chat.get("continue_final_message", False)
    messages, images, clips = _media.take(messages)
    conversation = _capi.Conversation(
        images=images,
        image_count=len(images),
        audio=clips,
        audio_count=len(clips),
        cache_scope=options.cache_scope,
        messages_json=_values.as_json("messages", messages),
        tools_json=_values.as_json("tools", chat.get("tools") or None),
        variables_json=_values.as_json("template_variables", chat.get("template_variables")),
        thinking={None: 0, True: 1, False: 2}[thinking],
        continue_final_message=continues,
        reasoning_effort=_values.string("reasoning_effort", chat.get("reasoning_effort")),
    )
    prompt = call(_capi.lib.ingle_apply_template, model, conversation)
    try:
        return Stream(model, prompt, options)
    finally:
        _capi.lib.ingle_prompt_free(prompt)


def as_list(prompts: Any) -> tuple[list[Any], bool]:
    """And whether there was just one: a text, or a list of token ids or of messages."""
    if isinstance(prompts, str):
        return [prompts], True
    items = _values.in_order("a prompt must be a string or a list", prompts)
    first = items[0] if items else []
    is_one = not isinstance(first, Sequence) and getattr(first, "ndim", 0) == 0
    return [items] if is_one else items, is_one


def answer(
    model: Model,
    begin: Callable[[int], Stream],
    count: int,
    is_one: bool,
    stream: bool,
    shows: bool,
) -> Any:
    if stream and not is_one:
        raise ArgumentError("stream takes one prompt; several streams run batched too")
    if stream:
        return begin(0)
    outputs = [done.output for done in run_all(begin, count, model.info, is_one, shows)]
    return outputs[0] if is_one else outputs


class LLM:
    """A loaded model. Any number of threads may share it, and their requests are batched."""

    def __init__(
        self,
        model: Path | None = None,
        *,
        on_progress: OnProgress | None = None,
        **settings: Unpack[Settings],
    ) -> None:
        """`model` is a folder, a GGUF file, a name that `ingle list` shows, or a Hugging Face id
        with any quantization such as ":Q4_K_M", which is downloaded unless it is cached.
        `on_progress(file, done_bytes, total_bytes)` follows that, on another thread."""
        self._name = _values.string("model", model)
        self._settings = plain_settings(settings)
        self._on_progress = on_progress
        self._lock = threading.Lock()
        self._loaded: Model | None = None
        self._closed = False
        for note in filter(None, (self.info["device_note"], self.info["quantize_note"])):
            warnings.warn(note, stacklevel=2)

    @property
    def _model(self) -> Model:
        with self._lock:
            if self._closed:
                raise Error("the model has been closed")
            options = None if self._loaded else model_options(self._settings)
            model = self._loaded or load(self._name, options, self._on_progress)
            self._loaded = model
        model.check_process()
        return model

    @property
    def info(self) -> dict[str, Any]:
        """The fields of ingle_model_info, such as family, device, context and weight_bytes."""
        return dict(self._model.info)

    def close(self) -> None:
        """Frees the model, as soon as the requests under way have ended."""
        with self._lock:
            self._loaded, self._closed = None, True

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def transcribe(self, audio: Recording, **options: Unpack[SpeechOptions]) -> Transcript: ...
    @overload
    def transcribe(
        self, audio: list[Recording], **options: Unpack[SpeechOptions]
    ) -> list[Transcript]: ...
    def transcribe(self, audio: Any, **options: Unpack[SpeechOptions]) -> Any:
        """With a Whisper. A recording is a path, a file's bytes, or (samples, sample_rate) with one
        channel of floats. Those of a list run as a batch."""
        refuse_unknown(options, SpeechOptions)
        return _speech.transcribe(self._model, audio, options)

    def tokenize(self, text: str, *, add_special: bool = True, plain: bool = False) -> list[int]:
        """With `plain`, the text of a control token stays text."""
        flags = _capi.ADD_SPECIAL * add_special | _capi.PLAIN_TEXT * plain
        return encode(self._model, text, flags)

    def detokenize(self, tokens: Sequence[int], *, skip_special: bool = False) -> str:
        ids, size, flags = _values.tokens(tokens), c_size_t(), _capi.SKIP_SPECIAL * skip_special
        text = call(_capi.lib.ingle_detokenize, self._model, ids, len(ids), flags, size)
        try:
            return string_at(text, size.value).decode()
        finally:
            _capi.lib.ingle_free(text)

    @overload
    def generate(
        self,
        prompts: Prompt,
        params: Params = None,
        *,
        stream: Literal[True],
        json_schema: Any = None,
        progress: bool = True,
    ) -> Stream: ...
    @overload
    def generate(  # type: ignore[overload-overlap]  # as a str is an Iterable[str]
        self,
        prompts: Prompt,
        params: Params = None,
        *,
        stream: Literal[False] = False,
        json_schema: Any = None,
        progress: bool = True,
    ) -> Output: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        stream: Literal[False] = False,
        json_schema: Any = None,
        progress: bool = True,
    ) -> list[Output]: ...
    @overload
    def generate(
        self,
        prompts: Prompt,
        params: Params = None,
        *,
        stream: bool,
        json_schema: Any = None,
        progress: bool = True,
    ) -> Output | Stream: ...
    def generate(
        self,
        prompts: Any,
        params: Params = None,
        *,
        stream: bool = False,
        json_schema: Any = None,
        progress: bool = True,
    ) -> Any:
        """Continues a text or a list of token ids; or a list of those, batched and in order."""
        model, (items, is_one) = self._model, as_list(prompts)
        own = one_for_each(params, len(items))

        def begin(index: int) -> Stream:
            return start(model, items[index], request_options(model, own[index], json_schema))

        return answer(model, begin, len(items), is_one, stream, progress)

    @overload
    def chat(
        self,
        messages: str | Messages,
        params: Params = None,
        *,
        stream: Literal[True],
        **options: Unpack[ChatOptions],
    ) -> Stream: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: str | Messages,
        params: Params = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> Output: ...
    @overload
    def chat(  # type: ignore[overload-overlap]
        self,
        messages: Iterable[str | Messages],
        params: Params = None,
        *,
        stream: Literal[False] = False,
        **options: Unpack[ChatOptions],
    ) -> list[Output]: ...
    @overload
    def chat(
        self,
        messages: str | Messages,
        params: Params = None,
        *,
        stream: bool,
        **options: Unpack[ChatOptions],
    ) -> Output | Stream: ...
    def chat(
        self,
        messages: Any,
        params: Params = None,
        *,
        stream: bool = False,
        **options: Unpack[ChatOptions],
    ) -> Any:
        """Answers a question or a list of messages in OpenAI's format; or a list of those.
        A message's content may list images: paths, bytes, PIL images or image parts; and
        audio: paths, bytes or audio parts."""
        refuse_unknown(options, ChatOptions)
        model, (items, is_one) = self._model, as_list(messages)
        own = one_for_each(params, len(items))

        def begin(index: int) -> Stream:
            return start_chat(model, items[index], own[index], options)

        return answer(model, begin, len(items), is_one, stream, options.get("progress", True))

    @overload
    def embed(  # type: ignore[overload-overlap]
        self, prompts: Prompt, *, dimensions: int | None = None, **options: Unpack[TextOptions]
    ) -> list[float]: ...
    @overload
    def embed(
        self,
        prompts: Iterable[Prompt],
        *,
        dimensions: int | None = None,
        **options: Unpack[TextOptions],
    ) -> list[list[float]]: ...
    def embed(
        self, prompts: Any, *, dimensions: int | None = None, **options: Unpack[TextOptions]
    ) -> Any:
        """A vector for each, pooled as the checkpoint says; or its first `dimensions` values."""
        refuse_unknown(options, TextOptions)
        model, (items, is_one) = self._model, as_list(prompts)
        _texts.check_dimensions(model, dimensions)
        inputs = _texts.input_options(options)
        request = request_options(model, SamplingParams(lora=options.get("lora")))
        request.embed = True

        def begin(index: int) -> Stream:
            return _texts.start_embedding(model, items[index], inputs, request)

        streams = run_all(begin, len(items), model.info, is_one, options.get("progress", True))
        vectors = [_texts.shorten(done.embedding, dimensions) for done in streams]
        return vectors[0] if is_one else vectors

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        **options: Unpack[TextOptions],
    ) -> list[Ranked]:
        """The documents that answer the query best, the best first."""
        refuse_unknown(options, TextOptions)
        if isinstance(documents, str):
            raise TypeError("documents must be a list of strings, not str")
        model, items = self._model, _values.in_order("documents must be a list", documents)
        kept = len(items) if top_n is None else _values.integer("top_n", top_n, range(2**63))
        question, inputs = _texts.text("query", query), _texts.input_options(options)
        request = request_options(model, SamplingParams(lora=options.get("lora")))
        request.rerank = True

        def begin(index: int) -> Stream:
            document = _texts.text("a document", items[index])
            return _texts.submit(
                model, request, _capi.lib.ingle_pair_prompt, question, document, inputs
            )

        streams = run_all(begin, len(items), model.info, False, options.get("progress", True))
        ranked = [Ranked(index, done.score, items[index]) for index, done in enumerate(streams)]
        return sorted(ranked, key=lambda each: -each.score)[:kept]

    def serve(self, *, block: bool = True, api_key: str | None = None, **flags: Any) -> Server:
        """Runs `ingle serve` on this model and these settings, until Ctrl-C or in the background.
        Keywords are its flags, such as port=0. So that memory holds the model once, this process
        lets go of its copy, and loads it again when it is next used."""
        name = os.fsdecode(self._name) if self._name else _capi.DEFAULT_MODEL
        own = {key: flags.pop(key) for key in Settings.__annotations__ if key in flags}
        settings = plain_settings(self._settings | own)
        chosen = {key: value for key, value in settings.items() if value != 0}  # 0 is the default
        with self._lock:
            self._loaded = None
        server = Server({"model": name, **chosen, **flags}, api_key)
        if block:
            with server:
                server.wait()
        return server
