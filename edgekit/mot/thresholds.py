"""The multi-object tracker's fitted thresholds. `python -m benchmarks.fit_mot` fits them, and tests each rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MotThresholds:
    """Costs are negative log-likelihood ratios, and similarities are calibrated as in `edgekit.mot.appearance`.

    Attributes:
        new_track_cost: A detection whose match would cost more than this starts a new track.
        cost_per_similarity: The decrease in cost for each unit of similarity.
        neutral_similarity: The similarity that neither raises nor lowers the cost of a match by motion.
        stranger_prior_count: The weight, in samples, of the video's stranger similarity in a track's own.
        recovery_similarity: The similarity that recovers a lost track, before the next three costs are added.
        candidate_cost: Multiplies the logarithm of the number of lost tracks that a new track could continue.
        absence_cost: Multiplies log(1 + seconds of absence).
        camera_motion_cost: Multiplies log(1 + seconds of absence in which the camera moved).
        full_crop_height: In pixels. The similarity of shorter crops is discounted when recovering a track.
        exit_distance: In box sizes. A missed track that has moved this far outwards, and whose centre is outside
            the frame, is no longer matched by motion.
        confirmation_evidence: The sum of squared detection scores that confirms a track.
        covered_evidence_weight: Multiplies the evidence of a tentative person whose box is mostly inside a
            confirmed person's, since it is often a second box on that person.
        coasting_evidence: The sum of squared scores that a track needs to be reported while it is missed,
            unless detections are sparse.
        coasting_seconds: How long a missed track is reported at its predicted box.
        occluded_coasting_seconds: The same while another box covers it, which explains the miss.
    """

    new_track_cost: float = 10.0
    cost_per_similarity: float = 14.0
    neutral_similarity: float = 0.4
    stranger_prior_count: float = 3.0
    recovery_similarity: float = 0.27
    candidate_cost: float = 1.0
    absence_cost: float = 0.5
    camera_motion_cost: float = 1.0
    full_crop_height: float = 100.0
    exit_distance: float = 0.25
    confirmation_evidence: float = 1.45
    covered_evidence_weight: float = 0.2
    coasting_evidence: float = 4.0
    coasting_seconds: float = 0.2
    occluded_coasting_seconds: float = 0.6
