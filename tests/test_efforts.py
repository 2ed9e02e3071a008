"""Every effort and every switch for thinking gives the nearest prompt that a template has."""

import pytest

from conversations import AGAIN, OWN, TOOLS
from rendering import every_template, make_folder, render

EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ASKED = "{{ messages[0].content }}|"


@pytest.fixture
def ask(tmp_path):
    def texts(template, *settings):
        cases = [{"conversation": [AGAIN], "tools": TOOLS} | one for one in settings]
        replies = render(make_folder(tmp_path), template, *cases)
        assert all("text" in reply for reply in replies), replies
        return [reply["text"] for reply in replies]

    return texts


def each_effort(field):
    return [{field: effort} for effort in EFFORTS]


@pytest.mark.parametrize("field", ["effort", "reasoning_effort"])
def test_the_nearest_of_three_efforts(ask, field):
    off, *texts = ask(OWN["like_qwen38"], *each_effort(field))
    assert off.endswith("</think>\n\n") and "Effort" not in off
    assert all(text.endswith("<think>\n") for text in texts)
    told = [text.partition("Effort: ")[2].partition(".")[0] for text in texts]
    assert told == ["low", "low", "", "xhigh", "xhigh", "xhigh"]


def test_an_effort_of_two_values_is_also_the_switch(ask):
    off = [{"think": False}, {"enable_thinking": False}, {"think": False, "effort": "high"}, {}]
    off += [{"effort": "none"}, {"reasoning_effort": "none"}, {"thinking": False}]
    on = [{"think": True}, {"enable_thinking": True}, {"think": True, "effort": "none"}]
    on += each_effort("effort")[1:] + each_effort("reasoning_effort")[1:]
    for settings, word in (off, "none"), (on, "high"):
        for setting, text in zip(settings, ask(OWN["like_mistral_medium"], *settings), strict=True):
            assert f'"reasoning_effort": "{word}"' in text, setting


@pytest.mark.parametrize(
    "source, wanted",
    [
        ("{{ reasoning_effort|default('medium') }}", "low low low medium high high high"),
        (
            "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}",
            "low low low high high max max",
        ),
        ("{{ 'A' if reasoning_effort == 'low' else 'B' }}", "A A A B B B B"),
        ("{{ 'A' if reasoning_effort == 'max' else 'B' }}", "B B B B B A A"),
        ("{% set thinking = 1 %}{{ 'A' if reasoning_effort == 'none' else 'B' }}", "A B B B B B B"),
    ],
)
def test_templates_that_refuse_no_effort(ask, source, wanted):
    texts = ask(ASKED + source, *each_effort("effort"))
    assert [text.rpartition("|")[2] for text in texts] == wanted.split()


def test_a_template_that_refuses_to_rest_gets_its_least_effort(ask):
    source = (
        ASKED + "{{ raise_exception('No') if enable_thinking is false }}"
        "{{ {'low': 'A', 'high': 'B'}[reasoning_effort|default('high')] + '<think>' }}"
    )
    for text in ask(source, {"think": False}, {"enable_thinking": False}, {"effort": "none"}):
        assert text.endswith("|A<think></think>")


def test_a_switch_among_the_variables_reaches_one_of_another_name(ask):
    settings = [{"enable_thinking": False}, {"enable_thinking": True}]
    texts = ask(ASKED + "{{ thinking }}", *settings, settings[0] | {"thinking": True})
    assert [text.rpartition("|")[2] for text in texts] == ["False", "True", "True"]


def test_a_word_of_the_templates_own_stays(ask):
    source = ASKED + "{{ {'brief': 'A', 'high': 'B'}[reasoning_effort|default('high')] + '.' }}"
    assert ask(source, {"reasoning_effort": "brief"})[0].endswith("|A.")


def test_an_effort_changes_nothing_for_a_model_that_does_not_reason(ask):
    assert len(set(ask(OWN["plain"], {}, *each_effort("effort"), {"think": True}))) == 1


@every_template
def test_no_setting_is_refused(ask, path):
    switches = [{}, {"think": True}, {"think": False}, {"enable_thinking": False}]
    efforts = [{}, *each_effort("effort"), *each_effort("reasoning_effort")]
    texts = ask(path, *(switch | effort for switch in switches for effort in efforts))
    assert all(AGAIN["content"] in text for text in texts)
