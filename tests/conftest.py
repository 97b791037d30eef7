import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

collect_ignore = ["stored"]  # samples, whose modules must not be imported for their doctests

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel already


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of third-party data (data/, logits/, formats/), which is never committed."""
    directory = os.environ.get("CFDEBIAS_TEST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("needs the real data: set CFDEBIAS_TEST_DATA")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def encoder_dir(tmp_path_factory):
    """A randomly initialized BERT-tiny with the demo's vocabulary."""
    from cfdebias.datasets import demo
    from cfdebias.models.random_init import save_random_encoder

    directory = tmp_path_factory.mktemp("models") / "blank-encoder"
    save_random_encoder(directory, demo.build_vocabulary())
    return directory


@pytest.fixture(scope="session")
def nli_dir(tmp_path_factory):
    """A tiny NLI classifier with random weights, and a non-default class order."""
    from tests.helpers.data import save_classifier

    directory = tmp_path_factory.mktemp("models") / "tiny-nli"
    return save_classifier(directory, ["CONTRADICTION", "entailment", "Neutral"])


@pytest.fixture(autouse=True)
def resume_directory(tmp_path_factory, monkeypatch, request):
    """The resume cache of this test's commands, redirected from the user's cache directory."""
    cache = tmp_path_factory.getbasetemp() / "caches" / str(abs(hash(request.node.nodeid)))
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: cache)
    return cache / "unfinished"


@pytest.fixture(autouse=True)
def _isolate_imports(tmp_path_factory, monkeypatch):
    """Restore `sys.path`, and unload the user modules that a test imported from its own files."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    loaded_names = set(sys.modules)
    yield
    user_directories = (str(tmp_path_factory.getbasetemp()), str(Path(__file__).parent / "stored"))
    for name in sys.modules.keys() - loaded_names:
        namespace = getattr(sys.modules[name], "__dict__", {})
        location = namespace.get("__file__") or next(iter(namespace.get("__path__") or ()), "")
        if str(location).startswith(user_directories):
            del sys.modules[name]


@pytest.fixture(autouse=True)
def _restore_subnormal_floats():
    """Undo `set_flush_denormal`, which training sets and under which Hypothesis rejects floats."""
    if torch := sys.modules.get("torch"):
        torch.set_flush_denormal(False)


def pytest_collection_modifyitems(items):
    """Schedule the long workflow tests first, so that the workers finish together."""
    items.sort(key=lambda item: not item.get_closest_marker("workflow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
