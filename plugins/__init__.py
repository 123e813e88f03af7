"""Deformable convolution and RoI pooling: kernels, TensorRT plugins and ONNX graph passes.

Names are imported on first use, so the graph passes work where Numba is not installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from edgekit.plugins.functional import deform_conv2d as deform_conv2d
    from edgekit.plugins.functional import deform_psroi_pool as deform_psroi_pool
    from edgekit.plugins.functional import deform_roi_pool as deform_roi_pool
    from edgekit.plugins.lowering import lower_deformable as lower_deformable
    from edgekit.plugins.nodes import FP32_SCOPE as FP32_SCOPE
    from edgekit.plugins.normalize import normalize_deformable as normalize_deformable
    from edgekit.plugins.routing import route_to_plugins as route_to_plugins
    from edgekit.plugins.routing import uses_plugins as uses_plugins
    from edgekit.plugins.trt_plugins import register_plugins as register_plugins

_MODULES = {
    "FP32_SCOPE": "nodes",
    "deform_conv2d": "functional",
    "deform_psroi_pool": "functional",
    "deform_roi_pool": "functional",
    "lower_deformable": "lowering",
    "normalize_deformable": "normalize",
    "register_plugins": "trt_plugins",
    "route_to_plugins": "routing",
    "uses_plugins": "routing",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
