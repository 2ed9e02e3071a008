"""Calls that are broken or take free text, as the clients of OpenAI's protocols see them."""

import json

import openai
import pytest

from agents import BROKEN, REPLIES, TEMPLATE, langchain_models
from puppets import puppet
from serving import CHAT, serve, user

RULES = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[ab]+"}}
FIX = {"type": "custom", "custom": {"name": "fix", "description": "Mends.", "format": RULES}}
LS = {"type": "function", "function": {"name": "os__ls"}}


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, TEMPLATE)) as running:
        yield running


@pytest.fixture
def chat(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions


@pytest.mark.parametrize("protocol", ["chat", "responses"])
@pytest.mark.parametrize("question", ["break", "half"])
def test_langchain_does_not_run_a_broken_call(server, protocol, question):
    model = langchain_models(server)[protocol]().bind_tools([LS])
    first, *rest = model.stream(question)
    reply = sum(rest, first)
    assert (reply.tool_calls, len(reply.invalid_tool_calls)) == ([], 1)
    assert question != "break" or reply.text == BROKEN


def test_a_custom_tool_is_called_with_its_text(server, chat):
    body = {"model": "any", "messages": user("edit"), "tools": [FIX, LS]}
    [choice] = chat.create(**body).choices
    fix, ls = choice.message.tool_calls
    assert (fix.type, fix.custom.name, fix.custom.input) == ("custom", "fix", 'a\n"b')
    assert (ls.function.name, choice.finish_reason) == ("os__ls", "tool_calls")
    chunks = [chunk.choices[0].delta.to_dict() for chunk in chat.create(**body, stream=True)]
    first, second, *_ = (call for delta in chunks for call in delta.get("tool_calls", []))
    assert (first["index"], first["custom"], second["index"]) == (0, fix.custom.to_dict(), 1)

    body["messages"] += [choice.message.to_dict()]
    prompt = server.post("/apply-template", **body)["prompt"]
    assert all(text in prompt for text in ("Mends.", "[ab]+", json.dumps({"input": 'a\n"b'})))


def test_a_custom_tool_may_be_forced(chat):
    choice = {"type": "custom", "custom": {"name": "fix"}}
    reply = chat.create(model="any", messages=user("edit"), tools=[LS, FIX], tool_choice=choice)
    assert [call.custom.input for call in reply.choices[0].message.tool_calls] == ['a\n"b']


def test_a_broken_custom_call_is_only_text(server):
    message = server.post(CHAT, messages=user("spoil"), tools=[FIX])["choices"][0]["message"]
    assert "tool_calls" not in message and "oops" in message["content"]


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"tools": [{"type": "function", "function": {}}]}, "tools"),
        ({"tools": [{"function": {"name": "a b", "strict": True}}]}, "tools"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_json": {"not": {}}}, "guided_json"),
    ],
)
def test_the_field_at_fault_is_named(server, fields, param):
    error = server.refusal(CHAT, messages=user("go"), **fields)
    assert error.param == param and error.message.startswith(param)
