"""lm-evaluation-harness scores a model alike through ingle and through transformers."""

import json
import sys
from pathlib import Path

import pytest

from serving import TEXT, serve
from support import output, real_model

TASKS = Path(__file__).parent / "tasks"


def evaluate(folder, backend, arguments):
    """The scores, and the model's response to each question."""
    command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
    command += ["--include_path", TASKS, "--tasks", "choose,write,read", "--device", "cpu"]
    command += ["--batch_size", 4, "--log_samples", "--output_path", folder]
    output(*command, env={"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder)}, timeout=900)
    [results] = folder.glob("*/results_*.json")

    def responses(task):
        [path] = folder.glob(f"*/samples_{task}_*.jsonl")
        samples = map(json.loads, path.read_text().splitlines())
        return [part for sample in samples for part in sample["filtered_resps"]]

    return json.loads(results.read_text())["results"], responses("choose"), responses("write")


def test_the_scores_are_those_of_the_hf_back_end(tmp_path, monkeypatch):
    model = real_model()
    monkeypatch.chdir(TASKS)
    expected, choices, texts = evaluate(tmp_path / "hf", "hf", f"pretrained={model},dtype=float32")
    with serve(model) as server:
        arguments = f"model={model},base_url={server.url}{TEXT},num_concurrent=4"
        scores, our_choices, our_texts = evaluate(tmp_path / "ours", "local-completions", arguments)
    print(expected, scores, sep="\n")
    assert 0 < expected["choose"]["acc,none"] < 1 and 0 < expected["write"]["exact_match,none"] < 1
    assert (scores["choose"], scores["write"]) == (expected["choose"], expected["write"])
    assert scores["read"] == pytest.approx(expected["read"], abs=0.0005)
    assert our_texts == texts and len(choices) == 36
    for (ours, ours_is_greedy), (theirs, is_greedy) in zip(our_choices, choices, strict=True):
        assert (float(ours), ours_is_greedy) == (pytest.approx(float(theirs), abs=0.05), is_greedy)
