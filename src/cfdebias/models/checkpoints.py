"""Checkpoints of a training run, saved at intervals and on SIGTERM."""

import json
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from cfdebias.core.storage import write_atomically

log = logging.getLogger(__name__)


class TrainingInterrupted(SystemExit):
    """The run received SIGTERM and has saved a checkpoint."""


@contextmanager
def handle_sigterm(handler: Callable[[], object]) -> Iterator[None]:
    """Call `handler` on SIGTERM inside the block. Only the main thread can install a handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def read_checkpoint_identity(path: Path) -> str | None:
    """Return the identity of the checkpoint at `path`, or None if it is missing or corrupt."""
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        return str(file.metadata()["identity"])
    return None


@dataclass
class CheckpointManager:
    """Saves and loads the checkpoint of one run, and tracks when the next save is due.

    Attributes:
        path: The checkpoint file, in safetensors format.
        identity: Fingerprint of every input that determines the run's result. A checkpoint with a
            different identity is ignored.
        interval_seconds: Time between periodic saves.
        stop_at_step: Step at which to simulate SIGTERM, or None.
        stop_requested: Whether SIGTERM was received.
        resumed_from_step: Step of the loaded checkpoint, or 0 if none was loaded.
        last_save_time: Value of `time.monotonic()` at the last save.
    """

    path: Path
    identity: str
    interval_seconds: float = 600
    stop_at_step: int | None = None
    stop_requested: bool = False
    resumed_from_step: int = 0
    last_save_time: float = field(default_factory=time.monotonic)

    def is_save_due(self, step: int) -> bool:
        """Return whether to save after `step`: a stop was requested or the interval has elapsed."""
        self.stop_requested |= step == self.stop_at_step
        return (
            self.stop_requested or time.monotonic() - self.last_save_time >= self.interval_seconds
        )

    def defer_sigterm(self) -> AbstractContextManager[None]:
        """Make SIGTERM only set `stop_requested`, so that the state is saved between two steps."""
        return handle_sigterm(lambda: setattr(self, "stop_requested", True))

    def save(self, state: Mapping[str, Any]) -> None:
        """Write a checkpoint atomically, without pickle.

        Args:
            state: Nested dictionaries of tensors and JSON values, including the key `"step"`.

        Raises:
            TrainingInterrupted: After saving, if `stop_requested` is set.
        """
        tensors: dict[str, Tensor] = {}
        storage_addresses: set[int] = set()

        def encode_tensor(tensor: Tensor) -> dict[str, str]:
            # safetensors rejects tensors that share storage. Only those are copied, because
            # copying all tensors would double the memory use.
            name = str(len(tensors))
            address = tensor.untyped_storage().data_ptr()
            tensors[name] = (
                tensor.detach().to("cpu", copy=address in storage_addresses).contiguous()
            )
            storage_addresses.add(address)
            return {"tensor": name}

        metadata = {"identity": self.identity, "state": json.dumps(state, default=encode_tensor)}
        with write_atomically(self.path) as temporary_path:
            save_file(tensors, temporary_path, metadata)
        self.last_save_time = time.monotonic()
        if self.stop_requested:
            log.info("Stopping on SIGTERM. The next start resumes from step %d.", state["step"])
            raise TrainingInterrupted(128 + signal.SIGTERM)

    def load(self) -> dict[str, Any] | None:
        """Read the checkpoint, and set `resumed_from_step`.

        Returns:
            The saved state, or None if the file is missing, is corrupt or has another identity.
        """
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                if file.metadata()["identity"] != self.identity:
                    log.info("Ignoring a checkpoint that was saved with different settings.")
                    return None

                def decode_object(entry: dict[str, Any]) -> Any:
                    if set(entry) == {"tensor"}:
                        return file.get_tensor(entry["tensor"]).clone()
                    # JSON turns the optimizer's integer keys into strings.
                    return {
                        int(key) if key.isdigit() else key: value for key, value in entry.items()
                    }

                state = json.loads(file.metadata()["state"], object_hook=decode_object)
                self.resumed_from_step = state["step"]
                return state
        except SafetensorError:
            log.info("Ignoring a corrupt checkpoint.")
            return None
