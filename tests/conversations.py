"""Conversations in OpenAI's format, and the chat templates that tests render them with."""

import os
from pathlib import Path

from support import ROOT

OWN = {path.stem: path for path in sorted((ROOT / "tests/templates").glob("*.jinja"))}
MORE_FOLDER = os.environ.get("INGLE_TEMPLATE_DIR")
MORE = sorted(Path(MORE_FOLDER).glob("*.jinja")) if MORE_FOLDER else []
assert MORE or not MORE_FOLDER, f"INGLE_TEMPLATE_DIR: {MORE_FOLDER} holds no *.jinja"


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(name, arguments, number="call00001"):
    return {"id": number, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content="", **fields):
    return turn("assistant", content, tool_calls=list(calls), **fields)


def result(content, name="forecast", number="call00001"):
    return turn("tool", content, name=name, tool_call_id=number)


def field(kind, description, **more):
    return {"type": kind, "description": description, **more}


def tool(name, description, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    tool(
        "forecast",
        'Tells the "weather" <now> & später.\nTwo lines.',
        required=["city"],
        city=field("string", "Such as 東京"),
        unit=field("string", "Of warmth", enum=["°C", "°F"], default="°C"),
        days=field("integer", "How many", minimum=1, maximum=1e3, default=3),
    ),
    tool(
        "plan",
        "Plans a trip.",
        stops=field(
            "array",
            "In order",
            items=field("object", "One", properties={"at": field("number", "Hour")}),
        ),
        tags=field("array", "Labels", items={"type": "string"}),
        options=field(
            "object", "More", properties={"fast": field("boolean", "Hurry")}, required=["fast"]
        ),
        note=field("string", "Any", nullable=True),
    ),
    tool("now", "Tells the time."),
]
SYSTEM = turn("system", "Be brief.\n")
QUESTION = turn("user", ' Grüß «dich» 🦩,\r\nis "1<2" & {{ 3 }} \\ it\'s?\n')
ANSWER = turn("assistant", "\nYes. ")
AGAIN = turn("user", "And tomorrow?")
WEATHER = call("forecast", {"city": 'Zü"rich\n', "days": 2})
PLAN = call(
    "plan",
    {"stops": [{"at": 9.5}, {"at": 1e-7}], "tags": [], "options": {"fast": True}, "note": None},
    "call00002",
)
SUNNY = result('{"sky": "clear"}')
HISTORY = [QUESTION, ANSWER, AGAIN]

# Each has the arguments of apply_chat_template.
PLAIN = {
    "one turn": {"conversation": [QUESTION]},
    "empty text": {"conversation": [turn("user", "")]},
    "several turns": {"conversation": [*HISTORY, turn("assistant", "No."), QUESTION]},
    "closed": {"conversation": [QUESTION, ANSWER], "add_generation_prompt": False},
    "continued": {
        "conversation": [QUESTION, ANSWER],
        "add_generation_prompt": False,
        "continue_final_message": True,
    },
    "names": {"conversation": [QUESTION | {"name": "asker"}, ANSWER | {"tool_calls": None}, AGAIN]},
    "thinking on": {"conversation": HISTORY, "enable_thinking": True},
    "effort": {"conversation": HISTORY, "reasoning_effort": "high", "date_string": "1 May 2031"},
    "documents": {"conversation": HISTORY, "documents": [{"doc_id": 1, "title": "A", "text": "B"}]},
    "inline reasoning": {
        "conversation": [QUESTION, turn("assistant", "<think>\nHm.\n</think>\n\nYes."), AGAIN]
    },
    "reasoning": {"conversation": [QUESTION, ANSWER | {"reasoning_content": "Hm."}, AGAIN]},
    "last reasoning": {
        "conversation": [QUESTION, ANSWER | {"reasoning": "Hm."}],
        "add_generation_prompt": False,
    },
    "two questions": {"conversation": [QUESTION, AGAIN]},
    "answer first": {"conversation": [ANSWER, AGAIN]},
    "unknown role": {"conversation": [QUESTION, turn("narrator", "Later."), AGAIN]},
    "tools": {"conversation": HISTORY, "tools": TOOLS},
}
WITH_SYSTEM = {
    "system": {"conversation": [SYSTEM, *HISTORY]},
    "empty system": {"conversation": [turn("system", ""), QUESTION]},
    "system and tools": {"conversation": [SYSTEM, QUESTION], "tools": TOOLS},
}
WITH_CALLS = {
    name: {"conversation": [QUESTION, *turns], "tools": TOOLS}
    for name, turns in {
        "call": [calling(WEATHER), SUNNY],
        "call without content": [calling(WEATHER, content=None), SUNNY],
        "call without arguments": [calling(call("now", {})), result("Noon", "now")],
        "call with text": [calling(WEATHER, content="Let me see."), SUNNY, ANSWER, AGAIN],
        "call with reasoning": [calling(WEATHER, reasoning_content="Look it up."), SUNNY],
        "two calls": [calling(WEATHER, PLAN), SUNNY, result("Done", "plan", "call00002")],
        "two rounds": [calling(WEATHER), SUNNY, calling(PLAN), result("", "plan", "call00002")],
    }.items()
}
