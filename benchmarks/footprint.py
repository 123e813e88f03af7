"""Start-up time, speed and memory of the command line over a long video, on Linux.

python -m benchmarks.footprint TRACKER_BUNDLE [--frames 10000]
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import typer

from benchmarks.timing import describe_machine, measure_steps
from edgekit.media.generated import generate_clip
from edgekit.media.video import VideoWriter

EDGEKIT = [sys.executable, "-m", "edgekit"]


def main(bundle: Path, frames: int = 10_000, width: int = 640, height: int = 480) -> None:
    print(describe_machine())
    startup_ms = measure_steps(
        {"help": lambda: subprocess.run([*EDGEKIT, "--help"], capture_output=True, check=True)}, 2
    )
    print(f"edgekit --help: {startup_ms['help']:.0f} ms")
    with tempfile.TemporaryDirectory() as temporary_directory:
        source, boxes = generate_clip(frames, size=(width, height))
        with closing(VideoWriter(Path(temporary_directory, "in.mp4"), source.fps)) as writer:
            for frame in source:
                writer.write(frame)
        box = ",".join(map(str, boxes[0]))
        arguments = [
            "track",
            "in.mp4",
            "--model",
            str(bundle.resolve() if bundle.exists() else bundle),
            "--box",
            box,
            "--out",
            "a.csv",
            "--video",
            "a.mp4",
        ]
        rss_kilobytes, start_time = [], time.perf_counter()
        with subprocess.Popen([*EDGEKIT, *arguments], cwd=temporary_directory) as process:
            while process.poll() is None:
                rss_kilobytes += re.findall(
                    r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()
                )
                time.sleep(0.2)
        seconds = time.perf_counter() - start_time
    if process.returncode:
        raise SystemExit(f"`edgekit track` exited with status {process.returncode}.")
    megabytes = [int(kilobytes) * 1024 / 1e6 for kilobytes in rss_kilobytes]
    samples = ", ".join(
        f"{megabytes[len(megabytes) * percent // 100]:.0f} MB at {percent}%" for percent in (10, 50, 95)
    )
    print(
        f"track with CSV and video: {seconds / frames * 1e3:.1f} ms a frame; {samples}; peak {max(megabytes):.0f} MB"
    )


if __name__ == "__main__":
    typer.run(main)
