"""Two cameras share one OSNet and one detector, each on its own thread. Their people are then matched.

python examples/two_cameras.py OSNET_BUNDLE DETECTOR.onnx FIRST.mp4 SECOND.mp4
"""

import sys

import numpy as np
from scipy.optimize import linear_sum_assignment

import edgekit

# With MSMT17 weights, this cosine similarity gives a false match rate of 1 in 1,100 and a true match rate of a
# third. At 0.7 the false match rate is 1 in 19; docs/people.md has more. Raise it for hundreds of people a camera.
SIMILARITY_THRESHOLD = 0.85


def main(osnet_path: str, detector_path: str, first_source: str, second_source: str) -> None:
    sink = edgekit.EmbeddingSink()
    with edgekit.load(osnet_path) as reid, edgekit.load_detector(detector_path) as detector:
        pipelines = [
            edgekit.Pipeline(source, edgekit.MultiObjectProcessor(detector, reid))
            for source in (first_source, second_source)
        ]
        edgekit.run_pipelines(pipelines, [sink])
    first, second = sink.embeddings[0], sink.embeddings[1]
    if not (first and second):
        return print("No person was tracked in one of the sources.")
    first_ids, second_ids = list(first), list(second)
    similarity = np.array(list(first.values())) @ np.array(list(second.values())).T
    for row, column in zip(*linear_sum_assignment(-similarity), strict=True):
        if similarity[row, column] > SIMILARITY_THRESHOLD:
            pair = f"person {first_ids[row]} of the first camera is person {second_ids[column]} of the second"
            print(f"{pair} (similarity {similarity[row, column]:.2f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
