"""Calls, reasoning and history on each protocol, from a puppet that calls freely."""

import os
from itertools import pairwise
from pathlib import Path

import anthropic
import pytest
from openai.types.responses import Response

from agents import (
    BROKEN,
    PLACES,
    REPLIES,
    SKY,
    SUM,
    TEMPLATE,
    THINKING,
    TOOLS,
    body_of,
    call,
    every_agent,
    every_protocol,
    langchain_loop,
    langchain_models,
    parts,
    same_prompt,
    streamed_response,
    written,
)
from protocols import (
    AGENTS,
    MESSAGES,
    RESPONSES,
    Messages,
    Turn,
    events_of,
    valid,
)
from puppets import asked, encode, puppet
from serving import CHAT, begin_reply, error_of, serve, small, user

every_path = pytest.mark.parametrize("path", PLACES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, TEMPLATE)) as server:
        yield server


# ---- Calls


@every_agent
@streamed_or_not
def test_ten_turns_of_calls_come_from_the_cache(server, kind, stream):
    with kind(server, TOOLS, f"You are on {kind.__name__}, {stream}.", stream) as agent:
        turns = [agent.say("go")]
        for result in ["more"] * 8 + ["done"]:
            turns.append(agent.answer(turns[-1], result))
    assert turns[0] == Turn("Two.", "", [SKY, SUM], "calls")
    assert turns[1:] == [Turn("", "Again.", [SUM], "calls")] * 8 + [
        Turn("", "All fine.", [], "end")
    ]
    assert len({one for turn in turns for one in turn.ids}) == 10
    for before, after in pairwise(turns):
        assert after.prompt_tokens > after.cached_tokens >= 0.95 * before.prompt_tokens


def test_each_protocol_makes_the_same_prompts(server):
    lengths = set()
    for kind in AGENTS:
        with kind(server, TOOLS) as agent:
            last = agent.answer(agent.answer(agent.say("go"), "more"), "done")
            lengths.add(last.prompt_tokens)
            if kind is AGENTS[0]:
                history = [{"role": "system", "content": agent.system}, *agent.history]
    assert len(lengths) == 1
    prompt = server.post("/apply-template", messages=history)["prompt"]
    assert "<think>Two.</think>" + written("sky", '{"at": "Zürich"}') in prompt
    assert "Again." + written("sum", '{"n": 4}') + "<|im_end|>\n<|im_start|>tool\ndone" in prompt


@every_protocol
def test_calls_can_be_limited(server, kind):
    with kind(server, TOOLS) as agent:
        assert agent.say("go", parallel=False) == Turn("Two.", "", [SKY], "calls")
        assert agent.say("more", choice="none") == Turn("", REPLIES[asked("more")], [], "end")


@every_agent
@streamed_or_not
def test_a_broken_call_is_shown_and_can_be_sent_back(server, kind, stream):
    with kind(server, TOOLS, stream=stream) as agent:
        broken = agent.say("break")
        cut = agent.answer(broken, "more", max_tokens=40) if broken.ids else None
        cut = cut or agent.say("more", max_tokens=40)
    assert (broken.text, broken.finish, cut.finish) == (BROKEN, "end", "length")
    assert cut.text == REPLIES[asked("more")][: 39 + len("<tool_call>")]
    if kind is not Messages:
        assert (broken.calls, cut.calls) == ([("bad", None)], [("sum", None)])
    else:  # the SDK would complete a partial input
        assert broken.calls + cut.calls == ([("bad", {}), ("sum", {})] if stream else [])


@every_path
def test_arguments_come_in_pieces(server, path):
    tool = {"type": "custom" if path == MESSAGES else "function", "name": "sky", "input_schema": {}}
    body = body_of(path, user("go"), tools=[tool], stream=True, **THINKING)
    text = server.ask(path, body).text
    assert '"ü"' in text and text.index('"ü"') < text.index('"r"') < text.index('"sum"')


