"""The lost and confirming states: where to search next, and whether a search result is the target."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from edgekit.arrays import Array
from edgekit.sot.families.target import Target
from edgekit.sot.scene_change import SceneChange
from edgekit.sot.search_region import SearchRegion
from edgekit.sot.thresholds import RecoveryThresholds


class SearchKind(Enum):
    """What a search is centred on."""

    CONTINUATION = auto()
    """The network's previous output on the target's own trajectory."""
    CANDIDATE = auto()
    """The candidate that is being confirmed."""
    SCAN = auto()
    """A position from the search region."""


@dataclass(frozen=True)
class SearchResult:
    """The box and score of one search. `embedding` and `similarity` come from the verifier, if there is one."""

    kind: SearchKind
    target: Target
    score: float
    embedding: Array | None = None
    similarity: float = 0.0


@dataclass
class _Candidate:
    """An object that may be the target. `margin` is its latest score minus the required score."""

    result: SearchResult
    min_edge_depth: float
    margin: float = 0.0
    evidence: float = 0.0
    frame_count: int = 0


class Redetector:
    """The state of one loss. Each frame has two searches: the first follows the candidate, and the second scans.

    Without a verifier, a target that only turns or deforms can score below `lost_below` for many frames. So until
    it exits the frame or the scene is cut, the first search is a continuation, and the second follows the
    candidate or scans.

    Args:
        region: The target's expected position and size.
        baseline_score: The running mean of the target's scores at the last trusted frame.
        thresholds: See `RecoveryThresholds`.
    """

    def __init__(self, region: SearchRegion, baseline_score: float, thresholds: RecoveryThresholds) -> None:
        self._region = region
        self._baseline_score = min(baseline_score, thresholds.max_baseline_score)
        self._thresholds = thresholds
        self._candidate: _Candidate | None = None
        self._continuation: Target | None = None
        self._distractors: deque[Array] = deque(maxlen=thresholds.max_distractors)
        self._elapsed_frames = 0.0  # Includes dropped frames, unlike _frame_count.
        self._frame_count = 0

    @property
    def has_candidate(self) -> bool:
        return self._candidate is not None

    def get_best_estimate(self) -> Target:
        """Return the target to report: the continuation, a candidate that is near or has evidence, or the expected."""
        if self._continuation:
            return self._continuation
        if candidate := self._candidate:
            target = candidate.result.target
            if candidate.evidence or self._is_near(target):
                return target
        return self._region.get_expected_target()

    def begin_frame(self, elapsed_frames: float, scene_change: SceneChange) -> None:
        """Update the search region, and drop the state that a scene cut or an exit invalidates."""
        self._frame_count += 1
        self._elapsed_frames += elapsed_frames
        self._region.update(elapsed_frames, scene_change)
        if scene_change.is_cut:
            self._candidate = None
            self._distractors.clear()
        if scene_change.is_cut or self._region.has_exited:
            self._continuation = None

    def select_search(self, is_first_search: bool) -> tuple[SearchKind, Target]:
        """Return the kind of this frame's first or second search, and the target that it is centred on."""
        if is_first_search and self._continuation:
            return SearchKind.CONTINUATION, self._continuation
        if is_first_search or self._continuation:
            if self._candidate:
                return SearchKind.CANDIDATE, self._candidate.result.target
            if (
                self._frame_count - self._thresholds.brief_loss_frames
            ) % self._thresholds.revisit_interval == 0:
                return SearchKind.SCAN, self._region.get_expected_target()
        return SearchKind.SCAN, self._region.get_next_scan_target()

    def update(self, result: SearchResult, lost_below: float) -> bool:
        """Apply `result` to the continuation or the candidate. Return True if it is confirmed as the target."""
        if (
            result.kind is SearchKind.CONTINUATION
            and result.embedding is None
            and not self._region.has_exited
        ):
            self._continuation = result.target
            return result.score >= lost_below
        return self._update_candidate(result, lost_below)

    def reject_result(self, result: SearchResult) -> None:
        """Drop the continuation or candidate of a `result` that `update` confirmed and re-ID then rejected."""
        if result.kind is SearchKind.CONTINUATION and self._continuation:
            self._continuation = None
        else:
            self._candidate = None

    def _update_candidate(self, result: SearchResult, lost_below: float) -> bool:
        """Add `result` to its candidate's evidence, and return True once that candidate is confirmed."""
        thresholds = self._thresholds
        edge_depth = self._region.compute_edge_depth(result.target)
        if result.kind is SearchKind.CANDIDATE and self._candidate:
            candidate = self._candidate
            self._candidate = None  # Restored below if it still qualifies.
        else:
            candidate = _Candidate(result, edge_depth)
        if result.score < thresholds.candidate_score_ratio * self._baseline_score:
            return False

        candidate.result = result
        candidate.frame_count += 1
        candidate.min_edge_depth = min(candidate.min_edge_depth, edge_depth)
        if self._classify_distractor(candidate):
            return False

        required_score = max(self._compute_required_ratio(candidate) * self._baseline_score, lost_below)
        candidate.margin = result.score - required_score
        # A new candidate replaces the current one only if its margin is clearly higher.
        if self._candidate and self._candidate.margin + thresholds.evidence_bonus >= candidate.margin:
            return False

        increment = (
            candidate.margin + thresholds.evidence_bonus if candidate.margin >= 0 else candidate.margin
        )
        candidate.evidence = max(candidate.evidence + increment, 0)
        if self._should_retain(candidate):
            self._candidate = candidate
        return self._is_confirmed(candidate)

    def _should_retain(self, candidate: _Candidate) -> bool:
        if candidate.evidence or candidate.frame_count <= self._thresholds.candidate_timeout_frames:
            return True
        min_score = self._thresholds.retained_score_ratio * self._baseline_score
        return candidate.result.score >= min_score and self._is_near(candidate.result.target)

    def _is_confirmed(self, candidate: _Candidate) -> bool:
        if candidate.margin < 0:
            return False
        if self._is_brief_loss(candidate.result.target):
            return True
        return candidate.frame_count > 1 and candidate.evidence >= self._thresholds.confirmation_evidence

    def _is_near(self, target: Target) -> bool:
        return self._region.compute_distance_penalty(target) == 0

    def _is_brief_loss(self, target: Target) -> bool:
        return self._frame_count <= self._thresholds.brief_loss_frames and self._is_near(target)

    def _compute_required_ratio(self, candidate: _Candidate) -> float:
        """Return the score that `candidate` needs, as a fraction of the baseline score."""
        thresholds = self._thresholds
        target = candidate.result.target
        distance_weight = thresholds.far_score_ratio - thresholds.near_score_ratio
        penalty = distance_weight * self._region.compute_distance_penalty(target)
        penalty += thresholds.size_penalty_weight * self._region.compute_size_penalty(target)
        if not self._region.has_exited:
            return thresholds.near_score_ratio + penalty
        edge_depth = self._region.compute_edge_depth(target)
        has_entered = candidate.min_edge_depth < min(
            thresholds.edge_depth, edge_depth - thresholds.reentry_distance
        )
        if has_entered or self._is_brief_loss(target):
            return thresholds.reentry_score_ratio + penalty
        return thresholds.interior_score_ratio

    def _classify_distractor(self, candidate: _Candidate) -> bool:
        """Return whether `candidate` is another object, after an exit. Store its embedding if it is in the interior."""
        thresholds = self._thresholds
        result = candidate.result
        if not self._region.has_exited or result.similarity >= thresholds.distractor_override_similarity:
            return False
        is_interior = candidate.min_edge_depth >= thresholds.edge_depth
        is_distractor = is_interior and self._elapsed_frames <= thresholds.distractor_window_frames
        if result.embedding is None:
            return is_distractor
        if not is_distractor:
            is_distractor = any(
                result.embedding.dot(stored) > result.similarity for stored in self._distractors
            )
        if is_distractor and is_interior:
            self._distractors.append(result.embedding)
        return is_distractor
