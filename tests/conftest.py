import pytest
import torch

from tests import second_device

HAS_GPU = torch.cuda.is_available()
ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
# PyTorch takes one kind of accelerator in a process, so the stand-in gives way to a real one.
STAND_IN = pytest.param(second_device.DEVICE, marks=pytest.mark.stand_in)
SECOND = pytest.param("cuda:0", marks=ON_GPU) if HAS_GPU else STAND_IN
IN_INTERPRETER = [pytest.mark.stand_in, pytest.mark.skipif(HAS_GPU, reason="runs on the GPU")]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Adds the marker ``slow`` where other markers imply it. pyproject.toml explains them."""
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        is_slow_stand_in = "stand_in" in markers and "quick_on_stand_ins" not in markers
        if (is_slow_stand_in or "slow_without_gpu" in markers) and "cuda" not in markers:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["cpu", SECOND])
def device(request):
    return second_device.ready(request.param)


@pytest.fixture(params=[SECOND])
def second(request):
    """A device other than the CPU."""
    return second_device.ready(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def real_device(request):
    """For what the stand-in cannot do: compilation, gradients and large inputs."""
    return request.param


def hasten(interpreter, monkeypatch):
    """Triton's interpreter prepares its language anew for each call of a helper. A launch has."""
    call = interpreter.InterpretedFunction.__call__

    def quicker(self, *args, **kwargs):
        ours = self.fn.__module__.startswith("torchrl_traj")
        return self.rewrite()(*args, **kwargs) if ours else call(self, *args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", quicker)


@pytest.fixture
def triton_backend(monkeypatch):
    hasten(pytest.importorskip("triton.runtime.interpreter"), monkeypatch)
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", "triton")


@pytest.fixture(
    params=[
        "torch-cpu",
        "numba-cpu",
        pytest.param("triton-cpu", marks=IN_INTERPRETER),
        pytest.param("torch-cuda", marks=ON_GPU),
        pytest.param("triton-cuda", marks=ON_GPU),
    ]
)
def backend_device(request, monkeypatch):
    """Forces one back end, and gives the device for its tensors."""
    backend, device = request.param.split("-")
    if backend == "triton":
        hasten(pytest.importorskip("triton.runtime.interpreter"), monkeypatch)
    monkeypatch.setenv("TORCHRL_TRAJ_BACKEND", backend)
    return device
