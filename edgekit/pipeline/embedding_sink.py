"""A sink that collects each track's re-ID embedding, for matching people across cameras."""

from collections import defaultdict

from edgekit.arrays import Array
from edgekit.pipeline.interfaces import Sink
from edgekit.pipeline.results import FrameResult


class EmbeddingSink(Sink):
    """Keeps the latest unit-length embedding of every track, as `embeddings[source_index][track_id]`.

    Tracks without an embedding are omitted. Memory grows by one embedding for each new track.
    """

    def __init__(self) -> None:
        self.embeddings: defaultdict[int, dict[int, Array]] = defaultdict(dict)

    def write(self, result: FrameResult) -> None:
        for track in result.tracks:
            if track.embedding is not None:
                self.embeddings[result.frame.source.index][track.id] = track.embedding
