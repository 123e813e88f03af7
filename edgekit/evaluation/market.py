"""Rank-1, rank-5 and mAP by the Market-1501 protocol: single query, cosine distance, no re-ranking."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgekit.arrays import Array
from edgekit.datasets.media import list_subdirectories
from edgekit.errors import EdgekitError
from edgekit.media.frames import read_image, require_images
from edgekit.progress import Progress, ignore_progress
from edgekit.reid.embedder import Embedder

_FILE_NAME_PATTERN = re.compile(r"(-?\d+)_c(\d+)", re.IGNORECASE)
_GALLERY_DIRECTORY_NAMES = ("bounding_box_test", "gallery")
_JUNK_IDENTITY = -1
_BATCH_SIZE = 64


@dataclass(frozen=True)
class ReidLabels:
    """The [N] identity and camera numbers of N images."""

    identities: Array
    cameras: Array


def parse_label(path: Path) -> tuple[int, int] | None:
    match = _FILE_NAME_PATTERN.match(path.name)
    return None if match is None else (int(match[1]), int(match[2]))


def find_market(root: Path, depth: int = 1) -> tuple[Path, Path] | None:
    """Return the query and gallery directories in `root`, or up to `depth` levels below it."""
    children = {child.name.lower(): child for child in list_subdirectories(root)} if root.is_dir() else {}
    gallery = next((children[name] for name in _GALLERY_DIRECTORY_NAMES if name in children), None)
    if "query" in children and gallery:
        return children["query"], gallery
    return next(filter(None, (find_market(child, 0) for child in children.values())), None) if depth else None


def find_labelled_images(directory: Path) -> tuple[list[Path], ReidLabels]:
    labels = {}
    for path in require_images(directory):
        if (label := parse_label(path)) is None:
            raise EdgekitError(
                f"{path} is not named by identity and camera.",
                "Name images as Market-1501 does: 0002_c1_anything.jpg.",
            )
        if label[0] != _JUNK_IDENTITY:
            labels[path] = label
    return list(labels), ReidLabels(*np.array(list(labels.values()), int).reshape(-1, 2).T)


def evaluate_retrieval(
    model: Embedder, query: Path, gallery: Path, progress: Progress = ignore_progress
) -> dict[str, Any]:
    (queries, query_labels), (candidates, gallery_labels) = (
        find_labelled_images(query),
        find_labelled_images(gallery),
    )
    embeddings = embed_files(model, [*queries, *candidates], progress)
    ranks, precisions = rank_queries(
        embeddings[: len(queries)], query_labels, embeddings[len(queries) :], gallery_labels
    )
    if not len(ranks):
        raise EdgekitError(
            f"No person in {query} is seen by another camera in {gallery}.",
            "Check the identities in the file names.",
        )
    scores = {"rank1": (ranks < 1).mean(), "rank5": (ranks < 5).mean(), "map": precisions.mean()}
    return {
        **{name: float(value) for name, value in scores.items()},
        "queries": len(ranks),
        "gallery": len(candidates),
    }


def embed_files(model: Embedder, paths: Sequence[Path], progress: Progress = ignore_progress) -> Array:
    parts = [model.embed_crops([])]
    for start in range(0, len(paths), _BATCH_SIZE):
        parts.append(model.embed_crops([read_image(path) for path in paths[start : start + _BATCH_SIZE]]))
        progress("Embedding", min(start + _BATCH_SIZE, len(paths)), len(paths))
    return np.concatenate(parts)


def rank_queries(
    queries: Array, query_labels: ReidLabels, gallery: Array, gallery_labels: ReidLabels
) -> tuple[Array, Array]:
    """Return the first match's 0-based rank and the average precision of each query that another camera matches."""
    ranks, precisions = [], []
    for embedding, identity, camera in zip(
        queries, query_labels.identities, query_labels.cameras, strict=True
    ):
        is_same_identity = gallery_labels.identities == identity
        valid_mask = ~(is_same_identity & (gallery_labels.cameras == camera))
        if (is_same_identity & valid_mask).any():
            rank, precision = rank_matches((gallery @ embedding)[valid_mask], is_same_identity[valid_mask])
            ranks.append(rank)
            precisions.append(precision)
    return np.array(ranks), np.array(precisions)


def rank_matches(similarity: Array, relevant: Array) -> tuple[int, float]:
    match_ranks = np.flatnonzero(relevant[np.argsort(-similarity, kind="stable")])
    return int(match_ranks[0]), float((np.arange(1, len(match_ranks) + 1) / (match_ranks + 1)).mean())
