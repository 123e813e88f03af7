import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

import edgekit
from edgekit import EdgekitError
from edgekit.backends.onnxrt import load_graph
from edgekit.backends.specs import TENSORRT
from edgekit.backends.trt.gpu import Gpu
from edgekit.export.onnx_import import export_onnx
from edgekit.validation.tensorrt import select_engines
from tests.support import assert_close, run_cli_json

RANDOM = np.random.default_rng(0)
SHAPES = "[shapes]\nN = [1, 2, 4]\n"
PIXELS = '[pixels]\norder = "rgb"\nwhite = 1\nmean = [0.4, 0.5, 0.6]\nstd = [0.2, 0.3, 0.4]\n'
WEIGHTS = {"w": (8, 3, 3, 3), "wo": (18, 8, 3, 3), "wd": (8, 8, 3, 3), "scale": (16,)}
DEFORM = {
    "onnx": "DeformConv<pads = [1, 1, 1, 1]>(a, wd, offset)",
    "mmcv": "mmcv.MMCVDeformConv2d<stride = [1, 1], padding = [1, 1], dilation = [1, 1], "
    "groups = 1, deform_groups = 1>(a, offset, wd)",
}
ARRAYS = {name: (RANDOM.normal(size=shape) / 6).astype(np.float32) for name, shape in WEIGHTS.items()}


