import shutil

import numpy as np
import pytest

from edgekit import EdgekitError

pytest.importorskip("google_crc32c")

from edgekit.export.tf_checkpoint import find_index, read_checkpoint

INDEX, DATA = "model.ckpt-1234.index", "model.ckpt-1234.data-00000-of-00001"


@pytest.mark.parametrize("name", ["", "checkpoint", "model.ckpt-1234", INDEX, DATA])
def test_variables_match_tensorflow(golden, name):
    expected = np.load(golden / "tf1_checkpoint" / "expected.npz")
    actual = read_checkpoint(find_index(golden / "tf1_checkpoint" / name))
    assert actual.keys() == set(expected.files)
    for key in expected.files:
        np.testing.assert_array_equal(actual[key], expected[key], strict=True)


@pytest.mark.parametrize("checksums", [True, False])
def test_corruption_gives_an_error_or_the_correct_values(golden, tmp_path, monkeypatch, checksums):
    """With checksums disabled, the corruption reaches the parser, which must still not crash."""
    if not checksums:
        monkeypatch.setattr(
            "edgekit.export.tf_checkpoint._verify_checksum", lambda content, masked_crc: content
        )
    random = np.random.default_rng(0)
    rejected_count = 0
    expected = read_checkpoint(golden / "tf1_checkpoint" / INDEX)
    for _ in range(1500):
        for name in (INDEX, DATA):
            shutil.copyfile(golden / "tf1_checkpoint" / name, tmp_path / name)
        corrupted_path = tmp_path / random.choice([INDEX, INDEX, DATA])
        content = bytearray(corrupted_path.read_bytes())
        for _ in range(random.integers(1, 4)):
            offset = random.integers(len(content))
            content[offset : offset + random.choice([0, 1, 1, 1, 300])] = random.bytes(1)
        corrupted_path.write_bytes(content)
        try:
            actual = read_checkpoint(tmp_path / INDEX)
        except EdgekitError:
            rejected_count += 1
            continue
        assert not checksums or all(np.array_equal(actual[key], expected[key]) for key in expected)
    assert rejected_count > 500
