"""A real RTSP server on loopback, whose frames encode their own index."""

import socket
import subprocess
import threading
import time
from contextlib import suppress

import av
import numpy as np

FPS, PASSWORD = 15, "hunter2"
_INDEX_BITS = 12


def read_frame_index(frame):
    return int((frame[8, 8 : 16 * _INDEX_BITS : 16, 1] > 128) @ 2 ** np.arange(_INDEX_BITS))


class RtspServer:
    def __init__(self, directory, image):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.address = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self.port}/live"
        self.config = directory / "mediamtx.yml"
        self.image = image
        self.sent_count = 0
        self.config.write_text(
            f"rtspAddress: 127.0.0.1:{self.port}\nrtspTransports: [tcp]\nrtmp: no\nhls: no\nwebrtc: no\nsrt: no\n"
            f"authInternalUsers: [{{user: admin, pass: {PASSWORD}, permissions: [action: publish, action: read]}}]\n"
            "paths: {live: {}}\n"
        )

    def start(self):
        self.server = subprocess.Popen(
            ["mediamtx", self.config], stdout=subprocess.PIPE, cwd=self.config.parent
        )
        self._wait_for_log(b"listener opened")
        self.publisher = threading.Thread(target=self._publish)
        self.publisher.start()
        self._wait_for_log(b"is publishing")

    def kill(self):
        self.server.kill()
        self.server.wait()
        self.publisher.join()

    def _wait_for_log(self, log_text):
        assert any(log_text in line for line in self.server.stdout)

    def _publish(self):
        with (
            suppress(av.FFmpegError),
            av.open(self.address, "w", "rtsp", options={"rtsp_transport": "tcp"}) as output,
        ):
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(FPS)}
            stream = output.add_stream(
                "libx264", FPS, options=options, width=640, height=480, pix_fmt="yuv420p"
            )
            start_time = time.monotonic()
            for index in range(120 * FPS):
                time.sleep(max(start_time + index / FPS - time.monotonic(), 0))
                frame = self.image.copy()
                frame[:16, : 16 * _INDEX_BITS] = ((self.sent_count + 1 >> np.arange(_INDEX_BITS)) & 1).repeat(
                    16
                )[:, None] * 255
                video_frame = av.VideoFrame.from_ndarray(frame, format="bgr24")
                video_frame.pts = index
                self.sent_count += 1
                output.mux(stream.encode(video_frame))
