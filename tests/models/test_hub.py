"""Tests of locating models in the Hub cache."""

from cfdebias.models import hub
from tests.helpers.models import make_lora_model


def test_locate_model_finds_cached_adapter_offline(encoder_dir, tmp_path, monkeypatch):
    repository = tmp_path / "models--me--adapter"
    revision = "0" * 40
    make_lora_model(encoder_dir).save_pretrained(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    directory = hub.locate_model("me/adapter", hub.download_model("me/adapter"))

    assert directory.endswith(f"snapshots/{revision}")
