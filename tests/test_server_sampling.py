"""Defaults for sampling, and the fields of vLLM, llama.cpp and Ollama, in every protocol."""

import json
import re

import pytest

from checkpoints import edited
from puppets import asked, puppet
from serving import CHAT, EMBED, TEXT, error_of, serve, small, user

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
WEEK = "Mon Tue Wed Thu Fri"
REPLIES = {asked("week"): WEEK, asked("week", False): WEEK, asked(thinking=False): "Yes."}
REPLIES |= {asked("why"): "<think>\nSo it is.\n</think>\n\nNo."}
UNENDING = {"ignore_eos": True, "n_predict": 40}
everywhere = pytest.mark.parametrize("path", [CHAT, TEXT, MESSAGES, RESPONSES])


@pytest.fixture(scope="module")
def scripted():
    with serve(puppet(REPLIES)) as server:
        yield server


@pytest.fixture(scope="module")
def server():
    with serve(small(), "--max-model-len", 256, "--served-model-name", "org/chat") as server:
        yield server


def request(path, question):
    return {
        CHAT: {"messages": user(question)},
        TEXT: {"prompt": asked(question)},
        MESSAGES: {"messages": user(question), "max_tokens": 100},
        RESPONSES: {"input": question},
    }[path]


def said(server, path, question="week", **fields):
    reply = server.post(path, **request(path, question) | fields)
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in reply["content"])
    if path == RESPONSES:
        messages = [item for item in reply["output"] if item["type"] == "message"]
        return "".join(part["text"] for item in messages for part in item["content"])
    choice = reply["choices"][0]
    return choice["text"] if path == TEXT else choice["message"]["content"]


def refusal(server, path, **fields):
    reply = server.ask(path, request(path, "week") | fields)
    assert reply.status == 400, (fields, reply.text)
    return reply.data["error"]["message"]


# ---- Defaults


@everywhere
def test_the_fallback_fills_in_each_setting_that_is_left_out(server, path):
    def drawn(**fields):
        return said(server, path, seed=1, **UNENDING, **fields)

    assert drawn() == drawn(temperature=0.6, top_p=0.9) != drawn(temperature=1, top_p=1)
    assert drawn(temperature=1) == drawn(temperature=1, top_p=0.9) != drawn(temperature=1, top_p=1)


def test_sampling_flags_are_defaults(server):
    fields = {"temperature": 2, "top_k": 90, "top_p": 0.8, "min_p": 0.2, "seed": 5}
    fields |= {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in fields.items()]
    with serve(small(), *flags, "--logit-bias", "65=3") as flagged:
        for path in (CHAT, TEXT, MESSAGES, RESPONSES):
            expected = said(server, path, **UNENDING, **fields, logit_bias={65: 3})
            assert said(flagged, path, **UNENDING) == expected
            assert said(flagged, path, **UNENDING, seed=-1) != expected
            own = fields | {"seed": 6, "logit_bias": {66: 3}} | UNENDING
            assert said(flagged, path, **own) == said(server, path, **own) != expected


@pytest.mark.parametrize("limit, expected", [(18, WEEK[:18]), (-1, WEEK)])
def test_the_flag_for_length_is_a_default(limit, expected):
    with serve(puppet(REPLIES), "--max-tokens", limit) as flagged:
        for path in (CHAT, TEXT, RESPONSES):
            assert said(flagged, path) == expected
            assert said(flagged, path, max_tokens=-1) == WEEK


def test_stop_flags_are_defaults():
    with serve(puppet(REPLIES), "--stop", "Tue", "--stop", "never") as flagged:
        for path in (CHAT, TEXT, MESSAGES, RESPONSES):
            assert said(flagged, path) == "Mon "
            name = "stop_sequences" if path == MESSAGES else "stop"
            assert said(flagged, path, **{name: ["Wed"]}) == "Mon Tue "


# ---- Other servers' fields


