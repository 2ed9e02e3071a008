"""What the browser does with a hub that is in the way, and with a model that cannot run."""

import json

import pytest

from browser_support import files_of
from checkpoints import read_config, tiny
from mock_hub import Reply
from static_site import Refused

MODEL = "test/tiny"


def test_an_expired_token_and_a_rate_limit_are_outlasted(engine, hub):
    hub.publish(MODEL, files_of(tiny()))
    hub.expired = "old"
    hub.spoil("config.json", lambda _: Reply(429, headers={"RateLimit": '"api";r=0;t=0'}))
    engine.load(MODEL, endpoint=hub.url, token="old")
    assert sum("authorization" in request.headers for request in hub.requests) == 1


def test_what_cannot_run_is_refused_before_its_weights(engine, hub):
    files = files_of(tiny())
    config = json.dumps(read_config(tiny()) | {"model_type": "quagga"}).encode()
    hub.publish(MODEL, files | {"config.json": config})
    hub.publish("test/mute", {k: v for k, v in files.items() if k != "tokenizer.json"})
    hub.publish("test/other", files | {"tokenizer.json": b'{"model": {"type": "Unigram"}}'})
    causes = {MODEL: "quagga", "test/mute": "no tokenizer.json", "test/other": "Unigram"}
    for name, cause in causes.items():
        with pytest.raises(Refused, match=cause):
            engine.load(name, endpoint=hub.url)
    assert not hub.downloads("model.safetensors")
