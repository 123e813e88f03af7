"""Staging: copying only the pixels that crops read into memory that the GPU can read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edgekit.arrays import Array
from edgekit.backends.trt.crop_jobs import Bounds, CropJob
from edgekit.backends.trt.gpu import Buffer, CudaStream, Gpu, align_size
from edgekit.frame import Frame, UploadSlot

SourceDescriptor = tuple[int, ...]
"""The job fields that locate its pixels: the pixel and row table addresses, three byte strides, and the bounds."""

_EMPTY_SOURCE: SourceDescriptor = (0,) * 9
_MIN_CAPACITY_BYTES = 2**21
# Smaller regions are combined into one transfer, since each transfer costs a driver call.
_MIN_TRANSFER_BYTES = 2**19
# At this row step or above, samples read at most half of the rows, so only those rows are copied.
_MIN_SPARSE_ROW_STEP = 4


@dataclass(slots=True, eq=False)
class _Region:
    """A rectangle of a frame, and the indices of the jobs that read it. `row_mask` is None if all rows are copied."""

    pixels: Array
    bounds: Bounds
    job_indices: list[int] = field(default_factory=list)
    row_mask: Array | None = None

    def compute_byte_size(self) -> int:
        left, top, right, bottom = self.bounds
        if self.row_mask is None:
            return align_size(3 * (right - left) * (bottom - top))
        return align_size(3 * (right - left) * int(self.row_mask.sum())) + align_size(4 * len(self.row_mask))


class StagingBuffer:
    """Pinned memory for the pixels of one call, or of all calls on a frame in an `unchanged` block.

    Args:
        gpu: The GPU that reads the memory.
        on_release: Called with this buffer by `release`, to return it to its pool.
    """

    def __init__(self, gpu: Gpu, on_release: Callable[["StagingBuffer"], None]) -> None:
        self._gpu = gpu
        self._on_release = on_release
        self._allocation_stream: CudaStream | None = None
        self._buffer = Buffer(np.empty(0, np.uint8), 0, 0)
        self._device_copy: Buffer | None = None
        self._used_bytes = 0
        self._cached_sources: list[SourceDescriptor] = []
        self.slot: UploadSlot | None = None

    def stage(
        self, jobs: Sequence[CropJob], stream: CudaStream, mapped: bool, cached_frame: Frame | None
    ) -> list[SourceDescriptor]:
        """Stage the pixels that `jobs` read. Return one source descriptor for each job, valid until the next call.

        Args:
            jobs: The crop jobs of one call.
            stream: The stream that uploads are enqueued on.
            mapped: If True, the GPU reads the pinned memory in place. If False, it reads a copy in device memory.
            cached_frame: The frame whose staged regions later calls may reuse, if any.
        """
        if not self._cached_sources:
            self._used_bytes = 0
        cached_pixels = None if cached_frame is None else cached_frame.pixels
        sources, regions = self._plan_regions(jobs, cached_pixels)
        if not regions:
            return sources
        required_bytes = sum([region.compute_byte_size() for region in regions])
        free_bytes = self._buffer.host.size - self._used_bytes
        if required_bytes > free_bytes and self._cached_sources:
            self._cached_sources.clear()
            return self.stage(jobs, stream, mapped, cached_frame)
        if cached_pixels is not None and not self._cached_sources:
            self._ensure_capacity(required_bytes + cached_pixels.nbytes)
        elif required_bytes > free_bytes:
            self._ensure_capacity(required_bytes)
        buffer = self._buffer if mapped else self._get_device_copy()
        start = self._used_bytes
        for region in regions:
            source = self._copy_region(region, buffer.device)
            if not mapped and (self._used_bytes - start >= _MIN_TRANSFER_BYTES or region is regions[-1]):
                # Upload now, so that this transfer overlaps the host copy of the next region.
                stream.upload(buffer, self._used_bytes - start, start)
                start = self._used_bytes
            if region.pixels is cached_pixels and region.row_mask is None:
                self._cached_sources.append(source)
            for job_index in region.job_indices:
                sources[job_index] = source
        return sources

    def finish_call(self) -> None:
        """Return this memory to its frame's `slot`, or else to the pool. The stream must be synchronised."""
        if self.slot is None:
            self.release()
        else:
            self.slot.put(self)

    def release(self) -> None:
        """Discard the cached regions, and return this memory to the pool."""
        self._cached_sources.clear()
        self.slot = None
        self._on_release(self)

    def close(self) -> None:
        self._buffer = Buffer(np.empty(0, np.uint8), 0, 0)
        self._device_copy = None
        if self._allocation_stream is not None:
            self._allocation_stream.close()
            self._allocation_stream = None

    def _get_device_copy(self) -> Buffer:
        """Allocate the device copy on first use: the mapped route needs none, and a Jetson's DRAM is shared."""
        if self._device_copy is None:
            assert self._allocation_stream is not None
            device_address = self._allocation_stream.allocate_device_memory(self._buffer.host.size)
            self._device_copy = replace(self._buffer, device=device_address)
        return self._device_copy

    def _plan_regions(
        self, jobs: Sequence[CropJob], cached_pixels: Array | None
    ) -> tuple[list[SourceDescriptor], list[_Region]]:
        """Return the descriptors of jobs whose pixels the GPU can already read, and the regions to stage for the
        rest.
        """
        sources = [_EMPTY_SOURCE] * len(jobs)
        regions: list[_Region] = []
        for job_index, job in enumerate(jobs):
            pixels = job.frame.pixels
            if job.frame.is_on_device:
                sources[job_index] = (
                    pixels.address,
                    0,
                    *pixels.strides,
                    0,
                    0,
                    pixels.shape[1],
                    pixels.shape[0],
                )
                continue
            bounds = job.get_bounds()
            if bounds[0] >= bounds[2] or bounds[1] >= bounds[3]:
                continue
            if pixels is cached_pixels and (cached_source := self._find_cached_source(bounds)):
                sources[job_index] = cached_source
            elif not regions or not _try_extend_region(regions[-1], pixels, bounds, job_index):
                regions.append(_Region(pixels, bounds, [job_index]))
        if len(regions) > 2:
            regions = _merge_regions(regions)
        for region in regions:
            if all(jobs[job_index].row_step >= _MIN_SPARSE_ROW_STEP for job_index in region.job_indices):
                region.row_mask = _compute_row_mask(region, jobs)
        return sources, regions

    def _find_cached_source(self, bounds: Bounds) -> SourceDescriptor | None:
        for source in self._cached_sources:
            left, top, right, bottom = source[5:]
            if left <= bounds[0] and top <= bounds[1] and right >= bounds[2] and bottom >= bounds[3]:
                return source
        return None

    def _ensure_capacity(self, size: int) -> None:
        if size > self._buffer.host.size:
            self.close()
            self._allocation_stream = CudaStream(self._gpu)
            # Over-allocate, so that a growing target does not cause a reallocation in every frame.
            self._buffer = self._allocation_stream.allocate_mapped_buffer(
                max(size + size // 2, _MIN_CAPACITY_BYTES)
            )

    def _copy_region(self, region: _Region, base_address: int) -> SourceDescriptor:
        left, top, right, bottom = region.bounds
        patch = region.pixels[top:bottom, left:right]
        pixel_address = base_address + self._used_bytes
        row_table_address = 0
        if region.row_mask is None:
            self._allocate_view(patch.shape, np.uint8)[...] = patch
        else:
            rows = np.flatnonzero(region.row_mask)
            staged = self._allocate_view((len(rows), right - left, 3), np.uint8)
            if patch.flags.c_contiguous:
                np.take(patch, rows, 0, staged, "clip")
            else:
                staged[...] = patch[rows]  # `take` would first copy the whole patch.
            # The row table maps an omitted row to the previous staged row. Only rounding errors sample it, with zero
            # weight.
            row_table_address = base_address + self._used_bytes
            self._allocate_view(region.row_mask.shape, np.int32)[...] = np.maximum(
                region.row_mask.cumsum() - 1, 0
            )
        return pixel_address, row_table_address, 3 * (right - left), 3, 1, left, top, right, bottom

    def _allocate_view(self, shape: tuple[int, ...], dtype: type) -> Array:
        view: Array = np.ndarray(shape, dtype, self._buffer.host, self._used_bytes)
        self._used_bytes += align_size(view.nbytes)
        return view


def _compute_area(bounds: Bounds) -> int:
    return (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])


