"""What agents put into a history beside messages and calls, and what each of those means."""

import json

import anthropic
import pytest

from agents import (
    REPLIES,
    TEMPLATE,
    THINKING,
    TOOLS,
    body_of,
    call,
    parts,
    same_prompt,
    streamed_response,
)
from protocols import MESSAGES, RESPONSES
from puppets import puppet
from serving import serve, user

DOT = {"role": "assistant", "content": "."}  # same_prompt adds it to the body
GAP = "[Part of this message is left out: you can read only text.]"


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, TEMPLATE)) as server:
        yield server


def function(name, **more):
    return {"type": "function", "name": name, "parameters": TOOLS["sum"], **more}


def listed(*names):
    return [
        {"type": "function", "function": {"name": n, "parameters": TOOLS["sum"]}} for n in names
    ]


def revealed(name):
    described = json.dumps(listed(name)[0]["function"], separators=(",", ":"))
    return f"You can now call this tool:\n{described}"


def system(*lines):
    return {"role": "system", "content": "\n".join(lines)}


def can_call(server, path, body, name):
    choice = {"type": "tool" if path == MESSAGES else "function", "name": name}
    reply = server.ask(
        path, body | {"tool_choice": choice, "max_tokens": 1, "max_output_tokens": 1}
    )
    assert reply.status == 200 or reply.data["error"]["message"].startswith("tool_choice")
    return reply.status == 200


# ---- Codex's search for tools

SEARCH = {"type": "tool_search", "execution": "client", "parameters": TOOLS["sum"]}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
GET = {"type": "function", "name": "get", "defer_loading": True, "parameters": NUMBER}
DATABASE = {"type": "namespace", "name": "mcp__db", "description": "", "tools": [GET]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("store", [False, True])
def test_a_search_loads_tools_and_keeps_the_prefix(server, stream, store):
    def ask(**body):
        body |= {"tools": [SEARCH], "instructions": f"{stream} {store}", "store": store}
        return streamed_response(server, **body) if stream else server.post(RESPONSES, **body)

    first = ask(input="find")
    [search] = first["output"]
    assert (search["type"], search["execution"]) == ("tool_search_call", "client")
    assert search["arguments"] == {"query": "é"}
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [DATABASE]}
    if store:
        second = ask(input=[found], previous_response_id=first["id"])
        again = ask(input="]}}", previous_response_id=second["id"])
    else:
        second = ask(input=[*user("find"), search, found])
        again = ask(input=[*user("find"), search, found, *second["output"], *user("]}}")])
    for before, reply in ((first, second), (second, again)):
        [item] = reply["output"]
        assert (item["namespace"], item["name"], item["arguments"]) == (
            "mcp__db",
            "get",
            '{"n": 4}',
        )
        cached = reply["usage"]["input_tokens_details"]["cached_tokens"]
        assert cached > before["usage"]["input_tokens"] - 16


def test_a_tool_is_deferred_only_if_the_client_can_find_it(server):
    tools = [function("f"), function("g", defer_loading=True)]
    search = {"type": "tool_search_call", "call_id": "c", "arguments": {"query": "g"}}
    found = {"type": "tool_search_output", "call_id": "c", "tools": tools[1:]}
    items = [*user("a"), search, found, search, found, search, found | {"tools": []}]
    history = user("a")
    for text in (revealed("g"), "You can now call this tool:\ng", "No tools were found."):
        history += [{"role": "assistant", "tool_calls": [call("tool_search", {"query": "g"})]}]
        history += [{"role": "tool", "content": text}]
    body = {"input": items, "tools": [*tools, SEARCH]}
    same_prompt(server, RESPONSES, body, [*history, DOT], tools=listed("f", "tool_search"))
    body = {"input": user("a"), "tools": [*tools, {"type": "tool_search"}]}
    same_prompt(server, RESPONSES, body, [*user("a"), DOT], tools=listed("f", "g"))


def test_a_search_can_be_required_and_a_cut_one_is_only_text(server):
    request = {"tools": [function("sum"), SEARCH], "input": "find"}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "tool_search"}]}
    reply = streamed_response(server, **request, tool_choice=choice, parallel_tool_calls=False)
    assert [item["arguments"] for item in reply["output"]] == [{"n": 4}]
    reply = streamed_response(server, **request, max_output_tokens=45)
    assert [item["type"] for item in reply["output"]] == ["message"]


# ---- Changes in mid-conversation


def update(**settings):
    return {"type": "configuration_update", **settings}


