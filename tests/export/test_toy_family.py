"""A new tracker family, added to a copy of the package by the steps in docs/development.md and no others."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.geometry import compute_iou
from tests.support import format_box, run_cli_json, write_sequence

pytest.importorskip("torch")

TOY = Path(__file__).parent / "toy"
DEVICE_ENTRY = """
from edgekit.sot.families import toy
FAMILIES["toy"] = Family(toy.ToySettings, toy.ToyTarget)
"""
EXPORT_ENTRY = """
from edgekit.sot.families.toy import ToySettings
MODELS["toy"] = ModelSpec(
    summary="A toy",
    network="edgekit.export.models.toy:Toy",
    recipe="edgekit.export.models.toy:ToyRecipe",
    presets={"default": ToySettings()},
    pixels=IMAGENET_PIXELS,
)
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A directory in which `python -m edgekit` runs a copy of the package with the toy family."""
    root = tmp_path_factory.mktemp("checkout")
    package = shutil.copytree(
        Path(edgekit.__file__).parent, root / "edgekit", ignore=shutil.ignore_patterns("*.safetensors")
    )
    shutil.copy(TOY / "device.py", package / "sot/families/toy.py")
    shutil.copy(TOY / "network.py", package / "export/models/toy.py")
    for table, entry in (("sot/families/__init__.py", DEVICE_ENTRY), ("export/registry.py", EXPORT_ENTRY)):
        with (package / table).open("a") as file:
            file.write(entry)
    return root


def test_it_is_listed_without_importing_torch(checkout):
    command = [sys.executable, "-X", "importtime", "-m", "edgekit", "models"]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert "A toy" in result.stdout
    assert "edgekit.sot.families.toy" in imported and "torch" not in imported


@pytest.mark.slow
def test_it_trains_exports_quantises_and_tracks(checkout, clip, video, tmp_path):
    frames, truth = clip
    data = write_sequence(tmp_path / "disc", frames, truth)
    weights, fp32, int8 = (tmp_path / name for name in ("toy.safetensors", "fp32", "int8"))

    trained = run_cli_json("train", "toy", "--data", data, "--keep", "last", "-o", weights, cwd=checkout)
    assert trained["step"] == 20 and trained["loss"] < trained["start"]["loss"]
    run_cli_json("export", "toy", "--weights", weights, "-o", fp32, cwd=checkout)
    # Three short trials are too few to distinguish a drop of 0.01 from noise.
    run_cli_json(
        "quantize", fp32, "--data", data, "--method", "mse", "--max-drop", 0.05, "-o", int8, cwd=checkout
    )
    assert list(int8.glob("step.int8.*"))
    results = run_cli_json("track", video, "--model", int8, "--box", format_box(truth[0]), cwd=checkout)[
        "results"
    ]

    boxes = np.array([[row["tracks"][0][key] for key in "xywh"] for row in results])
    assert compute_iou(boxes, truth).min() > 0.5 > compute_iou(truth[0], truth[-1])
