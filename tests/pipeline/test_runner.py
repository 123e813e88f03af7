import json
import stat
import threading

import numpy as np
import pytest

import edgekit
from edgekit import EdgekitError, FrameResult, IterableStream, Pipeline, TrackResult, run_pipelines
from edgekit.arrays import Box
from edgekit.files import write_atomically
from edgekit.media.frames import open_source

IMAGE = np.zeros((48, 64, 3), np.uint8)


class ConstantProcessor(edgekit.Processor):
    def process(self, frame):
        return FrameResult(frame, [TrackResult(0, Box(8, 8, 20, 20), 1.0)])


class ListSink(edgekit.Sink):
    def __init__(self):
        self.results = []

    def write(self, result):
        self.results.append(result)


def generate_images(count, error=None):
    yield from [IMAGE] * count
    if error:
        raise error


def create_pipeline(*sinks, count=5, error=None):
    return Pipeline(IterableStream(generate_images(count, error)), ConstantProcessor(), sinks)


def test_stalled_source_does_not_block_other_sources():
    other_finished = threading.Event()

    def generate_with_stall():
        yield IMAGE
        assert other_finished.wait(60)
        yield IMAGE

    def generate_then_notify():
        yield from [IMAGE] * 5
        other_finished.set()

    streams = [IterableStream(generate_with_stall()), IterableStream(generate_then_notify())]
    sink = ListSink()
    summary = run_pipelines([Pipeline(stream, ConstantProcessor()) for stream in streams], [sink])
    assert [source.frame_count for source in summary.sources] == [2, 5]
    assert (sink.results[-1].frame.source.index, sink.results[-1].frame.index) == (0, 1)


@pytest.mark.parametrize("error", [EdgekitError("Damaged.", "Replace it."), OSError(5, "Damaged.")])
def test_failed_source_does_not_stop_other_sources(error):
    summary = run_pipelines([create_pipeline(count=2, error=error), create_pipeline()])
    assert [source.frame_count for source in summary.sources] == [2, 5]
    assert "Damaged." in summary.sources[0].error and summary.sources[1].error is None
    with pytest.raises(EdgekitError, match="Every source failed"):
        run_pipelines([create_pipeline(error=error), create_pipeline(error=error)])


@pytest.mark.parametrize("error", [EdgekitError("Damaged.", "Replace it."), KeyboardInterrupt("Damaged.")])
def test_json_keeps_its_results_after_an_error(error, capsys):
    with pytest.raises(type(error)):
        run_pipelines([create_pipeline(count=3, error=error)], [edgekit.JsonSink()])
    document = json.loads(capsys.readouterr().out)
    assert [result["frame"] for result in document["results"]] == [0, 1, 2]
    assert document["frames"] == 3 and "Damaged." in document["error"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    paths = [tmp_path / name for name in ("a.csv", "a.mp4", "a.bin")]
    for path in paths:
        path.touch()
        path.chmod(mode)
    run_pipelines([create_pipeline(edgekit.CsvSink(paths[0]), edgekit.VideoSink(paths[1]))])
    write_atomically(paths[2], b"content")
    assert all(path.stat().st_size for path in paths)
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [mode] * 3


def test_stopped_run_keeps_the_existing_and_the_partial_output(tmp_path):
    csv_path, video_path, list_sink = tmp_path / "a.csv", tmp_path / "a.mp4", ListSink()
    csv_path.write_text("complete")
    csv_path.chmod(0o600)
    pipeline = create_pipeline(edgekit.CsvSink(csv_path), edgekit.VideoSink(video_path), list_sink)
    summary = run_pipelines([pipeline], should_stop=lambda: len(list_sink.results) == 3)
    assert summary.interrupted and csv_path.read_text() == "complete"
    assert len((tmp_path / "a.partial.csv").read_text().splitlines()) == 4
    assert len(list(open_source(tmp_path / "a.partial.mp4"))) == 3
    assert stat.S_IMODE((tmp_path / "a.partial.csv").stat().st_mode) == 0o600


def test_a_run_that_reaches_max_frames_is_complete(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("earlier")
    run_pipelines([create_pipeline(edgekit.CsvSink(path))], max_frames=2)
    assert len(path.read_text().splitlines()) == 3 and list(tmp_path.iterdir()) == [path]


def test_sinks_do_not_draw_on_the_frame(tmp_path):
    run_pipelines([create_pipeline(edgekit.VideoSink(tmp_path / "a.mp4"))])
    assert next(iter(open_source(tmp_path / "a.mp4"))).max() > 100
    assert not IMAGE.any()


def test_shared_pipeline_sink_or_output_path_is_rejected(tmp_path):
    pipeline = create_pipeline()
    with pytest.raises(EdgekitError, match="more than once"):
        run_pipelines([pipeline, pipeline])
    with pytest.raises(EdgekitError, match="several sources"):
        run_pipelines([pipeline, create_pipeline()], [edgekit.CsvSink()])
    with pytest.raises(EdgekitError, match="overwrite another output"):
        run_pipelines([create_pipeline(edgekit.CsvSink(tmp_path / "a.csv")) for _ in range(2)])