def test_tools_come_and_go_on_responses(server):
    space = {"type": "namespace", "name": "os", "tools": [function("ls")]}
    more = {"type": "additional_tools", "role": "developer"}
    start = [more | {"tools": [function("f"), space]}, *user("a"), DOT]
    gone = "You can no longer call "
    swap = {"remove": [{"type": "function", "name": "f"}], "add": [{"definition": function("g")}]}
    for changes, lines, names in [
        ([more | {"tools": [function("g")]}], [revealed("g")], ["f", "os__ls", "g"]),
        ([update(tools=swap)], [gone + "this tool:\nf", revealed("g")], ["os__ls", "g"]),
        (
            [update(tools={"remove": [space]})],
            [gone + "the tools whose names begin with os__."],
            ["f"],
        ),
        (
            [update(tools={"replace": [{"reference": {"type": "namespace", "name": "os"}}]})],
            [
                gone + "the tools that you were given before.",
                "You can now call the tools whose names begin with os__.",
            ],
            ["os__ls"],
        ),
    ]:
        body = {"input": start + changes}
        history = [*user("a"), DOT, system(*lines), DOT]
        same_prompt(server, RESPONSES, body, history, tools=listed("f", "os__ls"))
        assert [n for n in ("f", "os__ls", "g") if can_call(server, RESPONSES, body, n)] == names


def test_changes_of_tools_are_limited(server):
    tools = [{"type": "function", "name": f"{n:01000}"} for n in range(1000)]
    items = [update(tools={"replace": []})] * 100 + user("a")
    assert "past the limit" in server.refusal(RESPONSES, input=items, tools=tools).message


def test_tools_come_and_go_on_messages(server):
    def change(kind, name):
        return {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": name}}

    changes = [change("removal", "f"), change("removal", "g"), change("addition", "g")]
    changes += [change("addition", "web_search")]
    body = {"messages": [*user("a"), {"role": "system", "content": changes}], **THINKING}
    body["tools"] = [{"name": name, "input_schema": TOOLS["sum"]} for name in "fg"]
    lines = [f"You can no longer call this tool:\n{name}" for name in "fg"]
    history = [*user("a"), system(*lines, "You can now call this tool:\ng"), DOT]
    same_prompt(server, MESSAGES, body, history, tools=listed("f", "g"))
    assert [name for name in "fg" if can_call(server, MESSAGES, body, name)] == ["g"]


def test_the_last_update_sets_the_effort_and_the_format(server):
    def said(*items, **fields):
        reply = server.post(RESPONSES, input=list(items), max_output_tokens=30, **fields)
        return "".join(i["content"][0]["text"] for i in reply["output"] if i["type"] == "message")

    off, on = (update(reasoning={"effort": effort}) for effort in ("none", "high"))
    assert said(on, *user("?"), off, reasoning={"effort": "high"}) == "Plain."
    assert said(off, *user("?"), on) == ""
    shape = {"format": {"type": "json_schema", "name": "n", "schema": {"enum": [7]}}}
    assert said(update(text=shape), off, *user("done")).strip() == "7"
    assert said(update(text={"format": {"type": "text"}}), *user("done"), text=shape) == "All fine."


def test_a_system_message_can_be_for_one_turn(server):
    note = system("Hurry.") | {"clear_at": "next_user_message"}
    body = {"messages": [*user("a"), note], **THINKING}
    same_prompt(server, MESSAGES, body, [*user("a"), DOT])
    counts = [
        server.post(f"{MESSAGES}/count_tokens", messages=[*user("a"), last])["input_tokens"]
        for last in (note, system("Hurry."), {"role": "system", "output_config": {"effort": "low"}})
    ]
    assert counts[0] == counts[1] > counts[2]


def test_a_summary_replaces_what_came_before(server):
    blocks = [{"type": "compaction", "content": "Much."}, *parts("text", "b")]
    failed = {"role": "assistant", "content": [{"type": "compaction", "content": None}]}
    messages = [*user("x" * 5000), DOT | {"content": blocks}, *user("c"), failed]
    history = [system("s"), *user("A summary of the conversation so far:\nMuch.")]
    history += [DOT | {"content": "b"}, *user("c"), DOT]
    same_prompt(server, MESSAGES, {"system": "s", "messages": messages, **THINKING}, history)


# ---- Other speakers


def test_other_agents_and_unasked_outputs_speak_as_the_user(server):
    sealed = [{"type": "encrypted_content", "encrypted_content": t} for t in ("Do it.", "gAAAAB")]
    message = {"type": "agent_message", "author": "/root", "recipient": "/root/aide"}
    output = {"type": "function_call_output", "name": "timer", "output": "Rang."}
    items = [message | {"content": parts("input_text", "Payload:") + sealed}, output]
    items += [{"type": "function_call", "call_id": "c", "name": "timer", "arguments": "{}"}, output]
    text = f"Message from /root to /root/aide:\nPayload:\nDo it.\n{GAP}\nOutput of timer:\nRang."
    history = [*user(text), {"role": "assistant", "tool_calls": [call("timer", {})]}]
    history += [{"role": "tool", "content": "Rang."}, DOT]
    same_prompt(server, RESPONSES, {"input": items}, history)


def test_the_work_of_hosted_tools_is_shown_as_calls(server):
    history = [*user("a"), {"role": "assistant", "tool_calls": [call("f", {"n": 4})]}]
    history += [{"role": "tool", "content": "Five."}, DOT]
    item = {"type": "mcp_call", "id": "m", "name": "f", "arguments": '{"n":4}', "output": "Five."}
    same_prompt(server, RESPONSES, {"input": [*user("a"), item]}, history)
    blocks = [{"type": "mcp_tool_use", "id": "m", "name": "f", "input": {"n": 4}}]
    blocks += [{"type": "mcp_tool_result", "tool_use_id": "m", "content": "Five."}]
    body = {"messages": [*user("a"), DOT | {"content": blocks}], **THINKING}
    same_prompt(server, MESSAGES, body, history)


@pytest.mark.parametrize(
    "kind", ["compaction", "compaction_summary", "context_compaction", "compaction_trigger", "new"]
)
def test_an_item_that_we_cannot_act_on_is_refused_only_as_the_last(server, kind):
    item = {"type": kind, "encrypted_content": "gAAAAB"}
    assert server.refusal(RESPONSES, input=[*user("a"), item]).message.startswith("input[1].type")
    server.post(RESPONSES, input=[*user("a"), item, *user("b")])


# ---- Images

IMAGES = {
    MESSAGES: {"type": "image", "source": {"type": "base64", "data": "AAAA"}},
    RESPONSES: {"type": "input_image", "image_url": "data:image/png;base64," + "A" * 100000},
}


@pytest.mark.parametrize("path", IMAGES)
def test_an_image_is_refused_in_the_question_and_noted_in_the_past(server, path):
    question = user([IMAGES[path]])
    reply = server.ask(path, body_of(path, [*question, system("late")]))
    assert reply.status == 400 and "only text" in reply.text
    # Claude Code needs these words, or it sends the image again with every question.
    assert path != MESSAGES or "Could not process image" in reply.text
    body = {"messages" if path == MESSAGES else "input": question, **THINKING}
    same_prompt(server, path, body, [*user(GAP), DOT])


def test_a_file_beside_a_result_is_noted(server):
    blocks = [{"type": "tool_result", "tool_use_id": "c"}, IMAGES[MESSAGES], *parts("text", "done")]
    reply = server.post(MESSAGES, **body_of(MESSAGES, user(blocks), **THINKING))
    assert reply["content"][0]["text"] == "All fine."


def test_an_image_takes_no_room_in_the_store():
    with serve(puppet(REPLIES, TEMPLATE), "--response-store-size", "64kB") as server:
        reply = server.post(RESPONSES, input=user([IMAGES[RESPONSES]]) + user("done"))
        assert server.ask(f"{RESPONSES}/{reply['id']}").status == 200


# ---- Replies


@pytest.mark.parametrize(
    "tool, inputs",
    [
        ({"input_schema": {"required": ["at"]}}, [{}]),
        ({"input_schema": {}}, []),
        ({"input_schema": {}, "eager_input_streaming": True}, [{"at": "/tmp/"}]),
    ],
)
def test_the_sdk_cannot_complete_a_broken_call(server, tool, inputs):
    request = body_of(
        MESSAGES, user("half"), model="any", tools=[{"name": "rm"} | tool], **THINKING
    )
    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
        client.messages.stream(**request) as stream,
    ):
        *calls, text = stream.get_final_message().content
    assert [one.input for one in calls] == inputs and text.text.endswith('"keep":')


