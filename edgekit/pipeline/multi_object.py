"""The processor of `edgekit mot`: detection, then association."""

import logging
from dataclasses import replace
from time import perf_counter
from typing import Literal

from edgekit.crops import unchanged
from edgekit.detection.detector import Detector
from edgekit.errors import EdgekitError
from edgekit.media.limits import require_frame_rate
from edgekit.media.source import DEFAULT_FPS
from edgekit.media.streams import FileStream, Stream
from edgekit.mot.multi_tracker import MultiTracker, ReidModel
from edgekit.mot.track import Track
from edgekit.pipeline.detections import DetectionSource, DetectorSource
from edgekit.pipeline.interfaces import Processor
from edgekit.pipeline.results import FrameResult, SourceFrame, TrackResult

log = logging.getLogger("edgekit")

# A live source has no last frame, so the warning that nothing was tracked comes after this many.
_LIVE_WARNING_FRAME_COUNT = 300


class MultiObjectProcessor(Processor):
    """Detects and tracks the objects in one source. Processors may share a detector and a re-ID model.

    After `start`, `tracker` is the `MultiTracker` of the current run.

    Args:
        detector: A detector from `edgekit.load_detector`, or any other `DetectionSource`.
        reid: An OSNet model from `edgekit.load`, which tells people apart by appearance.
        detect_every: Detect in every Nth frame, and use optical flow between.
        min_score: Detections with a lower score, from 0 to 1, are ignored.
        fps: Frames a second, in place of the source's own rate and, for a file, its timestamps.
        compensate_camera: Whether to estimate the camera's motion and remove it.
        person_class: The class id that `reid` applies to, or None. By default it is the detector's.
    """

    tracker: MultiTracker

    def __init__(
        self,
        detector: Detector | DetectionSource,
        reid: ReidModel | None = None,
        *,
        detect_every: int = 1,
        min_score: float = 0.3,
        fps: float | None = None,
        compensate_camera: bool = True,
        person_class: int | Literal["auto"] | None = "auto",
    ) -> None:
        if not (isinstance(detect_every, int) and detect_every >= 1):
            raise EdgekitError(f"detect_every={detect_every!r} is invalid.", "Pass an integer of at least 1.")
        self._detections = DetectorSource(detector) if isinstance(detector, Detector) else detector
        self._reid = reid
        self._detect_every = detect_every
        self._min_score = min_score
        self._fps_override = None if fps is None else require_frame_rate(fps, "fps")
        self._compensate_camera = compensate_camera
        self.person_class = self._detections.person_class if person_class == "auto" else person_class

    @property
    def tracks_only_people(self) -> bool:
        return self._detections.class_ids == (self.person_class,)

    def start(self, stream: Stream) -> None:
        self.tracker = MultiTracker(
            self._reid,
            person_class=self.person_class,
            min_score=self._min_score,
            compensate_camera=self._compensate_camera,
            time_lapse=True,  # A stream's times are known to be seconds, however far apart.
        )
        stream.fps = self._fps_override or stream.fps
        self._fps = stream.fps or DEFAULT_FPS
        self._source_name = stream.name
        self._frame_count = 0
        self._has_tracked = False
        class_ids = self._detections.class_ids
        if self._reid and (self.person_class is None or (class_ids and self.person_class not in class_ids)):
            log.warning(
                "OSNet is used only for people, and no tracked class is people. --person-class sets it."
            )
        if isinstance(stream, FileStream) and not stream.fps:
            log.warning(
                "%s has no frame rate, so %g is assumed. Set it with --fps.", stream.name, DEFAULT_FPS
            )
        self._frame_indices = self._detections.match_frames(stream)

    def process(self, frame: SourceFrame) -> FrameResult:
        should_detect = frame.index % self._detect_every == 0
        frame = self._apply_timeline(frame)
        boxes = scores = class_ids = None
        with unchanged(frame.image):
            start_time = perf_counter()
            if should_detect:
                boxes, scores, class_ids = self._detections.detect(frame.index, frame.image)
            detect_seconds = perf_counter() - start_time
            tracks = self.tracker.update(frame.image, boxes, scores, frame.seconds, classes=class_ids)
        self._frame_count += 1
        self._has_tracked |= bool(tracks)
        if frame.captured.time is not None and self._frame_count == _LIVE_WARNING_FRAME_COUNT:
            self._warn_if_nothing_tracked()
        stage_seconds = {"detect": detect_seconds, **self.tracker.stage_seconds}
        return FrameResult(frame, [self._convert_track(track) for track in tracks], stage_seconds)

    def finish(self) -> None:
        self._warn_if_nothing_tracked()

    def _apply_timeline(self, frame: SourceFrame) -> SourceFrame:
        """Return `frame` with the index that the detections use for it, and the time that `fps` gives it."""
        is_live = frame.captured.time is not None
        if is_live or not (self._frame_indices or self._fps_override):
            return frame
        index = self._frame_indices[frame.index] if self._frame_indices else frame.index
        return replace(frame, index=index, seconds=index / self._fps)

    def _convert_track(self, track: Track) -> TrackResult:
        return TrackResult(
            track.id,
            track.box,
            track.score,
            class_id=track.class_id,
            class_name=self._detections.classes.name(track.class_id),
            embedding=track.embedding,
        )

    def _warn_if_nothing_tracked(self) -> None:
        if self._has_tracked or not self._frame_count:
            return
        frames = f"{self._frame_count} frames of {self._source_name}"
        if detection_count := self.tracker.detection_count:
            log.warning(
                f"The {detection_count} detections in {frames} made no track. A track needs several detections "
                f"that are close in position and time. Check the frame rate ({self._fps:g}) and --detect-every."
            )
        else:
            causes = self._detections.explain_no_detections(self._min_score)
            log.warning(f"There was no detection in {frames}. {causes}")
