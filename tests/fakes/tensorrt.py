"""A fake TensorRT, which runs engines with ONNX Runtime in the memory and streams of the fake CUDA driver."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from edgekit.graphs.editing import get_input_specs

# TensorRT's type name and NumPy's type code, by ONNX element type.
_DTYPES = {1: ("FLOAT", "f4"), 2: ("UINT8", "u1"), 6: ("INT32", "i4"), 7: ("INT64", "i8"), 10: ("HALF", "f2")}


class FakeBuilder:
    """Replaces `TensorRTBuilder`. An engine is the serialised ONNX graph, then one byte: its maximum batch size.

    A test may replace `distort(name, array)`, which is applied to every output.
    """

    logger, supports_plugins, supports_int8 = None, False, True

    def __init__(self, driver):
        self.description = "fake 1"
        self.build_count = 0
        self.distort_output = lambda name, array: array
        self.trt = SimpleNamespace(
            Runtime=lambda logger: SimpleNamespace(
                deserialize_cuda_engine=lambda blob: FakeEngine(blob, driver, self)
            ),
            IProfiler=object,
            TensorIOMode=SimpleNamespace(OUTPUT="out"),
            ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        )

    def build(self, graph, dims, timings, available_bytes=None):
        self.build_count += 1
        return graph + bytes([next(iter(dims.values()), (1, 1, 1))[2]]), b"timings"


class FakeEngine:
    device_memory_size_v2 = 64

    def __init__(self, blob, driver, builder):
        self.driver = driver
        self.builder = builder
        self.output_shapes = {}
        content, self.max_batch_size = blob[:-1], blob[-1]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(content, options)
        graph = onnx.load_from_string(content).graph
        self.types = {
            value.name: _DTYPES[value.type.tensor_type.elem_type] for value in (*graph.input, *graph.output)
        }
        self.inputs = {name: list(spec.shape) for name, spec in get_input_specs(content).items()}
        self.num_io_tensors = len(self.types)

    def get_tensor_name(self, index):
        return list(self.types)[index]

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name=self.types[name][0])

    def get_tensor_mode(self, name):
        return "in" if name in self.inputs else "out"

    def get_tensor_profile_shape(self, name, profile):
        return [(batch, *self.inputs[name][1:]) for batch in (1, 1, self.max_batch_size)]

    def create_execution_context(self, strategy):
        return FakeContext(self)


class FakeContext:
    profiler = None

    def __init__(self, engine):
        self.engine = engine
        self.shapes, self.addresses = {}, {}
        self.scratch = None

    def set_tensor_address(self, name, address):
        assert address % 256 == 0
        self.addresses[name] = address

    def set_device_memory(self, pointer, size):
        self.scratch = self.engine.driver.view(pointer, size, "u1")

    def set_input_shape(self, name, shape):
        self.shapes[name] = shape
        return 1 <= shape[0] <= self.engine.max_batch_size and list(shape[1:]) == self.engine.inputs[name][1:]

    def get_tensor_shape(self, name):
        if name not in self.shapes:
            cached_shapes = self.engine.output_shapes
            key = tuple(self.shapes.items())
            if key not in cached_shapes:
                zeros = {n: np.zeros(self.shapes[n], self.engine.types[n][1]) for n in self.engine.inputs}
                cached_shapes[key] = {n: array.shape for n, array in self._run_session(zeros).items()}
            self.shapes |= cached_shapes[key]
        return self.shapes[name]

    def execute_async_v3(self, stream):
        assert self.scratch is not None
        engine = self.engine
        views = {
            name: engine.driver.view(self.addresses[name], self.get_tensor_shape(name), dtype)
            for name, (_, dtype) in engine.types.items()
        }

        def run_engine():
            for name, array in self._run_session({name: views[name] for name in engine.inputs}).items():
                views[name][...] = engine.builder.distort_output(name, array)

        engine.driver.enqueue(run_engine, stream)
        if self.profiler:
            self.profiler.report_layer_time("whole graph", 1.5)
        return True

    def _run_session(self, feeds):
        names = [output.name for output in self.engine.session.get_outputs()]
        return dict(zip(names, self.engine.session.run(names, feeds), strict=True))
