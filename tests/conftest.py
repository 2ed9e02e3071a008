"""Settings for the whole test run, made before any test imports an oracle."""

import os

import pytest

pytest.register_assert_rewrite("forward", "gpus", "serving", "support")

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # it warns after every fork otherwise
os.environ["OLLAMA_MODELS"] = os.environ["LMSTUDIO_HOME"] = os.devnull  # not the developer's models
