import numpy as np
import pytest

from edgekit import EdgekitError
from edgekit.arrays import Box
from edgekit.evaluation.one_pass import require_sequences
from edgekit.export.labelling.pipeline import label_video
from edgekit.geometry import compute_iou
from edgekit.media.frames import open_source, read_image
from tests.support import format_box, run_cli_json, write_images

BOXES = [(4, 6, 10, 12), (30, 6, 10, 12)]


class FakeLabeller:
    """Moves each box 1 pixel per call. Its state is the call count. The second object is absent in frame 2."""

    def __init__(self, boxes):
        self.boxes = np.array(boxes, float)
        self.calls = 0

    def update(self, index, frame):
        actual = self.boxes + np.array((self.calls, 0, 0, 0))
        self.calls += 1
        if index == 2:
            actual[1] = np.nan
        return actual

    def get_state(self):
        return bytes([self.calls])

    def restore(self, state):
        self.calls = state[0]


@pytest.fixture
def source(tmp_path):
    """An image directory in which frame N has the brightness 10 * N."""
    return write_images(tmp_path / "yard", [np.full((48, 64, 3), 10 * n, np.uint8) for n in range(12)])


def read_contents(directory):
    return {
        path.relative_to(directory): path.read_bytes()
        for path in directory.rglob("*")
        if path.suffix in (".txt", ".jpg")
    }


def test_the_clips_are_read_back_with_their_absent_frames(source, tmp_path):
    result = label_video(source, BOXES, tmp_path / "out", FakeLabeller, start=1, stride=3)
    first, second = require_sequences(tmp_path / "out")
    assert [frame[0, 0, 0] for frame in first.frames] == [10, 40, 70, 100]
    assert first.boxes.tolist() == [[4 + n, 6, 10, 12] for n in range(4)]
    assert np.isnan(second.boxes[:, 0]).tolist() == [False, False, True, False]
    assert len(list(open_source(result.preview))) == 4
    assert "Model-labelled" in (result.directory / "README.md").read_text()


def test_interrupted_run_resumes_and_produces_the_same_labels(source, tmp_path):
    class LateFailingLabeller(FakeLabeller):
        def update(self, index, frame):
            if index == 5:
                raise MemoryError
            return super().update(index, frame)

    uninterrupted = label_video(source, BOXES, tmp_path / "whole", FakeLabeller)
    assert len(label_video(source, BOXES, tmp_path / "parts", FakeLabeller, stopped=lambda: True).boxes) == 1
    with pytest.raises(MemoryError):
        label_video(source, BOXES, tmp_path / "parts", LateFailingLabeller)
    resumed = label_video(source, BOXES, tmp_path / "parts", FakeLabeller)
    assert resumed.resumed_at == 5 and read_contents(resumed.directory) == read_contents(
        uninterrupted.directory
    )


def test_a_users_corrections_and_files_are_kept(source, tmp_path):
    labels_path = (
        label_video(source, BOXES, tmp_path / "out", FakeLabeller, frames=2).directory
        / "groundtruth_rect.1.txt"
    )
    labels_path.write_text("1,1,9,9\n2,2,9,9\n")
    label_video(source, BOXES, tmp_path / "out", FakeLabeller, frames=3)
    assert labels_path.read_text() == "1,1,9,9\n2,2,9,9\n7,7,10,12\n"
    with pytest.raises(EdgekitError, match="other boxes or options"):
        label_video(source, BOXES, tmp_path / "out", FakeLabeller, stride=2)
    assert len(label_video(source, BOXES, tmp_path / "out", FakeLabeller, stride=2, force=True).boxes) == 6
    write_images(tmp_path / "mine" / "yard", [np.zeros((8, 8, 3), np.uint8)])
    with pytest.raises(EdgekitError, match="did not write it"):
        label_video(source, BOXES, tmp_path / "mine", FakeLabeller, force=True)
    with pytest.raises(EdgekitError, match="written over"):
        label_video(source, BOXES, tmp_path, FakeLabeller, force=True)


def test_force_never_replaces_the_labels_of_another_source(source, tmp_path):
    directory = label_video(source, BOXES, tmp_path / "out", FakeLabeller).directory
    expected = read_contents(directory)
    other_source = write_images(tmp_path / "day2" / "yard", [np.zeros((48, 64, 3), np.uint8)] * 4)
    with pytest.raises(EdgekitError, match="a source other than"):
        label_video(other_source, BOXES, tmp_path / "out", FakeLabeller, force=True)
    assert read_contents(directory) == expected


