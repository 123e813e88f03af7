"""Scoring a model on whichever kind of labelled data a directory holds."""

from pathlib import Path
from typing import Any

from edgekit.backends.model import Model
from edgekit.detection.detector import Detector
from edgekit.errors import EdgekitError
from edgekit.evaluation import market, mot, one_pass
from edgekit.progress import Progress, ignore_progress
from edgekit.reid.embedder import Embedder
from edgekit.sot.tracker import Tracker


def score_model(
    model: Model, dataset: Path, detector: Detector | None = None, progress: Progress = ignore_progress
) -> dict[str, Any]:
    """Return the report that `eval --json` prints. `detector` replaces the detections of MOTChallenge sequences."""
    if not dataset.exists():
        raise EdgekitError(f"{dataset} does not exist.", "Check the path.")
    if isinstance(model, Tracker):
        return one_pass.evaluate_tracker(model, one_pass.require_sequences(dataset), progress)
    if not isinstance(model, Embedder):
        raise EdgekitError(
            "edgekit does not know this network's task, so it cannot score it.",
            "Score the outputs of edgekit.load(BUNDLE).run(feeds). A detector goes with OSNet: --detector BUNDLE.",
        )
    if directories := market.find_market(dataset):
        return market.evaluate_retrieval(model, *directories, progress)
    if sequences := mot.find_mot_sequences(dataset):
        return mot.evaluate_sequences(model, sequences, detector, progress)
    raise EdgekitError(
        f"There is no re-identification or multi-person data in {dataset}.",
        "Name a directory with query/ and bounding_box_test/, or sequences with img1/, gt/gt.txt and det/det.txt.",
    )
