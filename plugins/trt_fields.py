"""Detection of TensorRT bindings that corrupt plugin fields."""

from typing import Any

import numpy as np


def can_read_plugin_fields(trt: Any) -> bool:
    """Return True if the TensorRT module `trt` preserves the values of an array in a plugin field.

    Under NumPy 2, TensorRT 10.3's bindings repeat the first element, so a 3x5 kernel would become 3x3.
    """
    values = np.array([1, 2], np.int32)
    return bool(np.array_equal(trt.PluginField("trial", values, trt.PluginFieldType.INT32).data, values))