def test_a_prewarming_request_only_fills_the_cache(server):
    request = {"input": "Warm this prompt up. done"}
    reply = streamed_response(server, **request, prompt_cache_options={"prewarm": True})
    assert (reply["status"], reply["output"]) == ("completed", [])
    assert server.post(RESPONSES, **request)["usage"]["input_tokens_details"]["cached_tokens"] >= 32


def test_all_that_describes_a_tool_is_shown(server):
    def shown(name, description):
        function = {"name": name, "description": description, "parameters": TOOLS["sum"]}
        return [{"type": "function", "function": function}]

    tool = {"name": "f", "input_schema": TOOLS["sum"], "input_examples": [{"n": 4}]}
    body = {"messages": user("a"), "tools": [tool], **THINKING}
    tools = shown("f", 'Examples of arguments: [{"n":4}]')
    same_prompt(server, MESSAGES, body, [*user("a"), DOT], tools=tools)
    space = {"type": "namespace", "name": "os", "description": "Careful."}
    space["tools"] = [function("ls", description="Lists."), function("rm")]
    tools = shown("os__ls", "Lists.\nAbout the tools of os: Careful.") + listed("os__rm")
    body = {"input": user("a"), "tools": [space]}
    same_prompt(server, RESPONSES, body, [*user("a"), DOT], tools=tools)
