"""Crop extraction on the GPU: route selection and launches of the crop kernel."""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.trt.crop_jobs import CropJob, create_crop_jobs, get_output_layout
from edgekit.backends.trt.gpu import Buffer, CudaStream, Gpu, align_size
from edgekit.backends.trt.staging import SourceDescriptor, StagingBuffer
from edgekit.crops import Crop, CropBatch, Padded, Planar, Resize, create_whole_frame_crop
from edgekit.plugins.crop_job import JOB_BYTES, JOB_STRUCT
from edgekit.plugins.ptx import KernelLauncher, PtxKernel

Route = Literal["host", "copied", "mapped"]
"""How crops are extracted. `host`: by OpenCV. `copied`: by the kernel, from a copy of the pixels in device memory.
`mapped`: by the kernel, from mapped host memory."""

KERNEL_NAME = "cut_crops"
_BLOCK_SHAPE = 32, 8, 1
_ONE_PIXEL_BATCH = CropBatch([create_whole_frame_crop(np.zeros((1, 1, 3), np.uint8), (1, 1))], (1, 1, 1, 3))


def get_request_kind(request: Crop) -> str:
    """Return the kind of `request`. Requests of one kind have a similar cost, so they use the same route."""
    if type(request) is Resize:
        return "person" if request.filter == "halving" else "square"
    if type(request) is Padded:
        return "square" if request.fill is None else "letterbox"
    return "planar" if type(request) is Planar else "warp"


def count_slots(crops: CropBatch) -> int:
    """Return the number of crops that the shape of `crops` holds, including padding."""
    return math.prod(crops.shape[:-3])


