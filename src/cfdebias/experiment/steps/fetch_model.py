"""The step `fetch_model`: downloads a model, so that later jobs need no network."""

from pathlib import Path

from cfdebias.datasets.demo import build_vocabulary
from cfdebias.experiment.records import RANDOM_ENCODER, ModelRecord
from cfdebias.models.hub import download_model


def fetch_model(name: str, output: Path) -> None:
    """Download a model into the Hugging Face cache, and record its revision.

    Args:
        name: A Hub ID, a local directory, or `RANDOM_ENCODER`, which is created next to `output`.
        output: The `ModelRecord` JSON file to write.
    """
    if name == RANDOM_ENCODER:
        from cfdebias.models.random_init import save_random_encoder

        save_random_encoder(output.with_suffix(""), build_vocabulary())
    ModelRecord(revision=None if name == RANDOM_ENCODER else download_model(name)).write(output)
