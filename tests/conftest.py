import pytest
import torch

HAS_GPU = torch.cuda.is_available()
ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        "torch-cpu",
        "numba-cpu",
        pytest.param("triton-cpu", marks=pytest.mark.skipif(HAS_GPU, reason="runs on the GPU")),
        pytest.param("torch-cuda", marks=ON_GPU),
        pytest.param("triton-cuda", marks=ON_GPU),
    ]
)
def backend_device(request, monkeypatch):
    """Forces one back end, and gives the device for its tensors."""
    backend, device = request.param.split("-")
    if backend == "triton":
        pytest.importorskip("triton")
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", backend)
    return device
