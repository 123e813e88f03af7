import csv
import os
import signal
import subprocess
import time

import numpy as np
import pytest

import edgekit
from edgekit.evaluation.one_pass import track_target
from edgekit.media.frames import open_source
from tests.support import (
    EDGEKIT,
    format_box,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
    write_images,
    write_video,
)


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_csv_and_video_match_the_library_results(siamfc_int8_bundle, video, clip, tmp_path):
    box, csv_path, video_path = clip[1][0], tmp_path / "new" / "track.csv", tmp_path / "track.mp4"
    report = run_cli_json(
        "track",
        video,
        "--model",
        siamfc_int8_bundle,
        "--box",
        format_box(box),
        "--out",
        csv_path,
        "--video",
        video_path,
    )
    rows = read_rows(csv_path)
    assert list(rows[0]) == ["frame", "id", "x", "y", "w", "h", "score", "lost"]
    assert [int(row["frame"]) for row in rows] == list(range(report["frames"]))
    with edgekit.load(siamfc_int8_bundle) as tracker:
        expected = [result.box for result in track_target(tracker, open_source(video), box)]
    np.testing.assert_allclose([[float(row[key]) for key in "xywh"] for row in rows], expected, atol=1e-3)
    assert len(list(open_source(video_path))) == len(clip[0])
    assert not list(tmp_path.rglob("*partial*"))


def test_two_targets_in_an_image_directory_are_written_to_stdout(siamfc_int8_bundle, clip, tmp_path):
    result = run_cli(
        "track",
        write_images(tmp_path / "f", clip[0][:2]),
        "--model",
        siamfc_int8_bundle,
        "--box",
        "9,9,40,40",
        "--box",
        "99 9 40 40",
    )
    assert [line[:3] for line in result.stdout.splitlines()[1:]] == ["0,0", "0,1", "1,0", "1,1"]
    assert "Backend: " in result.stderr


def test_json_includes_results_without_an_output_file(siamfc_int8_bundle, video):
    results = run_cli_json(
        "track", video, "--model", siamfc_int8_bundle, "--box", "9,9,40,40", "--frames", 2
    )["results"]
    assert [result["time"] for result in results] == pytest.approx([0, 1 / 30])
    expected_track = {"id": 0, "x": 9, "y": 9, "w": 40, "h": 40, "score": 1, "lost": False, "vx": 0, "vy": 0}
    assert results[0]["tracks"] == [expected_track]


def test_targets_are_tracked_only_in_their_frame_ranges(siamfc_int8_bundle, untrained_osnet, clip, tmp_path):
    frames = write_images(tmp_path / "frames", clip[0][:4])
    result = run_cli(
        "track",
        frames,
        "--model",
        siamfc_int8_bundle,
        "--box",
        "9,9,40,40@2",
        "--box",
        "99,9,40,40@0-2",
        "--reid",
        untrained_osnet,
    )
    assert [line[:3] for line in result.stdout.splitlines()[1:]] == ["0,1", "1,1", "2,0", "2,1", "3,0"]


def test_errors_preserve_existing_output(siamfc_int8_bundle, video, clip, tmp_path):
    csv_path = tmp_path / "old.csv"
    csv_path.write_text("earlier work")
    damaged = write_images(tmp_path / "damaged", clip[0][:4])
    (damaged / "4.png").write_text("no image")

    def run_expecting_error(source=video, box="9,9,40,40", model=siamfc_int8_bundle, *extra_arguments):
        return run_cli_expecting_error(
            "track", source, "--model", model, "--box", box, "--out", csv_path, *extra_arguments
        )

    assert "does not exist" in run_expecting_error(tmp_path / "none.mp4")
    assert "outside" in run_expecting_error(box="900,9,40,40")
    assert "four numbers" in run_expecting_error(box="9,9,40")
    assert "not a bundle" in run_expecting_error(model=tmp_path)
    assert "Cannot write" in run_expecting_error(
        video, "9,9,40,40", siamfc_int8_bundle, "--video", csv_path / "a.mp4"
    )
    assert "overwrite an input" in run_expecting_error(
        video, "9,9,40,40", siamfc_int8_bundle, "--video", video
    )
    assert sorted(tmp_path.iterdir()) == [damaged, csv_path]
    assert "old.partial.csv" in run_expecting_error(damaged)
    assert csv_path.read_text() == "earlier work"
    assert len(read_rows(tmp_path / "old.partial.csv")) == 3


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_stop_signal_leaves_complete_files(siamfc_int8_bundle, clip, tmp_path, stop_signal):
    source, csv_path, video_path = (
        write_video(tmp_path / "long.mp4", clip[0] * 20),
        tmp_path / "a.csv",
        tmp_path / "a.mp4",
    )
    arguments = [
        "track",
        source,
        "--model",
        siamfc_int8_bundle,
        "--box",
        format_box(clip[1][0]),
        "--out",
        csv_path,
        "--video",
        video_path,
    ]
    with subprocess.Popen([*EDGEKIT, *arguments], stderr=subprocess.DEVNULL) as process:
        partial_path = tmp_path / "a.partial.csv"
        while process.poll() is None and not (partial_path.exists() and partial_path.stat().st_size > 200):
            time.sleep(0.01)
        process.send_signal(stop_signal)
    assert process.returncode == 128 + stop_signal
    assert 3 < len(read_rows(csv_path)) == len(list(open_source(video_path))) < 720


def test_onnx_runtime_writes_no_telemetry_files(video, tmp_path):
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    arguments = "track", video, "--box", "9,9,50,50", "--backend", "onnxruntime"
    assert run_cli(*arguments, env={**environment, "HOME": str(tmp_path)}).returncode == 0
    assert not list(tmp_path.iterdir())