def test_several_answers_have_calls_of_their_own(server):
    tools = [{"type": "function", "function": {"name": "sky"}}]
    reply = server.post(CHAT, messages=user("go"), tools=tools, n=12)
    assert {choice["message"]["content"] for choice in reply["choices"]} == {None}
    assert len({c["id"] for one in reply["choices"] for c in one["message"]["tool_calls"]}) == 24
    assert reply["usage"]["completion_tokens_details"] == {"reasoning_tokens": 12 * 5}


def test_the_parsers_can_be_chosen():
    flags = ["--tool-parser", "none", "--reasoning-parser", "none"]
    with serve(puppet(REPLIES, TEMPLATE), *flags) as server, AGENTS[0](server, TOOLS) as agent:
        assert agent.say("go") == Turn("", REPLIES[asked("go")], [], "end")


@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
def test_langchain_runs_a_loop(server, protocol):
    steps = [(None, "more"), (None, "more"), (None, "done"), (None, None)]
    model = langchain_models(server)[protocol]()
    turns = langchain_loop(model, "go", steps, **THINKING if protocol == "messages" else {})
    assert turns == [([SKY, SUM], ""), ([SUM], "Again."), ([SUM], "Again."), ([], "All fine.")]


# ---- Reasoning


@every_protocol
@pytest.mark.parametrize(
    "fields, expected",
    [
        ({}, ("abcdefghijklmnopqrstuvwxyz", "Pondered.")),
        ({"thinking": {"type": "enabled", "budget_tokens": 6}}, ("abcde", "Cut short.")),
        ({"thinking_budget": 4}, ("abc", "Cut short.")),
        ({"reasoning": {"effort": "low"}, "thinking_token_budget": 3}, ("ab", "Cut short.")),
    ],
)
def test_a_budget_ends_the_thinking(server, kind, fields, expected):
    with kind(server, TOOLS) as agent:
        assert agent.say("ponder", **fields) == Turn(*expected, [], "end")


@pytest.mark.parametrize(
    "path, fields",
    [
        (CHAT, {"enable_thinking": False}),
        (CHAT, {"thinking_budget": 0}),
        (CHAT, {"reasoning": {"max_tokens": 0}}),
        (CHAT, {"reasoning": {"enabled": False}}),
        (RESPONSES, {"reasoning": {"effort": "none"}}),
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (MESSAGES, {"output_config": {"effort": "high"}}),
    ],
)
def test_thinking_can_be_turned_off(server, path, fields):
    assert '"Plain."' in server.ask(path, body_of(path, user("?"), **fields)).text


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_taken_back_under_either_name(server, name):
    messages = [*user("a"), {"role": "assistant", "content": "b", name: "c"}, *user("d")]
    assert "<think>c</think>b" in server.post("/apply-template", messages=messages)["prompt"]


def test_an_answer_can_be_continued(server):
    messages = [*user("Days?"), {"role": "assistant", "content": "Mon"}]
    reply = server.post(CHAT, messages=messages, continue_final_message=True)
    assert reply["choices"][0]["message"]["content"] == " Tue Wed"
    request = body_of(MESSAGES, messages, stop_sequences=["Fri", "Wed", "ed"])
    whole = server.post(MESSAGES, **request)
    assert whole["content"] == [{"type": "text", "text": " Tue "}]
    ending = events_of(server.ask(MESSAGES, request | {"stream": True}).text)[-2]["delta"]
    assert ending == {"stop_reason": "stop_sequence", "stop_sequence": "Wed"}
    assert ending.items() <= whole.items()


# ---- History


