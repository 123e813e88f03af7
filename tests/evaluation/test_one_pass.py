import cv2
import numpy as np
import pytest

from tests.support import run_cli, run_cli_json, write_images


def write_sequence(directory, frames, boxes):
    (directory / "img").mkdir(parents=True)
    for index, frame in enumerate(frames):
        cv2.imwrite(str(directory / "img" / f"{index}.jpg"), frame)
    np.savetxt(directory / "groundtruth_rect.txt", boxes + np.array([1, 1, 0, 0]), delimiter=",")


def test_presence_rates_are_reported_only_with_labelled_absences(clip, tmp_path):
    frames, ground_truth = clip
    write_sequence(tmp_path / "visible", frames[:4], ground_truth[:4])
    assert "true_negative_rate" not in run_cli_json("eval", "edgetrack", tmp_path)

    blank = np.full_like(frames[0], 110)
    write_sequence(
        tmp_path / "disappears", [*frames[:3], blank, blank], np.r_[ground_truth[:3], np.full((2, 4), np.nan)]
    )
    report = run_cli_json("eval", "edgetrack", tmp_path)
    assert report["true_positive_rate"] == report["true_negative_rate"] == 1
    assert [row["true_negative_rate"] for row in report["sequences"]] == [1, None]
    assert "unknown" in run_cli("eval", "edgetrack", tmp_path).stdout


@pytest.mark.parametrize(
    ("labelled_indices", "has_absence"), [([0, 3, 6, 9], False), ([0, 1, 2, 3, 8, 9], True)]
)
def test_frames_between_sparse_labels_are_not_absences(clip, tmp_path, labelled_indices, has_absence):
    frames, ground_truth = clip
    write_images(tmp_path / "img1", frames[:10])
    rows = [[index + 1, 1, *(ground_truth[index] + (1, 1, 0, 0)), 1] for index in labelled_indices]
    np.savetxt(tmp_path / "gt.txt", rows, "%g", ",")
    report = run_cli_json("eval", "edgetrack", tmp_path)
    assert report["frames"] == 10 and report["success_auc"] > 0.7
    assert ("true_negative_rate" in report) == has_absence
