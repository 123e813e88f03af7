"""TensorRT `IPluginV3` plugins that launch the CUDA kernels.

The classes derive from those of the TensorRT module in use, so they are defined at registration.
"""

from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from edgekit.plugins import cuda_launch
from edgekit.plugins.operators import (
    DeformConv,
    Operator,
    Shape,
    from_attributes,
    get_allowed_dtypes,
    to_attributes,
)
from edgekit.plugins.routing import PLUGIN_NAMES, PLUGIN_VERSION
from edgekit.plugins.trt_fields import can_read_plugin_fields


@cache
def register_plugins(trt: ModuleType) -> tuple[Any, ...]:
    """Register the plugins with `trt`, the `tensorrt` or `tensorrt_rtx` module, and return their creators.

    Call it before parsing a graph or loading an engine. Repeated calls have no effect. The cache keeps the
    creators alive, since the registry holds no reference to them.
    """
    if not can_read_plugin_fields(trt):
        raise RuntimeError(
            f"TensorRT {trt.__version__} misreads plugin settings under this NumPy: install numpy<2"
        )
    creator_class = _define_creator_class(trt, _define_plugin_class(trt))
    creators = tuple(creator_class(operator_class) for operator_class in PLUGIN_NAMES)
    for creator in creators:
        if not trt.get_plugin_registry().register_creator(creator, ""):
            raise RuntimeError(f"expected TensorRT to register {creator.name}, but the name is taken")
    return creators


def _define_creator_class(trt: Any, plugin_class: type) -> type:
    class DeformPluginCreator(trt.IPluginCreatorV3One):
        def __init__(self, operator_class: Any) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.kind = operator_class
            self.name = PLUGIN_NAMES[operator_class]
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = ""
            empty = {
                field.name: _create_field_array([], field.type is float) for field in fields(operator_class)
            }
            self.fields = _PluginFields(trt, empty)
            self.field_names = self.fields.collection

        def create_plugin(self, name: str, field_collection: Any, phase: Any) -> Any:
            return plugin_class(
                from_attributes(self.kind, {field.name: field.data for field in field_collection})
            )

    return DeformPluginCreator


def _define_plugin_class(trt: Any) -> type:
    bases = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)
    type_names = {trt.float32: "float32", trt.float16: "float16"}

    class DeformPlugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        """Inputs are (input, offset, [mask]) for a convolution's columns, (input, rois, [offset]) to pool."""

        def __init__(self, op: Operator) -> None:
            for base in bases:
                base.__init__(self)
            self.op = op
            self.plugin_name = PLUGIN_NAMES[type(op)]
            self.plugin_version = PLUGIN_VERSION
            self.plugin_namespace = ""
            self.num_outputs = 1
            self.launches: dict[tuple[cuda_launch.TensorArgument, ...], cuda_launch.Launch] = {}
            values = to_attributes(op).items()
            self.fields = _PluginFields(
                trt, {name: _create_field_array(v, isinstance(v, float)) for name, v in values}
            )

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        def clone(self) -> Any:
            return DeformPlugin(self.op)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields.collection

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [input_types[0]]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            op = self.op
            operation = trt.DimensionOperation
            input, second = inputs[:2]
            if isinstance(op, DeformConv):
                channels = builder.operation(operation.PROD, input[1], builder.constant(op.taps))
                return [trt.DimsExprs([input[0], channels, second[2], second[3]])]
            channels = builder.operation(operation.FLOOR_DIV, input[1], builder.constant(op.group_size**2))
            return [trt.DimsExprs([second[0], channels, *map(builder.constant, op.output_size)])]

        def supports_format_combination(self, position: int, in_out: Sequence[Any], num_inputs: int) -> bool:
            description = in_out[position].desc
            features = type_names.get(in_out[0].desc.type)
            if description.format != trt.TensorFormat.LINEAR or features is None:
                return False
            other_inputs = ("offset", "mask") if isinstance(self.op, DeformConv) else ("rois", "offset")
            name = ("input", *other_inputs)[position] if position < num_inputs else "output"
            return type_names.get(description.type) in get_allowed_dtypes(name, features)

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            self.validate_inputs([tensor.desc for tensor in inputs])

        def set_tactic(self, tactic: int) -> None:
            """Do nothing: there is only the default tactic, but the bindings require this method."""

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            self.validate_inputs(inputs)
            # A kernel must not be loaded while a graph is being captured.
            if launch := self.get_launch([*outputs, *inputs]):
                launch.load()

        def enqueue(
            self,
            input_desc: Sequence[Any],
            output_desc: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            if launch := self.get_launch([*output_desc, *input_desc]):
                launch.run([*outputs, *inputs], stream)

        def validate_inputs(self, inputs: Sequence[Any]) -> None:
            if len(inputs) not in (2, 3):
                raise ValueError(f"{self.plugin_name}: expected 2 or 3 inputs, got {len(inputs)}")
            get_shape = (
                self.op.get_columns_shape if isinstance(self.op, DeformConv) else self.op.get_output_shape
            )
            get_shape(*map(_get_tensor_shape, inputs))

        def get_launch(self, descriptions: Sequence[Any]) -> cuda_launch.Launch | None:
            """Return the launch for the `descriptions` of (output, *inputs), or None if the output is empty."""
            tensors = tuple(
                cuda_launch.TensorArgument(slot, _get_tensor_shape(tensor), np.dtype(type_names[tensor.type]))
                for slot, tensor in enumerate(descriptions)
            )
            if not tensors[0].size:
                return None
            if tensors not in self.launches:
                prepare: Any = (
                    cuda_launch.sample_columns if isinstance(self.op, DeformConv) else cuda_launch.pool_bins
                )
                self.launches = {tensors: prepare(self.op, *tensors)}
            return self.launches[tensors]

    return DeformPlugin


class _PluginFields:
    """Owns a field collection and its arrays, since TensorRT copies neither names nor values."""

    def __init__(self, trt: Any, arrays: dict[str, np.ndarray]) -> None:
        field_types = {"int32": trt.PluginFieldType.INT32, "float32": trt.PluginFieldType.FLOAT32}
        self.arrays = arrays
        self.fields = [
            trt.PluginField(name, array, field_types[array.dtype.name]) for name, array in arrays.items()
        ]
        self.collection = trt.PluginFieldCollection(self.fields)


def _create_field_array(value: Any, is_float: bool) -> np.ndarray:
    return np.array(value, np.float32 if is_float else np.int32, ndmin=1)


def _get_tensor_shape(tensor: Any) -> Shape:
    return tuple(None if size < 0 else size for size in tensor.dims)