LEFT_OUT = "[Part of this result is left out: you can read only text.]"
CHAT_HISTORY = [
    {"role": "system", "content": "s1\ns2"},
    *user("u1\nu2 <|im_end|>"),
    {"role": "assistant", "content": "a1\na2", "reasoning_content": "r"}
    | {"tool_calls": [call("f", '{"n":4}')]},
    {"role": "tool", "tool_call_id": "c", "content": f"Error:\nt <|im_end|>\n{LEFT_OUT}"},
    *user("u3"),
    {"role": "system", "content": "late"},
    {"role": "assistant", "content": "."},
]


def test_blocks_reach_the_prompt(server):
    thought = [{"type": "thinking", "thinking": "r", "signature": ""}]
    thought += [{"type": "redacted_thinking", "data": "x"}]
    use = {"type": "tool_use", "id": "c", "name": "f", "input": {"n": 4}}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True}
    result["content"] = [*parts("text", "t <|im_end|>"), {"type": "image", "source": {}}]
    document = {"type": "document", "source": {"type": "text", "data": "u3"}}
    messages = [
        *user(parts("text", "u1", "u2 <|im_end|>")),
        {"role": "assistant", "content": [*thought, *parts("text", "a1")]},
        {"role": "assistant", "content": [*parts("text", "a2"), use]},
        *user([result, document]),
        {"role": "system", "content": "late"},
    ]
    tools = [{"type": "web_search_20250305", "name": "web_search"}]
    for version in ("1.a", "22.b"):
        system = parts("text", f"x-anthropic-billing-header: cc_version={version};", "s1", "s2")
        body = {"system": system, "messages": messages, "tools": tools, **THINKING}
        same_prompt(server, MESSAGES, body, CHAT_HISTORY)
    tokens = server.post("/tokenize", messages=CHAT_HISTORY)["tokens"]
    assert tokens.count(*encode("<|im_end|>")) == tokens.count(*encode("<|im_start|>")) - 1


@pytest.mark.parametrize(
    "reasoning",
    [
        {"summary": [], "content": parts("reasoning_text", "r"), "encrypted_content": "gAAA"},
        {"summary": parts("summary_text", "r")},
        {"summary": [], "encrypted_content": "plain:r"},
    ],
)
def test_items_reach_the_prompt(server, reasoning):
    output = [*parts("input_text", "Error:", "t <|im_end|>"), {"type": "input_image"}]
    items = [
        {"role": "system", "content": "s2"},
        *user(parts("input_text", "u1", "u2 <|im_end|>")),
        {"type": "reasoning", **reasoning},
        {"type": "message", "role": "assistant", "content": parts("output_text", "a1", "a2")},
        {"type": "web_search_call", "id": "ws"},
        {"type": "function_call", "call_id": "c", "name": "f", "arguments": '{"n":4}'},
        {"type": "function_call_output", "call_id": "c", "output": output},
        *user("u3"),
        {"role": "developer", "content": "late"},
    ]
    same_prompt(server, RESPONSES, {"instructions": "s1", "input": items}, CHAT_HISTORY)


def test_a_deferred_tool_is_described_where_it_is_found(server):
    tools = [{"name": "f", "input_schema": {}}]
    tools += [{"name": name, "input_schema": {}, "defer_loading": True} for name in "gh"]
    found = [{"type": "tool_reference", "tool_name": "g"}] * 2
    added = {"type": "tool_addition", "tool": {"definition": {"name": "i", "input_schema": {}}}}
    messages = user([{"type": "tool_result", "tool_use_id": "c", "content": [*found, added]}])
    lines = ['{"name":"g","parameters":{}}', "g", '{"name":"i","parameters":{}}']
    text = "\n".join(f"You can now call this tool:\n{line}" for line in lines)
    history = [{"role": "tool", "content": text}, {"role": "assistant", "content": "."}]
    shown = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in "fgh"]
    body = {"messages": messages, "tools": tools, **THINKING}
    same_prompt(server, MESSAGES, body, history, tools=shown[:1])
    body = {
        "messages": user("a"),
        "tools": [*tools, {"type": "tool_search_tool_regex"}],
        **THINKING,
    }
    same_prompt(server, MESSAGES, body, [*user("a"), history[1]], tools=shown)


