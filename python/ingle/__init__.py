"""Run Hugging Face and MLX language models.

import ingle

llm = ingle.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
print(llm.chat("Why is the sky blue?").text)
"""

from . import _capi
from ._errors import (
    ArgumentError,
    ContextError,
    DeviceError,
    Error,
    NotFoundError,
    OutOfMemoryError,
)
from ._llm import LLM
from ._outputs import Chunk, Output, Ranked, TokenLogprob, ToolCall, Usage
from ._requests import Stream
from ._sampling import SamplingParams
from ._server import Server
from ._speech import Segment, Transcript

__version__: str = _capi.lib.ingle_version().decode()
__all__ = [
    "LLM",
    "ArgumentError",
    "Chunk",
    "ContextError",
    "DeviceError",
    "Error",
    "NotFoundError",
    "OutOfMemoryError",
    "Output",
    "Ranked",
    "SamplingParams",
    "Segment",
    "Server",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "Transcript",
    "Usage",
]
