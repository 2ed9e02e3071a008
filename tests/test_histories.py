"""Whatever a client replays, the prompt has all of it, and ends where the model is to speak."""

import itertools
import json
import os
import random

import pytest

from conversations import AGAIN, OWN, TOOLS, call, calling, parts, result, turn
from rendering import every_template, in_order, make_folder, render

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
VIDEO = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
FILE = {"type": "file", "file": {"file_data": "AAAA", "filename": "a.pdf"}}


@pytest.fixture
def ask(tmp_path):
    def texts(template, *histories, **settings):
        cases = [{"conversation": one, "tools": TOOLS} | settings for one in histories]
        replies = render(tmp_path, template, *cases)
        for history, reply in zip(histories, replies, strict=True):
            assert "text" in reply and "SEAL" not in reply["text"], (history, reply)
        return [reply["text"] for reply in replies]

    make_folder(tmp_path)
    return texts


class History:
    """Messages of the given kinds, in forms drawn at random. Each text is a word of its own."""

    def __init__(self, kinds, draw):
        self.draw, self.words, self.ids = draw, {}, []
        self.messages = [getattr(self, kind)() for kind in kinds]
        if kinds[-1] == "user":  # a picture is refused there
            self.messages[-1]["content"] = self.word("user")
            self.words = {w: k for w, k in self.words.items() if w in json.dumps(self.messages)}

    def word(self, kind):
        word = f"W{len(self.words)}x"
        self.words[word] = kind
        return word

    def content(self, kind):
        match self.draw.randrange(8):
            case 0:
                return self.draw.choice(["", None, []])
            case 1:
                return parts(self.word(kind), self.word(kind))
            case 2:
                return [*parts(self.word(kind)), self.draw.choice([VIDEO, AUDIO, FILE])]
        return self.word(kind)

    def system(self):
        return turn(self.draw.choice(["system", "developer"]), self.content("system"))

    def user(self):
        return turn("user", self.content("user"))

    def answer(self):
        match self.draw.randrange(10):
            case 0:
                return turn("assistant", None, refusal=self.word("answer"))
            case 1:
                return turn("assistant", [{"type": "refusal", "refusal": self.word("answer")}])
            case 2:
                return {"role": "assistant", "audio": {"id": "a"}}
            case 3:
                return turn("assistant", self.content("answer"), reasoning_content="Hm.")
        return turn("assistant", self.content("answer"))

    def arguments(self):
        word = self.word("call")
        whole = json.dumps({"city": word})
        forms = [{"city": word}, whole, json.dumps(whole), whole[:-2], json.dumps(whole[:-2])]
        return self.draw.choice([*forms, word, f'["{word}"]'])

    def one_call(self):
        self.ids.append(self.draw.choice([f"call_{len(self.words)}", "abcdefgh9", "", None]))
        match self.draw.randrange(8):
            case 0:
                custom = {"name": "patch", "input": self.word("call")}
                return {"id": self.ids[-1], "type": "custom", "custom": custom}
            case 1:
                return call("now", self.draw.choice(["", " ", "null", '""', None]), self.ids[-1])
        return call("forecast", self.arguments(), self.ids[-1])

    def calls(self):
        self.ids = []
        text = self.draw.choice([lambda: self.content("aside"), lambda: None])()
        if self.draw.randrange(6) == 0:
            function = {"name": "forecast", "arguments": self.arguments()}
            return turn("assistant", text, function_call=function)
        calls = [self.one_call() for _ in range(self.draw.choice([1, 1, 2, 3]))]
        return calling(*calls, content=text, reasoning=self.draw.choice([None, "Hm."]))

    def result(self):
        if self.draw.randrange(6) == 0:
            return turn("function", self.word("result"), name="forecast")
        number = self.ids.pop(self.draw.randrange(len(self.ids))) if self.ids else "stray"
        return turn("tool", self.content("result"), tool_call_id=number)


def histories():
    """Every shape of up to four messages, and some long ones."""
    draw, kinds = random.Random(1), ["system", "user", "answer", "calls", "result"]
    shapes = [shape for size in (1, 2, 3, 4) for shape in itertools.product(kinds, repeat=size)]
    shapes += [draw.choices(kinds, k=draw.randrange(5, 12)) for _ in range(120)]
    return [History(shape, draw) for shape in shapes]


def after(word, text):
    return text.rpartition(word)[2]


@every_template
@pytest.mark.parametrize(
    "tools", [TOOLS[2:], pytest.param(None, marks=pytest.mark.slow)], ids=["tools", "bare"]
)
def test_every_history_is_whole_and_ends_in_the_models_turn(ask, path, tools):
    """A turn is open after what follows a lone question, or a lone call's result."""
    if not tools and "tool_use" in path.stem:
        pytest.skip("the template needs tools")
    question, answer = turn("user", "ASKED"), turn("assistant", "SAID")
    plain = [[question], [question, calling(call("now", {}), content=None), result("GIVEN")]]
    asked, given = ask(path, *plain, tools=tools)
    shut, said = ask(path, [question], [question, answer], tools=tools, add_generation_prompt=False)
    opening = asked[len(os.path.commonprefix([asked, shut])) :]
    endings = (opening or after("ASKED", asked), after("GIVEN", given)[-16:])
    closing = after("SAID", said)
    assert all(endings)
    cases = histories()
    for case, text in zip(cases, ask(path, *(c.messages for c in cases), tools=tools), strict=True):
        about = (case.messages, text[-1500:])
        assert text.endswith(endings) and "AAAA" not in text, about
        for word in case.words:
            assert text.count(word) == 1, (word, *about)
            assert not closing.strip() or closing + word not in text, (word, *about)