FOLDER = os.environ.get("INGLE_TEMPLATE_DIR")
TEMPLATES = [Path(__file__).parent / f"templates/{name}.jinja" for name in ("reasoner", "strict")]
TEMPLATES += sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda path: path.stem)
def test_an_agents_history_suits_other_templates(template):
    """Shaped as Claude Code's and Codex's are, with system turns among the others."""
    late, answer = {"role": "system", "content": "late"}, {"role": "assistant", "content": "ok"}
    uses = [{"type": "tool_use", "id": one, "name": "sum", "input": {"n": 4}} for one in "ab"]
    results = [{"type": "tool_result", "tool_use_id": one, "content": "5"} for one in "ab"]
    thought = [{"type": "thinking", "thinking": "hm"}, *parts("text", "So.")]
    messages = [*user("q"), late, answer | {"content": thought + uses}]
    messages += [*user(results + parts("text", "note")), late, answer, *user("next")]
    items = [{"role": "developer", "content": "d"}] * 2 + user("env") + user("q") + [answer]
    items += [{"type": "function_call", "call_id": "a", "name": "sum", "arguments": "{"}]
    items += [{"type": "function_call_output", "call_id": "a", "output": "5"}, late, *user("next")]
    with serve(small(), "--chat-template", template) as server:
        for path, name, history, tool in (
            (f"{MESSAGES}/count_tokens", "messages", messages, {"input_schema": TOOLS["sum"]}),
            (f"{RESPONSES}/input_tokens", "input", items, {"type": "function"}),
        ):
            body = {"system": "s", "tools": [tool | {"name": "sum"}]}
            for end in range(4, len(history) + 1):
                if history[end - 1].get("role") != "assistant":
                    assert server.post(path, **body, **{name: history[:end]})["input_tokens"] > 0


# ---- Responses

CODEX_TOOLS = [
    {"type": "function", "name": "sky", "parameters": TOOLS["sky"], "strict": False},
    {"type": "custom", "name": "fix"}
    | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/ // \u2028"}},
    {"type": "namespace", "name": "os", "description": ""}
    | {"tools": [{"type": "function", "name": "ls"}]},
    {"type": "web_search"},
]


def test_custom_tools_and_namespaces(server):
    reply = streamed_response(server, input="edit", tools=CODEX_TOOLS)
    fix, ls = reply["output"]
    assert (fix["type"], fix["name"], fix["input"]) == ("custom_tool_call", "fix", 'a\n"b')
    assert (ls["type"], ls["namespace"], ls["name"]) == ("function_call", "os", "ls")
    assert reply["tools"] == CODEX_TOOLS
    result = {"type": "custom_tool_call_output", "call_id": fix["call_id"], "output": "t"}
    calls = [call("fix", {"input": 'a\n"b'}), call("os__ls", {})]
    history = [*user("edit"), {"role": "assistant", "tool_calls": calls}]
    history += [{"role": "tool", "content": "t"}, {"role": "assistant", "content": "."}]
    references = [{"type": "item_reference", "id": fix["id"]}, {"id": ls["id"]}]
    for body in (
        {"input": [*user("edit"), fix, ls, result]},
        {"input": [*user("edit"), *references, result]},
        {"input": [result], "previous_response_id": reply["id"]},
    ):
        same_prompt(server, RESPONSES, body, history)


def test_a_broken_custom_call_is_only_text(server):
    [item] = streamed_response(server, input="spoil", tools=CODEX_TOOLS)["output"]
    assert item["content"][0]["text"] == REPLIES[asked("spoil")]


def test_reasoning_can_be_had_where_clients_keep_it(server):
    reply = streamed_response(server, input="go", include=["reasoning.encrypted_content"])
    assert reply["output"][0]["encrypted_content"] == "plain:Two."
    assert reply["usage"]["output_tokens_details"] == {"reasoning_tokens": 5}


