"""A minimal baseline script that runs cv2.TrackerNano on a video. Its only dependency is OpenCV.

python benchmarks/plain_nanotrack.py VIDEO X,Y,W,H PEERS_DIRECTORY OUT.csv
"""

import sys
from pathlib import Path

import cv2


def main(video: str, box: str, peers_directory: str, output_path: str) -> None:
    parameters = cv2.TrackerNano.Params()
    parameters.backbone = f"{peers_directory}/nanotrack_backbone_sim.onnx"
    parameters.neckhead = f"{peers_directory}/nanotrack_head_sim.onnx"
    tracker = cv2.TrackerNano.create(parameters)
    capture = cv2.VideoCapture(video)
    tracker.init(capture.read()[1], [round(float(value)) for value in box.split(",")])
    with Path(output_path).open("w") as output_file:
        print(box, file=output_file)
        while (frame := capture.read()[1]) is not None:
            print(*tracker.update(frame)[1], sep=",", file=output_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
