"""Required calls and schemas on each protocol, from a puppet and from a real model."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel

from agents import (
    REPLIES,
    SKY,
    SUM,
    TEMPLATE,
    THINKING,
    TOOLS,
    body_of,
    every_protocol,
    langchain_loop,
    langchain_models,
)
from protocols import (
    MESSAGES,
    RESPONSES,
    Turn,
)
from puppets import puppet
from serving import CHAT, serve, user
from support import real_model


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, TEMPLATE)) as server:
        yield server


class Verdict(BaseModel):
    why: Literal["so", "not"]
    answer: Literal[3, 4]


@every_protocol
def test_a_schema_applies_after_free_reasoning(server, kind):
    with kind(server, TOOLS) as agent:
        assert agent.parse("why", Verdict, extra_body=THINKING) == Verdict(why="so", answer=4)


@every_protocol
def test_a_call_is_required_after_free_reasoning(server, kind):
    with kind(server, TOOLS) as agent:
        assert agent.say("go", choice="sum") == Turn("Two.", "", [SUM], "calls")
        assert agent.say("why", choice="required", parallel=False).calls in ([SKY], [SUM])


@pytest.mark.parametrize("name, arguments", [SKY, SUM])
def test_only_allowed_tools_are_called(server, name, arguments):
    tools = [{"type": "function", "name": n, "parameters": s} for n, s in TOOLS.items()]
    allowed = {"mode": "required", "tools": [{"type": "function", "name": name}]}
    request = {"tools": tools, "parallel_tool_calls": False, "temperature": 0}
    choice = {"type": "allowed_tools", **allowed}
    [_, item] = server.post(RESPONSES, input="go", tool_choice=choice, **request)["output"]
    assert (item["name"], json.loads(item["arguments"])) == (name, arguments)
    choice = {"type": "allowed_tools", "allowed_tools": allowed | {"mode": "auto"}}
    prompt = server.post("/apply-template", messages=user("a"), tool_choice=choice, **request)
    assert [one for one in TOOLS if one in prompt["prompt"]] == [name]


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_enforced_is_refused(server, stream):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(x"}}}
    shape = {"type": "json_schema", "schema": schema}
    tools = [{"type": "function", "name": "f", "parameters": schema, "strict": True}]
    for path, name, value in (
        (CHAT, "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}),
        (CHAT, "tools", tools),
        (RESPONSES, "text", {"format": shape}),
        (RESPONSES, "tools", tools),
        (MESSAGES, "output_config", {"format": shape}),
    ):
        reply = server.ask(path, body_of(path, user("Hi"), stream=stream, **{name: value}))
        error = reply.data["error"]
        assert (reply.status, error.get("param", name)) == (400, name)
        assert error["message"].startswith(name) and "pattern" in error["message"]


@pytest.fixture(scope="module")
def real():
    with serve(real_model(), "--max-model-len", 1024) as server:
        yield server


@pytest.mark.slow
@every_protocol
def test_a_real_model_is_held_to_a_loop(real, kind):
    with kind(real, TOOLS) as agent:
        first = agent.say("Hello!", choice="sky")
        second = agent.answer(first, "Sunny.", choice="required", parallel=False)
        last = agent.answer(second, "Done.", choice="none", max_tokens=4)
        assert isinstance(agent.parse("Is it so?", Verdict), Verdict)
    assert first == Turn("", "", [SKY], "calls") and second.calls in ([SKY], [SUM])
    assert last.text and not last.calls


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_langchain_holds_a_real_model_to_a_loop(real, protocol):
    model = langchain_models(real)[protocol]()
    turns = langchain_loop(model, "Hello!", [("sky", "Sunny."), ("sum", "Done.")])
    assert turns == [([SKY], ""), ([SUM], "")]
