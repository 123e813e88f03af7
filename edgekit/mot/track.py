"""One object's track: the public record of a frame, and the mutable state behind it."""

import math
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from edgekit.arrays import Array, Box

_GALLERY_SIZE = 12
# The interval between embeddings. It is proportionally shorter for the first _WARM_UP_EMBEDDINGS.
_EMBEDDING_INTERVAL_SECONDS = 1.0
_WARM_UP_EMBEDDINGS = 4


@dataclass(frozen=True)
class Track:
    """One object in one frame.

    Attributes:
        id: The track's id, counted from 1.
        box: x, y, w, h in pixels.
        score: The score of its latest detection, from 0 to 1.
        first_seen: The timestamp of its first detection, in seconds.
        last_seen: The timestamp of its latest detection, in seconds.
        embedding: The unit-length mean of a person's recent unoccluded embeddings. It is None without a
            re-ID model, and for other classes.
        class_id: The class with the highest sum of detection scores so far.
    """

    id: int
    box: Box
    score: float
    first_seen: float
    last_seen: float
    embedding: Array | None = field(compare=False, repr=False)
    class_id: int = 0


@dataclass(slots=True)
class RunningMean:
    """The mean `value` of `count` samples. Beyond `max_count`, older samples decay exponentially."""

    max_count: int
    value: float = 0.0
    count: int = 0

    def add_sample(self, sample: float) -> None:
        self.count = min(self.count + 1, self.max_count)
        self.value += (sample - self.value) / self.count


@dataclass(eq=False)
class TrackState:
    """The mutable state of one track. Its other fields are those of `Track`, except that `id` is 0 if tentative.

    Attributes:
        kalman: The [5, 4] filter state at `kalman_time`, in the latest frame's pixels.
        evidence: The weighted sum of its detections' squared scores.
        has_exited: Whether it has left by an edge of the frame.
        camera_motion_seconds: For how long the camera has moved since `last_seen`.
        gallery: Its recent embeddings.
        crop_height: The mean height in pixels of the crops behind `gallery`.
        stranger_similarity: Its mean similarity to the other people in the same frame.
    """

    kalman: Array
    kalman_time: float
    first_seen: float
    last_seen: float = -math.inf
    score: float = 0.0
    evidence: float = 0.0
    class_id: int = 0
    class_scores: dict[int, float] = field(default_factory=dict)
    id: int = 0
    has_exited: bool = False
    camera_motion_seconds: float = 0.0
    gallery: deque[Array] = field(default_factory=lambda: deque(maxlen=_GALLERY_SIZE))
    crop_height: RunningMean = field(default_factory=lambda: RunningMean(_GALLERY_SIZE))
    stranger_similarity: RunningMean = field(default_factory=lambda: RunningMean(_GALLERY_SIZE))
    last_embedded: float = -math.inf
    embedding: Array | None = None

    @property
    def is_confirmed(self) -> bool:
        return self.id > 0

    def add_detection(self, kalman: Array, score: float, class_id: int, timestamp: float) -> None:
        """Record a matched detection. `kalman` is the filter's state after correction by it."""
        self.kalman = kalman
        self.kalman_time = self.last_seen = timestamp
        self.score = score
        self.camera_motion_seconds = 0.0
        self.class_scores[class_id] = self.class_scores.get(class_id, 0) + score
        if self.class_scores[class_id] > self.class_scores.get(self.class_id, -1):
            self.class_id = class_id

    def compute_embedding_age(self, timestamp: float) -> float:
        """Return the time since the last embedding, in embedding intervals. Another is due at 1."""
        warm_up_count = min(len(self.gallery) + 1, _WARM_UP_EMBEDDINGS)
        interval = _EMBEDDING_INTERVAL_SECONDS * warm_up_count / _WARM_UP_EMBEDDINGS
        return (timestamp - self.last_embedded) / interval

    def add_embedding(self, embedding: Array, crop_height: float, timestamp: float) -> None:
        self.gallery.append(embedding)
        self.crop_height.add_sample(crop_height)
        total = np.sum(self.gallery, 0)
        self.embedding = total / np.linalg.norm(total)
        self.last_embedded = timestamp

    def merge_lost_track(self, lost_track: "TrackState", timestamp: float) -> None:
        """Take the id, start time and gallery of `lost_track`, and append this track's embeddings."""
        recent_embeddings = self.gallery
        recent_crop_height = self.crop_height.value
        self.id = lost_track.id
        self.first_seen = lost_track.first_seen
        self.gallery = lost_track.gallery
        self.crop_height = lost_track.crop_height
        self.stranger_similarity = lost_track.stranger_similarity
        for embedding in recent_embeddings:
            self.add_embedding(embedding, recent_crop_height, timestamp)

    def to_track(self, box: list[float]) -> Track:
        return Track(
            self.id, Box(*box), self.score, self.first_seen, self.last_seen, self.embedding, self.class_id
        )


def stack_kalman_states(tracks: list[TrackState]) -> Array:
    """Return the tracks' filter states as [N, 5, 4], also for N = 0."""
    return np.array([track.kalman for track in tracks]).reshape(-1, 5, 4)
