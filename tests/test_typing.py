"""Type checking of a user's program, as mypy or an editor does it."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import numpy as np
import edgekit

frame = np.zeros((9, 9, 3), np.uint8)
with edgekit.load("edgetrack") as tracker, edgekit.load("osnet") as reid:
    tracker.reid = reid
    edgekit.PeopleTracker(reid)
    lost: bool = tracker.update(frame).lost
    reid.embed(frame, [(1, 1, 4, 4)]).sum()
    tracker.updat(frame)  # type: ignore[attr-defined]
    tracker.update(frame).bbox  # type: ignore[attr-defined]
    tracker.init(frame)  # type: ignore[call-arg]
edgekit.lode("edgetrack")  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_a_loaded_model_is_typed(tmp_path):
    """mypy must detect each ignored error, or it reports the `type: ignore` comment as unused."""
    pytest.importorskip("mypy")
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--warn-unused-ignores",
        "--follow-imports=silent",
        program,
    ]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
