"""The step `tokenise`: token IDs of one split, shared by all runs of an encoder."""

from pathlib import Path

from cfdebias.core.errors import warn_user
from cfdebias.datasets.splits import read_prepared_split
from cfdebias.experiment.records import locate_model_directory
from cfdebias.models.tokenization import load_max_length, load_tokenizer, tokenize_texts


def tokenise(
    dataset_path: Path, encoder: str, model_record: Path, max_length: int, output: Path
) -> None:
    """Tokenize one split.

    Args:
        dataset_path: The split.
        encoder: The encoder's Hub ID or directory.
        model_record: The `fetch_model` output for `encoder`.
        max_length: The maximum number of tokens in a row. The encoder's limit applies if lower.
        output: The `.npz` file to write.
    """
    model_directory = locate_model_directory(model_record, encoder)
    dataset = read_prepared_split(dataset_path)
    tokenizer = load_tokenizer(model_directory)
    max_length = load_max_length(model_directory, tokenizer, max_length)
    tokens = tokenize_texts(tokenizer, dataset.get_texts(), max_length)
    if tokens.truncated_count:
        warn_user(
            f"{dataset.source}: truncated {tokens.truncated_count:,} row(s) to {max_length} tokens."
        )
    tokens.save(output)