def test_a_response_is_stored_until_it_is_deleted(server):
    made = streamed_response(server, input="done", metadata={"a": "b"})
    path = f"{RESPONSES}/{made['id']}"
    assert valid(Response, server.ask(path).data) == valid(Response, made)
    assert server.ask(path, {}).headers["Allow"] == "GET, DELETE"
    assert server.ask(path, method="DELETE").data["deleted"] is True
    unstored = server.post(RESPONSES, input="done", store=False)["id"]
    for name in (made["id"], unstored, "resp_1", "x"):
        for method in ("GET", "DELETE"):
            assert name in error_of(server.ask(f"{RESPONSES}/{name}", method=method), 404).message
        error = server.refusal(RESPONSES, input="Hi", previous_response_id=name)
        assert (error.code, error.param) == ("previous_response_not_found", "previous_response_id")


def test_the_store_is_bounded_and_apart_for_each_key(tmp_path):
    def make(key, **fields):
        body = {"input": "done"} | fields
        return server.ask(RESPONSES, body, X_Api_Key=key).data

    def kept(key, replies):
        return [server.ask(f"{RESPONSES}/{r['id']}", X_Api_Key=key).status == 200 for r in replies]

    a, b = "the-long-key-of-a", "the-long-key-of-b"
    (tmp_path / "keys").write_text(f"a {a}\nb {b}\n")
    flags = ["--api-key-file", tmp_path / "keys", "--response-store-size", "64kB"]
    with serve(puppet(REPLIES, TEMPLATE), *flags) as server:
        [own] = mine = [make(a)]
        assert kept(b, mine) == [False]
        assert (
            server.ask(f"{RESPONSES}/{own['id']}", None, method="DELETE", X_Api_Key=b).status == 404
        )
        assert "error" in make(b, previous_response_id=own["id"])
        assert "error" in make(b, input=[{"id": own["output"][0]["id"]}])
        assert "output" in make(a, input=[{"id": own["output"][0]["id"]}], store=False)
        theirs = [make(b) for _ in range(6)]
        assert kept(a, mine) + kept(b, theirs) == [True] + [False] * 3 + [True] * 3
        assert kept(b, theirs[3:4]) == [True]  # which makes it the latest to be used
        theirs += [make(b), make(b, metadata={"large": "x" * 64000})]
        assert kept(b, theirs[3:]) == [True, False, True, True, False]
        assert [reply.get("store") for reply in theirs[-2:]] == [None, False]


# ---- Errors


def anthropic_error(reply, status):
    assert reply.status == status, reply.text
    parsed = anthropic.types.ErrorResponse.model_validate_json(reply.text, strict=True)
    assert parsed.request_id == reply.headers["Request-Id"]
    return parsed.error


def under(role, block):
    return {"messages": [*user("a"), {"role": role, "content": [block]}, *user("b")]}


