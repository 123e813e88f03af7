"""Downloads from a local server only: conftest.py overrides the real URL."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import onnx
import pytest

import edgekit
from edgekit import EdgekitError
from edgekit.cache import get_cache_directory
from edgekit.detection import default_detector
from edgekit.detection.default_detector import URL, URL_VARIABLE


def create_network(classes):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        g (float[1, 3, 416, 416] images) => (float[1, 3549, {5 + classes}] output)
            <int64[3] shape = {{1, 3549, {5 + classes}}}> {{
            minimum = ReduceMin<keepdims = 0>(images)
            output = Expand(minimum, shape)
        }}
    """).SerializeToString()


@pytest.fixture
def served_path(tmp_path, monkeypatch):
    """Return the path of the file that the server returns, for the test to write."""
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv(URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/yolox_nano.onnx")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            default_detector, "SHA256_DIGESTS", (hashlib.sha256(create_network(80)).hexdigest(),)
        )
        yield tmp_path / "yolox_nano.onnx"
        server.shutdown()


def test_the_file_is_downloaded_once_with_a_message(served_path, caplog):
    served_path.write_bytes(create_network(80))
    edgekit.load_detector(backend="onnxruntime").close()
    served_path.unlink()
    with edgekit.load_detector(backend="onnxruntime", classes=["car"]) as detector:
        assert (detector.layout, detector.class_ids) == ("yolox", (2,))
        assert not len(detector.detect(np.zeros((9, 9, 3), np.uint8))[0])
    assert caplog.text.count("YOLOX-nano (Apache-2.0) is downloaded once") == 1


@pytest.mark.parametrize(
    "content",
    [
        b"<html>Log in</html>",
        create_network(80)[:-20],
        create_network(80).replace(b"ReduceMin", b"ReduceMax"),
        None,
    ],
    ids=["page", "truncated", "modified", "absent"],
)
def test_a_file_with_another_hash_is_not_saved(served_path, content):
    if content:
        served_path.write_bytes(content)
    with pytest.raises(EdgekitError, match="not YOLOX-nano" if content else "Cannot download") as raised:
        edgekit.load_detector()
    assert URL in raised.value.remedy and "--detector" in raised.value.remedy
    assert not list(get_cache_directory().glob("*"))
