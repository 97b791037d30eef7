"""The Snakefile's logic apart from its rules: settings, shell setup and start-of-run checks."""

import atexit
import importlib.util
import json
import os
import shlex
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cfdebias.bias_model.config import requires_spacy
from cfdebias.bias_model.syntax import SPACY_INSTALL_HINT, SPACY_MODEL
from cfdebias.core.errors import InputError, exit_on_input_error
from cfdebias.core.storage import compute_fingerprint, create_file_lock
from cfdebias.experiment.config import WorkflowSettings, load_settings
from cfdebias.experiment.config_entries import get_task_setting
from cfdebias.experiment.execution.fork_server import start_server
from cfdebias.experiment.execution.gpu_slots import (
    LOCK_DIRECTORY_ENV_VAR,
    SLOTS_ENV_VAR,
    build_gpu_slots,
    list_visible_gpus,
)
from cfdebias.experiment.execution.slurm import fail_preempted_jobs, preserve_slurm_config
from cfdebias.experiment.inputs import get_public_name
from cfdebias.experiment.legacy_keys import LegacyAwareKeys
from cfdebias.experiment.records import RANDOM_ENCODER
from cfdebias.experiment.resources import PACKAGE_DIRECTORY
from cfdebias.experiment.runs import TrainingJobSpec
from cfdebias.experiment.unused_settings import reject_unused_settings
from cfdebias.models import hub

PATH_SETTINGS = {"results_dir", "data_dir", "logits_dir", "bias_dir"}
CUDA_VERSION = "12.9"
# Above this many jobs, the fork server saves more time than it costs, even with no training.
FORK_SERVER_JOB_THRESHOLD = 10
PYTHON_MODULE_ARGS = ("-m", "cfdebias")


def _apply_offline_fallback(settings: WorkflowSettings) -> tuple[WorkflowSettings, list[str]]:
    """Replace the demo's default models if the Hub is unreachable.

    Returns:
        The updated `settings`, and a note for each replacement.
    """
    if settings.experiment != "demo":
        return settings, []
    defaults = load_settings({})
    updates = dict[str, Any]()
    notes = []
    if settings.encoder == defaults.encoder and not hub.is_reachable(defaults.encoder):
        updates.update(encoder=RANDOM_ENCODER, weak_encoder=RANDOM_ENCODER)
        notes.append("The Hub could not be reached, so the encoder is randomly initialised.")
    if settings.hub_models == defaults.hub_models and not hub.is_reachable(defaults.hub_models[0]):
        updates["hub_models"] = []
        notes.append("The Hub could not be reached, so there is no Hub model.")
    return settings.model_copy(update=updates), notes


def _get_package_link() -> Path:
    """Return the path of the symlink through which conda jobs import this package.

    The link is alone in its directory, so that other packages installed next to this one cannot
    shadow those of the conda environment.
    """
    return Path(
        ".snakemake", "package", compute_fingerprint(str(PACKAGE_DIRECTORY)), "cfdebias"
    ).absolute()


