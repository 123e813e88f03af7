"""A follow-me loop: turn to keep the target in the middle of the image, and drive to keep it the same size.

python examples/follow_me.py SOURCE X,Y,W,H
"""

import math
import sys
from contextlib import closing

import edgekit

# Steer towards the target's predicted position this far ahead, to compensate for the vehicle's latency.
LEAD_SECONDS = 0.2
TURN_GAIN = 1.0
DRIVE_GAIN = 2.0


def send_command(seconds: float, turn: float, drive: float) -> None:
    """Replace this with your vehicle's API. `turn` and `drive` are in [-1, 1]; right and forwards are positive."""
    print(f"{seconds:.3f},{turn:.3f},{drive:.3f}")


def clamp_command(command: float) -> float:
    return max(-1.0, min(1.0, command))


def main(source: str, box: str) -> None:
    x, y, w, h = map(float, box.split(","))
    initial_size = math.sqrt(w * h)
    with edgekit.load("edgetrack") as tracker, closing(edgekit.open_stream(source)) as stream:
        frames = stream.frames()
        first = next(frames)
        tracker.init(first.frame, (x, y, w, h), timestamp=first.seconds)
        for captured in frames:
            result = tracker.update(captured.frame, timestamp=captured.seconds)
            if result.lost:
                # The box is unreliable while the target is lost, so stop until it is re-detected.
                send_command(captured.seconds, 0.0, 0.0)
                continue
            half_width = captured.frame.shape[1] / 2
            predicted_x = result.box.centre[0] + LEAD_SECONDS * result.velocity[0]
            turn = TURN_GAIN * (predicted_x - half_width) / half_width
            drive = DRIVE_GAIN * math.log(initial_size / math.sqrt(result.box.w * result.box.h))
            send_command(captured.seconds, clamp_command(turn), clamp_command(drive))


if __name__ == "__main__":
    main(*sys.argv[1:])
