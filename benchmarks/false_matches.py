"""False and true match rates of pairs of tracks, at several thresholds of cosine similarity.

python -m benchmarks.false_matches OSNET_BUNDLE MARKET_DIRECTORY MOT_SEQUENCES
"""

from pathlib import Path

import numpy as np
import typer

import edgekit
from edgekit.arrays import Array
from edgekit.cli.console import print_table
from edgekit.datasets.annotations import read_detections
from edgekit.evaluation import market, mot
from edgekit.reid.embedder import Embedder

THRESHOLDS = (0.7, 0.75, 0.8, 0.825, 0.85, 0.875, 0.9)


def compute_market_similarities(reid: Embedder, directory: Path) -> tuple[Array, Array]:
    """Return cross-camera similarities for different identities, and for the same identity.

    A track is the mean embedding of one person's images from one camera.
    """
    splits = market.find_market(directory)
    if splits is None:
        raise SystemExit(f"{directory} is not a dataset in Market-1501's layout.")
    paths, labels = market.find_labelled_images(splits[1])
    labelled_indices = np.flatnonzero(labels.identities > 0)
    embeddings = market.embed_files(reid, [paths[index] for index in labelled_indices])
    keys, groups = np.unique(
        np.c_[labels.identities, labels.cameras][labelled_indices], axis=0, return_inverse=True
    )
    tracks = np.zeros((len(keys), embeddings.shape[1]))
    np.add.at(tracks, groups.reshape(-1), embeddings)
    tracks /= np.linalg.norm(tracks, axis=1, keepdims=True)
    similarity = tracks @ tracks.T
    same_identity = keys[:, :1] == keys[:, 0]
    other_camera = keys[:, 1:] < keys[:, 1]
    return similarity[other_camera & ~same_identity], similarity[other_camera & same_identity]


def compute_cross_clip_similarities(reid: Embedder, directory: Path) -> Array:
    """Return similarities between `PeopleTracker`'s tracks in different clips, which share no identity."""
    clips = []
    for sequence in mot.find_mot_sequences(directory):
        tracker = edgekit.PeopleTracker(reid)
        detections = read_detections(sequence.detections_path)
        tracks = []
        for index, frame in enumerate(sequence.frames):
            tracker.update(frame, *detections.get_detections(index), timestamp=index / sequence.frames.fps)
            tracks += tracker.ended
        clips.append(np.array([track.embedding for track in tracks + tracker.finish()]))
    return np.concatenate([(a @ b.T).ravel() for index, a in enumerate(clips) for b in clips[:index]])


def main(bundle: Path, market_directory: Path, sequences: Path) -> None:
    with edgekit.load(bundle) as reid:
        different_identity, same_identity = compute_market_similarities(reid, market_directory)
        similarities = {
            "Strangers, Market": different_identity,
            "Strangers, MOT clips": compute_cross_clip_similarities(reid, sequences),
            "Same person, Market": same_identity,
        }
    header = ("Threshold", *(f"{name} ({len(pairs)} pairs)" for name, pairs in similarities.items()))
    print_table(
        header,
        (
            [threshold, *(float((pairs > threshold).mean()) for pairs in similarities.values())]
            for threshold in THRESHOLDS
        ),
        5,
    )


if __name__ == "__main__":
    typer.run(main)
