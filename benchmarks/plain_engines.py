"""Baseline runners for a PyTorch module, written without edgekit's optimisations. They take and return tensors."""

import copy
import io
import warnings
from collections.abc import Callable

import onnx
import onnxruntime
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from torch import Tensor, nn

from edgekit.backends.onnxrt import get_default_thread_count
from edgekit.backends.trt.builder import load_builder

TorchRunner = Callable[..., tuple[Tensor, ...]]


def _as_tuple(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def create_eager_runner(module: nn.Module, device: str) -> TorchRunner:
    torch.set_num_threads(get_default_thread_count())
    torch.backends.cudnn.benchmark = True
    module = copy.deepcopy(module).to(device).eval()

    @torch.inference_mode()
    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = _as_tuple(module(*(x.to(device) for x in inputs)))
        if device == "cuda":
            torch.cuda.synchronize()
        return outputs

    return run


def export_plain_onnx(module: nn.Module, example_inputs: tuple[Tensor, ...]) -> bytes:
    buffer = io.BytesIO()
    names = [f"input{index}" for index in range(len(example_inputs))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(),
            example_inputs,
            buffer,
            dynamo=False,
            opset_version=17,
            input_names=names,
        )
    return buffer.getvalue()


def create_onnxruntime_runner(graph: bytes) -> TorchRunner:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_default_thread_count()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        feeds = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feeds)))

    return run


def export_plain_fp16(module: nn.Module, example_inputs: tuple[Tensor, ...]) -> bytes:
    """Export as `trtexec --fp16` would: every layer is FP16, and inputs and outputs keep their types."""
    graph = onnx.load_from_string(export_plain_onnx(module, example_inputs))
    return convert_float_to_float16(graph, keep_io_types=True, op_block_list=[]).SerializeToString()


def create_tensorrt_runner(module: nn.Module, example_inputs: tuple[Tensor, ...]) -> TorchRunner:
    """Build an FP16 engine with static shapes and preallocated buffers. Example inputs on the GPU are not copied."""
    builder = load_builder()
    host_inputs = tuple(x.cpu() for x in example_inputs)
    with torch.no_grad():
        outputs = tuple(x.cuda().contiguous() for x in _as_tuple(module.eval()(*host_inputs)))
    inputs = tuple(x.cuda().contiguous() for x in example_inputs)
    runtime = builder.trt.Runtime(builder.logger)
    engine = runtime.deserialize_cuda_engine(builder.build(export_plain_fp16(module, host_inputs), {})[0])
    context = engine.create_execution_context()
    stream = torch.cuda.Stream()
    for index, tensor in enumerate((*inputs, *outputs)):
        context.set_tensor_address(engine.get_tensor_name(index), tensor.data_ptr())

    def run(*values: Tensor, _keep_alive: object = (runtime, engine)) -> tuple[Tensor, ...]:
        with torch.cuda.stream(stream):
            for input_buffer, value in zip(inputs, values, strict=True):
                if value is not input_buffer:
                    input_buffer.copy_(value)
        if not context.execute_async_v3(stream.cuda_stream):
            raise SystemExit("TensorRT could not run the plain export")
        stream.synchronize()
        return outputs

    return run


def get_baseline_factories(backend: str) -> dict[str, Callable[[nn.Module, tuple[Tensor, ...]], TorchRunner]]:
    """Return the two baselines for `backend`. Each factory takes a module and example inputs, and returns a runner."""
    on_gpu = backend == "tensorrt"
    return {
        "eager PyTorch": lambda module, example_inputs: create_eager_runner(
            module, "cuda" if on_gpu else "cpu"
        ),
        "plain export": create_tensorrt_runner
        if on_gpu
        else lambda module, example_inputs: create_onnxruntime_runner(
            export_plain_onnx(module, example_inputs)
        ),
    }
