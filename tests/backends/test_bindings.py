"""Checks every TensorRT name in edgekit's source against the installed bindings.

.ci/bindings runs this on each JetPack's TensorRT and on the latest release. The default run uses TensorRT for RTX.
"""

import ast
import ctypes
import functools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import edgekit.backends.trt
import edgekit.plugins
from edgekit.backends.trt.builder import find_tensorrt_module, load_builder
from edgekit.plugins.trt_fields import can_read_plugin_fields

pytestmark = pytest.mark.skipif(find_tensorrt_module() is None, reason="needs TensorRT or TensorRT for RTX")

SOURCES = [
    *Path(edgekit.backends.trt.__file__).parent.glob("*.py"),
    Path(edgekit.plugins.__file__).with_name("trt_plugins.py"),
]
MODULE_NAMES = {"trt", "module"}
# The TensorRT classes that an object may have, by its variable or function name in the source.
CLASSES = {
    "builder": ["Builder", "IExprBuilder"],
    "timing_cache": ["ITimingCache"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "context": ["IExecutionContext"],
    "engine": ["ICudaEngine"],
    "get_error": ["ParserError"],
    "get_plugin_registry": ["IPluginRegistry"],
    "get_tensor_dtype": ["DataType"],
    "given": ["PluginTensorDesc"],
    "network": ["INetworkDefinition"],
    "operation": ["DimensionOperation"],
    "parser": ["OnnxParser"],
    "profile": ["IOptimizationProfile"],
    "runtime": ["Runtime"],
    "runtime_cache": ["IRuntimeCache"],
}
# The source uses these names only with TensorRT for RTX.
RTX_ONLY = re.compile(r"ComputeCapability|compute_capabilit|[sS]pecialization|runtime_c|allocation_strategy")


@pytest.fixture(scope="module")
def trt():
    return load_builder().trt


def get_last_name(node):
    """Return the last name in `node`: "engine" for `self._engine`, and "get_error" for `parser.get_error(0)`."""
    if isinstance(node, ast.Call):
        return get_last_name(node.func)
    return getattr(node, "attr", getattr(node, "id", "")).lstrip("_")


def get_module_path(node):
    """Return ["BuilderFlag", "TF32"] for `self.trt.BuilderFlag.TF32`, or None if `node` is not under the module."""
    if not isinstance(node, ast.Attribute):
        return None
    if get_last_name(node.value) in MODULE_NAMES:
        return [node.attr]
    outer = get_module_path(node.value)
    return outer and [*outer, node.attr]


def get_owners_and_path(trt, node):
    """Return the TensorRT objects that may own the attribute `node`, and the attribute path from them."""
    if path := get_module_path(node):
        return [trt], path
    receiver = get_last_name(node.value)
    if receiver == "builder" and hasattr(load_builder(), node.attr):  # edgekit's own TensorRTBuilder.
        return [], []
    return [getattr(trt, name, None) for name in CLASSES.get(receiver, ())], [node.attr]


def accepts_arguments(function, call):
    """Return True if a signature in the pybind11 docstring of `function` matches the arguments of `call`."""
    signatures = re.findall(r"(?m)^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__ or "")
    if not signatures or any(isinstance(argument, ast.Starred) for argument in call.args):
        return True
    for signature in signatures:
        parameters = [text for text in re.split(r", (?=\w+: )", signature) if text and "self: " not in text]
        names = [text.split(":")[0] for text in parameters]
        required = {text.split(":")[0] for text in parameters if " = " not in text}
        passed_names = {*names[: len(call.args)], *(keyword.arg for keyword in call.keywords)}
        if len(call.args) <= len(names) and required <= passed_names <= set(names):
            return True
    return False


def find_invalid_uses(trt, source):
    """Return each attribute use in `source` that the bindings `trt` would reject."""
    tree = ast.parse(source)
    calls = {node.func: node for node in ast.walk(tree) if isinstance(node, ast.Call)}
    invalid_uses = []
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute):
            continue
        owners, path = get_owners_and_path(trt, node)
        text = f"{get_last_name(node.value)}.{node.attr}"
        if not owners or (RTX_ONLY.search(text) and trt.__name__ != "tensorrt_rtx"):
            continue
        members = [
            functools.reduce(lambda owner, name: getattr(owner, name, None), path, candidate)
            for candidate in owners
        ]
        members = [member for member in members if member is not None]
        if node in calls and node.attr != "__init__":
            functions = [member.__init__ if isinstance(member, type) else member for member in members]
            members = [function for function in functions if accepts_arguments(function, calls[node])]
        if not members:
            invalid_uses.append(text)
    return invalid_uses


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_every_name_exists_and_accepts_its_arguments(trt, path):
    assert find_invalid_uses(trt, path.read_text()) == []


def test_every_receiver_of_a_tensorrt_call_is_listed(trt):
    main_classes = (trt.Builder, trt.IBuilderConfig, trt.ICudaEngine, trt.IExecutionContext, trt.Runtime)
    distinctive_names = {
        name for candidate in main_classes for name in dir(candidate) if "_" in name.strip("_")
    }
    nodes = [node for path in SOURCES for node in ast.walk(ast.parse(path.read_text()))]
    receivers = {
        get_last_name(n.value) for n in nodes if isinstance(n, ast.Attribute) and n.attr in distinctive_names
    }
    assert {"builder", "context", "engine"} <= receivers <= {*CLASSES, *MODULE_NAMES, "self"}


@pytest.mark.parametrize(
    "line",
    [
        "self._trt.BuilderFlag.TF16",
        "engine.get_binding_shape(0)",  # TensorRT 8's.
        "plan.context.execute_async_v3()",
        "context.set_tensor_address(name, pointer=0)",
        "trt.OnnxParser(network)",
    ],
)
def test_an_invalid_use_is_detected(trt, line):
    assert find_invalid_uses(trt, line)


def test_plugin_fields_round_trip_through_the_installed_bindings(trt, monkeypatch):
    pytest.importorskip("numba")
    if not can_read_plugin_fields(trt):
        assert not np.__version__.startswith("1."), "every JetPack must accept plugins under its NumPy 1"
        assert not load_builder().supports_plugins
        pytest.skip("these bindings misread plugin fields under NumPy 2")
    from edgekit.plugins.operators import DeformConv
    from edgekit.plugins.trt_plugins import register_plugins

    # The real registry is in the runtime, which .ci/bindings does not have.
    registry = SimpleNamespace(register_creator=lambda creator, namespace: True)
    monkeypatch.setattr(trt, "get_plugin_registry", lambda: registry)
    creator = next(
        candidate for candidate in register_plugins.__wrapped__(trt) if candidate.kind is DeformConv
    )
    expected = DeformConv((3, 5), (2, 1), (1, 2, 1, 2), offset_group=4)
    arrays = {name: np.array(value, np.int32, ndmin=1) for name, value in vars(expected).items()}
    fields = [trt.PluginField(name, array, trt.PluginFieldType.INT32) for name, array in arrays.items()]
    create_plugin = functools.partial(trt.IPluginCreatorV3One.create_plugin, creator, "layer")
    plugin = create_plugin(trt.PluginFieldCollection(fields), trt.TensorRTPhase.BUILD).clone()
    # TensorRT takes a reference to each clone, which 10.3's destructor drops whether it was taken or not.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(plugin))
    assert create_plugin(plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME).op == expected
