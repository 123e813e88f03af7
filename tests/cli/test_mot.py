import json
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from edgekit.geometry import compute_iou
from edgekit.media.frames import open_source
from tests.support import run_cli, run_cli_expecting_error, run_cli_json, write_images


def test_rows_are_in_motchallenge_format(untrained_osnet, video, clip, tmp_path):
    ground_truth = np.hstack(
        [np.arange(1, 37)[:, None], np.ones((36, 1)), clip[1] + (1, 1, 0, 0), np.ones((36, 1))]
    )
    np.savetxt(tmp_path / "det.txt", ground_truth, "%g", ",")
    result = run_cli(
        "mot",
        video,
        "--model",
        untrained_osnet,
        "--detections",
        tmp_path / "det.txt",
        "--video",
        tmp_path / "a.mp4",
    )
    rows = np.loadtxt(result.stdout.splitlines(), delimiter=",")
    assert rows.shape == (36, 10)
    np.testing.assert_array_equal(rows[:, :2], ground_truth[:, :2])
    np.testing.assert_array_equal(rows[0, :7], ground_truth[0])
    assert len(list(open_source(tmp_path / "a.mp4"))) == 36


def test_directory_with_missing_frames_is_indexed_by_file_number(tmp_path):
    frames = write_images(tmp_path / "img1", np.zeros((5, 120, 160, 3), np.uint8))
    (frames / "2.png").unlink()
    (tmp_path / "det.txt").write_text("".join(f"{n},-1,{n},9,40,90,1\n" for n in range(1, 6)))
    result = run_cli("mot", frames, "--detections", tmp_path / "det.txt")
    rows = np.loadtxt(result.stdout.splitlines(), delimiter=",")
    np.testing.assert_allclose(rows[:, [0, 2]], [(n, n) for n in (1, 3, 4, 5)], atol=1)
    assert rows[:, 0].tolist() == [1, 3, 4, 5]


def test_bundle_for_another_task_is_rejected(siamfc_fp32_bundle, untrained_osnet, video):
    assert "re-identification" in run_cli_expecting_error(
        "mot", video, "--model", siamfc_fp32_bundle, "--detections", video
    )
    assert "single-target" in run_cli_expecting_error(
        "track", video, "--model", untrained_osnet, "--box", "9,9,40,40"
    )


@pytest.fixture
def vehicle_arguments(tmp_path):
    """Arguments for `mot`: a directory of 12 frames, and detections of a car and a bus in every third frame."""
    frames = write_images(tmp_path / "frames", np.zeros((12, 96, 128, 3), np.uint8))
    rows = (
        f"{n},{x + n},9,30,20,0.9,{name}\n" for n in (1, 4, 7, 10) for x, name in ((5, "car"), (70, "bus"))
    )
    (tmp_path / "det.csv").write_text("frame,x,y,w,h,score,class\n" + "".join(rows))
    return frames, "--detections", tmp_path / "det.csv"


def test_rows_and_json_include_classes_in_every_frame_without_a_model(vehicle_arguments):
    rows = np.loadtxt(run_cli("mot", *vehicle_arguments, "--class", "bus").stdout.splitlines(), delimiter=",")
    assert rows[:, [0, 1, 7]].tolist() == [[n, 1, 5] for n in range(1, 13)]
    results = run_cli_json("mot", *vehicle_arguments)["results"]
    assert [[(t["class"], t["class_id"]) for t in r["tracks"]] for r in results] == [
        [("car", 2), ("bus", 5)]
    ] * 12


def test_no_detections_above_min_score_prints_a_diagnostic(vehicle_arguments):
    result = run_cli("mot", *vehicle_arguments, "--min-score", 0.95)
    assert (
        not result.stdout and "no detection in 12 frames" in result.stderr and "up to 0.9." in result.stderr
    )


def test_failed_source_does_not_stop_other_sources(vehicle_arguments, tmp_path):
    frames, *detections = vehicle_arguments
    damaged = shutil.copytree(frames, tmp_path / "damaged")
    (damaged / "5.png").write_text("no image")
    arguments = [damaged, frames, *detections * 2]
    result = run_cli("mot", *arguments, "--out", tmp_path / "t.txt", "--video", tmp_path / "t.mp4")
    assert result.returncode == 1 and "source 0" in result.stderr and "Traceback" not in result.stderr
    assert len((tmp_path / "t.1.txt").read_text().splitlines()) == 24
    assert len((tmp_path / "t.0.partial.txt").read_text().splitlines()) == 8
    assert len(list(open_source(tmp_path / "t.1.mp4"))) == 12
    lines = [json.loads(line) for line in run_cli("mot", *arguments).stdout.splitlines()]
    assert Counter(line["source"] for line in lines) == {0: 4, 1: 12}


def test_json_includes_embeddings_for_the_person_class_only(untrained_osnet, vehicle_arguments):
    assert "--model" in run_cli_expecting_error("mot", *vehicle_arguments, "--embeddings", "--jsonl")
    report = run_cli_json(
        "mot", *vehicle_arguments, "--embeddings", "--model", untrained_osnet, "--person-class", 5
    )
    car, bus = report["results"][-1]["tracks"]
    assert car["embedding"] is None and np.linalg.norm(bus["embedding"]) == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_default_detector_tracks_a_car_from_a_moving_camera(data, monkeypatch):
    monkeypatch.setenv("EDGEKIT_DETECTOR_URL", (data / "weights" / "yolox_nano.onnx").as_uri())
    report = run_cli_json(
        "mot", data / "sot" / "car", "--class", "car", "--class", "truck", "--detect-every", 4
    )
    corners = np.loadtxt(data / "sot" / "car" / "groundtruth_rect.txt", delimiter=",").reshape(-1, 4, 2)
    ground_truth = np.hstack([corners.min(1), np.ptp(corners, axis=1)])
    match_counts = Counter(
        (track["id"], track["class"])
        for box, result in zip(ground_truth, report["results"], strict=True)
        for track in result["tracks"]
        if compute_iou(box, np.array([track[key] for key in "xywh"])) > 0.5
    )
    (((_, name), count),) = match_counts.most_common(1)
    assert name == "car" and count > 0.7 * len(ground_truth)


@pytest.mark.slow
def test_detector_scores_the_same_as_onnx_file_and_as_bundle(osnet_msmt, data, tmp_path):
    (tmp_path / "yolox.toml").write_text('[pixels]\norder = "bgr"\nwhite = 255')
    yolox = data / "weights" / "yolox_nano.onnx"
    run_cli_json("export", yolox, "--settings", tmp_path / "yolox.toml", "-o", tmp_path / "yolox")
    scores = [
        run_cli_json("eval", osnet_msmt, data / "mot" / "TUD-Campus", "--detector", d)["idf1"]
        for d in (yolox, tmp_path / "yolox")
    ]
    assert scores[0] == scores[1] > 0.6


@pytest.mark.slow
def test_the_two_camera_example_pairs_the_same_people_and_no_others(osnet_msmt, data):
    def run_example(*clips):
        arguments = [
            osnet_msmt,
            data / "weights" / "yolox_nano.onnx",
            *(data / "mot" / clip for clip in clips),
        ]
        command = [sys.executable, "examples/two_cameras.py", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "person 1 of the first camera is person 1 of the second" in run_example("TUD-Campus", "TUD-Campus")
    assert "is person" not in run_example("TUD-Campus", "PETS09-S2L1")
