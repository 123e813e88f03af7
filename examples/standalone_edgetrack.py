"""edgetrack without edgekit, from docs/contract.md. It follows one target until that is lost.

python examples/standalone_edgetrack.py BUNDLE_DIRECTORY VIDEO X,Y,W,H
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import onnxruntime


class EdgeTrackClient:
    def __init__(self, bundle: Path, frame: np.ndarray, box: np.ndarray) -> None:
        manifest = json.loads((bundle / "manifest.json").read_text())
        self.settings = manifest["settings"]
        self.graphs = {
            name: load_session(bundle, graph["variants"]) for name, graph in manifest["graphs"].items()
        }
        self.centre = box[:2] + box[2:] / 2
        self.size = box[2:]
        self.velocity = np.zeros(2)
        self.fill = [int(level) for level in cv2.mean(frame)[:3]]
        self.state = self.run_graph(
            "init", {"exemplar": self.extract_crop(frame), "shape": self.compute_shape()}
        )
        self.first_embedding = self.mean_embedding = self.state.pop("embedding")[0]
        self.embedding_count = 1
        self.frame_count = 0
        self.mean_score = 1.0
        self.is_trusted = True

    def update(self, frame: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the target's box in `frame`, as x, y, w, h in pixels, and its score."""
        learn = np.array([self.is_trusted], np.float32)
        outputs = self.run_graph(
            "step",
            {"search": self.extract_crop(frame), "shape": self.compute_shape(), "learn": learn, **self.state},
        )
        self.state |= {name: outputs[f"next_{name}"] for name in self.state if f"next_{name}" in outputs}

        predicted_iou = float(outputs["score"][0])
        shift = outputs["shift"][0] * self.compute_steps()
        frame_size = frame.shape[1::-1]
        self.centre = np.clip(self.centre + self.velocity + shift, 0, frame_size)
        self.velocity = self.velocity + self.settings["velocity_rate"] * predicted_iou * shift
        growth = outputs["growth"][0].astype(float) ** (self.settings["size_rate"] * predicted_iou)
        self.size = np.clip(self.size * growth, 10, frame_size)
        score = self.compute_score(predicted_iou, outputs["embedding"][0])
        return np.concatenate([self.centre - self.size / 2, self.size]), score

    def compute_score(self, predicted_iou: float, embedding: np.ndarray) -> float:
        similarity_to_mean = embedding @ self.mean_embedding / np.linalg.norm(self.mean_embedding)
        similarity = np.clip(max(embedding @ self.first_embedding, similarity_to_mean), 0, 1)
        score = predicted_iou * float(np.sqrt(similarity))
        self.frame_count += 1
        self.mean_score += max(1 / self.frame_count, 0.05) * (score - self.mean_score)
        self.is_trusted = score >= 0.9 * self.mean_score
        if self.is_trusted:
            self.embedding_count += 1
            weight = max(1 / self.embedding_count, 0.04)
            self.mean_embedding = self.mean_embedding + weight * (embedding - self.mean_embedding)
        return score

    def compute_steps(self) -> np.ndarray:
        """Return the frame pixels per crop pixel, in x and y."""
        return (self.size + self.size.mean()) / 100

    def compute_shape(self) -> np.ndarray:
        """Return the `shape` input: the target's width and height in crop pixels."""
        return np.divide(self.size, self.compute_steps(), dtype=np.float32)[None]

    def extract_crop(self, frame: np.ndarray) -> np.ndarray:
        side = self.settings["search_size"]
        samples = 2 if self.compute_steps().prod() > 3.24 else 1
        steps = self.compute_steps() / samples
        origin = self.centre + self.velocity - 0.5 - steps * (side * samples - 1) / 2
        to_frame = np.column_stack([np.diag(steps), origin])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        crop = cv2.warpAffine(frame, to_frame, (side * samples,) * 2, flags=flags, borderValue=self.fill)
        return cv2.resize(crop, (side, side), interpolation=cv2.INTER_AREA)[None]

    def run_graph(self, graph: str, feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        session = self.graphs[graph]
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(names, feeds), strict=True))


def load_session(bundle: Path, variants: list[dict]) -> onnxruntime.InferenceSession:
    int8 = [variant for variant in variants if variant["qdq"] == "asymmetric"]
    fp32 = [variant for variant in variants if variant["precision"] == "fp32"]
    return onnxruntime.InferenceSession(bundle / (int8 or fp32)[0]["file"])


def main(bundle: str, video: str, first_box: str) -> None:
    capture = cv2.VideoCapture(video)
    _, frame = capture.read()
    tracker = EdgeTrackClient(Path(bundle), frame, np.array(first_box.split(","), float))
    while (frame := capture.read()[1]) is not None:
        box, score = tracker.update(frame)
        if score < tracker.settings["lost_below"]:
            sys.exit("The target is lost.")
        print(",".join(f"{value:.3f}" for value in (*box, score)))


if __name__ == "__main__":
    main(*sys.argv[1:])
