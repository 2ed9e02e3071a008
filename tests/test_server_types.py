"""Every field and every part of a history that the types of the official SDKs allow.

A new one fails here until the server shows it to the model, or it is listed with the reason.
"""

import os
import re
from pathlib import Path

import pytest
from anthropic.types import message_create_params as messages_params
from anthropic.types.beta import message_create_params as beta_messages_params
from openai.types.beta import response_create_params as beta_responses_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params

from agents import PLACES, REPLIES, TEMPLATE, body_of
from protocols import MESSAGES, RESPONSES
from puppets import puppet
from sdk_types import WORD, fields_of, replaced, samples, words_in
from serving import CHAT, serve, user

REQUESTS = {
    CHAT: [chat_params.CompletionCreateParamsBase],
    MESSAGES: [one.MessageCreateParamsBase for one in (messages_params, beta_messages_params)],
    RESPONSES: [one.ResponseCreateParamsBase for one in (responses_params, beta_responses_params)],
}


def values_of(path, name):
    kinds = [fields_of(request).get(name) for request in REQUESTS[path]]
    return list({repr(one): one for kind in kinds for one in samples(kind)}.values())


# ---- Fields

OBEYED = {
    CHAT: "messages model frequency_penalty presence_penalty logit_bias logprobs top_logprobs n"
    " max_tokens max_completion_tokens parallel_tool_calls response_format seed stop"
    " stream_options temperature top_p tool_choice tools",
    MESSAGES: "messages model max_tokens output_config stop_sequences system thinking tool_choice"
    " tools",
    RESPONSES: "input model include instructions max_output_tokens metadata parallel_tool_calls"
    " previous_response_id store temperature top_p tool_choice tools text",
}
HINTS = {
    CHAT: "metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention"
    " reasoning_effort safety_identifier service_tier store user verbosity",
    MESSAGES: "betas billing_policy cache_control context_management diagnostics fallbacks"
    " fallback_credit_token inference_geo metadata server_timeout_minutes service_tier speed"
    " user_profile_id workspace_id",
    RESPONSES: "access_programs betas context_management image max_tool_calls prompt_cache_key"
    " prompt_cache_options prompt_cache_retention reasoning safety_identifier service_tier"
    " storage_routing stream_options truncation user",
}
REFUSED = {
    CHAT: dict.fromkeys(["audio", "functions", "moderation", "web_search_options"])
    | {"function_call": {"name": "f"}, "modalities": ["audio"]},
    MESSAGES: dict.fromkeys(["compaction", "container", "mcp_servers", "thread"])
    | {"resumption": {"type": "enabled", "token": "t"}},
    RESPONSES: dict.fromkeys(["background_options", "conversation", "moderation", "prompt"])
    | {"background": True, "multi_agent": {"enabled": True}, "top_logprobs": 1},
}
every_path = pytest.mark.parametrize("path", PLACES)


@pytest.fixture(scope="module")
def server():
    with serve(puppet(REPLIES, TEMPLATE)) as server:
        yield server


@every_path
def test_every_field_has_a_meaning(path):
    names = {name for request in REQUESTS[path] for name in fields_of(request)}
    assert names == {*OBEYED[path].split(), *HINTS[path].split(), *REFUSED[path]}


@every_path
def test_hints_are_accepted_by_a_model_that_does_not_reason(path):
    hints = [{name: value} for name in HINTS[path].split() for value in values_of(path, name)]
    hints += [{"verbosity": "low"}, {"text": {"verbosity": "high"}}]
    hints += [{"max_tokens": -1, "max_output_tokens": -1}]
    for effort in ("high", "ultra", "persistent", "default", "High", ""):
        hints += [{"reasoning_effort": effort}, {"reasoning": {"effort": effort}}]
        hints += [{"output_config": {"effort": effort}}]
    plain = "{% for m in messages %}{{ m.content }}{% endfor %}"
    markers = ["<|end|>"]
    with serve(puppet({"done": "All fine."}, plain, markers=markers)) as server:
        for hint in hints:
            assert '"All fine."' in server.ask(path, body_of(path, user("done")) | hint).text, hint


@every_path
def test_what_we_do_not_hold_is_refused(server, path):
    elsewhere = {"thread": {"type": "continue", "previous_message_id": "msg_1"}}
    elsewhere |= {"conversation": "conv_1", "previous_response_id": "resp_1"}
    for name, given in (elsewhere | REFUSED[path]).items():
        for value in [given] if given else values_of(path, name):
            reply = server.ask(path, body_of(path, user("Hi"), **{name: value}))
            assert reply.status == 400 and reply.data["error"]["message"].startswith(name), name
    for name, value in elsewhere.items():
        reply = server.ask(COUNTERS[path], body_of(path, user("Hi"), **{name: value}))
        assert reply.status == 400 and reply.data["error"]["message"].startswith(name), name


# ---- Histories

