"""What is particular to people: their tracker, and matching their tracks across cameras."""

from collections.abc import Sequence

import numpy as np

from edgekit.mot.assignment import SparseCosts, solve_assignment
from edgekit.mot.multi_tracker import MultiTracker
from edgekit.mot.track import Track
from edgekit.units import validate_score_threshold


class PeopleTracker(MultiTracker):
    """A `MultiTracker` for a detector that reports only people. It takes the same arguments.

    Without `classes`, every detection has `person_class`, so it uses the pedestrian motion model and `reid`.
    """


def match_people(
    first: Sequence[Track], second: Sequence[Track], min_similarity: float = 0.85
) -> list[tuple[Track, Track, float]]:
    """Pair two cameras' tracks one to one by appearance, and return each pair with its cosine similarity.

    Args:
        first: One camera's tracks. The pairs are in this order. A track with no embedding is not paired.
        second: The other camera's tracks.
        min_similarity: The similarity that a pair must exceed. Raising it gives fewer false and true matches.
    """
    min_similarity = validate_score_threshold("min_similarity", min_similarity)
    first = [track for track in first if track.embedding is not None]
    second = [track for track in second if track.embedding is not None]
    if not (first and second):
        return []
    first_embeddings = np.array([track.embedding for track in first])
    second_embeddings = np.array([track.embedding for track in second])
    similarities = first_embeddings @ second_embeddings.T
    rows, columns = np.nonzero(similarities > min_similarity)
    matches = solve_assignment(SparseCosts(rows, columns, min_similarity - similarities[rows, columns]))
    pairs = sorted((row, column) for column, row in matches.items())
    return [(first[row], second[column], float(similarities[row, column])) for row, column in pairs]
