"""Tests that the package works when it is installed from a wheel, outside the repository."""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.helpers.data import (
    REPOSITORY_ROOT,
    generate_logits,
    generate_nli_rows,
    write_jsonl,
    write_logits,
)


@pytest.mark.workflow
def test_wheel_installation_runs_commands_and_workflow(tmp_path):
    def run_command(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-5000:]
        return result.stdout

    run_command(
        sys.executable,
        "-m",
        "build",
        "--wheel",
        "--no-isolation",
        "--outdir",
        "dist",
        REPOSITORY_ROOT,
    )
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    cfdebias = tmp_path / "env/bin/cfdebias"
    run_command(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        *tmp_path.glob("dist/*"),
    )
    # Reuse this environment's dependencies. Python does not process the .pth files of a directory
    # that a .pth file lists, so the editable install of cfdebias stays invisible.
    site_packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    module_path = run_command(python, "-c", "import cfdebias; print(cfdebias.__file__)")
    assert module_path.startswith(str(site_packages))

    for split in ("train", "dev_matched", "dev_mismatched", "hans"):
        rows = generate_nli_rows(60, split)
        write_jsonl(tmp_path / f"data/mnli/{split}.jsonl", rows)
        write_logits(tmp_path / f"logits/model/seed1/{split}.csv", generate_logits(rows))
    input_args = ["data/mnli/dev_matched.jsonl", "--logits", "logits/model/seed1/dev_matched.csv"]
    run_command(cfdebias, "fit", *input_args, "--task", "mnli", "-o", "d.json")
    assert len(run_command(cfdebias, "apply", "d.json", *input_args).splitlines()) == 61
    settings = ["experiment=existing", "hub_models=[]", "data_dir=data", "logits_dir=logits"]
    run_command(cfdebias, "workflow", "--cores", "2", "--config", *settings)
    assert "model + TE" in (tmp_path / "results/existing/tables/table3.md").read_text()
