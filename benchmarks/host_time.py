"""Host overhead of a call on the TensorRT backend, at 1080p. It needs a C compiler, and no GPU.

    python -m benchmarks.host_time [OSNET_BUNDLE]

The driver and TensorRT are the fakes in tests/fakes. After a warm-up call the driver's functions are stubbed out,
because a real GPU uses neither host time nor host caches. The targets are stationary.
"""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import cv2
import numpy as np
import typer
from cuda import bindings

from benchmarks.timing import describe_machine, measure_steps
from edgekit.arrays import BgrImage
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.store import Bundle, open_bundle
from edgekit.cli.console import print_table
from edgekit.loading import create_model
from edgekit.media.generated import generate_clip
from edgekit.validation.tensorrt import open_tensorrt_backend
from tests.fakes.cuda import FakeDriver
from tests.fakes.tensorrt import FakeBuilder

_STUBBED_CALLS = (
    "cuPointerGetAttribute",
    "cuCtxSetCurrent",
    "cuMemcpyHtoDAsync",
    "cuGraphLaunch",
    "cuStreamSynchronize",
)
_TARGET_SIDES = (48, 96, 192)
_FRAME_COUNT = 8
PERSON_BOXES = [(20 + 118 * n, 100 + 40 * n, 90, 240) for n in range(16)]


def generate_scene(side: int) -> tuple[list[BgrImage], list[tuple[float, ...]]]:
    """Return copies of a 1080p frame, and the boxes of its eight widely spaced targets of `side` pixels.

    Together the copies exceed the CPU caches.
    """
    clip, ground_truth = generate_clip(1)
    x, y, w, h = ground_truth[0]
    scale = side / max(w, h)
    to_cell = np.array([[scale, 0, 240 - scale * (x + w / 2)], [0, scale, 270 - scale * (y + h / 2)]])
    cell = cv2.warpAffine(next(iter(clip)), to_cell, (480, 540), borderMode=cv2.BORDER_REPLICATE)
    frames = [np.tile(cell, (2, 4, 1)) for _ in range(_FRAME_COUNT)]
    centres = itertools.product(range(270, 1080, 540), range(240, 1920, 480))
    return frames, [(cx - scale * w / 2, cy - scale * h / 2, scale * w, scale * h) for cy, cx in centres]


def measure_host_ms(
    model: Any,
    driver: FakeDriver,
    call: Callable[[BgrImage], object],
    frames: list[BgrImage],
    route_names: tuple[str, ...],
) -> list[float]:
    """Return the milliseconds of `call` for each crop route in `route_names`, with the driver stubbed out."""
    routes = model.backend.cropper.routes
    frame_cycle = itertools.cycle(frames)

    def call_with_route(route: str) -> None:
        if routes["warp"] != route:
            routes.update(dict.fromkeys(routes, route))
        call(next(frame_cycle))

    calls = {route: partial(call_with_route, route) for route in route_names}
    for first_call in calls.values():
        first_call()
    success = driver.CUresult.CUDA_SUCCESS, 0
    with mock.patch.dict(vars(driver), dict.fromkeys(_STUBBED_CALLS, lambda *arguments: success)):
        return list(measure_steps(calls, seconds=0.4).values())


@contextmanager
def open_with_fake_driver(bundle: Bundle) -> Iterator[tuple[Any, FakeDriver, FakeBuilder]]:
    """Yield the bundle's model in FP32, with the fake driver and builder that run it. The cache is temporary."""
    driver = FakeDriver()
    driver.runs_ptx = True
    builder = FakeBuilder(driver)
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache_directory),
        mock.patch.object(bindings, "driver", driver),
    ):
        backend = open_tensorrt_backend(bundle.with_precision("fp32"), builder, Gpu())
        with create_model(backend, bundle.manifest.settings) as model:
            yield model, driver, builder


def measure_routes(
    model: Any, driver: FakeDriver, call: Callable[[BgrImage], object], frames: list[BgrImage]
) -> list[float]:
    device_frame: Any = driver.to_device(frames[0])
    return [
        *measure_host_ms(model, driver, call, frames, ("copied", "host")),
        *measure_host_ms(model, driver, call, [device_frame], ("copied",)),
    ]


def main(osnet: Annotated[Path | None, typer.Argument()] = None) -> None:
    rows = []
    with open_with_fake_driver(open_bundle("edgetrack")) as (tracker, driver, builder):
        # The stubbed driver repeats the last outputs, so they must not move or resize the targets.
        constant_outputs = {"shift": 0, "growth": 1}
        builder.distort_output = lambda name, array: (
            np.full_like(array, constant_outputs[name]) if name in constant_outputs else array
        )
        for side, count in itertools.product(_TARGET_SIDES, (1, 8)):
            frames, boxes = generate_scene(side)
            tracker.init(frames[0], boxes[0])
            for box in boxes[1:count]:
                tracker.add(frames[0], box)
            rows.append(
                (
                    f"edgetrack, {count} of {side} px",
                    *measure_routes(tracker, driver, tracker.update_all, frames),
                )
            )
            assert not any(result.lost for result in tracker.results.values())
    if osnet:
        with open_with_fake_driver(open_bundle(osnet)) as (reid, driver, _):
            embed = partial(reid.embed, boxes=PERSON_BOXES)
            rows.append(("OSNet, 16 of 90x240 px", *measure_routes(reid, driver, embed, frames)))
    print(describe_machine())
    print_table(("Call", "Kernel ms", "OpenCV ms", "Frame on the GPU ms"), rows, digits=3)


if __name__ == "__main__":
    typer.run(main)