@pytest.mark.parametrize(
    "fields, start",
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must"),
        (under("user", None), "messages[1].content[0].type is required"),
        (under("user", {"type": "image"}), 'messages[1].content[0].type is "image", but only text'),
        (under("user", {"type": "tool_use"}), "messages[1].content[0].type cannot"),
        (under("user", {"type": "tool_result"}), "messages[1].content[0].tool_use_id is"),
        (under("assistant", {"type": "tool_use", "id": "a"}), "messages[1].content[0].name is"),
        ({"system": 1}, "system must"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tool_choice": "auto"}, "tool_choice must"),
        ({"tool_choice": {"type": "any"}}, "tool_choice asks for a call"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, 'tool_choice names "f"'),
        ({"thinking": {"type": "on"}}, "thinking.type must"),
        ({"stop_sequences": [1]}, "stop_sequences must"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema is"),
        ({"messages": user("x" * 4981), **THINKING}, "prompt is too long: 5000 tokens > 4096 max"),
    ],
)
def test_messages_names_a_bad_field(server, fields, start):
    error = anthropic_error(server.ask(MESSAGES, body_of(MESSAGES, user("Hi")) | fields), 400)
    assert error.type == "invalid_request_error" and error.message.startswith(start)


@pytest.mark.parametrize(
    "fields, start",
    [
        ({"input": None}, "input is required"),
        ({"input": []}, "input must"),
        ({"input": [None]}, "input[0].role is required"),
        ({"input": [{"type": "compaction"}]}, 'input[0].type is "compaction"'),
        ({"input": user([{"type": "input_image"}])}, "input[0].content[0].type is"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id is required"),
        ({"input": [{"id": "msg_" + "0" * 20}]}, "input[0].id"),
        ({"tools": [{"type": "function"}]}, "tools[0].name is required"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice must"),
        ({"text": {"format": {"type": "xml"}}}, "text.format.type must"),
        ({"reasoning": {"effort": ["high"]}}, "reasoning.effort must"),
        ({"max_output_tokens": 0}, "max_output_tokens must"),
        ({"background": True}, "background is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include cannot"),
        ({"input": "x" * 4981}, "This model's maximum context length is 4096 tokens, and the prom"),
    ],
)
def test_responses_names_a_bad_field(server, fields, start):
    error = server.refusal(RESPONSES, **{"input": "Hi"} | fields)
    assert error.message.startswith(start) and [error.param] == list(fields)


def test_the_cap_is_lowered_to_fit_and_seeds_repeat():
    request = {"max_tokens": 30000, "max_output_tokens": 30000, "ignore_eos": True, "seed": 3}
    with serve(small(), "--max-model-len", 256) as server:
        message = server.post(MESSAGES, messages=user("Hi"), **request, **THINKING)
        response = server.post(RESPONSES, input="Hi", **request)
    assert (message["stop_reason"], response["status"]) == ("max_tokens", "incomplete")
    assert response["usage"]["total_tokens"] == 256
    assert message["usage"]["output_tokens"] == response["usage"]["output_tokens"]
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"]


def test_anthropics_clients_get_their_own_errors_at_the_gate():
    with serve(small(), "--api-key", "secret") as server:
        assert anthropic_error(server.ask(MESSAGES, {}), 401).type == "authentication_error"
        server.headers = {"X_Api_Key": "secret", "Anthropic_Version": "2023-06-01"}
        assert "without /v1" in anthropic_error(server.ask(f"/v1{MESSAGES}", {}), 404).message
        assert "JSON" in anthropic_error(server.ask(MESSAGES, b"{"), 400).message


@pytest.mark.threads
@pytest.mark.parametrize(
    "path, alive, last", [(MESSAGES, "ping", "error"), (RESPONSES, "in_progress", "failed")]
)
def test_a_silent_stream_is_kept_alive_and_can_fail(path, alive, last):
    flags = ["--device", "reference", "--idle-timeout", 1, "--drain-timeout", 0]
    tools = [{"type": "custom", "name": "f", "input_schema": {}}]
    body = body_of(path, user("x" * 60000), stream=True, tools=tools)
    with serve(small(), *flags, "--max-num-batched-tokens", 16) as server:
        with server.send(path, body):
            server.when(lambda now: now["ingle_cache_pages_used"] > 0)
        server.when(lambda now: now[499] == 1 and now["ingle_cache_pages_used"] == 0)
        with server.send(path, body) as connection, begin_reply(connection) as reply:
            text = b"".join(reply.readline() for _ in range(3 * 4))
            server.process.terminate()
            _, *pauses, end = events_of((text + reply.read()).decode())
        assert server.process.wait(60) == 0
    assert len(pauses) >= 3 and all(event["type"].endswith(alive) for event in pauses)
    assert (
        end["type"].endswith(last) and "shut down" in end.get("response", end)["error"]["message"]
    )