@everywhere
def test_a_seed_of_minus_one_is_random(server, path):
    for fields in ({"seed": -1}, {"seed": 2**32 - 1}, {"options": {"seed": -1}}):
        assert said(server, path, **UNENDING, **fields) != said(server, path, **UNENDING, **fields)


@everywhere
def test_lengths_and_stops(scripted, path):
    for fields, expected in [
        ({"n_predict": 5}, "Mon T"),
        ({"num_predict": 5}, "Mon T"),
        ({"max_new_tokens": 5}, "Mon T"),
        ({"max_tokens": 5, "n_predict": -1}, "Mon T"),
        ({"max_tokens": 9, "options": {"num_predict": 5}}, "Mon T"),
        ({"n_predict": -1}, WEEK),
        ({"options": {"num_predict": -2}}, WEEK),
        ({"stop": ["Wed"], "options": {"stop": ["Tue"]}}, "Mon "),
        ({"stop_token_ids": [ord("W")]}, "Mon Tue "),
        ({"stop": " ", "min_tokens": 5}, "Mon Tue"),
    ]:
        assert said(scripted, path, **fields) == expected, fields
    longer = said(scripted, path, min_tokens=25, guided_regex="[A-Za-z ]+")
    assert longer.startswith(WEEK) and len(longer) == 25
    assert "min_tokens" in refusal(scripted, path, min_tokens=6, max_tokens=5)


def test_every_choice_obeys(server):
    fields = {"prompt": "a", "logit_bias": {7: 100}, "stop_token_ids": [7], "logprobs": 0}
    choices = server.post(TEXT, **fields, min_tokens=9, n_cmpl=5)["choices"]
    assert [(len(c["logprobs"]["tokens"]), c["finish_reason"]) for c in choices] == [
        (10, "stop")
    ] * 5


def test_n_probs_gives_logprobs_of_all_but_a_stop_token(scripted):
    reply = scripted.post(CHAT, messages=user("week"), n_probs=3, stop_token_ids=[ord(" ")])
    entries = reply["choices"][0]["logprobs"]["content"]
    assert [(e["token"], len(e["top_logprobs"])) for e in entries] == [(c, 3) for c in "Mon"]


@everywhere
def test_other_names_for_our_settings(server, path):
    def drawn(**fields):
        return said(server, path, **{"seed": 1} | UNENDING | fields)

    b, c = server.post("/tokenize", prompt="BC")["tokens"]
    hot = {"temperature": 2, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "presence_penalty": 1}
    for theirs, ours in [
        ({"repeat_penalty": 9, "repeat_last_n": -1}, {"repetition_penalty": 9}),
        ({"options": hot | {"repeat_penalty": 9}}, hot | {"repetition_penalty": 9}),
        ({"do_sample": False}, {"temperature": 0}),
        ({"logit_bias": [[9, 4], ["BC", 5]]}, {"logit_bias": {9: 4, b: 5, c: 5}}),
        ({"logit_bias": [[65, 100], [66, 50], [65, False]]}, {"logit_bias": {66: 50}}),
    ]:
        assert drawn(**theirs) == drawn(**ours) != drawn(), theirs
    assert drawn(repeat_penalty=9, repeat_last_n=0) == drawn()


@pytest.mark.parametrize("reach, expected", [(1, "abababababab"), (2, "abdabdabdabd")])
def test_the_reach_of_penalties_is_exact(scripted, reach, expected):
    # The puppet's logits for these three are equal, as each differs in as many bits from its end.
    fields = {"allowed_token_ids": list(b"abd"), "logit_bias": {97: 1, 98: 0.5}, "temperature": 0}
    text = said(
        scripted, TEXT, "?", **fields, presence_penalty=2, repeat_last_n=reach, max_tokens=12
    )
    assert text == expected


