"""Tests of failed CUDA graph captures, simulated on a CPU with a fake `torch.cuda`."""

import contextlib
import importlib
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from cfdebias.models.fast import cuda_graphs

JOB_MODULE_SOURCE = """
import os, torch
from cfdebias.models.fast import cuda_graphs

def increment_number(number):
    graph_cache = cuda_graphs.CudaGraphCache()
    for _ in range(5 * cuda_graphs.is_capture_enabled()):
        graph_cache.run_step(lambda *_: None, torch.arange(4), 8)
    return number + 1, os.getpid()
"""


@pytest.fixture
def failing_capture(monkeypatch):
    """Fake CUDA streams, and a graph capture that always fails after running its block."""

    @contextlib.contextmanager
    def capture_graph(*_, **__):
        yield
        raise RuntimeError("operation failed due to a previous error during capture")

    stream = SimpleNamespace(wait_stream=lambda _: None)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(cuda_graphs.GraphCaptureError, "has_occurred", False)


def test_graph_cache_runs_no_step_after_failed_capture(failing_capture):
    calls = []
    graph_cache = cuda_graphs.CudaGraphCache()
    run_step = partial(graph_cache.run_step, lambda *_: calls.append(1), torch.arange(4), 8)
    for _ in range(cuda_graphs.EAGER_STEPS_BEFORE_CAPTURE):
        run_step()
    with pytest.raises(cuda_graphs.GraphCaptureError):
        run_step()
    assert len(calls) == cuda_graphs.EAGER_STEPS_BEFORE_CAPTURE + 1  # the last call was the capture


def test_capture_fallback_reruns_function_in_subprocess_without_graphs(
    failing_capture, tmp_path, monkeypatch
):
    (tmp_path / "captured_job.py").write_text(JOB_MODULE_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    job_module = importlib.import_module("captured_job")
    result, process_id = cuda_graphs.call_with_capture_fallback(job_module.increment_number, 1)
    assert result == 2
    assert process_id != os.getpid()
