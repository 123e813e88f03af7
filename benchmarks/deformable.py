"""Deformable 3x3 convolution (v2) against torchvision, ONNX Runtime and an ordinary convolution.

    python -m benchmarks.deformable

Prints a CPU table, and a GPU table if PyTorch sees a GPU. It needs torch, torchvision and Numba.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numba
import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import torch
import torchvision
import typer
from onnx import helper

from edgekit import timing
from edgekit.plugins import deform_conv2d, lower_deformable

# The pause lets one implementation's threads stop spinning before the next starts.
benchmark = partial(timing.measure_latencies, seconds=0.5, pause=0.1)


@dataclass(frozen=True)
class LayerSpec:
    name: str
    input_channels: int
    output_channels: int
    size: tuple[int, int]
    groups: int = 1

    def __str__(self) -> str:
        return (
            f"{self.name} | {self.input_channels} to {self.output_channels}, {self.size[0]} x {self.size[1]}"
        )

    def generate_arrays(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        shape = (self.output_channels, self.input_channels // self.groups, 3, 3)
        arrays = {
            "input": rng.normal(0, 1, (1, self.input_channels, *self.size)),
            "weight": rng.normal(0, np.prod(shape[1:]) ** -0.5, shape),
            "offset": rng.normal(0, 2, (1, 18, *self.size)),
            "bias": rng.normal(0, 1, self.output_channels),
            "mask": rng.random((1, 9, *self.size)),
        }
        return {name: array.astype(np.float32) for name, array in arrays.items()}


LAYERS = [
    LayerSpec("CenterNet DLA-34", 64, 64, (128, 128)),
    LayerSpec("CenterNet DLA-34", 128, 64, (64, 64)),
    LayerSpec("CenterNet DLA-34", 256, 256, (32, 32)),
    LayerSpec("CenterNet DLA-34", 512, 256, (16, 16)),
    LayerSpec("ResNet-50 stage 4, 224 px", 256, 256, (14, 14)),
    LayerSpec("ResNet-50 stage 5, 224 px", 512, 512, (7, 7)),
    LayerSpec("ResNet-50 stage 5, 800 x 1344", 512, 512, (25, 42)),
    LayerSpec("ResNeXt-101 stage 4, 32 groups", 512, 512, (50, 84), groups=32),
]


def create_session(
    layer: LayerSpec, op_type: str, arrays: dict[str, np.ndarray], lower: bool = False
) -> Callable:
    """Return a call that runs `op_type` in ONNX Runtime. The weights are initializers, so it can prepack them."""
    initializers = [onnx.numpy_helper.from_array(arrays[name], name) for name in ("weight", "bias")]
    feeds = {name: array for name, array in arrays.items() if name not in ("weight", "bias")}
    *inputs, output = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in [*((name, array.shape) for name, array in feeds.items()), ("output", None)]
    )
    node = helper.make_node(op_type, list(arrays), ["output"], pads=[1] * 4, group=layer.groups)
    graph = helper.make_graph([node], op_type, inputs, [output], initializers)
    model = ir.from_proto(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9))
    if lower:
        lower_deformable(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = numba.get_num_threads(), 3
    inference_session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return lambda: inference_session.run(None, feeds)[0]


def require_close(actual: Any, expected: Any, tolerance: float) -> None:
    error = float(abs(actual - expected).max() / abs(expected).max())
    if not error <= tolerance:
        raise SystemExit(f"results differ from torchvision's by {error:.1e} of the maximum")


def measure_cpu_row(layer: LayerSpec) -> dict[str, str]:
    arrays = layer.generate_arrays()
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    implementations = {
        "edgekit": lambda: deform_conv2d(**arrays, padding=1),
        "torchvision": lambda: torchvision.ops.deform_conv2d(**tensors, padding=1).numpy(),
        "ONNX Runtime": create_session(layer, "DeformConv", arrays),
        "Lowered graph": create_session(layer, "DeformConv", arrays, lower=True),
    }
    for call in implementations.values():
        require_close(call(), implementations["torchvision"](), 1e-4)
    ordinary = create_session(layer, "Conv", {name: arrays[name] for name in ("input", "weight", "bias")})
    return format_comparison(benchmark(implementations | {"Ordinary": ordinary}))


def measure_gpu_row(layer: LayerSpec) -> dict[str, str]:
    """Measure FP16 kernel time, which is the cost in a CUDA graph, and then end-to-end calls from Python.

    The target speed-ups over torchvision are 3x in kernel time on half of the layers, 2x on all, and 1x end to end.
    """
    tensors = {name: torch.from_numpy(array).cuda().half() for name, array in layer.generate_arrays().items()}
    input, weight = (tensors[name].to(memory_format=torch.channels_last) for name in ("input", "weight"))
    implementations = {
        "edgekit": lambda: deform_conv2d(**tensors, padding=1),
        "torchvision": lambda: torchvision.ops.deform_conv2d(**tensors, padding=1),
        "Ordinary": lambda: torch.conv2d(input, weight, tensors["bias"], padding=1, groups=layer.groups),
    }
    fp32_tensors = {name: tensor.float() for name, tensor in tensors.items()}
    actual = torch.as_tensor(implementations["edgekit"](), device="cuda").float()
    require_close(actual, torchvision.ops.deform_conv2d(**fp32_tensors, padding=1), 2e-3)
    end_to_end_ms = benchmark(
        {name: partial(call_and_synchronize, implementations[name]) for name in ("edgekit", "torchvision")}
    )
    kernel_cells = format_comparison(
        {name: measure_kernel_ms(call) for name, call in implementations.items()}
    )
    return kernel_cells | {
        f"Whole call: {name}": cell for name, cell in format_comparison(end_to_end_ms).items()
    }


def call_and_synchronize(call: Callable) -> None:
    call()
    torch.cuda.synchronize()


def measure_kernel_ms(call: Callable, repeats: int = 50) -> float:
    """Return the mean kernel time from the profiler. A captured graph would omit kernels on the default stream."""
    call_and_synchronize(call)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(repeats):
            call_and_synchronize(call)
    return sum(event.self_device_time_total for event in profiler.key_averages()) / repeats / 1e3


def format_comparison(times: dict[str, float]) -> dict[str, str]:
    edgekit_ms = times.pop("edgekit")
    return {"edgekit": f"{edgekit_ms:.3g}"} | {
        name: f"{ms:.3g} ({ms / edgekit_ms:.2f}x)" for name, ms in times.items()
    }


def print_layer_table(title: str, measure_row: Callable[[LayerSpec], dict[str, str]]) -> None:
    print(f"\n{title}. Milliseconds, and in brackets the multiple of edgekit's time.\n")
    for layer in LAYERS:
        cells = measure_row(layer)
        if layer is LAYERS[0]:
            print(f"| Network | Channels, size | {' | '.join(cells)} |\n{'|---' * (len(cells) + 2)}|")
        print(f"| {layer} | {' | '.join(cells.values())} |", flush=True)


def main(cpu: bool = True) -> None:
    torch.set_num_threads(numba.get_num_threads())
    torch.backends.cudnn.benchmark = True
    print(
        ", ".join(f"{module.__name__} {module.__version__}" for module in (torchvision, onnxruntime, numba))
    )
    with torch.inference_mode():
        if cpu:
            print_layer_table(f"CPU, FP32, {numba.get_num_threads()} threads", measure_cpu_row)
        if torch.cuda.is_available():
            print_layer_table(f"{torch.cuda.get_device_name()}, FP16", measure_gpu_row)


if __name__ == "__main__":
    typer.run(main)
