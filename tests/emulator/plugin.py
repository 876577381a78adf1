"""``pytest -p tests.emulator.plugin``: tests that would use Triton's interpreter are emulated.

Of the others, it keeps those in this folder, which must be named by their files.
"""

import os

import pytest

from .launch import emulate

os.environ["TRITON_INTERPRET"] = "0"  # conftest.py then leaves it so.


def pytest_addoption(parser):
    parser.addoption("--reverse-blocks", action="store_true", help="run the last block first")
    parser.addoption("--architecture", type=int, default=90, help="compute capability")


def pytest_collection_modifyitems(config, items):
    kept = [x for x in items if "triton-cpu" in x.name or x.path.parent.name == "emulator"]
    config.hook.pytest_deselected(items=[x for x in items if x not in kept])
    items[:] = kept


@pytest.fixture(autouse=True)
def launches(pytestconfig):
    """A report of each launch so far."""
    with emulate(pytestconfig.option.reverse_blocks, pytestconfig.option.architecture) as reports:
        yield reports
