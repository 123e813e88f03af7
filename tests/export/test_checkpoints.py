import collections
import os

import numpy as np
import pytest

from edgekit import EdgekitError

torch = pytest.importorskip("torch")

from edgekit.export.checkpoints import load_state_dict_strictly, read_state_dict  # noqa: E402
from edgekit.export.networks import load_network  # noqa: E402


@pytest.fixture(scope="module")
def tensors():
    return dict(load_network("siamfc_res22").network.state_dict())


def save_and_load(content, tmp_path, **options):
    torch.save(content, tmp_path / "weights.pth", **options)
    return load_network("siamfc_res22", str(tmp_path / "weights.pth"))


def compile_module(module):
    return torch.compile(module, backend="eager")


@pytest.mark.parametrize("zipped", [True, False])
def test_training_checkpoint_loads_unmodified(tensors, tmp_path, zipped):
    content = {
        "epoch": 3,
        "arch": "SiamFCRes22",
        "state_dict": {f"module.{key}": value for key, value in tensors.items()} | {"spare": torch.ones(1)},
        "optimizer": {"param_groups": [{"lr": np.float64(0.01), "step": np.int64(2)}]},
    }
    loaded = save_and_load(content, tmp_path, _use_new_zipfile_serialization=zipped)
    assert loaded.unused_keys == ["spare"]
    assert all(torch.equal(value, tensors[key]) for key, value in loaded.network.state_dict().items())


@pytest.mark.parametrize(
    "wrap",
    [
        compile_module,
        lambda network: compile_module(torch.nn.DataParallel(network)),
        lambda network: torch.nn.DataParallel(compile_module(network)),
        lambda network: torch.nn.ModuleDict({"features": compile_module(network.features)}),
    ],
)
def test_checkpoint_of_a_compiled_network_loads(tensors, tmp_path, wrap):
    saved = wrap(load_network("siamfc_res22").network).state_dict()
    assert all("_orig_mod." in key for key in saved)
    loaded = save_and_load(saved, tmp_path)
    assert loaded.unused_keys == []
    assert all(torch.equal(value, tensors[key]) for key, value in loaded.network.state_dict().items())


@pytest.mark.parametrize(
    ("keys", "code_base"),
    [
        ("backbone.layer1.0.conv1.weight rpn_head.rpn2.cls.conv_kernel.0.weight", "pysot"),
        ("backbone.conv1.0.weight backbone.conv5.0.weight", "siamfc-pytorch"),
        ("feature_extractor.conv1.weight bb_regressor.conv3_1r.0.weight", "pytracking"),
        ("backbone.conv2.0.conv1.conv.weight heads.weight", "FastReID"),
        ("backbone.conv1.0.weight backbone.layer1.0.conv1.weight heads.bottleneck.0.weight", "FastReID"),
        ("layer4.0.conv1.weight fc.weight", "an image classifier"),
        # A detector, a re-ID ResNet and other networks that only have a backbone.
        ("backbone.layer1.0.conv1.weight rpn_head.rpn_cls.weight", None),
        ("layer4.0.conv1.weight classifier.weight", None),
        ("backbone.conv2.0.conv1.conv.weight neck.weight", None),
        ("feature_extractor.conv1.weight", None),
    ],
)
def test_another_code_base_is_named_correctly_or_not_at_all(keys, code_base):
    with pytest.raises(
        EdgekitError, match=f"looks like {code_base}" if code_base else "is not a checkpoint of"
    ):
        load_state_dict_strictly(
            torch.nn.Linear(1, 1), dict.fromkeys(keys.split(), torch.ones(1)), "a model", "a file"
        )


def test_numpy_1_scalars_and_cuda_storages_load(tensors, tmp_path):
    path = tmp_path / "old.pth"
    torch.save({"state_dict": tensors, "lr": np.float64(0.1)}, path, _use_new_zipfile_serialization=False)
    old = (
        path.read_bytes()
        .replace(b"numpy._core.", b"numpy.core.")
        .replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
    )
    assert b"cuda:0" in old
    path.write_bytes(old)
    assert load_network("siamfc_res22", str(path)).unused_keys == []


def test_legacy_format_preserves_dtypes_views_and_parameters(tmp_path):
    matrix = torch.arange(24.0).reshape(4, 6)
    dtypes = (torch.half, torch.bfloat16, torch.double, torch.long, torch.int, torch.uint8, torch.bool)
    expected = {str(dtype): matrix.to(dtype) for dtype in dtypes} | {
        "transposed": matrix.T,
        "slice": matrix[1:, 2::2],
        "scalar": torch.tensor(3.0),
        "empty": torch.empty(0, 2),
        "parameter": torch.nn.Parameter(matrix),
    }
    path = tmp_path / "legacy.pth"
    scheduler = {"milestones": collections.Counter([10, 20]), "names": {"a"}}
    torch.save({"model": expected, "scheduler": scheduler}, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_state_dict(path), expected, rtol=0, atol=0)


def test_legacy_tensor_larger_than_its_storage_is_rejected(tmp_path):
    path = tmp_path / "legacy.pth"
    torch.save({"weight": torch.ones(77)}, path, _use_new_zipfile_serialization=False)
    # The pickle of the shape (77,) becomes that of (200,).
    path.write_bytes(path.read_bytes().replace(b"K\x4d\x85", b"K\xc8\x85"))
    with pytest.raises(EdgekitError, match="damaged"):
        read_state_dict(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_never_run(tensors, tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(EdgekitError, match="would run code"):
        save_and_load(
            {"state_dict": tensors, "extra": Payload()}, tmp_path, _use_new_zipfile_serialization=zipped
        )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state_dict: state_dict | {"connect_model.search_cls.weight": torch.ones(1)},
            "another model.*connect_model.search_cls",
        ),
        (
            lambda state_dict: (
                state_dict | {"features.features.layer1.0.conv2.weight": torch.ones(128, 64, 3, 3)}
            ),
            r"\[128, 64, 3, 3\]",
        ),
        (lambda state_dict: dict(list(state_dict.items())[1:]), "lacks 1 of 120"),
        (lambda state_dict: state_dict | {"features.features.bn1.bias": torch.full((64,), torch.nan)}, "NaN"),
        (lambda state_dict: [1, 2], "no named tensors"),
    ],
)
def test_invalid_checkpoint_is_rejected_with_its_cause(tensors, tmp_path, change, message):
    with pytest.raises(EdgekitError, match=message):
        save_and_load(change(tensors), tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("size", [0, 1000, -4])
def test_truncated_checkpoint_is_reported_as_truncated(tensors, tmp_path, size, zipped):
    path = tmp_path / "weights.pth"
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(EdgekitError, match="truncated"):
        load_network("siamfc_res22", str(path))