@everywhere
def test_words_and_tokens_that_are_not_allowed(scripted, path):
    assert said(scripted, path, bad_words=["Sun", "week", "\nMo"], n_predict=30) == WEEK
    for word, start in ("Wed", "Mon Tue We"), (" F", "Mon Tue Wed Thu "):
        text = said(scripted, path, bad_words=[word], n_predict=20)
        assert text.startswith(start) and word.strip() not in text
    text = said(scripted, path, allowed_token_ids=list(b"Mon T"), n_predict=20)
    assert text.startswith("Mon T") and len(text) == 20 and set(text) <= set("Mon T")
    assert "together" in refusal(scripted, path, allowed_token_ids=[1], guided_regex="a")
    assert refusal(scripted, path, bad_words=[1]).startswith("bad_words")


def test_no_ngram_comes_twice_if_the_checkpoint_says_so(tmp_path):
    def repeats(**fields):
        fields |= {"prompt": "aa", "allowed_token_ids": list(b"abc"), "max_tokens": 7}
        text = "aa" + server.post(TEXT, **fields, logit_bias={97: 9})["choices"][0]["text"]
        return len(text) - 2 - len({text[at : at + 3] for at in range(len(text) - 2)})

    folder = edited(puppet(REPLIES), tmp_path)
    (folder / "generation_config.json").write_text('{"no_repeat_ngram_size": 3, "temperature": 0}')
    with serve(folder) as server:
        assert repeats() == 0 < repeats(no_repeat_ngram_size=0)


# The value that turns each off, and one that turns it on.
LACKING = {
    "typical_p": (1.0, 0.9), "typ_p": (1, 0.9), "tfs_z": (1, 0.9), "top_a": (0, 0.1),
    "mirostat": (0, 2), "dry_multiplier": (0.0, 0.8), "xtc_probability": (0, 0.5),
    "dynatemp_range": (0, 0.5), "top_n_sigma": (0, 1), "adaptive_target": (-0.5, 0),
    "min_keep": (1, 5), "n_indent": (0, 4), "n_discard": (0, 9), "t_max_predict_ms": (-1, 100),
    "post_sampling_probs": (False, True), "lora": ([], [{"id": 0}]), "num_ctx": (4096, 64),
    "samplers": ("edskypmxt", ["min_p", "temperature"]), "grammar": ("", 'root ::= "a"'),
    "length_penalty": (1.0, 2), "use_beam_search": (False, True), "num_beams": (1, 4),
    "prompt_logprobs": (None, 0),
    "include_stop_str_in_output": (False, True), "truncate_prompt_tokens": (None, 5),
    "repetition_detection": (None, {"min_count": 3}),
}  # fmt: skip


@everywhere
def test_what_the_engine_lacks_is_refused_unless_it_is_off(server, path):
    off = {name: values[0] for name, values in LACKING.items()}
    off |= {"mirostat_tau": 5, "dry_base": 1.75, "n_keep": 0, "repeat_last_n": 64, "n_probs": 0}
    off |= {"allowed_token_ids": None, "bad_words": [], "no_repeat_ngram_size": 0}
    stock = [
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    ]
    expected = said(server, path, seed=1, **UNENDING)
    assert said(server, path, seed=1, **UNENDING, **off) == expected
    assert said(server, path, seed=1, **UNENDING, options=off, samplers=stock) == expected
    for name, (_, on) in LACKING.items():
        assert refusal(server, path, **{name: on}).startswith(name)
        assert refusal(server, path, options={name: on}).startswith(f"options.{name}")
    for name in ("n_probs", "n_cmpl") if path in (MESSAGES, RESPONSES) else ():
        assert name in refusal(server, path, **{name: 2})


