"""Deformable convolution on the CPU.

The input is repacked into packets of 16 channels per pixel, so one cache line holds a bilinear corner for all 16.
For each tile of output pixels, a thread samples a block of channels into a cache-resident buffer, and multiplies
it by the weights in their stored layout. BLAS would repack the weights for every tile.
"""

from math import prod

import numba
import numpy as np
from numpy.typing import NDArray

from edgekit.plugins.caching import add_source_digest
from edgekit.plugins.cpu_product import LANES, TILE, accumulate_product
from edgekit.plugins.kernel_params import ConvParams, create_conv_params
from edgekit.plugins.operators import DeformConv
from edgekit.plugins.sampling import ONE, ZERO, compute_tap_corners, get_tap_origin
from edgekit.plugins.simd import (
    TRANSPOSE_SIZE,
    SimdVector,
    broadcast,
    jit_inline,
    jit_without_refcounts,
    load,
    multiply,
    multiply_add,
    store_transposed,
)

PACKET_CHANNELS = 16
BLOCK_CHANNELS = 64
"""Channels that are sampled before each product."""

MAX_PANELS_FOR_CHANNEL_SPLIT = 4
"""With at most this many panels per thread, the work is partitioned by channel block instead of by pixel."""

_scratch: dict[str, NDArray] = {}