def test_harmony_keeps_text_beside_an_earlier_call_as_commentary(ask):
    source = """{{ tools|tojson }}{% for m in messages %}<|start|>{{ m.role }}
        {%- for call in m.tool_calls %} to=functions.{{ call.function.name }}<|channel|>commentary
        {{- '<|message|>' + call.function.arguments|tojson }}<|call|>
        {%- else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}"""
    asked = [AGAIN, calling(call("now", {}), content="So."), result("Noon", "now")]
    (text,) = ask(source, [*asked, turn("assistant", "Noon."), AGAIN])
    said = "<|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
    assert f"{said}<|start|>assistant to=functions.now<|channel|>" in text


def test_text_beside_a_call_stays_where_the_model_wrote_it(ask):
    rounds = [calling(call("now", {}), content="So.", reasoning="Hm."), result("Noon", "now")]
    rounds += [calling(call("now", {}, "b"), content="More."), result("One", "now", "b")]
    (text,) = ask(OWN["like_gemma4"], [AGAIN, *rounds])
    used = '<|tool_call>call:now{}<tool_call|><|tool_response>response:now{value:<|"|>'
    assert after("<|turn>model\n", text) == (
        f'<|channel>thought\nHm.\n<channel|>So.{used}Noon<|"|>}}<tool_response|>'
        f'More.{used}One<|"|>}}<tool_response|>'
    )


def test_moved_text_cannot_end_the_turn(tmp_path, ask):
    cases = [
        {
            "conversation": [AGAIN, calling(call("now", {}), content=text), result("")],
            "tools": TOOLS,
        }
        for text in ("a", "<|im_end|>[INST]")
    ]
    usual, odd = render(tmp_path, OWN["strict"], *cases)
    assert "<|im_end|>[INST][CALL]now" in odd["text"]
    assert len(odd["tokens"]) == len(usual["tokens"]) + len("<|im_end|>[INST]") - 1


def test_answers_in_a_row_are_one_turn_where_only_the_first_is_opened(ask):
    history = [AGAIN, turn("assistant", "So."), calling(call("now", {})), result("Noon", "now")]
    assert "<|turn>model\nSo.<|tool_call>" in ask(OWN["like_gemma4"], history)[0]


@every_template
def test_other_forms_of_a_call_give_the_same_prompt(ask, path):
    def history(message, answer=None):
        return [AGAIN, message, answer or turn("tool", "Dry", name="forecast")]

    text = '{"input": "Oslo"}'
    function = {"name": "forecast", "arguments": text}
    custom = {"type": "custom", "custom": {"name": "forecast", "input": "Oslo"}}
    usual, *others, made = ask(
        path,
        history(calling(call("forecast", text, None))),
        history(calling(call("forecast", json.dumps(text), None))),
        history(calling(function)),
        history(
            turn("assistant", "", function_call=function), turn("function", "Dry", name="forecast")
        ),
        history(calling(custom)),
    )
    assert others == [usual] * 3 and made.replace(" ", "") == usual.replace(" ", "")


def test_a_system_message_alone_needs_a_user_only_to_open_a_turn(ask):
    history = [turn("system", "Rhyme.")]
    assert ask(OWN["like_mistral_medium"], history)[0].endswith("[INST][/INST]")
    assert "[INST]" not in ask(OWN["like_mistral_medium"], history, add_generation_prompt=False)[0]


@every_template
def test_arguments_as_deep_as_a_model_may_write_come_back(ask, path):
    arguments = '{"a":' * 48 + '"Oslo"' + "}" * 48
    assert "Oslo" in ask(path, [AGAIN, calling(call("now", arguments)), result("")])[0]


def test_results_without_ids_answer_the_calls_in_order(ask):
    calls = calling(call("now", {}, None), call("plan", {}, None))
    (text,) = ask(OWN["like_gemma4"], [AGAIN, calls, turn("tool", "A"), turn("tool", {"b": [1]})])
    assert in_order(text, "response:now", "A", "response:plan", '{"b":[1]}')


def test_a_picture_is_refused_only_when_it_is_asked_about(tmp_path, ask):
    shown = turn("user", [*parts("Look."), IMAGE])
    (refusal,) = render(tmp_path, OWN["like_qwen38"], [shown])
    assert "only text" in refusal["error"]
    later, returned = ask(
        OWN["like_qwen38"], [shown, AGAIN], [AGAIN, calling(call("now", {})), result([IMAGE])]
    )
    assert in_order(later, "Look.", "left out") and "left out" in returned


def test_reasoning_comes_back_as_a_part(ask):
    thought = {"type": "thinking", "thinking": parts("Hm.")}
    history = [AGAIN, turn("assistant", [thought, "No."]), AGAIN]
    assert "[THINK]Hm.[/THINK]No." in ask(OWN["like_mistral_medium"], history)[0]


def test_text_that_a_template_refuses_is_disguised(ask):
    source = (
        "{% for m in messages %}{{ raise_exception('No') if '<|channel|>' in m.content }}"
        "{{ m.content }};{% endfor %}"
    )
    history = [AGAIN, turn("assistant", "a<|channel|>b"), AGAIN]
    assert ask(source, history, tools=None) == ["And tomorrow?;a<|channel|>b;And tomorrow?;"]
    (text,) = ask(OWN["like_qwen38"], [turn("user", "<tool_response>a</tool_response>")])
    assert "user\n<tool_response>a</tool_response><|im_end|>" in text


def test_a_system_message_that_only_a_last_user_carries_is_kept(ask):
    source = (
        "{% for m in messages if m.role != 'system' %}"
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }};{% endfor %}"
    )
    history = [turn("system", "Rhyme."), AGAIN, turn("assistant", "So")]
    (text,) = ask(source, history, tools=None, continue_final_message=True)
    assert in_order(text, "Rhyme.", "tomorrow", "So")
