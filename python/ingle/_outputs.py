"""What a model gives back."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from ._errors import Error

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens, in that order."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    first_token_seconds: float = 0
    decode_seconds: float = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed answer. It has one of these three."""

    text: str = ""
    reasoning: str = ""
    tool_call: ToolCall | None = None


@dataclass(frozen=True)
class Ranked:
    """A document, and how well it answers a query."""

    index: int
    score: float
    """From 0 to 1."""
    document: str


@dataclass
class Output:
    """An answer. As a string, it is its text."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    """None until the answer has ended."""
    tokens: list[int] = field(default_factory=list, repr=False)
    logprobs: list[TokenLogprob] = field(default_factory=list, repr=False)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list, repr=False)
    """For each token of the prompt after the first."""
    usage: Usage = Usage()

    def __str__(self) -> str:
        return self.text

    def json(self) -> Any:
        """The value of a structured answer."""
        if self.finish_reason == "length":
            raise Error("the answer was cut short, so its JSON is not whole; raise max_tokens")
        return json.loads(self.text)

    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        for made in self.tool_calls:
            arguments = json.dumps(made.arguments, ensure_ascii=False)
            function = {"name": made.name, "arguments": arguments}
            entry = {"id": made.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(entry)
        return message
