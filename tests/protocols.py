"""One conversation on each protocol, held through its official SDK as an agent would hold it.

Every reply and every event is also validated, strictly, as it was sent.
"""

import json
from dataclasses import dataclass, field

import anthropic
import openai
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from serving import chunks_of, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
KINDS = [ChatCompletion, ChatCompletionChunk, Message, RawMessageStreamEvent]
ADAPTERS = {kind: TypeAdapter(kind) for kind in [*KINDS, Response, ResponseStreamEvent]}


def unknown_fields(value):
    if isinstance(value, BaseModel):
        return set(value.model_extra) | unknown_fields(list(vars(value).values()))
    return set().union(*map(unknown_fields, value)) if isinstance(value, list) else set()


def valid(kind, data):
    parsed = ADAPTERS[kind].validate_json(json.dumps(data), strict=True)
    # OpenAI sends a custom call's status, which its SDK leaves out.
    assert unknown_fields(parsed) <= {"timings", "reasoning_content", "status"}
    return parsed


def events_of(text):
    """The JSON of each event of a stream whose events have names."""
    *events, rest = text.split("\n\n")
    assert rest == ""
    found = []
    for event in events:
        name, data = event.splitlines()
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def check_messages_stream(text):
    start, *inner, delta, stop = (valid(RawMessageStreamEvent, one) for one in events_of(text))
    assert (start.type, delta.type, stop.type) == ("message_start", "message_delta", "message_stop")
    index, is_open = 0, False
    for event in inner:
        assert (event.index, is_open) == (index, event.type != "content_block_start")
        is_open = event.type != "content_block_stop"
        index += not is_open
    assert not is_open


def check_responses_stream(text):
    events = [valid(ResponseStreamEvent, one) for one in events_of(text)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    created, _, *inner, last = events
    assert (created.type, last.type) == ("response.created", f"response.{last.response.status}")
    done, item = [], None
    for event in inner:
        assert event.output_index == len(done)
        if event.type == "response.output_item.added":
            assert item is None
            item, text = event.item, ""
        elif event.type == "response.output_item.done":
            assert event.item.id == item.id
            assert item.type == "tool_search_call" or content_of(event.item) == text
            done, item = [*done, event.item], None
        else:
            assert event.item_id == item.id
            text += getattr(event, "delta", "")
    assert (done, item) == (last.response.output, None)


def content_of(item):
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content)
    return item.input if item.type == "custom_tool_call" else item.arguments


def checking(sdk, whole, check_stream):
    def check(reply):
        reply.read()
        if reply.status_code != 200:
            return
        if reply.headers["Content-Type"].startswith("text/event-stream"):
            check_stream(reply.text)
        else:
            valid(whole, reply.json())

    return {"http_client": sdk.DefaultHttpxClient(event_hooks={"response": [check]})}


@dataclass
class Turn:
    reasoning: str
    text: str
    calls: list  # of (name, arguments)
    finish: str  # "calls", "end" or "length"
    ids: list = field(default_factory=list, compare=False)
    prompt_tokens: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)


class Agent:
    """`tools` maps names to schemas. `choice` is "auto", "none", "required" or a tool's name."""

    def __init__(self, server, tools, system="Be brief.", stream=True):
        self.url, self.tools, self.system, self.stream = server.url, tools, system, stream
        self.history = []
        self.client = self.connect()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def openai(self, whole, check_stream):
        settings = checking(openai, whole, check_stream)
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0, **settings)

    def say(self, text, **settings):
        self.history += user(text)
        return self.turn(**settings)

    def answer(self, turn, result, **settings):
        self.history += self.results(turn.ids, result)
        return self.turn(**settings)

    def turn(self, choice="auto", parallel=True, max_tokens=400, **extra):
        common = {"model": "any", "extra_body": {"temperature": 0} | extra}
        return self.ask(common, choice, parallel, max_tokens)


