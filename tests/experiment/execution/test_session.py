"""The conda configuration that `WorkflowSession` applies."""

import os
from types import SimpleNamespace

import pytest
from snakemake.settings.types import (
    ConfigSettings,
    DeploymentMethod,
    DeploymentSettings,
    ResourceSettings,
)

from cfdebias.experiment.execution.session import WorkflowSession


@pytest.mark.parametrize(
    ("config", "nodes", "visible_gpus", "cuda_override", "expected"),
    [
        ({}, None, "", None, None),
        ({"allow_cpu": False}, None, "", None, "12.9"),
        ({}, None, "0", None, "12.9"),  # a V100 with a recent driver would get CUDA 13
        ({}, 50, "", None, "12.9"),
        ({}, 50, "", "12.4", "12.4"),
    ],
)
def test_session_requests_conda_cuda_only_for_gpu_jobs(
    monkeypatch, config, nodes, visible_gpus, cuda_override, expected
):
    override_variables = {"CONDA_OVERRIDE_CUDA": cuda_override} if cuda_override else {}
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible_gpus, **override_variables})
    workflow = SimpleNamespace(
        deployment_settings=DeploymentSettings({DeploymentMethod.CONDA}),
        config_settings=ConfigSettings(),
        resource_settings=ResourceSettings(nodes=nodes),
        is_main_process=True,
        global_resources={},
    )
    WorkflowSession(workflow, {"experiment": "laptop", **config})
    assert os.environ.get("CONDA_OVERRIDE_CUDA") == expected
    assert (workflow.deployment_settings.conda_prefix is None) == (expected is None)
