import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, strategies

from edgekit import EdgekitError
from edgekit.cli.console import print_json
from edgekit.datasets.classes import Classes
from edgekit.redaction import redact_address, redact_text
from edgekit.reports import page
from tests.support import run_cli

TEMPLATES = [
    "rtsp://admin:{}@127.0.0.1/live",
    "https://{}@127.0.0.1/model.onnx",
    "rtsp://127.0.0.1/live?user=admin&password={}",
    "rtsp://127.0.0.1/user=admin_password={}_channel=1",
    "gst://rtspsrc user-pw={} location=rtsp://127.0.0.1 ! decodebin",
]
SEPARATORS = strategies.text("@:/?#=&%'\"\\.a", max_size=4)


@given(strategies.sampled_from(TEMPLATES), SEPARATORS)
def test_no_part_of_a_password_remains(template, separators):
    address = template.format(f"SECRET{separators}SECRET")
    assert "SECRET" not in redact_address(address)
    for formatted in (address, Path(address), repr(address)):
        redacted = redact_text(f"Cannot open {formatted}: refused.")
        assert "SECRET" not in redacted
        assert redact_text(redacted) == redacted


@pytest.mark.parametrize(
    "address",
    [
        "rtmp://127.0.0.1/live/SECRET",
        "srt://127.0.0.1:1?passphrase=SECRET",
        "hf://user:SECRET@owner/model",
        "https://127.0.0.1/0123456789abcdefSECRET/index.m3u8",
        "usb://0?password=SECRET",
        "rtsp://admin:SECRET%40127.0.0.1/live",
        "rtsp//admin:SECRET@127.0.0.1/live",
        "admin:SECRET@127.0.0.1/live",
        "gst://rtspsrc location=x\n  user-pw = SECRET ! decodebin",
        'rtspsrc user-pw="SECRET SECRET" ! decodebin',
    ],
)
def test_stream_keys_and_malformed_addresses_are_redacted(address):
    redacted = redact_text(f"Cannot open {address} now.")
    assert "SECRET" not in redacted
    assert redact_text(redacted) == redacted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Lost rtsp://admin:pw@camera:554/live.", "Lost rtsp://***@camera:554/live."),
        ("('https://host/a.onnx?token=abc')", "('https://host/a.onnx?***')"),
        ("rtsps://camera:7441/5nPr7RCmueGTKMP7", "rtsps://camera:7441/***"),
    ],
)
def test_the_host_and_the_surrounding_text_remain(text, expected):
    assert redact_text(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "usb://0?size=1280x720&fps=30",
        "http://[::1]:8080/metrics",
        "run:1@home.mp4",
        "C:/clips/a@b=c.mp4",
        "rtsp://HOST/PATH or gst://PIPELINE; cameras take ?size=1280x720",
        "https://github.com/Megvii-BaseDetection/YOLOX/releases/download/0.1.1rc0/yolox_nano.onnx",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == text


def test_errors_json_and_reports_are_redacted(capsys):
    address = TEMPLATES[0].format("SECRET")
    assert "SECRET" not in repr(EdgekitError(address, address))
    assert "SECRET" not in page.render_table([address], [[address]])
    print_json({address: [address]})
    assert json.loads(capsys.readouterr().out) == {redact_address(address): [redact_address(address)]}


def test_a_usage_error_is_redacted_with_a_space_in_the_password():
    address = TEMPLATES[0].format("SECRET SECRET")
    result = run_cli("track", "clip.mp4", address, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert "rtsp://***@127.0.0.1/live" in result.stderr and "SECRET" not in result.stderr


def test_a_traceback_is_redacted():
    program = "import edgekit.cli as cli; cli.app = lambda **_: float(input()); cli.main()"
    result = subprocess.run(
        [sys.executable, "-c", program], input=TEMPLATES[0].format("SECRET"), capture_output=True, text=True
    )
    assert "Traceback" in result.stderr and "***@" in result.stderr and "SECRET" not in result.stderr


def test_an_unknown_class_is_redacted_as_it_was_typed(monkeypatch):
    address = TEMPLATES[0].format("SECRET SECRET")
    monkeypatch.setattr(sys, "argv", ["edgekit", "--class", address])
    with pytest.raises(EdgekitError) as error:
        Classes(("person",)).resolve_ids([address])
    assert "secret" not in str(error.value).lower()
