"""Every file that the library's sources name is downloaded and copied. The server takes a model's
version from the same rows of base/model_files.c as decide what is downloaded."""

import re

import pytest

from mock_hub import MockHub
from puppets import asked, puppet
from support import INGLE, ROOT, driver, output
from test_quantize_files import contents, write

NOT_READERS = {"base", "cli", "hub", "quantize", "server"}
NAME = re.compile(r'"(\w[\w./]*\.(?:json|jinja|txt|model|safetensors|gguf))"')
ONLY_EXPLAINED = {"tokenizer.model"}
BUILT_IN = {path.name for path in (ROOT / "src").rglob("*.jinja")}
GGUF_KEYS = {"tokenizer.ggml.model"}
WEIGHTS = {"model.safetensors", "model.safetensors.index.json"}
ADAPTER = {"adapter_config.json", "adapter_model.safetensors", "adapters.safetensors"}
NOT_COPIED = {"hf_quant_config.json", "quantize_config.json", "quant_config.json"}
POOLING = "1_Pooling/config.json"  # modules.json names it
FOR_EMBEDDING = {"modules.json", "config_sentence_transformers.json", POOLING}
FOR_EMBEDDING |= {"sentence_bert_config.json", "vocab.txt"}


def read_by_the_library():
    names = {
        name
        for path in (ROOT / "src").glob("*/**/*.[ch]")
        if path.relative_to(ROOT / "src").parts[0] not in NOT_READERS
        for name in NAME.findall(path.read_text())
    }
    assert names > WEIGHTS | {"tokenizer.json", "added_tokens.json", "modules.json"}
    return names - ONLY_EXPLAINED - BUILT_IN - GGUF_KEYS - WEIGHTS - ADAPTER | {POOLING}


@pytest.mark.parametrize("has_api", [True, False])
def test_they_are_downloaded(tmp_path, has_api):
    names = read_by_the_library() | NOT_COPIED | {"sentence_bert_config.json", "model.safetensors"}
    files = {name: name.encode() for name in names}
    hub = MockHub()
    hub.has_api = has_api
    hub.publish("maker/model", files)
    env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "no_proxy": "*"}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    try:
        folder = output(driver("hub_driver"), "maker/model", env=env).strip()
    finally:
        hub.close()
    assert contents(tmp_path / folder) == files


def test_they_are_copied_and_replaced(tmp_path):
    bare, out = puppet({asked(): "Hello."}), tmp_path / "out"
    extra = dict.fromkeys(read_by_the_library() - NOT_COPIED - set(contents(bare)), b"{}")
    write(tmp_path / "full", contents(bare) | extra | {"2_MeanPool/config.json": b"{}"})
    output(INGLE, "quantize", tmp_path / "full", "-o", out)
    assert set(contents(out)) >= set(contents(tmp_path / "full"))
    output(INGLE, "quantize", bare, "-o", out, "--force")
    assert extra and not set(contents(out)) & set(extra)


def test_the_browser_downloads_them():
    script = (ROOT / "web/engine/hub.js").read_text()
    pattern = re.search(r"const TEXT_FILE =\s*/(.*)/;", script)[1]
    missed = {name for name in read_by_the_library() if not re.search(pattern, name)}
    assert missed == FOR_EMBEDDING | {"preprocessor_config.json"}  # it reads no images


def test_the_browser_knows_every_name_of_a_shard():
    script = (ROOT / "web/engine/hub.js").read_text()
    pattern = re.search(r"const WEIGHTS_FILE = /(.*)/;", script)[1]
    names = re.findall(r'"(.*)", MODEL_SHARD', (ROOT / "src/base/model_files.c").read_text())
    assert names and all(re.search(pattern, name.replace("*", "-1")) for name in names)
