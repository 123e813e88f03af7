"""Running an engine with preallocated buffers, and one CUDA graph launch for each call."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np

from edgekit.arrays import Array, Feeds
from edgekit.backends.protocol import NEXT_STATE_PREFIX
from edgekit.backends.trt.contexts import ContextFactory
from edgekit.backends.trt.crop_jobs import CropJob, create_crop_jobs
from edgekit.backends.trt.cropper import CropLaunch, Cropper, Route, count_slots
from edgekit.backends.trt.gpu import Buffer, CudaStream, Gpu, align_size
from edgekit.crops import CropBatch, Inputs
from edgekit.errors import EdgekitError
from edgekit.plugins.crop_job import JOB_BYTES

_MAX_BINDINGS = 16
_PROFILE_RUN_COUNT = 10
# A device-wide synchronisation in another thread invalidates a capture, so a later call retries it.
_MAX_CAPTURE_ATTEMPTS = 2
_DTYPES = {
    "FLOAT": "f4",
    "HALF": "f2",
    "INT8": "i1",
    "UINT8": "u1",
    "INT32": "i4",
    "INT64": "i8",
    "BOOL": "?",
}

Shape = tuple[int, ...]


@dataclass
class _Binding:
    """The resources for calls with one set of input shapes. A captured CUDA graph is tied to its context."""

    context: Any
    stream: CudaStream
    inputs: dict[str, Array]
    crops: dict[str, CropLaunch]
    outputs: dict[str, Array]
    enqueue_inference: Callable[[], None]
    enqueue_state_copy: Callable[[], None]
    replay: Callable[[], None] | None = None
    capture_attempts: int = 0

    def enqueue(self) -> None:
        self.enqueue_inference()
        self.enqueue_state_copy()


class EngineRunner:
    """A `Runner` for a TensorRT engine.

    One buffer contains all inputs: the state, then the data that each call uploads, then the crop kernel's output. A
    call therefore makes one upload, one download and one state copy, for any number of tensors.

    Args:
        trt: The TensorRT module.
        engine: The deserialised `ICudaEngine`.
        gpu: The GPU to run on.
        kernel_cache_path: The cache entry for the kernels that TensorRT for RTX compiles.
        cropper: The loaded crop kernel, or None to extract all crops with OpenCV.
    """

    def __init__(
        self, trt: Any, engine: Any, gpu: Gpu, kernel_cache_path: Path, cropper: Cropper | None = None
    ) -> None:
        self._trt = trt
        self._gpu = gpu
        self._cropper = cropper
        self._stream = CudaStream(gpu)
        self._context_factory = ContextFactory(trt, engine, kernel_cache_path)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: np.dtype(_DTYPES[engine.get_tensor_dtype(name).name]) for name in names}
        self._output_names = [
            name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT
        ]
        self._max_input_shapes = {
            name: tuple(engine.get_tensor_profile_shape(name, 0)[2])
            for name in names
            if name not in self._output_names
        }
        _, tensor_bytes = self._compute_offsets(self._max_input_shapes)
        image_shapes = [shape for shape in self._max_input_shapes.values() if len(shape) > 3]
        job_bytes = sum(align_size(math.prod(shape[:-3]) * JOB_BYTES) for shape in image_shapes)
        self._input_buffer = self._stream.allocate_buffer(tensor_bytes + job_bytes)
        # Bindings never run concurrently, so they share one scratch allocation.
        self._scratch = (
            self._stream.allocate_device_memory(engine.device_memory_size_v2),
            engine.device_memory_size_v2,
        )
        self._state_shapes: dict[str, Shape] = {}
        self._state_key: tuple[Any, ...] = ()
        self._bindings: dict[tuple[Any, ...], _Binding] = {}
        self.crop_seconds = self.copy_seconds = 0.0

    @property
    def is_captured(self) -> bool:
        """Whether every set of shapes in use runs as a CUDA graph."""
        return all(binding.replay is not None for binding in self._bindings.values())

    def set_state(self, feeds: Feeds) -> None:
        for name, array in feeds.items():
            self._validate_input(name, array)
        state = {**self.get_state(), **feeds} if self._state_shapes.keys() - feeds.keys() else feeds
        # Put the inputs that have a `next_` output first, so that one copy updates them all.
        order = sorted(state, key=lambda name: NEXT_STATE_PREFIX + name not in self._output_names)
        self._state_shapes = {name: state[name].shape for name in order}
        self._state_key = tuple(self._state_shapes.items())
        offsets, size = self._compute_offsets(self._state_shapes)
        for name, view in self._create_views(self._input_buffer, self._state_shapes, offsets).items():
            view[...] = state[name]
        self._gpu.activate()
        self._stream.upload(self._input_buffer, size)
        self._stream.synchronise()

    def get_state(self) -> dict[str, Array]:
        offsets, size = self._compute_offsets(self._state_shapes)
        self._gpu.activate()
        self._stream.download(self._input_buffer, size)
        self._stream.synchronise()
        return {
            name: view.copy()
            for name, view in self._create_views(self._input_buffer, self._state_shapes, offsets).items()
        }

    def get_padded_batch_size(self, rows: int) -> int:
        """Round `rows` up to a power of two, since each batch size needs its own captured CUDA graph."""
        return 1 << (rows - 1).bit_length()

    def run(self, feeds: Inputs) -> dict[str, Array]:
        self._gpu.activate()
        start_time = perf_counter()
        jobs, route = self._create_kernel_jobs(feeds)
        jobs_end_time = perf_counter()
        binding = self._get_binding(feeds, jobs)
        binding_end_time = perf_counter()
        staging = None
        try:
            if self._cropper and jobs:
                all_jobs = [job for input_jobs in jobs.values() for job in input_jobs]
                sources, staging = self._cropper.stage(all_jobs, binding.stream, route)
                source_iterator = iter(sources)
                for name, input_jobs in jobs.items():
                    binding.crops[name].write(input_jobs, source_iterator)
            self.crop_seconds = (
                jobs_end_time - start_time + perf_counter() - binding_end_time if jobs else 0.0
            )
            for name, view in binding.inputs.items():
                value = feeds[name]
                if isinstance(value, CropBatch):
                    crop_start_time = perf_counter()
                    value.extract_into(view)
                    self.crop_seconds += perf_counter() - crop_start_time
                else:
                    view[...] = value
            staging_end_time = perf_counter()
            if binding.replay is None and binding.capture_attempts < _MAX_CAPTURE_ATTEMPTS:
                self._capture_graph(binding)
            (binding.replay or binding.enqueue)()
            binding.stream.synchronise()
        except BaseException:
            if staging is not None:
                staging.release()
            raise
        if staging is not None:
            staging.finish_call()
        inference_end_time = perf_counter()
        outputs = {name: view.copy() for name, view in binding.outputs.items()}
        self.copy_seconds = (
            staging_end_time - start_time + perf_counter() - inference_end_time - self.crop_seconds
        )
        return outputs

    def profile_layers(self, feeds: Feeds) -> dict[str, float]:
        """Run on `feeds`, and return the median milliseconds by layer name.

        Close the runner afterwards: with a profiler attached, its context no longer matches the captured graph.
        """
        milliseconds_by_layer: dict[str, list[float]] = defaultdict(list)

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined]
            def report_layer_time(self, name: str, milliseconds: float) -> None:
                milliseconds_by_layer[name].append(milliseconds)

        self.run(feeds)
        (binding,) = self._bindings.values()
        binding.context.profiler = Profiler()
        for _ in range(_PROFILE_RUN_COUNT):
            binding.context.execute_async_v3(binding.stream.handle)
            binding.stream.synchronise()
        return {layer: median(values) for layer, values in milliseconds_by_layer.items()}

    def close(self) -> None:
        self._gpu.activate()
        while self._bindings:
            self._bindings.popitem()[1].stream.close()
        self._stream.close()

    def _create_kernel_jobs(self, feeds: Inputs) -> tuple[dict[str, list[CropJob]], Route]:
        """Return the crop jobs, by name, of each input in `feeds` that the kernel extracts, and their route."""
        jobs_by_input = {}
        selected_route: Route = "host"
        if self._cropper:
            for name, value in feeds.items():
                if isinstance(value, CropBatch):
                    route = self._cropper.select_route(value)
                    if route != "host" and (jobs := create_crop_jobs(value)):
                        jobs_by_input[name] = jobs
                        selected_route = route
        return jobs_by_input, selected_route

    def _get_binding(self, feeds: Inputs, kernel_input_names: Collection[str]) -> _Binding:
        key = (
            self._state_key,
            *kernel_input_names,
            *[(name, value.shape, value.dtype) for name, value in feeds.items()],
        )
        binding = self._bindings.get(key)
        if binding is None:
            if len(self._bindings) == _MAX_BINDINGS:
                self._bindings.pop(next(iter(self._bindings))).stream.close()
            binding = self._bindings[key] = self._create_binding(feeds, kernel_input_names)
        return binding

    def _create_binding(self, feeds: Inputs, kernel_input_names: Collection[str]) -> _Binding:
        context = self._create_context(feeds)
        upload_shapes = {name: value.shape for name, value in feeds.items() if name not in kernel_input_names}
        state_input_offsets, upload_start = self._compute_offsets(self._state_shapes)
        upload_offsets, upload_end = self._compute_offsets(upload_shapes, upload_start)
        kernel_crops = {
            name: value
            for name, value in feeds.items()
            if name in kernel_input_names and isinstance(value, CropBatch)
        }
        job_offsets = {}
        for name, crops in kernel_crops.items():
            job_offsets[name] = upload_end
            upload_end += align_size(count_slots(crops) * JOB_BYTES)
        crop_offsets, _ = self._compute_offsets(
            {name: crops.shape for name, crops in kernel_crops.items()}, upload_end
        )
        input_buffer = self._input_buffer
        for name, offset in (state_input_offsets | upload_offsets | crop_offsets).items():
            context.set_tensor_address(name, input_buffer.device + offset)
        launches = {}
        for name, crops in kernel_crops.items():
            assert self._cropper is not None
            output_address = input_buffer.device + crop_offsets[name]
            launches[name] = CropLaunch(
                self._cropper.kernel, crops, input_buffer.slice_from(job_offsets[name]), output_address
            )

        # An engine's outputs must not alias its inputs, so the next state has its own allocation and is copied back.
        next_state_shapes = {
            NEXT_STATE_PREFIX + name: shape
            for name, shape in self._state_shapes.items()
            if NEXT_STATE_PREFIX + name in self._output_names
        }
        result_shapes = {
            name: self._get_output_shape(context, name)
            for name in self._output_names
            if name not in next_state_shapes
        }
        stream = CudaStream(self._gpu)
        result_offsets, result_size = self._compute_offsets(result_shapes)
        results = stream.allocate_buffer(result_size)
        for name, offset in result_offsets.items():
            context.set_tensor_address(name, results.device + offset)
        next_state_offsets, state_size = self._compute_offsets(next_state_shapes)
        next_state = stream.allocate_device_memory(state_size)
        for name, offset in next_state_offsets.items():
            context.set_tensor_address(name, next_state + offset)

        def enqueue_inference() -> None:
            stream.upload(input_buffer, upload_end - upload_start, upload_start)
            for launch in launches.values():
                launch.enqueue(stream)
            if not context.execute_async_v3(stream.handle):
                raise EdgekitError(
                    "TensorRT could not run the engine.", "See TensorRT's error message above."
                )
            stream.download(results, result_size)

        def enqueue_state_copy() -> None:
            stream.copy(input_buffer.device, next_state, state_size)

        inputs = self._create_views(input_buffer, upload_shapes, upload_offsets)
        outputs = self._create_views(results, result_shapes, result_offsets)
        return _Binding(context, stream, inputs, launches, outputs, enqueue_inference, enqueue_state_copy)

    def _create_context(self, feeds: Inputs) -> Any:
        for name, value in feeds.items():
            self._validate_input(name, value)
            if name in self._state_shapes:
                raise self._create_input_error(name, value.shape, " while it is a state input")
        shapes = {**self._state_shapes, **{name: value.shape for name, value in feeds.items()}}
        context = self._context_factory.create_context()
        context.set_device_memory(*self._scratch)
        for name in self._max_input_shapes:
            if name not in shapes or not context.set_input_shape(name, shapes[name]):
                raise self._create_input_error(name, shapes.get(name))
        return context

    def _capture_graph(self, binding: _Binding) -> None:
        # The first enqueue after a shape change does initialisation that cannot be captured.
        binding.enqueue_inference()
        binding.stream.synchronise()
        self._context_factory.save_kernels()
        binding.capture_attempts += 1
        binding.replay = binding.stream.capture(binding.enqueue)

    def _compute_offsets(self, shapes: Mapping[str, Shape], start: int = 0) -> tuple[dict[str, int], int]:
        """Return the aligned byte offsets of tensors of `shapes` packed from `start`, and the end offset."""
        offsets = {}
        for name, shape in shapes.items():
            offsets[name] = start
            start += align_size(math.prod(shape) * self._dtypes[name].itemsize)
        return offsets, start

    def _create_views(
        self, buffer: Buffer, shapes: Mapping[str, Shape], offsets: Mapping[str, int]
    ) -> dict[str, Array]:
        return {
            name: np.ndarray(shape, self._dtypes[name], buffer.host, offsets[name])
            for name, shape in shapes.items()
        }

    @staticmethod
    def _get_output_shape(context: Any, name: str) -> Shape:
        shape = tuple(context.get_tensor_shape(name))
        if min(shape, default=0) < 0:
            raise EdgekitError(
                f"The size of the output `{name}` depends on the data, as after NonMaxSuppression.",
                "Export the network without that step, or use --backend onnxruntime.",
            )
        return shape

    def _validate_input(self, name: str, value: Array | CropBatch) -> None:
        max_shape = self._max_input_shapes.get(name)
        if (
            max_shape is None
            or value.dtype != self._dtypes[name]
            or math.prod(value.shape) > math.prod(max_shape)
        ):
            raise self._create_input_error(name, value.shape, f" and type {value.dtype}")

    def _create_input_error(self, name: str, shape: Shape | None, detail: str = "") -> EdgekitError:
        accepted = "; ".join(
            f"{input_name}: {self._dtypes[input_name]} up to {max_shape}"
            for input_name, max_shape in self._max_input_shapes.items()
        )
        return EdgekitError(
            f"The engine does not accept the input `{name}` with shape {shape}{detail}.",
            f"It accepts {accepted}.",
        )