def save_model(directory, body, opset=20, settings=SHAPES, shape="N, 8, 16, 16"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": {opset}, "mmcv": 1]>
        g (float[N, 3, 16, 16] x) => (float[{shape}] y) <int64[1] axes = {{1}}> {{
            a = Conv<pads = [1, 1, 1, 1]>(x, w)
            {body}
        }}
    """)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in ARRAYS.items())
    directory.mkdir(exist_ok=True)
    onnx.save(model, directory / "model.onnx")
    (directory / "settings.toml").write_text(settings)
    return directory / "model.onnx"


def export_saved_model(directory, **options):
    return export_onnx(
        directory / "model.onnx", directory / "bundle", settings=directory / "settings.toml", **options
    )


def save_deformable_model(directory, kind, **options):
    return save_model(directory, f"offset = Conv<pads = [1, 1, 1, 1]>(a, wo)\ny = {DEFORM[kind]}", **options)


@pytest.mark.parametrize(("kind", "opset"), [("onnx", 19), ("mmcv", 11)])
def test_deformable_nodes_are_lowered_to_opset_17_and_take_frames(tmp_path, kind, opset):
    if not any(kernel.op_name == "DeformConv" for kernel in get_all_opkernel_def()):
        pytest.skip("this ONNX Runtime has no DeformConv to compare with")
    reference = load_graph(save_deformable_model(tmp_path / "reference", "onnx").read_bytes())
    save_deformable_model(tmp_path, kind, opset=opset, settings=SHAPES + PIXELS)
    bundle = export_saved_model(tmp_path, precision="fp16")
    assert {(v.form, v.precision) for v in TENSORRT.get_candidates(bundle, "main")} == {
        ("standard", "fp16"),
        ("plugin", "fp16"),
    }
    model = onnx.load(bundle.path / "main.standard.fp16.onnx")
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 17)]
    frames = RANDOM.integers(0, 256, (3, 16, 16, 3), np.uint8)
    nchw = (
        ((frames[..., ::-1] / 255 - (0.4, 0.5, 0.6)) / (0.2, 0.3, 0.4))
        .transpose(0, 3, 1, 2)
        .astype(np.float32)
    )
    with edgekit.load(bundle.path, "onnxruntime") as loaded:
        assert_close(loaded.run({"x": frames})["y"], reference({"x": nchw})["y"])
        for invalid_inputs in ({"x": nchw}, {"x": np.concatenate([frames, frames])}, {"z": frames}):
            with pytest.raises(EdgekitError, match=r"x: uint8 \[N, 16, 16, 3\]; N from 1 to 4"):
                loaded.run(invalid_inputs)


def test_faulty_plugin_engine_falls_back_to_the_lowered_graph(tmp_path, fake_builder, caplog):
    pytest.importorskip("numba")
    save_deformable_model(tmp_path, "onnx")
    build = fake_builder.build
    fake_builder.supports_plugins, fake_builder.register_plugins = True, lambda: None

    def build_with_faulty_plugins(graph, dims, timings, available_bytes):
        if b"EdgekitDeformColumns" in graph:
            graph, fake_builder.distort_output = (
                (tmp_path / "bundle" / "main.standard.fp32.onnx").read_bytes(),
                lambda name, y: y * 1.1,
            )
        return build(graph, dims, timings)

    fake_builder.build = build_with_faulty_plugins
    (report,) = select_engines(export_saved_model(tmp_path), fake_builder, Gpu()).values()
    assert [result.variant.form for result in report.results if not result.failure] == ["standard"]
    assert "plugin) is dropped" in caplog.text and "wrong results" in caplog.text


def test_newer_operators_are_rewritten(tmp_path):
    body = """
        b = Gelu(a)
        c = Gelu<approximate = "tanh">(b)
        d = LayerNormalization(c, scale)
        e, f, g = Split<num_outputs = 3, axis = 1>(d)
        h = ReduceMean(g, axes)
        i = Mish(a)
        y = Add(i, h)
    """
    original = load_graph(save_model(tmp_path, body).read_bytes())
    bundle, feeds = export_saved_model(tmp_path), {"x": RANDOM.normal(size=(1, 3, 16, 16)).astype(np.float32)}
    assert not {"Gelu", "LayerNormalization", "Mish"} & {
        n.op_type for n in onnx.load(bundle.path / "main.fp32.onnx").graph.node
    }
    assert_close(load_graph(bundle.read("main.fp32.onnx"))(feeds)["y"], original(feeds)["y"])


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ('["mine"] y = mmcv.Mystery(a)', SHAPES, "Mystery node 'mine'.*domain mmcv"),
        (
            '["pool"] y = AveragePool<kernel_shape = [1, 1], dilations = [2, 2]>(a)',
            SHAPES,
            "'pool'.*dilations",
        ),
        ("y = Relu(a)", "", "leaves these sizes open.*N"),
        ("y = Relu(a)", "[shapes]\nN = [4, 2, 1]", "three rising sizes"),
        ("y = Relu(a)", SHAPES + "[pixels]\nwhite = 1", "does not state order"),
    ],
)
def test_unsupported_graphs_and_settings_are_rejected_with_their_cause(tmp_path, body, settings, message):
    save_model(tmp_path, body, settings=settings)
    with pytest.raises(EdgekitError, match=message):
        export_saved_model(tmp_path)
    assert not (tmp_path / "bundle").exists()


@pytest.mark.slow
def test_a_whole_deformable_resnet_exports_quantises_builds_and_profiles(tmp_path):
    torch = pytest.importorskip("torch")
    from edgekit.backends.trt.builder import find_tensorrt_module
    from edgekit.calib.pipeline import quantize
    from edgekit.export.modules import export_module
    from tests.export.resnet import create_deformable_resnet50

    network, image = create_deformable_resnet50(), torch.rand(1, 3, 96, 96)
    (tmp_path / "settings.toml").write_text("[shapes]\nbatch = [1, 1, 2]")
    export_module(
        network,
        {"image": image},
        tmp_path / "fp32",
        dynamic={"image": {0: "batch"}},
        settings=tmp_path / "settings.toml",
    )
    pair = torch.rand(2, 3, 96, 96)
    with edgekit.load(tmp_path / "fp32", "onnxruntime") as loaded, torch.no_grad():
        assert_close(loaded.run({"image": pair.numpy()})["output"], network(pair).numpy())
    result = quantize(
        tmp_path / "fp32", (torch.rand(3, 96, 96) for _ in range(16)), tmp_path / "int8", method="minmax"
    )
    layers = result.results[1].quantiser.layers
    assert len(layers) == 53 and not any("offset" in name for name in layers)
    assert run_cli_json("profile", tmp_path / "int8", "--runs", 3)["p50_ms"] > 0
    if find_tensorrt_module():
        assert "int8" in {
            engine["precision"] for engine in run_cli_json("build", tmp_path / "int8", "--dry-run")["engines"]
        }


def test_a_module_with_torchvisions_layer(tmp_path):
    torch = pytest.importorskip("torch")
    ops = pytest.importorskip("torchvision.ops", reason="needs torchvision, which edgekit does not depend on")
    from edgekit.export.modules import export_module

    class TorchvisionDeformableNetwork(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.offset, self.layer = torch.nn.Conv2d(3, 18, 3), ops.DeformConv2d(3, 8, 3, bias=False)

        def forward(self, image):
            return self.layer(image, self.offset(image))

    network, image = TorchvisionDeformableNetwork(), torch.rand(1, 3, 20, 24)
    export_module(network, {"image": torch.rand_like(image)}, tmp_path / "bundle", precision="fp16")
    assert network.training
    with edgekit.load(tmp_path / "bundle", "onnxruntime") as loaded, torch.no_grad():
        assert_close(loaded.run({"image": image.numpy()})["output"], network(image).numpy())


def test_dynamic_sizes_are_reported_by_input_and_axis(tmp_path):
    save_model(tmp_path, "y = Relu(a)", settings="")
    with pytest.raises(EdgekitError, match=r"`x` \[N, 3, 16, 16\], where N is axis 0"):
        export_saved_model(tmp_path)


def test_data_dependent_size_is_detected(tmp_path):
    body = "found = NonZero(a)\nindices = Cast<to = 1>(found)\n"
    save_model(tmp_path, body + "y = Identity(indices)", shape="4, M")
    with pytest.raises(EdgekitError, match="NonZero .* depends on the data, and so does the output `y`"):
        export_saved_model(tmp_path)
    messages = []
    save_model(tmp_path, body + "y = ReduceMax(indices, axes)", shape="4, 1")
    export_saved_model(tmp_path, log=messages.append)
    assert "without non-maximum suppression" in "".join(messages)


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (3, 16, 16)])
def test_a_modules_example_image_is_not_stored(tmp_path, shape):
    torch = pytest.importorskip("torch")
    from edgekit.export.modules import export_module

    image = torch.rand(shape, generator=torch.manual_seed(0))
    bundle = export_module(torch.nn.Conv2d(3, 4, 3), {"input": image}, tmp_path / "bundle")
    assert image.numpy().tobytes() not in bundle.read("main.probes.npz")
