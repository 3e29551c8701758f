import pytest

from sandloop.orchestrator.config import load_config
from sandloop.orchestrator.serve.refusals import RefusedError
from sandloop.orchestrator.serve.servers import allowed_model


def test_a_pattern_allows_models_of_the_hub_and_never_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret/model").mkdir(parents=True)
    config = load_config(
        None, {"serve.models": ["*", "/models/listed"], "model.name": "own/model", "model.revision": "v2"}
    )
    assert allowed_model("Qwen/Qwen3-4B", config).name == "Qwen/Qwen3-4B"
    assert allowed_model("/models/listed/", config).name == "/models/listed"
    assert allowed_model("own/model", config).revision == "v2"
    for name in (
        "secret/model",
        str(tmp_path),
        "../model",
        "~/model",
        "/models/listed/..",
        "secret",
        "*",
        "a/" + "b" * 900,
    ):
        with pytest.raises(RefusedError, match=r"serve\.models"):
            allowed_model(name, config)
