"""The binary layout of one crop job. The host packs the fields in this order, and the crop kernel reads them.

A crop is made in three stages, each of which may be the identity:

1. Sampling: a pixel is the mean of `taps` by `taps` bilinear samples of the frame.
2. Resampling: bilinear samples of the first stage's pixels.
3. Padding: the result is written at an offset in the output, and the remaining pixels are border.

Pixel centres have integer coordinates. A job of zeros reads nothing and gives black.
"""

import struct

# The addresses of the top left readable pixel and of a row index table (0 if none); the row, pixel and channel
# strides in bytes; the left, top, right and bottom of the readable region. Pixels outside it read as `fill`.
_SOURCE = "2q3i4i"
# The colours `fill` and `border`; the scale of planar output; whether it is RGB; whether the border repeats the edge.
_COLOURS = "3f3ff2i"
# For sampling and then for resampling: the first position, the step, and the minimum and maximum positions, in
# pixels. Then `taps`, and the offset and length of the result in the output.
_AXIS = "4f4f3i"
JOB_STRUCT = struct.Struct(f"={_SOURCE}{_COLOURS}{_AXIS}{_AXIS}")

# Offsets in 4-byte words.
STRIDES, BOUNDS, FILL, BORDER, SCALE, RGB, REPEATS, X_AXIS, Y_AXIS = 4, 7, 11, 14, 17, 18, 19, 20, 31
RESAMPLING, TAPS, OFFSET, LENGTH = 4, 8, 9, 10
JOB_BYTES = JOB_STRUCT.size

# Outputs: height x width x 3 in uint8, or 3 x height x width in floats.
PIXELS, FLOAT32_PLANES, FLOAT16_PLANES = range(3)