class Chat(Agent):
    def connect(self):
        def check_stream(text):
            assert [valid(ChatCompletionChunk, chunk) for chunk in chunks_of(text)]

        return self.openai(ChatCompletion, check_stream)

    def results(self, ids, result):
        return [{"role": "tool", "tool_call_id": one, "content": result} for one in ids]

    def ask(self, request, choice, parallel, max_tokens):
        if choice in self.tools:
            choice = {"type": "function", "function": {"name": choice}}
        request |= {"tool_choice": choice, "parallel_tool_calls": parallel}
        request["messages"] = [{"role": "system", "content": self.system}, *self.history]
        request["tools"] = [
            {"type": "function", "function": {"name": name, "parameters": schema}}
            for name, schema in self.tools.items()
        ]
        route = self.client.chat.completions
        if self.stream:
            usage = {"stream_options": {"include_usage": True}}
            with route.stream(**request, **usage, max_tokens=max_tokens) as stream:
                reply = stream.until_done().current_completion_snapshot
        else:
            reply = route.create(**request, max_tokens=max_tokens)
        message, finish = reply.choices[0].message, reply.choices[0].finish_reason
        self.history.append(message.model_dump(exclude_none=True))
        calls = message.tool_calls or []
        return Turn(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, parsed(call.function.arguments)) for call in calls],
            {"tool_calls": "calls", "stop": "end", "length": "length"}[finish],
            [call.id for call in calls],
            reply.usage.prompt_tokens,
            reply.usage.prompt_tokens_details.cached_tokens,
        )

    def parse(self, question, shape, **extra):
        route = self.client.chat.completions
        reply = route.parse(model="any", messages=user(question), response_format=shape, **extra)
        return reply.choices[0].message.parsed


def parsed(arguments):
    """None for arguments that are broken."""
    try:
        return json.loads(arguments)
    except json.JSONDecodeError:
        return None


class Messages(Agent):
    def connect(self):
        settings = checking(anthropic, Message, check_messages_stream)
        return anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0, **settings)

    def results(self, ids, result):
        return user([{"type": "tool_result", "tool_use_id": one, "content": result} for one in ids])

    def ask(self, request, choice, parallel, max_tokens):
        named = {"type": "tool", "name": choice}
        choice = named if choice in self.tools else {"type": choice.replace("required", "any")}
        request["tool_choice"] = choice | ({} if parallel else {"disable_parallel_tool_use": True})
        request["tools"] = [{"name": n, "input_schema": s} for n, s in self.tools.items()]
        request |= {"system": self.system, "messages": self.history, "max_tokens": max_tokens}
        request["thinking"] = {"type": "adaptive"}
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**request)
        self.history.append({"role": "assistant", "content": reply.content})
        calls = [block for block in reply.content if block.type == "tool_use"]
        return Turn(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            {"tool_use": "calls", "end_turn": "end", "max_tokens": "length"}[reply.stop_reason],
            [call.id for call in calls],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
        )

    def parse(self, question, shape, **extra):
        request = {"model": "any", "messages": user(question), "max_tokens": 400}
        return self.client.messages.parse(**request, output_format=shape, **extra).parsed_output


class Responses(Agent):
    def connect(self):
        return self.openai(Response, check_responses_stream)

    def results(self, ids, result):
        return [{"type": "function_call_output", "call_id": one, "output": result} for one in ids]

    def context(self):
        return {"store": False}

    def remember(self, reply):
        self.history += reply.output

    def ask(self, request, choice, parallel, max_tokens):
        choice = {"type": "function", "name": choice} if choice in self.tools else choice
        request |= {"tool_choice": choice, "parallel_tool_calls": parallel, **self.context()}
        request |= {"instructions": self.system, "input": self.history}
        request["tools"] = [
            {"type": "function", "name": name, "parameters": schema}
            for name, schema in self.tools.items()
        ]
        if self.stream:
            with self.client.responses.stream(**request, max_output_tokens=max_tokens) as stream:
                reply = list(stream)[-1].response
        else:
            reply = self.client.responses.create(**request, max_output_tokens=max_tokens)
        self.remember(reply)
        calls = [item for item in reply.output if item.type == "function_call"]
        arguments = [parsed(call.arguments) for call in calls]
        assert [one is not None for one in arguments] == [c.status == "completed" for c in calls]
        has_called = calls and None not in arguments
        return Turn(
            "".join(content_of(item) for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, one) for call, one in zip(calls, arguments, strict=True)],
            "length" if reply.status == "incomplete" else "calls" if has_called else "end",
            [call.call_id for call in calls],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )

    def parse(self, question, shape, **extra):
        route = self.client.responses
        return route.parse(model="any", input=question, text_format=shape, **extra).output_parsed


class StoredResponses(Responses):
    """Sends only what is new."""

    previous = None

    def context(self):
        return {"previous_response_id": self.previous}

    def remember(self, reply):
        self.previous, self.history = reply.id, []


AGENTS = [Chat, Messages, Responses, StoredResponses]
