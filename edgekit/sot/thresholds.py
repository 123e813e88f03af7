"""The thresholds that decide when a target is lost and when it is recovered."""

import math
from dataclasses import asdict, dataclass
from numbers import Real

from edgekit.errors import EdgekitError

_DIVISORS = "near_radius", "scan_step", "revisit_interval", "reid_update_interval"


@dataclass(frozen=True, kw_only=True)
class RecoveryThresholds:
    """Every threshold of loss detection and recovery except `Tracker.lost_below`, which depends on the network.

    To tune one, set `tracker.thresholds = dataclasses.replace(tracker.thresholds, NAME=VALUE)` before `init`.

    Units: a `*_score_ratio` multiplies the baseline score, which is the running mean of the target's scores.
    A *context side* is `Target.context`. An *edge depth* is the distance from a box's centre to the nearest
    edge of the frame, divided by the box's side, so it is 0.5 for a box that touches the edge.
    """

    # Tracking

    min_similarity_ratio: float = 0.6
    """The target is lost if the verifier's similarity falls below this fraction of its previous value."""
    baseline_update_rate: float = 0.05
    """The minimum weight of a new score in the baseline score."""
    trusted_score_ratio: float = 0.8
    """A frame is trusted at or above this score. Only trusted frames update the templates and embeddings."""
    verified_trusted_score_ratio: float = 0.9
    """Replaces `trusted_score_ratio` with a verifier, whose score falls only slightly in a partial occlusion."""
    embedding_update_rate: float = 0.04
    """The minimum weight of a trusted embedding in the target's mean embedding."""
    reseed_embedding_rate: float = 0.5
    """The weight in the mean embedding of a box passed to `reseed`."""

    # Lost: the search region

    velocity_decay: float = 0.9
    """The fraction of its velocity that a lost target keeps per frame. It must be below 1."""
    exit_depth: float = 0.35
    """The target has exited the frame if it would come to rest at an edge depth below this."""
    near_radius: float = 0.5
    """A candidate within this many context sides of the expected position is near. At twice that it is far."""
    near_radius_growth: float = 0.03
    """The increase of `near_radius` per frame."""
    size_tolerance: float = 0.3
    """The change of log(width) or log(height) from the last trusted box that has no penalty."""
    size_tolerance_growth: float = 0.02
    """The increase of `size_tolerance` per frame."""
    scan_step: float = 0.9
    """The spacing of the scan grid, in context sides along each axis."""
    near_position_count: int = 8
    """The number of grid positions around the expected one that are scanned as often as all the others."""
    revisit_interval: int = 3
    """Without a candidate, the expected position itself is searched once in this many frames."""
    blank_contrast: float = 4.0
    """A search area whose values span at most this many levels is blank. Without a verifier, the box then stays."""
    proposal_motion_level: float = 3.0
    """The difference between frames, in grey levels, that doubles a position's proposal score."""
    proposal_history_length: int = 6
    """The number of most recent proposals that are not proposed again."""
    cut_contrast_ratio: float = 0.7
    """At a scene cut, the mean difference between frames exceeds this times their contrast..."""
    cut_noise_level: float = 4.0
    """...plus this many grey levels, which allows for sensor noise."""

    # Confirming: which candidate is followed

    max_baseline_score: float = 0.85
    """Caps the baseline score, since a stationary target scores higher than it will on its return."""
    candidate_score_ratio: float = 0.5
    """A search result below this score is not a candidate."""
    candidate_timeout_frames: int = 3
    """A candidate with no evidence is dropped after this many frames..."""
    retained_score_ratio: float = 0.65
    """...unless it is near and reaches this score."""

    # Confirming: the required score

    near_score_ratio: float = 0.76
    """The required score of a near candidate."""
    far_score_ratio: float = 0.84
    """The required score of a far candidate. It is interpolated between near and far."""
    reentry_score_ratio: float = 0.84
    """Replaces `near_score_ratio` after an exit, for a candidate that entered by an edge."""
    interior_score_ratio: float = 0.97
    """The required score after an exit, for a candidate that did not enter by an edge."""
    size_penalty_weight: float = 0.4
    """Added to the required score ratio per unit of log size change beyond `size_tolerance`."""
    edge_depth: float = 0.75
    """A candidate has entered by an edge if its edge depth was once below this..."""
    reentry_distance: float = 0.2
    """...and has since increased by more than this."""

    # Confirming: evidence

    evidence_bonus: float = 0.04
    """Each frame with `margin >= 0`, the score minus the required score, adds `margin` plus this to the evidence."""
    confirmation_evidence: float = 0.2
    """The evidence that confirms a candidate. With the defaults it takes 2 to 5 frames."""
    brief_loss_frames: int = 2
    """Up to this many frames into a loss, one near result with `margin >= 0` confirms the target."""

    # Confirming: distractors and re-identification

    distractor_window_frames: int = 30
    """For this many frames after an exit, an object that did not enter by an edge is a distractor."""
    max_distractors: int = 32
    """The number of distractor embeddings that are stored."""
    distractor_override_similarity: float = 0.94
    """A candidate with this cosine similarity to the target is never a distractor."""
    reid_similarity: float = 0.65
    """The cosine similarity at which `Tracker.reid` accepts a box as the same person."""
    reid_update_interval: int = 15
    """The number of trusted frames between updates of the person's re-ID embedding."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                raise EdgekitError(
                    f"{name}={value!r} is out of range.", "Pass a finite, non-negative number."
                )
            if name in _DIVISORS and value == 0:
                raise EdgekitError(f"{name}=0 is out of range.", "Pass a positive number.")
        if self.velocity_decay >= 1:
            raise EdgekitError(
                f"velocity_decay={self.velocity_decay} is out of range.", "Pass a number below 1."
            )
