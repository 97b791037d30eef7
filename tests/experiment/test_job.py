"""Error messages of `cfdebias step`."""

import errno
import io
import pickle
import sys

import pytest

from cfdebias import InputError
from cfdebias.core.tasks import load_task
from cfdebias.experiment import job
from cfdebias.experiment.job import explain_error
from cfdebias.io import read_dataset


@pytest.mark.parametrize(
    ("error", "suggestion"),
    [
        (OSError(errno.ENOSPC, "full"), "keep_weights=false"),
        (RuntimeError("I/O error: No space left on device (os error 28)"), "keep_weights=false"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "jobs_per_gpu"),
        (MemoryError(), "max_length"),
    ],
)
def test_explain_error_suggests_a_setting(error, suggestion):
    assert suggestion in explain_error(error)


def read_invalid_dataset(path, content):
    """Write the bytes `content` to `path`, and return the error from reading it as MNLI."""
    path.write_bytes(content)
    with pytest.raises(InputError) as error_info:
        read_dataset(path, load_task("mnli"))
    return error_info.value


@pytest.mark.parametrize("labels", [["maybe"], ["0.25"], ["-1", "0", "1"], ["0", "1"]])
def test_explain_error_names_gold_labels_setting(labels, tmp_path):
    rows = "".join(f"a {i},b,{label}\n" for i, label in enumerate(labels * 200))
    error = read_invalid_dataset(
        tmp_path / "rows.csv", f"premise,hypothesis,label\n{rows}".encode()
    )
    option = "--gold-labels (gold_labels= in Python)"
    assert option in str(error)
    assert explain_error(error) == str(error).replace(option, "the setting gold_labels")
    assert explain_error(pickle.loads(pickle.dumps(error))) == explain_error(error)


def test_explain_error_omits_encoding_option(tmp_path):
    error = read_invalid_dataset(tmp_path / "rows.csv", b"premise,hypothesis\ncaf\xe9 noir,b\n")
    assert "--encoding" in str(error)
    assert explain_error(error).endswith(". Save it as UTF-8.")


def test_explain_error_keeps_other_input_error():
    message = "rows.csv has the text ', or name the files' encoding with care'. Remove it."
    assert explain_error(InputError(message)) == message


def test_run_job_reports_full_disk_when_log_is_unwritable(tmp_path, monkeypatch, capfd):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    class FullLog(io.StringIO):
        write = raise_disk_full

    monkeypatch.setattr(job, "_call_step", raise_disk_full)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", FullLog())
        with pytest.raises(OSError, match="No space left"):
            job._run_job(["train", "--log", str(tmp_path / "train.log")])
    assert "The disk is full" in capfd.readouterr().err
