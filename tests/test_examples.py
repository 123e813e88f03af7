import re
import runpy
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit.bundle.store import open_bundle
from tests.support import format_box, run_cli, write_images, write_video

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLES / name))


def test_follow_me_turns_towards_the_target_and_stops_when_it_is_lost(clip, tmp_path, capsys):
    frames, ground_truth = clip
    video = write_video(tmp_path / "clip.mp4", [*frames, *[np.full_like(frames[0], 90)] * 5])
    load_example("follow_me.py")["main"](str(video), format_box(ground_truth[0]))
    _, turn, drive = np.loadtxt(capsys.readouterr().out.splitlines(), delimiter=",").T
    visible_count = len(frames) - 1
    assert np.corrcoef(turn[:visible_count], ground_truth[1:, 0] + ground_truth[1:, 2] / 2)[0, 1] > 0.9
    assert np.corrcoef(drive[:visible_count], ground_truth[1:, 2])[0, 1] < -0.5
    assert not turn[visible_count:].any() and not drive[visible_count:].any()


def test_line_counts_only_complete_crossings_between_its_endpoints():
    line = load_example("count_crossings.py")["CountingLine"](100, 0, 100, 200)
    trajectories = {
        "crosses": ([50, 98, 102, 97, 150], 100),
        "jitters": ([50, 102, 50], 100),
        "passes by": ([50, 150], 300),
    }
    for name, (positions, bottom) in trajectories.items():
        for x in positions:
            line.update_track(name, (x - 10, bottom - 50, 20, 50))
    assert line.counts == {"left": 1, "right": 0}


@pytest.mark.slow
def test_crossing_counts_match_ground_truth(data):
    directory, line_class = data / "mot" / "PETS09-S2L1", load_example("count_crossings.py")["CountingLine"]
    actual, expected = ([line_class(x, 0, x, 576) for x in range(200, 700, 50)] for _ in range(2))
    tracker = edgekit.MultiTracker()
    with (
        edgekit.load_detector(data / "weights/yolox_nano.onnx") as detector,
        closing(edgekit.open_stream(directory)) as stream,
    ):
        for captured in stream.frames():
            for track in tracker.update(captured.frame, *detector.detect(captured.frame), captured.seconds):
                for line in actual:
                    line.update_track(track.id, track.box)
    for row in sorted(np.loadtxt(directory / "gt/gt.txt", delimiter=",").tolist()):
        for line in expected:
            line.update_track(row[1], row[2:6])
    errors = [
        abs(a.counts[side] - b.counts[side])
        for a, b in zip(actual, expected, strict=True)
        for side in a.counts
    ]
    assert sum(errors) <= 0.1 * sum(line.counts.total() for line in expected)


def test_standalone_client_matches_edgekit(clip, tmp_path, capsys):
    frames, ground_truth = clip
    images = write_images(tmp_path / "frames", frames)
    bundle = open_bundle("edgetrack")
    for path in bundle.paths:
        (tmp_path / path.name).write_bytes(bundle.read(path.name))
    load_example("standalone_edgetrack.py")["main"](
        tmp_path, str(images / "%d.png"), format_box(ground_truth[0])
    )
    actual = np.loadtxt(capsys.readouterr().out.splitlines(), delimiter=",")
    rows = run_cli(
        "track", images, "--box", format_box(ground_truth[0]), "--backend", "onnxruntime"
    ).stdout.splitlines()
    np.testing.assert_allclose(actual, np.loadtxt(rows[2:], delimiter=",")[:, 2:7], atol=0.01)
    assert not re.search(r"(import|from) edgekit", (EXAMPLES / "standalone_edgetrack.py").read_text())
