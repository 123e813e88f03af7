import re
from pathlib import Path

import numpy as np
import pytest

import edgekit
from edgekit import EdgekitError, IterableStream, TargetSpec, process_stream
from edgekit.evaluation import mot
from edgekit.pipeline.results import SourceSummary
from edgekit.pipeline.text_sinks import serialize_result, serialize_summary
from tests.support import write_images, write_tree

BOX = (9, 9, 40, 40)


class FrameDroppingStream(IterableStream):
    """Drops frames 2 to 4."""

    def frames(self, stopped=bool):
        for index, captured in enumerate(super().frames(stopped)):
            if not 2 <= index <= 4:
                yield captured


@pytest.fixture(scope="module")
def tracker():
    with edgekit.load("edgetrack", "onnxruntime") as model:
        yield model


def test_frame_indices_and_target_ranges_count_dropped_frames(tracker, clip, caplog):
    processor = edgekit.TargetProcessor(
        tracker, [TargetSpec(BOX, 0, 5), TargetSpec(BOX, 3), TargetSpec(BOX, 6)]
    )
    results = process_stream(FrameDroppingStream(clip[0][:7]), processor)
    actual = {result.frame.index: [track.id for track in result.tracks] for result in results}
    assert actual == {0: [0], 1: [0], 5: [0, 1], 6: [1, 2]}
    assert "target 1 starts in frame 5" in caplog.text


def test_a_tracker_is_reusable_after_a_run_that_ended_with_no_target(tracker, clip):
    processor = edgekit.TargetProcessor(tracker, [TargetSpec(BOX, 1, 1)])
    for _ in range(2):
        results = process_stream(IterableStream(clip[0][:4]), processor)
        assert [len(result.tracks) for result in results] == [0, 1, 0, 0]


def test_a_target_that_never_starts_is_an_error(tracker, clip):
    processor = edgekit.TargetProcessor(tracker, [TargetSpec(BOX, 9)])
    with pytest.raises(EdgekitError, match="frame 9.*Nothing was tracked"):
        list(process_stream(IterableStream(clip[0][:2]), processor))


def test_eval_does_not_score_other_classes_as_people(tmp_path):
    pytest.importorskip("trackeval")
    write_images(tmp_path / "img1", np.zeros((6, 96, 128, 3), np.uint8))
    frame_numbers = range(1, 7)
    detections = [f"{n},5,9,20,50,0.99,person\n{n},70,9,40,30,0.99,car\n" for n in frame_numbers]
    files = {
        "seqinfo.ini": "frameRate=30",
        "det/det.txt": "frame,x,y,w,h,score,class\n" + "".join(detections),
        "gt/gt.txt": "".join(f"{n},1,5,9,20,50,1,1,1\n" for n in frame_numbers),
    }
    assert mot.evaluate_sequences(None, mot.find_mot_sequences(write_tree(tmp_path, files)))["mota"] == 1


def test_every_json_field_is_documented(tracker, clip):
    (result,) = process_stream(
        IterableStream(clip[0][:1]), edgekit.TargetProcessor(tracker, [BOX]), source_count=2
    )
    track = edgekit.TrackResult(0, result.tracks[0].box, 1.0, velocity=(0, 0), class_id=0)
    frame_fields = serialize_result(edgekit.FrameResult(result.frame, [track]), include_embeddings=True)
    summary_fields = serialize_summary(edgekit.RunSummary([SourceSummary("camera")] * 2, 1.0))
    actual = {*frame_fields, *frame_fields["tracks"][0], *summary_fields, *summary_fields["sources"][0]}
    documentation = (Path(__file__).parents[2] / "docs" / "pipeline.md").read_text()
    first_column = " ".join(re.findall(r"(?m)^\|([^|]*)\|", documentation))
    assert actual <= set(re.findall(r"`(\w+)`", first_column))
