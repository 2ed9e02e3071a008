"""The list of models, as each SDK's types demand it."""

import anthropic
import openai

from serving import error_of, serve, small
from support import INGLE, attempt


def test_both_sdks_list_and_retrieve_models(tmp_path):
    env, names = {"HF_HUB_CACHE": str(tmp_path)}, ["a", "b", "c"]
    for name in names:
        assert attempt(INGLE, "link", small(), name, env=env).returncode == 0
    strict = {"api_key": "none", "_strict_response_validation": True}
    with (
        serve(None, "--max-model-len", 512, env=env) as server,
        anthropic.Anthropic(base_url=server.url, **strict) as claude,
        openai.OpenAI(base_url=server.url + "/v1", **strict) as gpt,
    ):
        assert [model.id for model in gpt.models.list()] == names
        created = gpt.models.retrieve("c").created
        for models in (claude.models, claude.beta.models):
            model = models.retrieve("c")
            assert (model.display_name, model.max_input_tokens) == ("c", 512)
            assert model.created_at.timestamp() == created
            page = models.list(limit=2)
            assert (page.first_id, page.last_id, page.has_more) == ("a", "b", True)
            assert [model.id for model in page] == names
            assert [model.id for model in models.list(before_id="c", limit=1)] == ["b", "a"]
            assert list(models.list(lifecycle=["retired"])) == []
            assert len(models.list(lifecycle=["retired", "active"]).data) == 3
        assert error_of(server.ask("/v1/models?limit=0"), 400).param == "limit"
        assert len(server.ask("/v1/models?a&=%").data["data"]) == 3
