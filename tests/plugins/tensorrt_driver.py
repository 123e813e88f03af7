"""Calls the plugins as TensorRT would, since TensorRT for RTX cannot put one into an engine."""

import importlib
import importlib.util

import numpy as np
import onnx_ir as ir
import pytest

from edgekit import plugins
from tests.plugins.cases import create_case_model


def import_tensorrt():
    for name in ("tensorrt", "tensorrt_rtx"):
        if importlib.util.find_spec(name):
            return importlib.import_module(name)
    pytest.skip("needs tensorrt or tensorrt_rtx")


def create_routed_node(case):
    model = create_case_model(case)
    assert plugins.route_to_plugins(model) == 1
    return next(node for node in model.graph if node.domain)


def create_plugin(trt, node):
    """Create the plugin for `node` through the registry, from the attributes that its creator declares."""
    plugins.register_plugins(trt)
    address = (node.attributes[name].value for name in ("plugin_version", "plugin_namespace"))
    creator = trt.get_plugin_registry().get_creator(node.op_type, *address)
    arrays = {}
    for field in creator.field_names:
        attribute = node.attributes[field.name]
        is_float = attribute.type == ir.AttributeType.FLOAT
        assert field.type == (trt.PluginFieldType.FLOAT32 if is_float else trt.PluginFieldType.INT32)
        arrays[field.name] = (
            np.array(attribute.value, np.float32 if is_float else np.int32, ndmin=1),
            field.type,
        )
    fields = [trt.PluginField(name, *typed) for name, typed in arrays.items()]
    collection = trt.PluginFieldCollection(fields)
    return trt.IPluginCreatorV3One.create_plugin(creator, node.name, collection, trt.TensorRTPhase.BUILD)


def reload_plugin(trt, plugin):
    """Return the copy of `plugin` that an execution context would get from a serialised engine."""
    creator = trt.get_plugin_registry().get_creator(plugin.plugin_name, plugin.plugin_version)
    built = plugin.clone()
    fields = built.get_fields_to_serialize()
    loaded = trt.IPluginCreatorV3One.create_plugin(creator, "layer", fields, trt.TensorRTPhase.RUNTIME)
    return loaded.attach_to_context(None)


def describe_tensor(trt, shape, dtype=np.float32):
    description = trt.PluginTensorDesc()
    description.dims, description.format = trt.Dims(list(shape)), trt.TensorFormat.LINEAR
    description.type = {"float32": trt.float32, "float16": trt.float16, "int8": trt.int8}[
        np.dtype(dtype).name
    ]
    return description