@everywhere
def test_other_names_for_structured_output(server, path):
    schema = {"enum": ["left", "right"]}
    terse = {"logit_bias": [["{}", 99]]}
    odd = ["a.b*", "(ü|)\\", "[x] ^$"]
    for fields, pattern in [
        ({"guided_json": schema}, '"(left|right)"'),
        ({"guided_json": json.dumps(schema)}, '"(left|right)"'),
        ({"structured_outputs": {"json": schema, "regex": None}}, '"(left|right)"'),
        ({"json_schema": schema}, '"(left|right)"'),
        ({"format": schema}, '"(left|right)"'),
        ({"format": "json"} | terse, "{}"),
        ({"structured_outputs": {"json_object": True}} | terse, "{}"),
        ({"guided_regex": r"\d{3}-[xy]"}, r"\d{3}-[xy]"),
        ({"structured_outputs": {"regex": r"\d{3}-[xy]"}}, r"\d{3}-[xy]"),
        ({"guided_choice": odd}, "|".join(map(re.escape, odd))),
        *(({"structured_outputs": {"choice": [one]}}, re.escape(one)) for one in odd),
    ]:
        assert re.fullmatch(pattern, said(server, path, seed=1, **fields).strip()), fields
    for fields, words in [
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": [1]}, "guided_choice"),
        ({"guided_choice": ["a"], "guided_regex": "a"}, "together with guided_regex"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
    ]:
        assert words in refusal(server, path, **fields)


def test_other_names_for_thinking(scripted):
    def thought(**fields):
        [choice] = scripted.post(CHAT, messages=user("why"), **fields)["choices"]
        return choice["message"].get("reasoning_content")

    assert thought(think=True) == thought(think="high") == "So it is."
    assert thought(think=False) is None
    assert thought(reasoning_budget_tokens=4) == thought(thinking_budget=4) != thought()
    assert refusal(scripted, CHAT, think=1).startswith("think ")


def test_only_requests_with_one_salt_share_prefixes(server):
    def cached(**fields):
        usage = server.post(TEXT, prompt=[9] * 100, max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [96, 96, 96]
    stored = server.post(RESPONSES, input="Hi", max_output_tokens=1, cache_salt="a")
    assert server.ask(f"{RESPONSES}/{stored['id']}").status == 200


@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_hints_are_accepted(scripted, path):
    hints = {"verbosity": "low", "service_tier": "flex", "prompt_cache_key": "k", "logprobs": False}
    hints |= {"prediction": {"type": "content", "content": "x"}, "prompt_cache_retention": "24h"}
    hints |= {"safety_identifier": "u", "modalities": ["text"], "function_call": "auto"}
    assert said(scripted, path, max_tokens=-1, **hints) == WEEK


# ---- Embeddings


def test_a_chat_model_embeds_only_under_its_own_name(server):
    error = error_of(server.ask(EMBED, {"model": "all-MiniLM-L6-v2", "input": "Hi"}), 404)
    assert "not made for embedding" in error.message and '"org/chat"' in error.message
    assert server.post(EMBED, model="org/chat", input="Hi")["data"]


@pytest.mark.parametrize("sign", ["modules", "architecture"])
def test_an_embedding_model_answers_to_any_name(sign, tmp_path):
    if sign == "modules":
        modules = [{"type": "sentence_transformers.models.Transformer"}]
        (edited(small(), tmp_path) / "modules.json").write_text(json.dumps(modules))
    else:
        edited(small(), tmp_path, architectures=["LlamaModel"])
    with serve(tmp_path) as embedder:
        assert embedder.post(EMBED, model="text-embedding-3-small", input="Hi")["data"]


def test_token_ids_are_embedded_only_if_they_are_said_to_be_the_models(server):
    expected = server.post(EMBED, input="Hi")["data"]
    ids = server.post("/tokenize", prompt="Hi")["tokens"]
    for given in (ids, [ids], ["a", ids], [[99999]]):
        assert "check_embedding_ctx_length=False" in server.refusal(EMBED, input=given).message
    assert server.post(EMBED, input=ids, model_token_ids=True)["data"] == expected


@pytest.mark.slow
def test_langchain_is_told_what_to_do(server, monkeypatch):
    import openai
    import tiktoken
    from langchain_openai import OpenAIEmbeddings

    # tiktoken would download its own vocabulary, and any other than the model's does as well.
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    other = tiktoken.Encoding("other", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: other)
    settings = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "org/chat"}
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        OpenAIEmbeddings(**settings).embed_query("Hi")
    vector = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False).embed_query("Hi")
    assert vector == pytest.approx(server.post(EMBED, input="Hi")["data"][0]["embedding"])