class CropLaunch:
    """A kernel launch for one input shape. Only the job buffer changes between calls, so it can be captured.

    Args:
        kernel: The loaded crop kernel.
        crops: A batch with the input's shape and dtype.
        jobs: The job buffer, with `JOB_BYTES` for each slot of `crops`.
        output_address: The device address that the kernel writes the crops to.
    """

    def __init__(self, kernel: PtxKernel, crops: CropBatch, jobs: Buffer, output_address: int) -> None:
        width, height = crops.requests[0].size
        slot_count = count_slots(crops)
        grid = -(-width // _BLOCK_SHAPE[0]), -(-height // _BLOCK_SHAPE[1]), slot_count
        self._launcher = KernelLauncher(kernel, grid, _BLOCK_SHAPE)
        self._parameters = jobs.device, output_address, width, height, get_output_layout(crops)
        self._jobs = jobs.host[: slot_count * JOB_BYTES].data

    def write(self, jobs: Sequence[CropJob], sources: Iterator[SourceDescriptor]) -> None:
        """Pack `jobs` into the host side of the job buffer, consuming one item of `sources` for each."""
        offset = 0
        for job, source in zip(jobs, sources, strict=False):
            JOB_STRUCT.pack_into(self._jobs, offset, *source, *job.get_fields())
            offset += JOB_BYTES
        # Zero the padding slots: stale jobs from an earlier call may point to freed pixels.
        self._jobs[offset:] = bytes(len(self._jobs) - offset)

    def enqueue(self, stream: CudaStream) -> None:
        """Enqueue the launch on `stream`. The job buffer's upload must already be enqueued."""
        self._launcher(stream.driver_handle, *self._parameters)


class Cropper:
    """The crop kernel, loaded on `gpu`, and its pool of staging buffers. Thread-safe."""

    def __init__(self, gpu: Gpu) -> None:
        gpu.activate()
        self.kernel = PtxKernel(gpu.call, KERNEL_NAME)
        self.routes: dict[str, Route] = {}
        self._gpu = gpu
        self._staging_pool: list[StagingBuffer] = []
        self._is_closed = False
        self._lock = threading.Lock()
        self._stream: CudaStream | None = None
        self._buffer: Buffer | None = None

    def select_route(self, crops: CropBatch) -> Route:
        """Return the route for the request kind of `crops`. A device frame always uses the kernel."""
        first_request = crops.requests[0]
        route = self.routes[get_request_kind(first_request)]
        if route == "host" and first_request.get_source_frame().is_on_device:
            return "copied"
        return route

    def stage(
        self, jobs: Sequence[CropJob], stream: CudaStream, route: Route
    ) -> tuple[list[SourceDescriptor], StagingBuffer]:
        """Copy the pixels that `jobs` read to pinned memory, and upload them on `stream` unless `route` is `mapped`.

        Return one source descriptor for each job, and the staging buffer. Call the buffer's `finish_call` after
        `stream` is synchronised, or its `release` after an error.
        """
        cached_frame = slot = None
        for job in jobs:
            if slot := job.frame.upload_slot:
                cached_frame = job.frame
                break
        staging: StagingBuffer = (slot and slot.take()) or self._acquire_staging_buffer()
        staging.slot = slot
        try:
            return staging.stage(jobs, stream, route == "mapped", cached_frame), staging
        except BaseException:
            staging.release()
            raise

    def extract(self, crops: CropBatch, route: Route) -> Array:
        """Extract `crops` by `route`, and return a host copy, of `crops.shape`, of the input that an engine would
        get.
        """
        with self._lock:
            stream, output_buffer = self._extract_to_buffer(crops, route, is_timed=False)
            result: Array = np.ndarray(crops.shape, crops.dtype, output_buffer.host)
            stream.download(output_buffer, result.nbytes)
            stream.synchronise()
            return result.copy()

    def extract_on_device(self, crops: CropBatch, route: Route) -> None:
        """Extract `crops` by `route` and leave them in device memory, as for an engine. Used for timing."""
        with self._lock:
            self._extract_to_buffer(crops, route, is_timed=True)

    def close(self) -> None:
        self._gpu.activate()
        self._is_closed = True
        while self._staging_pool:
            self._staging_pool.pop().close()
        self._free_buffer()
        self.kernel.close()

    def _extract_to_buffer(self, crops: CropBatch, route: Route, is_timed: bool) -> tuple[CudaStream, Buffer]:
        self._gpu.activate()
        jobs_size = align_size(count_slots(crops) * JOB_BYTES)
        output_size = math.prod(crops.shape) * crops.dtype.itemsize
        if self._stream is None or self._buffer is None or self._buffer.host.size < jobs_size + output_size:
            self._free_buffer()
            self._stream = CudaStream(self._gpu)
            self._buffer = self._stream.allocate_buffer(2 * (jobs_size + output_size))
        stream = self._stream
        output_buffer = self._buffer.slice_from(jobs_size)
        jobs = None if route == "host" else create_crop_jobs(crops)
        staging = None
        try:
            if jobs is None:
                crops.extract_into(np.ndarray(crops.shape, crops.dtype, output_buffer.host))
                stream.upload(output_buffer, output_size)
                if is_timed:
                    self._enqueue_empty_launch(stream, self._buffer, output_buffer)
            else:
                launch = CropLaunch(self.kernel, crops, self._buffer, output_buffer.device)
                sources, staging = self.stage(jobs, stream, route)
                launch.write(jobs, iter(sources))
                stream.upload(self._buffer, jobs_size)
                launch.enqueue(stream)
            stream.synchronise()
        except BaseException:
            if staging is not None:
                staging.release()
            raise
        if staging is not None:
            staging.finish_call()
        return stream, output_buffer

    def _enqueue_empty_launch(self, stream: CudaStream, jobs: Buffer, output_buffer: Buffer) -> None:
        """Launch the kernel on one padding pixel, as a substitute for the engine launch that follows host crops.

        A launch waits for a time slice on a GPU that another process uses, and a copy does not. An engine incurs that
        wait on every route, so the timing has to include it.
        """
        launch = CropLaunch(self.kernel, _ONE_PIXEL_BATCH, jobs, output_buffer.device)
        launch.write([], iter([]))
        stream.upload(jobs, JOB_BYTES)
        launch.enqueue(stream)

    def _free_buffer(self) -> None:
        self._buffer = None
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def _acquire_staging_buffer(self) -> StagingBuffer:
        try:
            return self._staging_pool.pop()
        except IndexError:
            return StagingBuffer(self._gpu, self._recycle_staging_buffer)

    def _recycle_staging_buffer(self, staging: StagingBuffer) -> None:
        if self._is_closed:
            staging.close()
        else:
            self._staging_pool.append(staging)
