import re

import pytest
import torch

from tests import second_device

HAS_GPU = torch.cuda.is_available()
ON_GPU = [pytest.mark.cuda, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]
# PyTorch takes one kind of accelerator in a process, so the stand-in gives way to a real one.
SECOND = pytest.param("cuda:0", marks=ON_GPU) if HAS_GPU else second_device.DEVICE


# Stand-ins for a GPU are slow. ``make test`` runs them on these files, and ``make test-slow`` on
# all.
QUICK_ON_STAND_INS = ("test_devices.py", "test_features.py", "test_known_answers.py")
# These are long on the CPU. Two calls stand for the others whose launches are counted.
LONG = re.compile(
    r"test_any_rank|test_compiles_to_one_graph|killed|kills|needs_nothing_of_linux"
    r"|few_launches\[cpu-(?!extend\]|update_priority of steps)"
    r"|blocks_run\[(?!README)|the_main_example_gets|test_methods_differ|found_late|needs_no_extra"
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        on_stand_in = "triton-cpu" in item.name or second_device.DEVICE in item.name
        is_long = on_stand_in and item.path.name not in QUICK_ON_STAND_INS or LONG.search(item.name)
        if is_long and not item.get_closest_marker("cuda"):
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
        pytest.param("triton-cpu", marks=pytest.mark.skipif(HAS_GPU, reason="runs on the GPU")),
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