class WorkflowSession:
    """The state of one Snakemake invocation. Invalid settings exit with a message.

    Args:
        workflow: Snakemake's `workflow` object.
        config: Snakemake's `config`, which holds the user's overrides.

    Attributes:
        settings: The validated settings.
        notes: Remarks on models that were replaced, for the terminal and the captions.
        keys: The content keys under `settings`.
        output_directory: The experiment's directory.
        shared_directory: The directory of the files that all experiments share.
        is_local: Whether this is the main process of a run without a cluster.
        gpu_slots: The GPU ID of each slot for a concurrent local job.
    """

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self.workflow = workflow
        self.uses_conda = any(
            method.name == "CONDA" for method in workflow.deployment_settings.deployment_method
        )
        with exit_on_input_error():
            from_file = bool(workflow.config_settings.configfiles)
            settings = load_settings(config, from_file=from_file)
            base_config = {key: config[key] for key in ("experiment", "extends") if key in config}
            reject_unused_settings(settings, load_settings(base_config, from_file=from_file))
            self.settings, self.notes = _apply_offline_fallback(settings)
            self.keys = LegacyAwareKeys(self.settings)
        self.output_directory = Path(settings.results_dir, settings.experiment)
        self.shared_directory = Path(settings.results_dir, "_shared")
        # A cluster run sets --jobs to a number of nodes, and leaves GPUs to the scheduler.
        self.is_local = workflow.is_main_process and workflow.resource_settings.nodes is None
        self.gpu_slots: list[str] = []
        if self.is_local:
            self._allocate_gpu_slots()
        else:
            preserve_slurm_config()
        may_use_gpu = (
            not self.is_local or self.gpu_slots or self.gpu_limit or not settings.allow_cpu
        )
        if self.uses_conda and may_use_gpu:
            self._configure_conda_cuda()

    def _configure_conda_cuda(self) -> None:
        """Make conda install a build of torch that runs on the V100 and all later GPUs.

        conda selects the build by the installed driver. With no driver, as on a login node, it
        selects a CPU build. With a recent one it selects CUDA 13, which has no V100 kernels.
        """
        os.environ.setdefault("CONDA_OVERRIDE_CUDA", CUDA_VERSION)
        # Snakemake identifies an environment by its file only, so it would reuse the demo's
        # CPU build.
        deployment = self.workflow.deployment_settings
        if not deployment.conda_prefix:
            deployment.conda_prefix = Path(".snakemake/conda-cuda").absolute()

    def _allocate_gpu_slots(self) -> None:
        """Build `gpu_slots`, and set Snakemake's resource `gpu` to their number."""
        resource = self.workflow.global_resources.get("gpu")
        self.gpu_limit = None if resource is None or resource.value is None else int(resource.value)
        self.gpu_ids = list_visible_gpus()
        self.gpu_slots = build_gpu_slots(self.gpu_ids, self.gpu_limit, self.settings.jobs_per_gpu)
        if self.gpu_slots:
            self.workflow.global_resources["gpu"] = len(self.gpu_slots)

    def build_shell_prefix(self) -> str:
        """Return shell code that makes `cfdebias` run this copy of the package, ignoring PATH."""
        interpreter = [sys.executable]
        if self.uses_conda:
            interpreter = ["env", f"PYTHONPATH={_get_package_link().parent}", "python"]
        command = shlex.join([*interpreter, *PYTHON_MODULE_ARGS])
        script = f'set -euo pipefail; cfdebias() {{ exec {command} "$@"; }}; '
        # Snakemake treats the prefix as a format string.
        return script.replace("{", "{{").replace("}", "}}")

    def serialize_settings(self) -> str:
        """Return the settings as JSON for the provenance, with all local paths removed."""
        values = self.settings.model_dump(exclude=PATH_SETTINGS)
        values["tasks"] = list(self.settings.tasks_by_name)
        values["hub_models"] = list(map(get_public_name, values["hub_models"]))
        values["labels"] = {
            get_public_name(model_name): labels for model_name, labels in values["labels"].items()
        }
        for layer in (values, *values["systems"].values()):
            for key in ("encoder", "weak_encoder"):
                if layer.get(key):
                    layer[key] = get_public_name(layer[key])
        for system in values["systems"].values():
            system["ignore"] = list(map(get_public_name, system["ignore"]))
        return json.dumps(values)

    def start_run(self, training_specs: Mapping[str, TrainingJobSpec]) -> None:
        """Lock the output directory, prepare the executor, and check that the jobs can run.

        Snakemake calls this once before the first job, and never in a dry run.

        Args:
            training_specs: The experiment's training jobs, by key.
        """
        jobs = list(self.workflow.dag.needrun_jobs())
        pending_specs = [
            training_specs[job.wildcards.key] for job in jobs if job.rule.name == "train"
        ]
        with exit_on_input_error():
            self._acquire_output_lock()
            for note in (*self.notes, *self._iter_module_notes()):
                print(f"Note: {note}", file=sys.stderr)
            if self.uses_conda and not (link := _get_package_link()).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(PACKAGE_DIRECTORY)
            if self.workflow.local_exec:
                self._configure_local_gpus()
                has_forkable_training = pending_specs and self._thread_count == 1
                if has_forkable_training or len(jobs) > FORK_SERVER_JOB_THRESHOLD:
                    self._start_fork_server()
                # A method that only adjusts the baseline's weights takes negligible time.
                if full_training_specs := [
                    spec
                    for spec in pending_specs
                    if not self.settings.get_method(spec.method).adjustment_path
                ]:
                    self._estimate_training_time(full_training_specs)
            elif plugin := sys.modules.get("snakemake_executor_plugin_slurm"):
                fail_preempted_jobs(plugin)
            for task_name in {job.wildcards.task for job in jobs if job.rule.name == "features"}:
                self._check_spacy(task_name)

    def _acquire_output_lock(self) -> None:
        lock = create_file_lock(self.output_directory / "work" / "lock", wait=False)
        try:
            lock.acquire()
        except TimeoutError as error:
            raise InputError(
                f"Another run is writing to {self.output_directory}. Wait for it to finish, or "
                "set results_dir."
            ) from error
        # The callback also keeps a reference to the lock, which is released if garbage collected.
        atexit.register(lock.release)

    def _iter_module_notes(self) -> Iterator[str]:
        """Yield notes on the user's modules that are imported, or that are hashed in full."""
        for task in self.settings.tasks_by_name.values():
            for module_name in {name.partition(":")[0] for name in task.features if ":" in name}:
                yield f"The task {task.name} imports the module {module_name} for its features."
        methods = {system.method for system in self.settings.get_systems("mnli").values()}
        for name in sorted(self.settings.losses.keys() & methods):
            if not self.keys.parse_callable(self.settings.losses[name].function).is_self_contained:
                yield (
                    f"The loss {name} is not in a single module with only definitions, so any code "
                    "change in the modules of yours that it imports will retrain its runs."
                )

    def _check_spacy(self, task_name: str) -> None:
        """Raise InputError if a bias model of `task_name` needs spaCy and it is not installed."""
        settings = self.settings
        if settings.entities != "spacy" or self.uses_conda:
            return
        needs_spacy = any(
            requires_spacy(
                settings.tasks_by_name[task_name],
                get_task_setting(task_name, overrides, settings.features),
            )
            for overrides in ({}, *(system.features for system in settings.systems.values()))
        )
        if needs_spacy and not importlib.util.find_spec(SPACY_MODEL):
            raise InputError(
                f"The bias model of {task_name} needs spaCy. {SPACY_INSTALL_HINT} Or set "
                "entities=rule."
            )

    def _configure_local_gpus(self) -> None:
        """Export the GPU slots to the jobs' environment."""
        if not self.is_local:
            self._allocate_gpu_slots()
        gpu_count = len(self.gpu_ids)
        if self.gpu_limit and gpu_count < self.gpu_limit:
            availability = (
                f"only {gpu_count} GPU(s)" if gpu_count else "no GPU, so jobs use the CPU"
            )
            print(
                f"Note: gpu={self.gpu_limit} was requested, but this host has {availability}.",
                file=sys.stderr,
            )
        os.environ[SLOTS_ENV_VAR] = ",".join(self.gpu_slots)
        os.environ[LOCK_DIRECTORY_ENV_VAR] = str(
            self.shared_directory / "gpu_slots" / socket.gethostname()
        )

    @property
    def _thread_count(self) -> int:
        return min(self.settings.threads, self.workflow.cores)

    def _start_fork_server(self) -> None:
        # The system libraries of macOS do not survive a fork, and conda jobs use another Python.
        if sys.platform == "linux" and not self.uses_conda:
            atexit.register(start_server())

    def _estimate_training_time(self, specs: Sequence[TrainingJobSpec]) -> None:
        """Print the estimated duration of `specs`, and exit if a required GPU is unusable."""
        settings = self.settings
        keys = self.keys
        # Each key holds the fields of `steps.estimate.TrainingJobGroup` but the last.
        job_counts = Counter(
            (
                settings.get_task_source(spec.task),
                pool_split := keys.get_pool_split(spec.task),
                str(keys.find_local_file(spec.task, pool_split) or ""),
                keys.get_generated_row_count(spec.task),
                keys.get_row_selection(spec).get(
                    "only_rows", get_task_setting(spec.task, settings.train_rows)
                ),
                spec.encoder,
                spec.batch_size,
                spec.epochs,
            )
            for spec in specs
        )
        job_groups = [(*fields, job_count) for fields, job_count in job_counts.items()]
        concurrency = len(set(self.gpu_slots)) or self.workflow.cores // self._thread_count
        # Conda jobs use another torch, and only that one can determine whether a GPU is usable.
        allow_cpu = settings.allow_cpu or (self.uses_conda and bool(self.gpu_slots))
        command = [
            sys.executable,
            *PYTHON_MODULE_ARGS,
            "step",
            "estimate",
            "--gpu",
            f"--job-groups={json.dumps(job_groups)}",
            f"--concurrency={concurrency}",
            f"--precision={settings.precision}",
            f"--fast-path={settings.fast_path}",
            f"--allow-cpu={allow_cpu}",
            f"--threads={self._thread_count}",
            f"--log={self.output_directory}/logs/estimate.log",
        ]
        if subprocess.call(command):
            sys.exit(1)