def test_force_deletes_only_labels_and_only_after_the_model_has_run(source, tmp_path):
    class AlwaysFailingLabeller(FakeLabeller):
        def update(self, index, frame):
            raise MemoryError

    directory = label_video(source, BOXES, tmp_path / "out", FakeLabeller).directory
    (directory / "notes.txt").write_text("Corrected manually.")
    expected = read_contents(directory)
    with pytest.raises(MemoryError):
        label_video(source, BOXES[:1], tmp_path / "out", AlwaysFailingLabeller, force=True)
    assert read_contents(directory) == expected
    label_video(source, BOXES[:1], tmp_path / "out", FakeLabeller, start=1, frames=2, force=True)
    actual = {path.name for path in read_contents(directory)}
    assert actual == {"notes.txt", "groundtruth_rect.1.txt", "000001.jpg", "000002.jpg"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"boxes": [(90, 0, 9, 9)]}, "outside"),
        ({"start": 12}, "no frame 12"),
        ({"boxes": BOXES * 17}, "34 boxes"),
    ],
)
def test_invalid_input_is_rejected_before_the_model_loads(source, tmp_path, options, message):
    with pytest.raises(EdgekitError, match=message):
        label_video(source, output=tmp_path / "out", load=None, **{"boxes": BOXES, **options})


@pytest.mark.slow
def test_sam_tracks_a_dog_across_a_restart(data, tmp_path):
    pytest.importorskip("transformers")
    (truth,) = require_sequences(data / "train_clips" / "dog")
    command = (
        "label",
        data / "train_clips" / "dog",
        "--box",
        format_box(truth.boxes[0]),
        "--stride",
        4,
        "-o",
        tmp_path,
    )
    run_cli_json(*command, "--frames", 2)
    assert run_cli_json(*command, "--frames", 3)["resumed_at"] == 2
    (actual,) = require_sequences(tmp_path)
    assert compute_iou(actual.boxes, truth.boxes[:9:4]).min() > 0.8


@pytest.mark.slow
def test_sam_memory_is_bounded_and_pruning_does_not_change_the_outputs(tmp_path, data, monkeypatch):
    """Uses a small SAM with random weights."""
    transformers = pytest.importorskip("transformers")
    import torch

    from edgekit.export.labelling.sam import SamTracker

    config = transformers.Sam2VideoConfig(num_maskmem=3, max_object_pointers_in_encoder=4)
    config.memory_attention_num_layers = 1
    config.image_size = config.prompt_encoder_config.image_size = 128
    config.memory_attention_rope_feat_sizes = [8, 8]
    config.vision_config.backbone_feature_sizes = [[32, 32], [16, 16], [8, 8]]
    torch.manual_seed(0)
    transformers.Sam2VideoModel(config).save_pretrained(tmp_path)
    frames = [read_image(path) for path in sorted((data / "train_clips" / "dog" / "img").iterdir())[:8]]

    def run_tracker(tracker, indices):
        sizes = []
        for index in indices:
            tracker.update(index, frames[index])
            sizes.append(len(tracker.get_state()))
        recent = tracker._session.output_dict_per_obj[0]["non_cond_frame_outputs"]
        return sizes, recent[indices[-1]]["maskmem_features"].float()

    uninterrupted, resumed, unbounded = (
        SamTracker(str(tmp_path), [Box(50, 50, 90, 90)], "cpu") for _ in range(3)
    )
    run_tracker(uninterrupted, range(4))
    resumed.restore(uninterrupted.get_state())
    sizes, memory = run_tracker(uninterrupted, range(4, 8))
    assert max(sizes) == min(sizes)
    assert run_tracker(resumed, range(4, 8))[1].equal(memory)
    monkeypatch.setattr(unbounded, "_prune_memory", lambda index: None)
    monkeypatch.setattr(unbounded, "get_state", bytes)
    assert run_tracker(unbounded, range(8))[1].equal(memory)


def test_small_mask_component_does_not_enlarge_the_box():
    pytest.importorskip("transformers")
    from edgekit.export.labelling.sam import compute_enclosing_box

    mask = np.zeros((60, 60), bool)
    assert np.isnan(compute_enclosing_box(mask)).all()
    mask[10:30, 5:25] = mask[35:40, 10:15] = mask[58, 58] = True
    assert compute_enclosing_box(mask).tolist() == [5, 10, 20, 30]
