"""One server that embeds, reranks and answers, as each kind of client calls it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from puppets import asked, puppet
from serving import EMBED, error_of, serve, until
from support import BUILD, INGLE, output
from teams import Team, ask
from text_models import QUERY, STORY, TEXTS, distance, expected, text_model

LIMIT = 2e-3
LONG = STORY * 20
PAIRS = {"model": "reranker", "query": QUERY, "documents": TEXTS}
FACTS = ["the fox jumps", "a dog is lazy", "zebras run", "quick, quick!"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("retrieval")
    env = {"INGLE_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_HUB_OFFLINE": "1"}
    chat = puppet({asked(fact): f"I read that {fact}" for fact in FACTS})
    models = {"embedder": text_model("bert"), "reranker": text_model("bert-pairs"), "chat": chat}
    for name, folder in models.items():
        output(INGLE, "link", folder, name, env=env)
    with serve(None, "--device", "cpu", "--threads", 1, env=env) as running:
        yield running


def vectors(server, texts, **fields):
    rows = server.post(EMBED, model="embedder", input=texts, **fields)["data"]
    return np.array([row["embedding"] for row in rows])


def order():
    return list(np.argsort(-expected("bert-pairs")))


def scores(results):
    return np.array([it["relevance_score"] for it in sorted(results, key=lambda it: it["index"])])


def test_embeddings_of_many_clients_keep_their_bits(server):
    together = vectors(server, TEXTS)
    assert distance(together, expected("bert")) < LIMIT
    with ThreadPoolExecutor(5) as pool:
        assert (
            np.concatenate([*pool.map(lambda it: vectors(server, it), TEXTS)]) == together
        ).all()
    for choice in [{"prompt_name": "query"}, {"input_type": "query"}]:
        assert distance(vectors(server, TEXTS[:3], **choice), expected("bert", "query")) < LIMIT


def test_a_long_input_is_refused_by_its_index_unless_it_may_be_cut(server):
    problem = server.refusal(EMBED, model="embedder", input=["a", "b", LONG])
    assert problem.code == "context_length_exceeded"
    assert problem.message.startswith("input[2]: ") and '"truncate": true' in problem.message
    for wish in [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}]:
        assert distance(vectors(server, LONG, **wish), expected("bert", "cut")) < LIMIT
    short = {"truncate_prompt_tokens": 4}
    assert (vectors(server, "a b c d", **short) == vectors(server, "a b")).all()
    assert (
        vectors(server, "a b c d", **short, truncation_side="left") == vectors(server, "c d")
    ).all()
    body = {"model": "embedder", "input": ["a", LONG]}
    assert "input[1]: " in server.ask("/api/embed", body | {"truncate": False}).data["error"]
    cut = np.array(server.post("/api/embed", **body)["embeddings"][1:])  # as Ollama's default is
    assert distance(cut, expected("bert", "cut")) < LIMIT
    assert server.ask("/api/embeddings", {"model": "embedder", "prompt": LONG}).status == 400


def test_what_is_read_again_for_each_input_has_a_limit(server):
    long = " " * 250_001
    for route, body in [
        (EMBED, {"model": "embedder", "input": "a", "instruction": long}),
        ("/rerank", PAIRS | {"query": long}),
    ]:
        assert "limit of 250 kB" in server.ask(route, body).text


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(server, route):
    reply = server.post(route, **PAIRS)
    assert distance(scores(reply["results"]), expected("bert-pairs")) < LIMIT
    assert [it["document"]["text"] for it in reply["results"]] == [TEXTS[at] for at in order()]
    assert reply["model"] == "reranker" and reply["usage"]["total_tokens"] > 200
    objects = {"documents": [{"text": it} for it in TEXTS], "top_n": 2, "return_documents": False}
    best = server.post(route, **PAIRS | objects)["results"]
    assert best == [{key: it[key] for key in best[0]} for it in reply["results"][:2]]
    assert list(best[0]) == ["index", "relevance_score"]


def test_other_forms_of_reranking(server):
    assert [it["index"] for it in server.post("/rerank", query=QUERY, texts=TEXTS)] == order()
    assert server.post("/rerank", **PAIRS | {"documents": []})["results"] == []
    long = PAIRS | {"documents": ["a", LONG]}
    assert server.refusal("/v1/rerank", **long).message.startswith("documents[1]: ")
    cut = scores(server.post("/v1/rerank", **long, truncate=True)["results"])
    assert abs(cut[1] - expected("bert-pairs", "cut")[0]) < LIMIT
    short = PAIRS | {"documents": ["a", "a b c"], "max_tokens_per_doc": 1}
    assert len(set(scores(server.post("/v2/rerank", **short)["results"]))) == 1


@pytest.mark.parametrize(
    "change",
    [{"query": None}, {"query": 1}, {"documents": "a"}, {"documents": [{}]}, {"top_n": -1}]
    + [{"truncate": "maybe"}, {"rank_fields": ["title"]}, {"model": "embedder"}],
)
def test_a_bad_request_to_rerank_names_its_field(server, change):
    assert error_of(server.ask("/v1/rerank", PAIRS | change), 400).param == next(iter(change))


def test_keys_are_charged_and_requests_logged(tmp_path):
    team = Team(tmp_path)
    root, key = team.create("root", "--admin"), team.create("app", "--requests-per-minute", 1)
    with team.serve(model=lambda: text_model("bert-pairs")) as server:
        tokens = ask(server, key, "/v2/rerank", PAIRS).data["usage"]["total_tokens"]
        assert ask(server, key, "/rerank", PAIRS).status == 429
        until(lambda: "/v2/rerank" in server.log())
        [row] = until(lambda: ask(server, root, "/admin/usage?key=app", None).data["data"])
        assert (row["requests"], row["prompt_tokens"]) == (1, tokens)


@pytest.mark.slow
def test_cohere_s_clients(server):
    import cohere

    for kind in (cohere.Client, cohere.ClientV2):
        client = kind("key", base_url=server.url, timeout=600)
        assert [it.index for it in client.rerank(**PAIRS, top_n=3).results] == order()[:3]


@pytest.mark.slow
def test_a_langchain_app(server):
    from langchain_cohere import CohereRerank
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    at = {"base_url": server.url + "/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **at)
    reranker = CohereRerank(model="reranker", base_url=server.url, cohere_api_key="none", top_n=1)
    store = InMemoryVectorStore.from_texts(FACTS, embeddings)
    found = store.similarity_search(FACTS[0], k=3)
    assert found[0].page_content == FACTS[0]
    [best] = reranker.compress_documents(found, QUERY)
    texts = [it.page_content for it in found]
    assert best.page_content == texts[server.post("/rerank", query=QUERY, texts=texts)[0]["index"]]
    answer = ChatOpenAI(model="chat", temperature=0, **at).invoke(best.page_content)
    assert answer.content == f"I read that {best.page_content}"
    loads = [it.value for it in server.samples() if it.name == "ingle_model_loads_total"]
    assert loads == [1, 1, 1]


@pytest.mark.slow  # Python cannot load a library that was built with a sanitizer
def test_python(monkeypatch):
    monkeypatch.setenv("INGLE_LIBRARY_FOLDER", str(BUILD))
    import ingle

    with ingle.LLM(text_model("roberta"), device="cpu") as llm:
        assert distance(np.array(llm.embed(TEXTS)), expected("roberta")) < LIMIT
        got = llm.embed(TEXTS[:3], prompt_name="query", dimensions=8)
        assert distance(np.array(got), expected("roberta", "query")[:, :8]) < LIMIT
        assert (
            distance(np.array(llm.embed([LONG], truncate=True)), expected("roberta", "cut")) < LIMIT
        )
        with pytest.raises(ingle.ContextError, match="index 1.*truncate=True"):
            llm.embed(["a", LONG])
        with pytest.raises(ingle.Error, match="needs a reranking model"):
            llm.rerank(QUERY, TEXTS)
    with ingle.LLM(text_model("bert-pairs"), device="cpu") as llm:
        best = llm.rerank(QUERY, TEXTS, top_n=2)
        assert [(it.index, it.document) for it in best] == [(at, TEXTS[at]) for at in order()[:2]]
        assert abs(best[0].score - expected("bert-pairs").max()) < LIMIT
