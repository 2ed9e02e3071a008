"""Tool calls as each kind of model writes them, for the tests that have no published template."""

import json


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def each(pattern, form=dumps, gap="", around="%s"):
    return lambda calls: around % gap.join(pattern % (name, form(value)) for name, value in calls)


def tagged(pattern, spell):
    return lambda arguments: "".join(
        pattern % (key, value if isinstance(value, str) else spell(value))
        for key, value in arguments.items()
    )


def qwen_value(value):
    return dumps(value) if isinstance(value, list | dict) else str(value)


def keywords(arguments):
    return ", ".join(f"{key}={value!r}" for key, value in arguments.items())


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


OBJECT = '{"name": "%s", "arguments": %s}'
QWEN = tagged("<parameter=%s>\n%s\n</parameter>\n", qwen_value)
GLM = tagged("<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>\n", dumps)
DEEPSEEK = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
DEEPSEEK_CALL = "<｜tool▁call▁begin｜>%s<｜tool▁call▁end｜>"
KIMI = "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"
KIMI_CALL = "<|tool_call_begin|>functions.%s:0<|tool_call_argument_begin|>%s<|tool_call_end|>"
HARMONY_CALL = " to=functions.%s<|channel|>commentary json<|message|>%s"

# For each format: its parser, and a function from [(name, arguments)] to text.
WRITERS = {
    "hermes": ("hermes", each(f"<tool_call>\n{OBJECT}\n</tool_call>", json.dumps, "\n")),
    "qwen": ("qwen3_xml", each("<tool_call>\n<function=%s>\n%s</function>\n</tool_call>", QWEN)),
    "glm": ("glm47", each("<tool_call>%s\n%s</tool_call>", GLM, "\n")),
    "llama": ("llama3_json", each('{"name": "%s", "parameters": %s}', gap="; ")),
    "pythonic": ("pythonic", each("%s(%s)", keywords, ", ", "[%s]")),
    "mistral": ("mistral", each("[TOOL_CALLS]%s[CALL_ID]abc123xyz[ARGS]%s")),
    "mistral list": ("mistral", each(OBJECT, gap=", ", around="[TOOL_CALLS] [%s]")),
    "granite": ("granite", each(OBJECT, gap=", ", around="<|tool_call|>[%s]")),
    "deepseek v3": (
        "deepseek_v3",
        each(DEEPSEEK_CALL % "function<｜tool▁sep｜>%s\n```json\n%s\n```", dumps, "\n", DEEPSEEK),
    ),
    "deepseek v3.1": ("deepseek_v31", each(DEEPSEEK_CALL % "%s<｜tool▁sep｜>%s", around=DEEPSEEK)),
    "kimi": ("kimi_k2", each(KIMI_CALL, around=KIMI)),
    "gemma": ("gemma4", each("<|tool_call>call:%s%s<tool_call|>", gemma)),
    "harmony": ("harmony", each(HARMONY_CALL, gap="<|call|><|start|>assistant")),
}