def _try_extend_region(region: _Region, pixels: Array, bounds: Bounds, job_index: int) -> bool:
    """Extend `region` to include `bounds` and return True, unless the union is larger than the two together."""
    if region.pixels is not pixels:
        return False
    left, top, right, bottom = region.bounds
    union = min(left, bounds[0]), min(top, bounds[1]), max(right, bounds[2]), max(bottom, bounds[3])
    if _compute_area(union) > _compute_area(region.bounds) + _compute_area(bounds):
        return False
    region.bounds = union
    region.job_indices.append(job_index)
    return True


def _merge_regions(regions: list[_Region]) -> list[_Region]:
    """Merge each frame's regions if their union is no larger than their total, so at most one frame is staged."""
    by_frame: dict[int, list[_Region]] = {}
    for region in regions:
        by_frame.setdefault(id(region.pixels), []).append(region)
    merged = []
    for parts in by_frame.values():
        lefts, tops, rights, bottoms = zip(*[part.bounds for part in parts], strict=True)
        union = min(lefts), min(tops), max(rights), max(bottoms)
        if _compute_area(union) <= sum([_compute_area(part.bounds) for part in parts]):
            merged.append(
                _Region(
                    parts[0].pixels, union, [job_index for part in parts for job_index in part.job_indices]
                )
            )
        else:
            merged += parts
    return merged


def _compute_row_mask(region: _Region, jobs: Sequence[CropJob]) -> Array:
    _, top, _, bottom = region.bounds
    mask = np.zeros(bottom - top, bool)
    for job_index in region.job_indices:
        upper_rows = jobs[job_index].get_sampled_rows() - top
        mask[np.concatenate([upper_rows, upper_rows + 1]).clip(0, len(mask) - 1)] = True
    return mask
