"""What Claude Code and Codex send in tests/real_agents.py, in small form."""

from agents import parts, streamed_response
from protocols import MESSAGES
from scripts import every_family, following
from serving import serve, user

SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}


def script(family, search):
    steps = [
        ("task.", "First this." + family.call(search, word="stamp")),
        ('"]}}', family.call("mcp__ledger__stamp", word="sealed")),
        ("stamped", "All is done."),
    ]
    return serve(following(family, steps))


@every_family
def test_claude_codes_requests(family):
    tools = [{"name": "ToolSearch", "input_schema": SCHEMA}]
    tools += [{"name": "mcp__ledger__stamp", "input_schema": SCHEMA, "defer_loading": True}]
    request = {
        "system": parts("text", "x-anthropic-billing-header: cc_version=2;", "You are an agent."),
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
        "max_tokens": 32000,
        "tools": tools,
    }
    messages = [
        *user(parts("text", "A reminder.", "Go.")),
        {"role": "system", "content": "A task."},
    ]
    found, inputs = [{"type": "tool_reference", "tool_name": tools[1]["name"]}], []
    with script(family, "ToolSearch") as server:
        for result in (found, parts("text", "stamped")):
            blocks = server.post(MESSAGES, messages=messages, **request)["content"]
            inputs.append(blocks[-1]["input"])
            answer = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
            messages += [{"role": "assistant", "content": blocks}, *user([answer])]
        reply = server.post(MESSAGES, messages=messages, **request)
    assert inputs == [{"word": "stamp"}, {"word": "sealed"}]
    assert (reply["content"][-1]["text"], reply["stop_reason"]) == ("All is done.", "end_turn")


@every_family
def test_codexs_requests(family):
    request = {
        "tools": [{"type": "tool_search", "execution": "client", "parameters": SCHEMA}],
        "reasoning": {"effort": "medium", "context": "all_turns"},
        "include": ["reasoning.encrypted_content"],
        "text": {"verbosity": "low"},
        "store": False,
    }
    stamp = {"type": "function", "name": "stamp", "defer_loading": True, "parameters": SCHEMA}
    space = {"type": "namespace", "name": "mcp__ledger", "description": "Tools.", "tools": [stamp]}
    items = [{"role": "developer", "content": "You are an agent."}] * 2
    items += user("The environment.") + user("Do the task.")
    with script(family, "tool_search") as server:
        for result in (
            {"type": "tool_search_output", "execution": "client", "tools": [space]},
            {"type": "function_call_output", "output": parts("input_text", "Output:", "stamped")},
        ):
            items += streamed_response(server, input=items, **request)["output"]
            items.append(result | {"call_id": items[-1]["call_id"]})
        reply = streamed_response(server, input=items, **request)
    assert (items[-2]["namespace"], items[-2]["name"]) == ("mcp__ledger", "stamp")
    assert reply["output"][-1]["content"][0]["text"] == "All is done."
