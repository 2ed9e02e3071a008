"""Naming, fetching, listing and removing the GGUFs of a repository on a hub on loopback."""

import json
import struct
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import hf_hub_download, scan_cache_dir, try_to_load_from_cache

from mock_hub import Reply, etag
from support import INGLE, attempt, output
from test_hub import FILES, cache, changed, contents, dead_end, home, hub, refusal, resolve

__all__ = ["cache", "dead_end", "home", "hub"]  # fixtures

REPO = "maker/Tiny-GGUF"
SPLIT = [f"Q8_0/Tiny-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
SINGLE = [
    f"Tiny-{tag}.gguf"
    for tag in ["BF16", "F16", "Q4_K_M", "Q6_K", "Q6_K_L", "UD-Q4_K_M", "UD-Q5_K_XL"]
]
CLUTTER = ["README.md", "config.json", "imatrix.gguf", "other/mmproj-Q4_K_M.gguf"]
CLUTTER += [f"{kind}-Q4_K_M.gguf" for kind in ("mtp", "dflash", "eagle3", "dspark", "imatrix")]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def gguf(text, header_bytes=0, size=0):
    """A file with one key and no tensors."""
    key, value = b"general.name", text.encode().ljust(header_bytes)
    pair = struct.pack("<Q", len(key)) + key + struct.pack("<IQ", 8, len(value)) + value
    return (b"GGUF" + struct.pack("<IQQ", 3, 0, 1) + pair).ljust(size, b"\0")


def files_of(names, edition=""):
    return {name: gguf(name + edition, size=2000) for name in names}


@pytest.fixture(autouse=True)
def commit(hub):
    return hub.publish(REPO, files_of(SINGLE + SPLIT + CLUTTER))


def fetched(hub):
    return [request.name for request in hub.downloads()]


def listed():
    return {row["id"]: row for row in json.loads(output(INGLE, "list", "--json"))}


@pytest.mark.parametrize(
    "name, expected",
    [
        (REPO, "Tiny-Q4_K_M.gguf"),
        (f"{REPO}:latest", "Tiny-Q4_K_M.gguf"),
        (f"{REPO}:Q4_K_M", "Tiny-Q4_K_M.gguf"),
        (f"{REPO}:ud-q4_k_m", "Tiny-UD-Q4_K_M.gguf"),
        (f"{REPO}:Q5_K_XL", "Tiny-UD-Q5_K_XL.gguf"),
        (f"{REPO}:Q6_K@main", "Tiny-Q6_K.gguf"),
        (f"{REPO}@main:Q6_K_L", "Tiny-Q6_K_L.gguf"),
        (f"hf.co/{REPO}:F16", "Tiny-F16.gguf"),
        (f"HF.CO/{REPO}:bf16".upper(), "Tiny-BF16.gguf"),
        (f"huggingface.co/{REPO}:tiny-f16.gguf", "Tiny-F16.gguf"),
        (f"https://huggingface.co/{REPO}/", "Tiny-Q4_K_M.gguf"),
        (f"https://hf.co/{REPO}:Q8_0", SPLIT[0]),
        (f"https://huggingface.co/{REPO}/tree/main/Q8_0", SPLIT[0]),
        (f"https://huggingface.co/{REPO}/blob/main/{SPLIT[1]}", SPLIT[0]),
        (f"https://hf.co/{REPO}/resolve/main/Tiny%2DF16.gguf?download=true", "Tiny-F16.gguf"),
        (f"https://huggingface.co/{REPO}?show_file_info=Tiny-Q6_K.gguf", "Tiny-Q6_K.gguf"),
    ],
)
def test_only_the_quantization_that_is_named_is_fetched(hub, cache, commit, name, expected):
    path = resolve(name)
    assert path == cache / "models--maker--Tiny-GGUF/snapshots" / commit / expected
    assert fetched(hub) == (SPLIT if expected in SPLIT else [expected])
    assert str(path) == try_to_load_from_cache(REPO, expected, cache)
    assert path.read_bytes() == hub.commits[commit][expected]
    hub.requests.clear()
    assert resolve(name) == resolve(name, "text") == path and not hub.requests
    assert not scan_cache_dir(cache).warnings


@pytest.mark.parametrize(
    "tag, names",
    [
        ("", ["b-Q8_0.gguf", "a-BF16.gguf", "a-Q2_K.gguf"]),
        ("", ["a-Q2_K.gguf", "b-Q5_0.gguf"]),
        (":q4_0", ["x_q4_0-it.gguf", "x_q4_0_4_4.gguf"]),
        (":Q4_K_M", ["x.q4_k_m.gguf", "x.q4_k_m-00001-of-00002.gguf", "old/x.q4_k_m.gguf"]),
        (":Q4_K_M", ["x-Q4_K_M.gguf", "x-MTP-Q4_K_M.gguf"]),
        (":Q4_K_M", ["x-MTP-Q4_K_M.gguf", "mtp-x-Q4_K_M.gguf"]),
        (":Q4_K_M", ["x-Q4_K_M-imatrix.gguf", "x-imatrix.gguf"]),
        (":F16", ["x-long-F16.gguf", "x-F16-Q4_0.gguf"]),
        (":Q2_K", ["Q2_K/model.gguf", "model.gguf"]),
    ],
)
def test_the_first_of_these_is_chosen(hub, tag, names):
    hub.publish(REPO, files_of(reversed(names)))
    resolve(REPO + tag)
    assert fetched(hub) == names[:1]


@pytest.mark.parametrize("gives_sizes", [True, False])
@pytest.mark.parametrize("tag", ["Q4", "Q4_K", "Q5_K", "mmproj-F16.gguf"])
def test_a_wrong_tag_lists_the_choices(hub, tag, gives_sizes):
    hub.gives_sizes = gives_sizes
    choices = refusal(f"{REPO}:{tag}").split("give one of: ")[1].split(", ")
    assert choices == ["Q8_0 (6.0 kB)"] + [f"{name[5:-5]} (2.0 kB)" for name in SINGLE]
    assert not hub.downloads() and (len(hub.requests) < 4) == gives_sizes


def test_other_refusals(hub):
    hub.publish(REPO, files_of(["x-4B-Q8_0.gguf", "x-14B-Q8_0.gguf", "x-4B-Q2_K.gguf"]))
    assert refusal(f"{REPO}:Q8_0").endswith("x-14B-Q8_0 (2.0 kB), x-4B-Q8_0 (2.0 kB)")
    hub.publish(REPO, files_of(SPLIT[:2]))
    assert f"lacks {SPLIT[2]}" in refusal(f"{REPO}:Q8_0")
    hub.publish(REPO, files_of(["../x-Q8_0.gguf", "\x1b-Q8_0.gguf"]))
    assert "no GGUF model; leave out the tag" in refusal(f"{REPO}:Q8_0")
    hub.publish(REPO, files_of(f"x-Q{n}_K.gguf" for n in range(200)))
    assert refusal(f"{REPO}:F16").endswith(" more") and not hub.downloads()


def test_what_is_cached_does_not_change_what_a_name_means(hub, dead_end):
    loose = resolve(f"{REPO}:UD-Q4_K_M")
    assert resolve(f"{REPO}:Q4_K_M", **OFFLINE) == resolve(REPO, HF_ENDPOINT=dead_end) == loose
    assert "one of: UD-Q4_K_M (2.0 kB)" in refusal(f"{REPO}:Q6_K", **OFFLINE)
    assert resolve(REPO).name == resolve(f"{REPO}:Q4_K_M").name == "Tiny-Q4_K_M.gguf"


def test_each_quantization_stays_at_its_commit_until_it_is_pulled(hub):
    old = resolve(f"{REPO}:Q6_K")
    newer = hub.publish(REPO, files_of(SINGLE, "second"))
    other = hub.publish(REPO, files_of(SINGLE, "third"), "refs/pr/1")
    assert resolve(f"{REPO}:F16").parent.name == newer
    link = f"https://huggingface.co/{REPO}/blob/refs%2Fpr%2F1/Tiny-Q6_K.gguf"
    assert resolve(link).parent.name == resolve(f"{REPO}:Q6_K@refs/pr/1").parent.name == other
    hub.requests.clear()
    assert resolve(f"{REPO}:Q6_K") == old and not hub.requests
    assert listed()[f"{REPO}:Q6_K"]["folder"] == str(old)
    assert resolve(f"{REPO}:Q6_K", "refresh").parent.name == newer
    assert resolve(f"{REPO}:q6_k", **OFFLINE).parent.name == newer


def test_a_checkpoint_beside_ggufs(hub):
    hub.publish(REPO, FILES | files_of(SINGLE))
    file = resolve(f"{REPO}:Q4_K_M")
    folder = resolve(REPO)
    assert folder == file.parent and set(contents(folder)) == {*FILES, file.name}
    hub.publish(REPO, FILES | files_of(SINGLE, "second"))
    assert resolve(f"{REPO}:Q4_K_M", "refresh") == resolve(f"{REPO}:Q4_K_M", **OFFLINE) != file
    assert resolve(REPO, **OFFLINE) == folder and set(listed()) == {REPO, f"{REPO}:Q4_K_M"}


def test_a_tokenizer_json_comes_first_only_for_a_tokenizer(hub):
    hub.publish(REPO, {"tokenizer.json": b"{}"} | files_of(SINGLE))
    folder = resolve(REPO, "text", "tokenizer")
    assert resolve(REPO).parent == folder == resolve(folder, "text", "tokenizer")
    assert resolve(folder).parent == folder


def test_what_huggingface_hub_fetched_is_found(hub, cache):
    path = hf_hub_download(REPO, "Tiny-Q6_K.gguf", cache_dir=cache, endpoint=hub.url, token=False)
    hub.requests.clear()
    assert resolve(f"{REPO.lower()}:Q6_K") == Path(path) and not hub.requests


def test_resuming_and_mending(hub):
    name = f"{REPO}:Q8_0"
    hub.spoil(SPLIT[1], changed(cut_at=700), lambda _: Reply(403))
    assert SPLIT[1] in refusal(name) and "only partly" in refusal(name, **OFFLINE)
    assert [(row["state"], row["bytes"]) for row in listed().values()] == [("incomplete", 2700)]
    hub.requests.clear()
    last = resolve(name).with_name(Path(SPLIT[2]).name)
    assert [request.headers.get("range") for request in hub.downloads()] == ["bytes=700-", None]
    sound = last.read_bytes()
    last.write_bytes(sound[:-1] + b"x")
    assert "damaged" in refusal(name, "refresh", **OFFLINE)
    assert resolve(name, "refresh") and last.read_bytes() == sound


def test_a_mirror_without_listings(hub):
    hub.has_api = False
    assert "whole name" in refusal(f"{REPO}:Q8_0")
    assert resolve(f"{REPO}:{SPLIT[0]}") and fetched(hub) == SPLIT


@pytest.mark.parametrize("obeys_ranges", [True, False])
def test_text_needs_only_the_headers(hub, cache, obeys_ranges):
    files = {name: gguf(name, 1_500_000 * (name == SPLIT[0]), 6_000_000) for name in SPLIT}
    hub.publish(REPO, files)
    for name in [] if obeys_ranges else SPLIT:
        hub.spoil(name, *[changed(status=200, body=files[name])] * 2)
    path = resolve(f"{REPO}:Q8_0", "text")
    first = f"bytes=0-{2**20 - 1}"
    asked = [request.headers["range"] for request in hub.downloads()]
    assert asked == [first, f"bytes={2**20}-{5 * 2**20 - 1}", first, first]
    assert path.name == Path(SPLIT[0]).name + ".header"
    assert path.read_bytes() == files[SPLIT[0]][: 5 * 2**20]
    assert resolve(f"{REPO}:Q8_0", "text", **OFFLINE) == path and not scan_cache_dir(cache).warnings
    assert "only partly" in refusal(f"{REPO}:Q8_0", **OFFLINE)
    assert listed()[f"{REPO}:Q8_0"]["state"] == "incomplete"
    hub.faults.clear()
    assert resolve(f"{REPO}:Q8_0").suffix == ".gguf" and not list(cache.rglob("*.header"))


def test_a_long_header_comes_in_growing_steps(hub):
    hub.publish(REPO, {"x-Q8_0.gguf": gguf("x", 20_000_000, 23_000_000)})
    assert resolve(REPO, "text").suffix == ".header"
    assert len(hub.downloads()) == 5


def test_what_is_no_gguf_is_not_read_on_or_kept(hub, cache):
    hub.publish(REPO, {"x-Q8_0.gguf": b"<html>" * 500_000})
    assert "x-Q8_0.gguf" in refusal(REPO, "text")
    assert len(hub.downloads()) == 1 and not list(cache.rglob("*.header"))


def test_rm_leaves_the_other_quantizations(hub, cache):
    kept = resolve(f"{REPO}:UD-Q4_K_M")
    for tag in "Q4_K_M", "Q5_K_XL", "Q8_0":
        resolve(f"{REPO}:{tag}")
    hub.publish(REPO, files_of(SINGLE + SPLIT, "second") | {"Tiny-F16.gguf": kept.read_bytes()})
    resolve(f"{REPO}:Q8_0", "refresh")
    resolve(f"{REPO}:F16")  # the same blob as `kept`
    assert listed()[f"{REPO}:Q8_0"]["bytes"] == 6000
    output(INGLE, "rm", f"{REPO}:q8_0", f"hf.co/{REPO}:Q4_K_M", f"{REPO}:Q5_K_XL", f"{REPO}:F16")
    for tag in "Q4_K_M", "latest", "UD-Q4_K_M@main":
        assert attempt(INGLE, "rm", f"{REPO}:{tag}").returncode
    assert list(listed()) == [f"{REPO}:UD-Q4_K_M"] and not scan_cache_dir(cache).warnings
    assert list(cache.glob("*/blobs/*")) == [kept.resolve()]
    output(INGLE, "rm", f"{REPO}:UD-Q4_K_M")
    assert not list(cache.glob("models--*"))
    resolve(f"{REPO}:Q8_0"), resolve(REPO)
    output(INGLE, "rm", REPO)
    assert not list(cache.glob("models--*"))


def test_rm_of_a_download_that_is_unfinished(hub, cache, commit):
    kept = resolve(REPO)
    hub.spoil(SPLIT[1], changed(cut_at=700), lambda _: Reply(403))
    refusal(f"{REPO}:Q8_0")
    blob = etag(SPLIT[1], hub.commits[commit][SPLIT[1]])
    with FileLock(cache / ".locks/models--maker--Tiny-GGUF" / f"{blob}.lock"):
        assert "being downloaded" in attempt(INGLE, "rm", f"{REPO}:Q8_0").stderr
    output(INGLE, "rm", f"{REPO}:Q8_0")
    assert list(cache.glob("*/blobs/*")) == [kept.resolve()] and len(listed()) == 1


def test_folders_and_parts(hub, home):
    def lay_out(*names):
        for name, data in files_of(names).items():
            (home / "f" / name).parent.mkdir(parents=True, exist_ok=True)
            (home / "f" / name).write_bytes(data)

    lay_out(*SPLIT, *CLUTTER, "._Tiny-F16.gguf")
    assert resolve("f") == resolve("f/Q8_0") == resolve(f"f/{SPLIT[2]}") == Path("f", SPLIT[0])
    lay_out("Tiny-F16.gguf", "Tiny-Q6_K.gguf")
    assert refusal("f").endswith("F16 (2.0 kB), Q6_K (2.0 kB)")
    assert resolve("f:q6_k") == Path("f/Tiny-Q6_K.gguf") and "Q8_0 (6.0 kB)" in refusal("f:Q2_K")
    lay_out("model.safetensors")
    assert resolve("f") == Path("f") and 'no file "./x.gguf"' in refusal("./x.gguf")
    assert not hub.requests


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapters.safetensors"])
def test_an_adapter(hub, weights):
    needed = {"adapter_config.json": b"{}", weights: b"weights"}
    hub.publish(REPO, needed | {"checkpoint-5/adapter_model.safetensors": b"x", "README.md": b"x"})
    folder = resolve(REPO, "adapter")
    assert contents(folder) == needed and resolve(REPO, "adapter", **OFFLINE) == folder
    assert listed()[REPO]["state"] == "adapter"
    assert resolve(folder / weights, "adapter") == folder / weights
    assert "no adapter_config.json" in refusal("maker/model", "adapter")


@pytest.mark.parametrize("flags", [[], ["text"]])
def test_running_out_of_memory(flags):
    assert resolve(f"{REPO}:Q8_0", *flags, "starve").name.startswith(Path(SPLIT[0]).name)
