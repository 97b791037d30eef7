"""Replay of training steps from CUDA graphs, with a subprocess fallback if a capture fails."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.models.checkpoints import handle_sigterm

log = logging.getLogger(__name__)

CUDA_GRAPHS_VARIABLE = "CFDEBIAS_CUDA_GRAPHS"
EAGER_STEPS_BEFORE_CAPTURE = 2
ResultT = TypeVar("ResultT")


class GraphCaptureError(Exception):
    """A CUDA graph capture failed, after which this process must not use the GPU.

    After a failed capture, torch stays on the capture stream, and older builds also leave the
    random number generator in capture mode.

    Attributes:
        has_occurred: Class attribute that records whether any capture in this process has failed.
    """

    has_occurred = False


def is_capture_enabled() -> bool:
    """Return whether CUDA graphs are enabled. `CFDEBIAS_CUDA_GRAPHS=0` disables them."""
    return os.environ.get(CUDA_GRAPHS_VARIABLE) != "0"


class CudaGraphCache:
    """Captures and replays one CUDA graph of a training step for each batch shape.

    Attributes:
        captured_graphs: For each shape (batch size, width), the graph and its static input tensor.
        step_counts: Number of steps run so far with each shape.
    """

    def __init__(self) -> None:
        self.captured_graphs: dict[tuple[int, int], tuple[Any, Tensor]] = {}
        self.step_counts: Counter[tuple[int, int]] = Counter()

    def __len__(self) -> int:
        return len(self.captured_graphs)

    @cached_property
    def _warmup_stream(self) -> torch.cuda.Stream:
        """One stream for all warm-up steps, because each stream has its own cache of GPU memory."""
        return torch.cuda.Stream()

    def run_step(
        self, train_on_batch: Callable[[Tensor, int], None], row_indices: Tensor, width: int
    ) -> None:
        """Run one training step.

        The first `EAGER_STEPS_BEFORE_CAPTURE` steps of each shape run eagerly, as the warm-up that
        a capture requires. Later steps replay the graph.

        Args:
            train_on_batch: The step, called with `row_indices` and `width`.
            row_indices: Indices of the batch's rows, on the GPU.
            width: Token count to which the rows are padded.

        Raises:
            GraphCaptureError: If the step cannot be captured.
        """
        shape = (len(row_indices), width)
        self.step_counts[shape] += 1
        if self.step_counts[shape] <= EAGER_STEPS_BEFORE_CAPTURE:
            warmup_stream = self._warmup_stream
            main_stream = torch.cuda.current_stream()
            warmup_stream.wait_stream(main_stream)
            with torch.cuda.stream(warmup_stream):
                train_on_batch(row_indices, width)
            main_stream.wait_stream(warmup_stream)
            return
        if shape not in self.captured_graphs:
            # No tensor that a graph allocates outlives its replay, so all graphs share one pool.
            memory_pool = next((graph.pool() for graph, _ in self.captured_graphs.values()), None)
            graph = torch.cuda.CUDAGraph()
            static_indices = row_indices.clone()
            try:
                with torch.cuda.graph(graph, pool=memory_pool):
                    train_on_batch(static_indices, width)
            except RuntimeError as error:
                GraphCaptureError.has_occurred = True
                raise GraphCaptureError(summarize_error(error)) from error
            self.captured_graphs[shape] = graph, static_indices
        graph, static_indices = self.captured_graphs[shape]
        static_indices.copy_(row_indices)
        graph.replay()


def call_with_capture_fallback(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Call a function, in a subprocess without CUDA graphs if a capture fails or has failed.

    Args:
        function: A picklable function that is safe to call again after a failed capture.
        *arguments: Its positional arguments, which must be picklable too.

    Returns:
        The result of `function`.

    Raises:
        InputError: If `function` raises it, in either process.
        SystemExit: If the subprocess fails, with its exit code, or 128 plus the signal number.
    """
    if not GraphCaptureError.has_occurred:
        try:
            return function(*arguments)
        except GraphCaptureError as error:
            log.warning(
                "CUDA graph capture failed (%s). Continuing in a new process without graphs.", error
            )
    with tempfile.TemporaryDirectory() as directory:
        pickle_path = Path(directory, "call")
        pickle_path.write_bytes(pickle.dumps((function, arguments)))
        environment = {
            **os.environ,
            CUDA_GRAPHS_VARIABLE: "0",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        script = f"from {__name__} import _run_pickled_call; _run_pickled_call()"
        with (
            subprocess.Popen([sys.executable, "-c", script, pickle_path], env=environment) as child,
            handle_sigterm(lambda: child.send_signal(signal.SIGTERM)),
        ):
            if exit_code := child.wait():
                raise SystemExit(exit_code if exit_code > 0 else 128 - exit_code)
        result = pickle.loads(pickle_path.read_bytes())
    if isinstance(result, InputError):
        raise result
    return result


def _run_pickled_call() -> None:
    """Run the call in the file `sys.argv[1]`, and overwrite it with the result or `InputError`."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("cfdebias").setLevel(logging.INFO)
    pickle_path = Path(sys.argv[1])
    function, arguments = pickle.loads(pickle_path.read_bytes())
    try:
        result = function(*arguments)
    except InputError as error:
        result = error
    pickle_path.write_bytes(pickle.dumps(result))
