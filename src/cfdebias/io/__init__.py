"""Reading of datasets and model scores from files or Python objects, and writing of CSV files.

`tables` parses the input into table chunks, `rows` and `scores` infer what the columns mean, and
`align` joins the rows with their scores. Other packages import only the names exported here.
"""

from cfdebias.io.align.load import (
    LabeledRows,
    read_aligned_logits,
    read_all_class_logits,
    read_labeled_dataset,
    read_scored_dataset,
)
from cfdebias.io.align.model_input import ModelInputRows, check_model_classes
from cfdebias.io.align.validation import warn_if_single_class
from cfdebias.io.options import LoadSpec, ReadOptions
from cfdebias.io.rows.labels import normalize_label
from cfdebias.io.rows.reader import read_dataset, stream_dataset
from cfdebias.io.scores.column_inference import NoScoresError
from cfdebias.io.scores.column_names import normalize_column_name
from cfdebias.io.scores.logits_file import build_logits_frame
from cfdebias.io.scores.reader import ParsedScores
from cfdebias.io.tables.streams import MAX_DECOMPRESSED_BYTES, check_decompressed_size
from cfdebias.io.write import write_csv, write_rows

__all__ = [
    "MAX_DECOMPRESSED_BYTES",
    "LabeledRows",
    "LoadSpec",
    "ModelInputRows",
    "NoScoresError",
    "ParsedScores",
    "ReadOptions",
    "build_logits_frame",
    "check_decompressed_size",
    "check_model_classes",
    "normalize_column_name",
    "normalize_label",
    "read_aligned_logits",
    "read_all_class_logits",
    "read_dataset",
    "read_labeled_dataset",
    "read_scored_dataset",
    "stream_dataset",
    "warn_if_single_class",
    "write_csv",
    "write_rows",
]
