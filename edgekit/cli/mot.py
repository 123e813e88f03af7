from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from edgekit.cli import options
from edgekit.cli.console import print_status
from edgekit.cli.running import OutputOptions, run_and_report
from edgekit.errors import EdgekitError

_MAX_SOURCE_COUNT = 64


def _validate_sources(sources: Sequence[str], detector: Path | None, detection_paths: Sequence[Path]) -> None:
    """Raise EdgekitError for a wrong path or combination, before any model is downloaded or built."""
    from edgekit.media.cameras import is_live
    from edgekit.media.frames import open_source

    if len(sources) > _MAX_SOURCE_COUNT:
        raise EdgekitError(
            f"There are {len(sources)} sources.", f"Give at most {_MAX_SOURCE_COUNT} to one command."
        )
    if detection_paths and detector:
        raise EdgekitError("--detector and --detections are mutually exclusive.", "Remove one of them.")
    paths = [Path(source) for source in sources if not is_live(source)]
    if detection_paths and not len(detection_paths) == len(paths) == len(sources):
        raise EdgekitError(
            f"There are {len(detection_paths)} --detections for {len(sources)} sources, {len(paths)} of them files.",
            "Give one --detections det.txt for each source. A live source needs a detector.",
        )
    for path in paths:
        # A pipe can be read only once.
        if not path.is_fifo():
            open_source(path)


def mot(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=options.SOURCE_HELP)],
    model: Annotated[
        Path | None, typer.Option(metavar="BUNDLE", help="OSNet, to tell people apart by appearance.")
    ] = None,
    detector: Annotated[
        Path | None,
        typer.Option(
            metavar="F.onnx", help="An ONNX file or a bundle. [default: YOLOX-nano, downloaded once]"
        ),
    ] = None,
    detector_format: options.DetectorFormat = None,
    detections: Annotated[
        list[Path] | None, typer.Option(metavar="det.txt", help="A detection file, one for each source.")
    ] = None,
    classes: options.ClassNames = None,
    detect_every: options.DetectEvery = 1,
    out: Annotated[Path | None, typer.Option(metavar="F.txt", help="[default: standard output]")] = None,
    video: options.Video = None,
    fps: Annotated[float | None, typer.Option(help="[default: from the video or seqinfo.ini]")] = None,
    min_score: Annotated[float, typer.Option(min=0, max=1, help="Weaker detections are ignored.")] = 0.3,
    person_class: Annotated[
        int | None, typer.Option(min=0, help="The class of people. [default: the one named person, or 0]")
    ] = None,
    camera_motion: Annotated[bool, typer.Option(help="Compensate the camera's own motion.")] = True,
    embeddings: Annotated[
        bool, typer.Option("--embeddings", help="Add people's embeddings to the JSON.")
    ] = False,
    jsonl: options.Jsonl = False,
    show: options.Show = False,
    max_frames: options.MaxFrames = None,
    backend: options.Backend = options.BackendChoice.auto,
    threads: options.Threads = None,
    json: options.Json = False,
) -> None:
    """Track people, or any other classes, in one or more sources; write MOTChallenge rows or JSON."""
    from edgekit.bundle.store import open_bundle
    from edgekit.datasets.annotations import read_detections
    from edgekit.detection.default_detector import get_default_detector_path
    from edgekit.loading import load_detector, load_model
    from edgekit.media.limits import require_frame_rate
    from edgekit.pipeline.detections import (
        DetectionFileSource,
        DetectionSource,
        DetectorSource,
        describe_classes,
    )
    from edgekit.pipeline.image_sinks import WindowSink
    from edgekit.pipeline.multi_object import MultiObjectProcessor
    from edgekit.pipeline.text_sinks import MotSink

    output_options = OutputOptions(out, video, jsonl, json, embeddings, max_frames)
    options.validate_detector_format(detector_format, detector)
    if fps is not None:
        require_frame_rate(fps, "--fps")
    writes_json = jsonl or (not out and (json or len(sources) > 1))
    if embeddings and not (model and writes_json):
        raise EdgekitError("--embeddings needs OSNet and JSON results.", "Add --model BUNDLE and --jsonl.")
    bundle = open_bundle(model).require_task("reid", "a re-identification model") if model else None
    _validate_sources(sources, detector, detections or ())
    window_sink = WindowSink() if show else None
    input_paths = [*(detections or ()), *(bundle.paths if bundle else ())]
    backend_name = None

    with ExitStack() as stack:
        detection_sources: list[DetectionSource]
        if detections:
            detection_sources = [
                DetectionFileSource(read_detections(path), classes or (), person_class) for path in detections
            ]
        else:
            detector = detector or get_default_detector_path()
            input_paths.append(detector)
            detector_model = load_detector(
                detector,
                backend.value,
                threads,
                classes=classes or (),
                person_class=person_class,
                min_score=min_score,
                detector_format=detector_format,
            )
            detection_sources = [DetectorSource(stack.enter_context(detector_model))] * len(sources)
            backend_name = detector_model.backend.name
            class_names = describe_classes(detection_sources[0])
            print_status(
                f"Detector: {detector_model.layout} outputs, {class_names}, on {detector_model.backend.description}"
            )
        reid = stack.enter_context(load_model(bundle, backend.value, threads)) if bundle else None
        if reid:
            backend_name = reid.backend.name
            print_status(f"Backend: {reid.backend.description}")
        # With --model and no --class, the default class is people, whatever the detector names it.
        default_person_class = 0 if reid and not classes else None
        processors = [
            MultiObjectProcessor(
                source,
                reid,
                detect_every=detect_every,
                min_score=min_score,
                fps=fps,
                compensate_camera=camera_motion,
                person_class=default_person_class if source.person_class is None else source.person_class,
            )
            for source in detection_sources
        ]
        run_and_report(
            sources,
            processors,
            output_options,
            create_row_sink=lambda path, index: MotSink(
                path, include_classes=bool(classes) or not processors[index].tracks_only_people
            ),
            window_sink=window_sink,
            input_paths=input_paths,
            backend_name=backend_name,
        )
