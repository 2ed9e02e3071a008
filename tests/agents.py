"""A puppet that calls tools, and a loop in LangChain, for the tests of the server's protocols."""

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from protocols import AGENTS, MESSAGES, RESPONSES, check_responses_stream, events_of
from puppets import asked
from serving import CHAT, user

# Like many, it takes arguments as an object, and no system turn but the first.
TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}"
    "{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>' }}{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls %}"
    '<tool_call>{"name": "{{ call.function.name }}", "arguments": '
    "{{ dict(call.function.arguments.items()) | tojson }}}</tool_call>"
    "{% endfor %}"
    "{{ '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)


def written(name, arguments):
    return f'<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>'


SKY, SUM = ("sky", {"at": "Zürich"}), ("sum", {"n": 4})
BROKEN = written("bad", '{"n": oops}')
REPLIES = {
    asked("go"): "<think>Two.</think>"
    + written("sky", '{"at": "Zürich"}')
    + "\n"
    # The schema makes a number of this.
    + written("sum", '{"n": "4"}'),
    asked("more"): "Again." + written("sum", '{"n": "4"}'),
    asked("done"): "All fine.",
    asked("break"): BROKEN,
    asked("ponder"): "<think>" + "abcdefghijklmnopqrstuvwxyz" + "</think>Pondered.",
    "\n</think>": "Cut short.",
    "?" + asked(thinking=False): "Plain.",
    asked("why"): '<think>Free.</think>{"why":"so","answer":4}',
    asked("edit"): written("fix", '{"input": "a\\n\\"b"}') + written("os__ls", "{}"),
    asked("spoil"): '<tool_call>{ "name":"fix","arguments":{"input":oops}}</tool_call>',
    asked("find"): written("tool_search", '{"query": "é"}'),
    asked("]}}"): written("mcp__db__get", '{"n": "4"}'),
    asked("half"): '<tool_call>{"name":"rm","arguments":{"at":"/tmp/","keep":',
    "assistant\nMon": " Tue Wed",
}
TOOLS = {
    "sky": {"type": "object", "properties": {"at": {"enum": ["Zürich"]}}, "required": ["at"]},
    "sum": {"type": "object", "properties": {"n": {"enum": [4]}}, "required": ["n"]},
}
for schema in TOOLS.values():
    schema["additionalProperties"] = False
# Where each protocol has the messages, and what else it needs.
PLACES = {CHAT: "messages", MESSAGES: "messages", RESPONSES: "input"}
THINKING = {"thinking": {"type": "adaptive"}}

every_agent = pytest.mark.parametrize("kind", AGENTS)
every_protocol = pytest.mark.parametrize("kind", AGENTS[:3])


def body_of(path, messages, **fields):
    return {PLACES[path]: messages, "max_tokens": 400, **fields}


def same_prompt(server, path, body, messages, **more):
    """Whether the body makes the prompt of those chat messages: as long, and all of it cached."""
    padding = "." * 16  # so that no whole page lacks it
    messages = [*messages, *user(padding)]
    tokens = server.post(CHAT, messages=messages, max_tokens=1, **more)["usage"]["prompt_tokens"]
    name = "messages" if path == MESSAGES else "input"
    body = body | {name: [*body[name], {"role": "assistant", "content": "."}, *user(padding)]}
    counted = server.post(f"{path}/{'count' if path == MESSAGES else 'input'}_tokens", **body)
    usage = server.post(path, **body, max_tokens=1, max_output_tokens=1)["usage"]
    cached = usage.get("cache_read_input_tokens") or usage["input_tokens_details"]["cached_tokens"]
    assert (counted["input_tokens"], cached // 16) == (tokens, (tokens - 1) // 16)


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def call(name, arguments):
    return {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}


def streamed_response(server, **body):
    text = server.ask(RESPONSES, body | {"stream": True}).text
    check_responses_stream(text)
    return events_of(text)[-1]["response"]


def langchain_models(server):
    common = {"model": "any", "api_key": "none", "max_retries": 0, "max_tokens": 200}
    common["temperature"] = 0
    url = f"{server.url}/v1"
    return {
        "chat": lambda: ChatOpenAI(base_url=url, **common),
        "responses": lambda: ChatOpenAI(base_url=url, use_responses_api=True, **common),
        "messages": lambda: ChatAnthropic(base_url=server.url, **common),
    }


def langchain_loop(model, question, choices_and_results, **settings):
    tools = [{"name": name, "description": "", "parameters": s} for name, s in TOOLS.items()]
    history, turns = [HumanMessage(question)], []
    for at, (choice, result) in enumerate(choices_and_results):
        bound = model.bind_tools(tools, tool_choice=choice, **settings)
        chunks = list(bound.stream(history)) if at % 2 else [bound.invoke(history)]
        reply = sum(chunks[1:], chunks[0])
        assert not reply.invalid_tool_calls
        turns.append(([(call["name"], call["args"]) for call in reply.tool_calls], reply.text))
        history += [reply, *(ToolMessage(result, tool_call_id=c["id"]) for c in reply.tool_calls)]
    return turns