COUNTERS = {CHAT: "/tokenize", MESSAGES: f"{MESSAGES}/count_tokens"}
COUNTERS[RESPONSES] = f"{RESPONSES}/input_tokens"
ANSWER = {"role": "assistant", "content": "a"}
MEDIA = "image|image_url|input_(image|audio|file|video_reference)|file|container_upload"
# Strings that no model could use, by the types and keys that lead to them.
SEALED = (
    rf"(<({MEDIA})>|\.source<base64>).*\.(\w*data|(image|audio)_url(\.url)?)$|<redacted_thinking>"
    r"|(?<!<encrypted_content>)\.encrypted_\w+$|<image_generation_call>\.result$"
)
# Those that may go either way.
UNNEEDED = "|".join(
    [
        rf"<({MEDIA})>|\.source<(url|file)>",  # where to find it
        r"[._]id$|\.(signature|fingerprint|agent|caller|toolset_name)\b",  # bookkeeping
        r"^\.name$|_output>\.name(space)?$",  # the call has the name
        r"\.(citations|annotations|logprobs)\b|<(fallback|summary_text)>",  # about other text
        r"<(mcp_tool_listing|mcp_list_tools|mcp_toolset_reference|mcp_tool_reference)>",  # hosted
        r"\.(tools|definition|reference|remove)<(?!(function|custom|namespace|tool_search)>)",
        r"<mcp_(tool_use|call)>\.server_\w+$|<text_editor_code_execution_view_result>\.content$",
        r"<(tool_reference|function|custom)>\.name(space)?$",  # of a tool that was never offered
        r"<tool_search>|\.output_schema\b|<configuration_update>\.text\b",  # see other tests
        r"<custom>\.parameters",
    ]
)
THOUGHTS = r"<(thinking|reasoning)>"  # many templates drop them from earlier turns


def chat_histories():
    call = {"id": WORD, "type": "function", "function": {"name": WORD, "arguments": "{}"}}
    before = {
        "tool": {"role": "assistant", "tool_calls": [call]},
        "function": {"role": "assistant", "function_call": call["function"]},
    }
    result = {"role": "tool", "tool_call_id": WORD, "content": "r"}
    for [message] in values_of(CHAT, "messages"):
        if message["role"] == "assistant":
            for left_out in (("tool_calls", "refusal"), ("function_call", "content")):
                yield [], {k: v for k, v in message.items() if k not in left_out}, [result]
        else:
            yield [before.get(message["role"], ANSWER)], message, []


def messages_histories():
    call = {"type": "tool_use", "id": WORD, "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": WORD}
    for [message] in values_of(MESSAGES, "messages"):
        content, role = message["content"], message["role"]
        kind = "text" if content == WORD else content[0]["type"]
        message.pop("clear_at", None)
        if kind.endswith("tool_use"):
            yield [], message | {"role": "assistant"}, user([result])
        elif kind.endswith("tool_result"):
            role = "user" if kind == "tool_result" else "assistant"
            yield [ANSWER | {"content": [call]}], message | {"role": role}, []
        elif role == "assistant" or kind == "thinking":
            yield [], message | {"role": "assistant"}, []
        else:
            yield [ANSWER], message, []


def responses_histories():
    call = {"type": "function_call", "call_id": WORD, "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": WORD, "output": "r"}
    for value in values_of(RESPONSES, "input"):
        item = value[0]
        if value == WORD or item["type"] == "item_reference":
            continue
        if item["type"].endswith("_output"):
            yield [call], item, []
        elif "call_id" in item:
            yield [], item, [result]
        else:
            yield [ANSWER], item, []


HISTORIES = {CHAT: chat_histories, MESSAGES: messages_histories, RESPONSES: responses_histories}
FOLDER = os.environ.get("INGLE_TEMPLATE_DIR")
NAMES = ["like_qwen38", "like_gemma4", "strict"]
TEMPLATES = [Path(__file__).parent / f"templates/{name}.jinja" for name in NAMES]
TEMPLATES += sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []


@every_path
@pytest.mark.parametrize(
    "template",
    [None, *(pytest.param(one, marks=pytest.mark.slow, id=one.stem) for one in TEMPLATES)],
)
def test_every_part_of_a_history_reaches_the_model(path, template):
    """A token is a byte, so a string is in the prompt if to lengthen it lengthens the prompt."""

    def count(before, part, after):
        history = [*user("q"), *before, part, *after, ANSWER, *user("next")]
        reply = server.ask(COUNTERS[path], {PLACES[path]: history})
        assert reply.status == 200, (reply.text, part)
        return reply.data["count" if path == CHAT else "input_tokens"]

    seen, wrong = set(), []
    flags = ["--chat-template", template] if template else []
    with serve(puppet(REPLIES, TEMPLATE), *flags) as server:
        for before, part, after in HISTORIES[path]():
            size = count(before, part, after)
            for route, label in words_in(part):
                if (part.get("role"), label) in seen:
                    continue
                seen.add((part.get("role"), label))
                is_shown = count(before, replaced(part, route, "w" * 151), after) > size + 100
                if re.search(SEALED, label):
                    wrong += [f"shown: {label}"] * is_shown
                elif not re.search(UNNEEDED + (f"|{THOUGHTS}" if template else ""), label):
                    wrong += [f"lost: {label}"] * (not is_shown)
    assert not wrong, "\n".join(wrong)
    assert len(seen) > (20 if path == CHAT else 200)
