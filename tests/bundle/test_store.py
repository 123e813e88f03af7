import json
import shutil
import stat
import subprocess

import pytest

from edgekit import EdgekitError
from edgekit.bundle import manifest as schema
from edgekit.bundle import store
from edgekit.bundle.store import open_bundle, write_bundle
from tests.bundle.released import FORMAT_1


@pytest.fixture
def bundle_path(siamfc_fp32_bundle, tmp_path):
    return shutil.copytree(siamfc_fp32_bundle, tmp_path / "copy")


def rewrite_manifest(directory, change):
    fields = json.loads((directory / "manifest.json").read_text())
    change(fields)
    (directory / "manifest.json").write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: (path / "step.fp32.onnx").write_bytes(b"x"), "step.fp32.onnx does not match"),
        (lambda path: (path / "init.probes.npz").unlink(), "init.probes.npz cannot be read"),
        (lambda path: (path / "manifest.json").write_text("{"), "damaged"),
        (lambda path: (path / "manifest.json").unlink(), "not a bundle"),
        (
            lambda path: rewrite_manifest(path, lambda fields: fields["settings"].update(scale_step=1.2)),
            "changed after",
        ),
    ],
)
def test_corruption_is_reported_with_its_cause(bundle_path, damage, message):
    damage(bundle_path)
    with pytest.raises(EdgekitError, match=message):
        open_bundle(bundle_path)


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: fields.update(format_version=99, files=None),
        lambda fields: fields.update(novelty=1),
        lambda fields: fields["settings"].update(kind="nexttrack"),
        lambda fields: fields["settings"].update(novelty=1),
    ],
)
def test_newer_bundle_error_recommends_an_upgrade(bundle_path, change):
    def apply_change_and_update_checksum(fields):
        change(fields)
        del fields["checksum"]
        fields["checksum"] = schema._compute_checksum(fields)

    rewrite_manifest(bundle_path, apply_change_and_update_checksum)
    with pytest.raises(EdgekitError, match="newer edgekit(.|\n)*Upgrade") as error_info:
        open_bundle(bundle_path)
    assert "damaged" not in error_info.value.cause


def test_bundle_opens_after_a_checkout_with_autocrlf(tmp_path):
    original = open_bundle(FORMAT_1 / "tiny.int8")
    directory = shutil.copytree(original.path, tmp_path / "bundle")
    git = ["git", "-C", tmp_path, "-c", "core.autocrlf=true"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, "add", "."], check=True)
    shutil.rmtree(directory)
    subprocess.run([*git, "checkout", "--", "."], check=True)
    assert b"\r\n" in (directory / "main.calibration.cache").read_bytes()
    checked_out = open_bundle(directory)
    assert all(checked_out.read(name) == original.read(name) for name in original.manifest.files)


def test_only_a_bundle_is_replaced_and_only_by_force(bundle_path, tmp_path):
    manifest = open_bundle(bundle_path).manifest
    with pytest.raises(EdgekitError, match="--force"):
        write_bundle(bundle_path, manifest, {"a": b"1"})
    with pytest.raises(EdgekitError, match="not a bundle"):
        write_bundle(tmp_path, manifest, {"a": b"1"}, force=True)
    (bundle_path / "notes.txt").write_text("mine")
    with pytest.raises(EdgekitError, match="notes.txt"):
        write_bundle(bundle_path, manifest, {"a": b"1"}, force=True)
    (bundle_path / "notes.txt").unlink()
    write_bundle(bundle_path, manifest, {"a": b"1"}, force=True)
    assert open_bundle(bundle_path).read("a") == b"1"
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_replaced_bundle_keeps_its_permissions(tmp_path):
    manifest = open_bundle(FORMAT_1 / "tiny.int8").manifest
    path = write_bundle(tmp_path / "bundle", manifest, {"existing": b"1"}).path
    path.chmod(0o750)
    (path / "existing").chmod(0o600)
    (path / "manifest.json").chmod(0o640)
    write_bundle(path, manifest, {"existing": b"2", "added": b"3"}, force=True)
    assert get_mode(path) == 0o750
    modes = {file.name: get_mode(file) for file in path.iterdir()}
    assert modes == {"existing": 0o600, "manifest.json": 0o640, "added": 0o640}


def test_replacement_is_private_while_it_is_written(tmp_path, monkeypatch):
    manifest = open_bundle(FORMAT_1 / "tiny.int8").manifest
    path = write_bundle(tmp_path / "bundle", manifest, {}).path
    directory_modes = []
    monkeypatch.setattr(store, "write_durably", lambda file, _: directory_modes.append(get_mode(file.parent)))
    write_bundle(path, manifest, {}, force=True)
    assert directory_modes == [0o700]


def test_full_disk_preserves_the_old_bundle(bundle_path, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(28, "No space left on device")

    manifest = open_bundle(bundle_path).manifest
    monkeypatch.setattr(store, "write_durably", raise_disk_full)
    with pytest.raises(EdgekitError, match="No space left"):
        write_bundle(bundle_path, manifest, {"a": b"1"}, force=True)
    assert open_bundle(bundle_path).manifest == manifest
    assert list(bundle_path.parent.iterdir()) == [bundle_path]
