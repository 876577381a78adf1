"""A dataset that LeRobot wrote, and the windows that it read from it. See the file's "about"."""

import json
from pathlib import Path

import numpy as np
import pytest

FOLDER = Path(__file__).parents[1] / "cases/lerobot"
ANSWERS = json.loads(FOLDER.with_suffix(".json").read_text())


def columns():
    table = pytest.importorskip("pyarrow.parquet").read_table(FOLDER / "data")
    return {name: np.stack(table[name].to_numpy()) for name in table.column_names}
