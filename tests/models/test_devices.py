"""Tests of device selection on GPU nodes, simulated on a CPU by patching torch's CUDA queries."""

import warnings

import pytest
import torch

from cfdebias import InputError, InputWarning
from cfdebias.models import devices
from cfdebias.models.devices import CPU, select_device
from cfdebias.models.fast import linear
from cfdebias.models.inference import infer_logits
from tests.helpers.models import make_examples, make_model, run_steps

NO_KERNEL_ERROR = "no kernel image is available for execution on the device"


def simulate_node(
    monkeypatch,
    *,
    has_cuda_build=True,
    is_gpu_detected=True,
    capability=(9, 0),
    kernel_error=None,
    has_apple_gpu=False,
):
    """Patch torch so that it reports the hardware and the driver state of a node."""

    def is_cuda_available():
        if has_cuda_build and not is_gpu_detected:
            warnings.warn("CUDA initialization: The NVIDIA driver is too old", stacklevel=1)
        return has_cuda_build and is_gpu_detected

    def launch_test_kernel():
        if kernel_error:
            raise RuntimeError(f"CUDA error: {kernel_error}")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "" if has_apple_gpu else "0")
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: has_cuda_build)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_apple_gpu)
    monkeypatch.setattr(torch.cuda, "is_available", is_cuda_available)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "Tesla V100")
    monkeypatch.setattr(devices, "launch_test_kernel", launch_test_kernel)


@pytest.mark.parametrize(
    ("node_state", "expected_message"),
    [
        ({"has_cuda_build": False}, "built without CUDA.*pip install.*cu130"),
        ({"is_gpu_detected": False}, "driver is too old.*driver 580.*pip install.*cu126"),
        (
            {"capability": (7, 0), "kernel_error": NO_KERNEL_ERROR},
            "no kernels for the Tesla V100.*cu126",
        ),
        ({"capability": (12, 0), "kernel_error": NO_KERNEL_ERROR}, r"capability 12\.0.*cu130"),
        ({"kernel_error": "CUDA-capable device(s) is/are busy or unavailable"}, "busy.*nvidia-smi"),
        ({"has_cuda_build": False, "has_apple_gpu": True}, "Apple GPU.*NVIDIA"),
    ],
)
def test_select_device_raises_or_warns_for_unusable_gpu(monkeypatch, node_state, expected_message):
    simulate_node(monkeypatch, **node_state)
    with pytest.raises(InputError, match=f"{expected_message}.*allow_cpu: true"):
        select_device(allow_cpu=False)
    with pytest.warns(InputWarning, match=f"Running on the CPU.*{expected_message}"):
        assert select_device().torch_device == CPU.torch_device


def test_select_device_reports_hidden_gpus_only_if_gpu_is_required(monkeypatch):
    simulate_node(monkeypatch, is_gpu_detected=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES hides every GPU"):
        select_device(allow_cpu=False)
    with warnings.catch_warnings(action="error"):
        assert select_device().torch_device == CPU.torch_device


def test_select_device_uses_apple_gpu_for_inference(monkeypatch):
    simulate_node(monkeypatch, has_cuda_build=False, has_apple_gpu=True)
    assert select_device(training=False).format_description() == "Apple GPU, fp32"


@pytest.mark.parametrize(
    ("capability", "expected_dtype"), [((7, 0), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_select_device_chooses_dtype_by_compute_capability(monkeypatch, capability, expected_dtype):
    monkeypatch.setattr(devices, "diagnose_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert select_device().dtype == expected_dtype


@pytest.mark.filterwarnings("ignore:This CPU has no bf16")
@pytest.mark.parametrize(
    ("hardware", "expected_auto_precision"),
    [("H100", "bf16"), ("V100", "fp16"), ("CPU with bf16", "bf16"), ("CPU", "fp32")],
)
def test_select_device_resolves_each_precision(monkeypatch, hardware, expected_auto_precision):
    capability = (7, 0) if hardware == "V100" else (9, 0)
    simulate_node(monkeypatch, has_cuda_build="CPU" not in hardware, capability=capability)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(linear, "has_native_bf16", lambda: hardware == "CPU with bf16")
    assert select_device().precision == expected_auto_precision
    assert select_device(training=False).precision == select_device("fp32").precision == "fp32"
    if hardware == "V100":
        with pytest.raises(InputError, match="cannot run bf16 on this GPU"):
            select_device("bf16")
    else:
        assert select_device("bf16", training=False).precision == "bf16"


def test_cudnn_attention_is_disabled_during_model_calls_and_then_restored(monkeypatch):
    cudnn_states = []
    original_attention = torch.nn.functional.scaled_dot_product_attention

    def record_cudnn_state(*args, **kwargs):
        cudnn_states.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original_attention(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_cudnn_state)
    model = make_model()
    model.use_fast_path = False
    examples = make_examples(8)
    run_steps(model, examples, CPU, step_count=1)
    infer_logits(model, examples.tokens, CPU)
    assert cudnn_states == [False] * 6
    assert torch.backends.cuda.cudnn_sdp_enabled()
