"""Draft heads against their oracles. A wrong head still gives the right answers, so these compare
the log-probabilities from which the engine's own drafts came."""

import pytest

import draft_heads
from checkpoints import tiny
from draft_heads import EAGLES, KINDS, MTP_FAMILIES, deep_model, mtp_model, run
from families import MODELS
from forward import log_softmax
from support import ROOT, driver

LIMIT = 5e-5


def assert_matches(oracle, model, **settings):
    """At this temperature a draft is often right, by sharing the model's noise."""
    _, cycles = run(model, temperature=3, tokens=20, chunk=16, **settings)
    errors = [
        abs(row[token] - value)
        for it in cycles
        for row, top in zip(log_softmax(oracle(it.text, it.drafts)), it.tops, strict=True)
        for token, value in top.items()
    ]
    print(f"{len(errors)} log-probabilities, off by at most {max(errors):.2g}")
    assert max(errors) < LIMIT
    assert len({it.accepted for it in cycles}) > 1 and max(len(it.drafts) for it in cycles) == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", MTP_FAMILIES)
def test_mtp_layers(name):
    import draft_oracles

    assert_matches(draft_oracles.mtp(mtp_model(name)), mtp_model(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4_text", "gemma4_text-experts"])
def test_gemmas_assistants(name):
    import draft_oracles

    model = tiny(**MODELS[name])
    draft = draft_heads.assistant(model)
    assert_matches(draft_oracles.assistant(model, draft), model, draft=draft)


@pytest.mark.slow
@pytest.mark.parametrize("name", EAGLES)
def test_eagle3(name):
    import draft_oracles

    draft = draft_heads.eagle3(name)
    assert_matches(draft_oracles.eagle3(deep_model(), draft), deep_model(), draft=draft)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muse", "z-lab", "causal", "sliding"])
def test_dflash(name):
    import draft_oracles

    draft = draft_heads.dflash(name)
    oracle = draft_oracles.muse_dflash if name == "muse" else draft_oracles.z_lab_dflash
    assert_matches(oracle(deep_model(), draft), deep_model(), draft=draft)


@pytest.mark.parametrize("kind", KINDS)
def test_the_cpu_drafts_as_the_reference_does(kind):
    draft_heads.assert_like_reference(kind, "cpu", 0.01)


@pytest.mark.slow
def test_a_trained_layer_is_accepted_as_in_transformers(tmp_path, monkeypatch):
    """A near tie may part one answer from the oracle's."""
    monkeypatch.syspath_prepend(ROOT / "bench")
    import train_mtp

    flags = ["--steps=40", "--texts=32", "--prompts=4", "--device=reference"]
    got = train_mtp.main([str(tmp_path / "a"), *flags, f"--driver={driver('draft_head_driver')}"])
    assert got["answers alike in every step"] >= 0.75 and got["ingle"] > got["untrained"] + 0.5
