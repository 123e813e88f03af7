"""Removal of passwords and tokens from URLs. Errors, standard error, JSON and reports all pass through here."""

import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

_MASK = "***"
# A URL that went through `Path` has only one slash. A scheme has two letters or more, unlike a Windows drive.
_SCHEME = r"(?i:[a-z][a-z0-9+]{1,15}):/{1,2}"
_GSTREAMER_PIPELINE = r"(?i:\bgst):/{1,2} *[\w-]+ +(?:!|[\w-]+=).*"
_URL_IN_TEXT = re.compile(rf"{_GSTREAMER_PIPELINE}|{_SCHEME}\S+")
_TRAILING_PUNCTUATION = "\"'`)]>.,:;"
_ADDRESS_WITHOUT_CREDENTIALS = re.compile(r"(?i)file:[^@]*|(usb|csi):/+\w*([?&](size|fps|mjpeg)(=[\dx.]*)?)*")
# Credentials outside a well-formed URL: a GStreamer property, or a login whose scheme is missing or mistyped.
_BARE_CREDENTIAL = re.compile(
    r"""(?i)((?:user-pw|proxy-pw|passphrase) *= *)(?:"[^"\n]*"|'[^'\n]*'|\S+)"""
    r"|([a-z]:)[^\s/*][^\s/]{0,128}(?=@\d+\.\d+\.\d+\.\d)"
)
# A password in place of the port, where the @ is missing or percent-encoded.
_INVALID_PORT = re.compile(r"^([^/:\[?]*:)(?!(\d*|PORT)([/?#]|$))[^/]*")
# A query, a fragment, or the `password=...` that some video recorders take in the path.
_PARAMETERS = re.compile(r"(?s)([?#=]).+")
# Stream keys, as in rtmp://HOST/live/KEY, rtsps://HOST/KEY and https://HOST/KEY/index.m3u8.
_STREAM_KEYS = {
    "rtmp": re.compile(r"(?<=/)[^/?#]+(?=/?([?#]|$))"),
    "rtsp": re.compile(r"(?<=/)[\w-]{16,}"),
    "http": re.compile(r"(?<=/)(?=[\w-]*\d)[\w-]{20,}"),
}


def redact_address(address: str) -> str:
    """Return `address` with its login, query, path parameters and stream key replaced by ***.

    `address` is one whole URL, and may contain spaces. Any other string, such as a file path, is returned as it is.
    """
    scheme_match = re.match(_SCHEME, address)
    if scheme_match is None:
        return address
    prefix = scheme_match[0]
    remainder = address.removeprefix(prefix)
    scheme = prefix.partition(":")[0].lower()
    if scheme == "gst":
        first_element = re.split(r"[^\w-]", remainder.strip())[0]
        return address if remainder == first_element else f"{prefix}{first_element} ..."
    if _ADDRESS_WITHOUT_CREDENTIALS.fullmatch(address):
        return address
    login, separator, location = remainder.rpartition("@")
    if _PARAMETERS.search(login + separator):
        # The @ either ends a login or is part of a parameter's value, so both sides of it may be secret.
        return prefix + _MASK
    location = _PARAMETERS.sub(rf"\1{_MASK}", location)
    location = _INVALID_PORT.sub(rf"\1{_MASK}", location)
    if stream_key := _STREAM_KEYS.get(scheme[:4]):
        location = stream_key.sub(_MASK, location)
    return f"{prefix}{_MASK}@{location}" if separator else prefix + location


def redact_text(text: str) -> str:
    """Return `text` with `redact_address` applied to every URL in it, and without GStreamer's password properties."""
    for original, replacement in _find_command_line_addresses():
        text = text.replace(original, replacement)
    text = _URL_IN_TEXT.sub(_redact_match, text)
    return _BARE_CREDENTIAL.sub(rf"\1\2{_MASK}", text)


def redact_json(value: Any) -> Any:
    """Return a copy of the JSON-serialisable `value` with `redact_text` applied to every string and key."""
    if isinstance(value, str):
        return redact_text(value)
    if isinstance(value, dict):
        return {redact_json(key): redact_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_json(item) for item in value]
    return value


def _redact_match(match: re.Match[str]) -> str:
    address = match[0].rstrip(_TRAILING_PUNCTUATION)
    return redact_address(address) + match[0].removeprefix(address)


def _find_command_line_addresses() -> Iterator[tuple[str, str]]:
    """Yield `(original, replacement)` for each form in which a URL in `sys.argv` can appear in a message.

    In free text a URL ends at whitespace. The arguments give the true extent of one whose password has a space.
    """
    for argument in sys.argv[1:]:
        if not (match := re.search(rf"(?s){_SCHEME}.*", argument)):
            continue
        address = match[0]
        replacement = redact_address(address)
        if replacement == address:
            continue
        path = PurePosixPath(address)
        for original in (address, str(path), repr(address)[1:-1], repr(str(path))[1:-1]):
            yield original, replacement
        if re.search("[@=]", path.name):
            yield path.name, PurePosixPath(replacement).name
