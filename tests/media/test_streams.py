import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

import edgekit
from edgekit.media.frames import open_source
from tests.media.rtsp import FPS, PASSWORD, RtspServer, read_frame_index
from tests.support import EDGEKIT, format_box, run_cli_expecting_error


def require_program(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {program}")


@pytest.fixture
def camera(tmp_path, clip):
    require_program("mediamtx")
    (server := RtspServer(tmp_path, clip[0][0])).start()
    yield server
    server.kill()


def test_a_file_drops_nothing(video, clip):
    with closing(edgekit.open_stream(video)) as stream:
        assert [captured.seconds for captured in stream.frames()] == pytest.approx(
            np.arange(len(clip[0])) / 30
        )


def test_a_slow_reader_gets_the_newest_frame(camera):
    lags, indices = [], []
    with closing(edgekit.open_stream(camera.address)) as stream:
        for captured in islice(stream.frames(), 10):
            indices.append(read_frame_index(captured.frame))
            lags.append(camera.sent_count - indices[-1])
            dropped = stream.dropped
            time.sleep(3 / FPS)
    # The first frame may be one that was buffered while the stream was being opened.
    assert max(lags[1:]) < 3
    assert dropped == indices[-1] - indices[0] - 9 > 9


def test_tracking_continues_after_the_server_is_killed(camera, siamfc_int8_bundle, clip, tmp_path):
    arguments = [
        "track",
        camera.address,
        "--model",
        siamfc_int8_bundle,
        "--box",
        format_box(clip[1][0]),
        "--jsonl",
        "--video",
        tmp_path / "a.mp4",
    ]
    with subprocess.Popen(
        [*EDGEKIT, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        records = [json.loads(line) for line in islice(process.stdout, 5)]
        camera.kill()
        camera.start()
        restart_time = time.time()
        while records[-1]["time"] < restart_time:
            records.append(json.loads(process.stdout.readline()))
        process.send_signal(signal.SIGINT)
        messages = process.stderr.read()
    (track,) = records[-1]["tracks"]
    assert not track["lost"] and track["x"] == pytest.approx(clip[1][0][0], abs=8)
    assert "was lost" in messages and "is back" in messages and PASSWORD not in messages
    assert len(list(open_source(tmp_path / "a.mp4"))) >= len(records)


def test_a_wrong_password_is_an_error_that_does_not_show_it(camera, siamfc_int8_bundle):
    message = run_cli_expecting_error(
        "track",
        camera.address.replace(PASSWORD, "secret9"),
        "--model",
        siamfc_int8_bundle,
        "--box",
        "9,9,40,40",
    )
    assert "No frame came from rtsp://***@127.0.0.1" in message and "secret9" not in message


def test_drawing_a_box_in_a_real_window(siamfc_int8_bundle, video, tmp_path):
    for program in ("Xvfb", "xdotool"):
        require_program(program)
    with subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-nolisten", "tcp"], stdout=subprocess.PIPE, text=True
    ) as server:
        environment = {**os.environ, "DISPLAY": f":{server.stdout.readline().strip()}"}
        process = subprocess.Popen(
            [*EDGEKIT, "track", video, "--model", siamfc_int8_bundle],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        try:
            assert any("Drag a box" in line for line in process.stderr)
            commands = "sleep 1 search --sync --name edgekit windowfocus %1 "
            commands += "mousemove --window %1 100 120 mousedown 1 sleep 0.2 "
            commands += "mousemove --window %1 180 200 sleep 0.2 mouseup 1 sleep 0.2 key Return"
            subprocess.run(["xdotool", *commands.split()], env=environment, check=True, timeout=30)
            rows = process.communicate(timeout=60)[0].splitlines()
        finally:
            process.kill()
            server.terminate()
    assert len(rows) == 37
    assert [float(value) for value in rows[1].split(",")[2:6]] == pytest.approx([100, 120, 80, 80], abs=12)


def test_no_display_is_an_error_not_a_crash(siamfc_int8_bundle, video, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.delenv("WAYLAND_DISPLAY", raising=False)
    assert "needs --box" in run_cli_expecting_error("track", video, "--model", siamfc_int8_bundle)