def compute_deform_conv(
    op: DeformConv,
    out: NDArray,
    input: NDArray,
    weight: NDArray,
    offset: NDArray,
    bias: NDArray | None,
    mask: NDArray | None,
) -> None:
    """Write the result of `op` to `out` [N, O, oH, oW].

    `input`, `weight`, `offset`, `bias` and `mask` are as for `deform_conv2d`. All arrays must be contiguous
    float32, with validated shapes.
    """
    batch, channels, height, width = input.shape
    per_group = channels // op.offset_group
    sources = batch * op.offset_group
    pixels = out.shape[2] * out.shape[3]
    packets = _get_scratch_array(
        "packets", sources, -(-per_group // PACKET_CHANNELS), height * width * PACKET_CHANNELS
    )
    _pack_input(input.reshape(sources, per_group, height * width), packets)

    workers = numba.get_num_threads()
    outputs = len(weight)
    split_channels = batch * pixels <= MAX_PANELS_FOR_CHANNEL_SPLIT * LANES * workers
    parts = min(workers, op.offset_group * -(-per_group // BLOCK_CHANNELS)) if split_channels else 1
    partial = out if parts == 1 else _get_scratch_array("partial", parts, *out.shape)
    _compute_convolution(
        create_conv_params(op, input.shape, masked=mask is not None),
        packets,
        weight.reshape(op.group, outputs // op.group, -1),
        as_read_only(np.zeros(outputs, np.float32)) if bias is None else bias,
        offset.reshape(sources, -1, pixels),
        (offset if mask is None else mask).reshape(sources, -1, pixels),
        partial.reshape(parts * batch, outputs, pixels),
        out.shape[3],
        per_group,
        _get_scratch_array("columns", workers, TILE // LANES, BLOCK_CHANNELS * op.taps * LANES),
        _get_scratch_array("sums", workers, outputs, TILE),
    )
    if parts > 1:
        partial.sum(axis=0, out=out)


def as_read_only(array: NDArray) -> NDArray:
    """Return a read-only view of `array`. Numba recompiles for each combination of writable and read-only inputs."""
    view = array.view()
    view.flags.writeable = False
    return view


def _get_scratch_array(name: str, *shape: int) -> NDArray:
    """Return a cache-line-aligned buffer that is reused between calls: page faults can cost a third of a call."""
    size = prod(shape)
    if name not in _scratch or len(_scratch[name]) < size:
        unaligned = np.empty(size + 16, np.float32)
        _scratch[name] = unaligned[-unaligned.ctypes.data % 64 // 4 :]
    return _scratch[name][:size].reshape(shape)


@numba.njit(parallel=True, cache=True, error_model="numpy")
@add_source_digest
def _pack_input(channels: NDArray, packets: NDArray) -> None:
    count = packets.shape[1]
    for job in numba.prange(len(packets) * count):
        group, packet = np.int64(job) // count, np.int64(job) % count
        _fill_packet(
            channels[group, packet * PACKET_CHANNELS : (packet + 1) * PACKET_CHANNELS], packets[group, packet]
        )


@jit_without_refcounts
def _fill_packet(channels: NDArray, packet: NDArray) -> None:
    """Interleave up to `PACKET_CHANNELS` channels into `packet`, padding with copies of the last channel."""
    last = len(channels) - 1
    pixels = channels.shape[1]
    vectorised_pixels = pixels - pixels % TRANSPOSE_SIZE
    for pixel in range(0, vectorised_pixels, TRANSPOSE_SIZE):
        for lane in range(0, PACKET_CHANNELS, TRANSPOSE_SIZE):
            block = (
                load(channels, min(lane, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 1, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 2, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 3, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 4, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 5, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 6, last) * pixels + pixel, TRANSPOSE_SIZE),
                load(channels, min(lane + 7, last) * pixels + pixel, TRANSPOSE_SIZE),
            )
            store_transposed(packet, pixel * PACKET_CHANNELS + lane, PACKET_CHANNELS, block)
    for pixel in range(vectorised_pixels, pixels):
        for lane in range(PACKET_CHANNELS):
            packet[pixel * PACKET_CHANNELS + lane] = channels[min(lane, last), pixel]


@numba.njit(parallel=True, cache=True, error_model="numpy")
@add_source_digest
def _compute_convolution(
    params: ConvParams,
    packets: NDArray,
    weight: NDArray,
    bias: NDArray,
    offset: NDArray,
    mask: NDArray,
    out: NDArray,
    out_width: int,
    per_group: int,
    columns: NDArray,
    sums: NDArray,
) -> None:
    """Fill `out` [part x image, channel, pixel]. Each part holds the sum over a subset of the channel blocks."""
    workers = len(columns)
    images = len(packets) // params.offset_groups
    parts = len(out) // images
    panels = -(-out.shape[2] // LANES)
    blocks = -(-per_group // BLOCK_CHANNELS)
    for worker in numba.prange(workers):
        indices = np.empty((params.taps, 4 * TILE), np.int32)
        corner_weights = np.empty((params.taps, 4 * TILE), np.float32)
        coordinates = np.empty((2, TILE), np.int32)
        panel = np.int64(worker) * len(out) * panels // workers
        stop = (np.int64(worker) + 1) * len(out) * panels // workers
        while panel < stop:
            target, first = panel // panels, panel % panels * LANES
            part, image = target // images, target % images
            count = min(TILE // LANES, stop - panel, panels - panel % panels)
            pixels = min(count * LANES, out.shape[2] - first)
            _initialise_tile(coordinates, first, out_width, sums[worker], bias, part == 0)
            cached_source = -1
            for block in range(part, params.offset_groups * blocks, parts):
                group, start = block // blocks, block % blocks * BLOCK_CHANNELS
                source = image * params.offset_groups + group
                if source != cached_source:
                    _compute_tile_corners(
                        params,
                        offset[source],
                        mask[source],
                        first,
                        pixels,
                        coordinates,
                        indices,
                        corner_weights,
                    )
                    cached_source = source
                block_packets = packets[
                    source, start // PACKET_CHANNELS : (start + BLOCK_CHANNELS) // PACKET_CHANNELS
                ]
                _sample_columns(block_packets, indices, corner_weights, pixels, columns[worker])
                low = (group * per_group + start) * params.taps
                high = low + min(BLOCK_CHANNELS, per_group - start) * params.taps
                accumulate_product(weight, low, high, columns[worker], pixels, sums[worker])
            _store_tile(sums[worker], out[target], first, pixels)
            panel += count


@jit_without_refcounts
def _initialise_tile(
    coordinates: NDArray, first: int, out_width: int, sums: NDArray, bias: NDArray, add_bias: bool
) -> None:
    row, column = divmod(first, out_width)
    for pixel in range(TILE):
        coordinates[0, pixel], coordinates[1, pixel] = row, column
        row, column = (row, column + 1) if column + 1 < out_width else (row + 1, 0)
    for channel in range(len(bias)):
        value = bias[channel] if add_bias else ZERO
        for pixel in range(TILE):
            sums[channel, pixel] = value


@jit_without_refcounts
def _store_tile(sums: NDArray, out: NDArray, first: int, pixels: int) -> None:
    for channel in range(len(out)):
        target = out[channel, first:]
        for pixel in range(pixels):
            target[pixel] = sums[channel, pixel]


@jit_without_refcounts
def _compute_tile_corners(
    params: ConvParams,
    offset: NDArray,
    mask: NDArray,
    first: int,
    pixels: int,
    coordinates: NDArray,
    indices: NDArray,
    corner_weights: NDArray,
) -> None:
    """Compute the corner `indices` and weights of each tap and pixel of a tile, for all channels of an offset
    group.
    """
    for tap in range(params.taps):
        origin = get_tap_origin(params, tap)
        dy, dx, gains = offset[2 * tap, first:], offset[2 * tap + 1, first:], mask[tap, first:]
        index, tap_weights = indices[tap], corner_weights[tap]
        for pixel in range(pixels):
            gain = gains[pixel] if params.masked else ONE
            corner_indices, weights = compute_tap_corners(
                params, origin, coordinates[0, pixel], coordinates[1, pixel], dy[pixel], dx[pixel], gain
            )
            for corner in range(4):
                index[corner * TILE + pixel] = corner_indices[corner] * PACKET_CHANNELS
                tap_weights[corner * TILE + pixel] = weights[corner]
        for pixel in range(pixels, TILE):
            for corner in range(4):
                index[corner * TILE + pixel] = 0
                tap_weights[corner * TILE + pixel] = 0


@jit_without_refcounts
def _sample_columns(
    packets: NDArray, indices: NDArray, corner_weights: NDArray, pixels: int, columns: NDArray
) -> None:
    """Fill each panel of `columns` as [channel, tap, pixel], which is the order of the weights."""
    taps = len(indices)
    for packet_index in range(len(packets)):
        packet = packets[packet_index]
        for first in range(0, pixels, LANES):
            panel = columns[first // LANES]
            for tap in range(taps):
                index, tap_weights = indices[tap], corner_weights[tap]
                for pixel in range(first, min(first + LANES, pixels), TRANSPOSE_SIZE):
                    block = (
                        _interpolate_packet(packet, index, tap_weights, pixel),
                        _interpolate_packet(packet, index, tap_weights, pixel + 1),
                        _interpolate_packet(packet, index, tap_weights, pixel + 2),
                        _interpolate_packet(packet, index, tap_weights, pixel + 3),
                        _interpolate_packet(packet, index, tap_weights, pixel + 4),
                        _interpolate_packet(packet, index, tap_weights, pixel + 5),
                        _interpolate_packet(packet, index, tap_weights, pixel + 6),
                        _interpolate_packet(packet, index, tap_weights, pixel + 7),
                    )
                    start = (packet_index * PACKET_CHANNELS * taps + tap) * LANES + pixel - first
                    store_transposed(panel, start, taps * LANES, block)


@jit_inline
def _interpolate_packet(packet: NDArray, index: NDArray, tap_weights: NDArray, pixel: int) -> SimdVector:
    total = multiply(
        load(packet, index[np.uint64(pixel)], PACKET_CHANNELS), broadcast(tap_weights, pixel, PACKET_CHANNELS)
    )
    for corner in range(1, 4):
        values = load(packet, index[np.uint64(corner * TILE + pixel)], PACKET_CHANNELS)
        total = multiply_add(values, broadcast(tap_weights, corner * TILE + pixel, PACKET_CHANNELS), total)
    return total
