"""A reader for TensorFlow 1 checkpoints (a sorted index table and raw data shards) that does not need TensorFlow."""

import re
from collections.abc import Iterator
from pathlib import Path

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from edgekit.arrays import Array
from edgekit.errors import EdgekitError
from edgekit.files import read_text

_MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_SIZE = 48
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8"}
# The fields of TensorFlow's tensor_bundle.proto that are read here.
_SCHEMA = """
name: "tensor_bundle" syntax: "proto3"
message_type { name: "Header"
  field { name: "num_shards" number: 1 type: TYPE_INT32 }
  field { name: "big_endian" number: 2 type: TYPE_BOOL } }
message_type { name: "Dim" field { name: "size" number: 1 type: TYPE_UINT64 } }
message_type { name: "Shape" field { name: "dim" number: 2 type_name: "Dim" label: LABEL_REPEATED } }
message_type { name: "Entry"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "shape" number: 2 type_name: "Shape" }
  field { name: "shard_id" number: 3 type: TYPE_INT32 }
  field { name: "offset" number: 4 type: TYPE_UINT64 }
  field { name: "size" number: 5 type: TYPE_UINT64 }
  field { name: "crc32c" number: 6 type: TYPE_FIXED32 } }
"""
_MESSAGES = message_factory.GetMessages([text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())])


def find_index(path: Path) -> Path | None:
    """Return the .index file of the checkpoint at `path`, or None if there is none.

    `path` may be the .index file, its prefix, a data shard, the `checkpoint` file, or their directory.
    """
    if path.is_dir():
        index_paths = list(path.glob("*.index"))
        if len(index_paths) == 1:
            return index_paths[0]
        return find_index(path / "checkpoint") if (path / "checkpoint").is_file() else None
    if path.name == "checkpoint" and path.is_file() and path.stat().st_size < 2**16:
        latest_match = re.search(r'model_checkpoint_path:\s*"(?:[^"]*[/\\])?([^"]+)"', read_text(path))
        path = path.with_name(latest_match[1]) if latest_match else path
    index_path = path.with_name(re.sub(r"\.(index|data-\d+-of-\d+)$", "", path.name) + ".index")
    return index_path if index_path.is_file() else None


def read_checkpoint(index_path: Path) -> dict[str, Array]:
    """Return the numeric variables of the checkpoint whose .index file is `index_path`, by name."""
    try:
        return dict(_read_variables(index_path))
    except OSError as error:
        raise EdgekitError(
            f"Cannot read {error.filename}: {error.strerror}.", "Keep the .index and .data files together."
        ) from error
    except (DecodeError, ValueError, LookupError, OverflowError) as error:
        raise EdgekitError(
            f"The TensorFlow checkpoint {index_path} is truncated or damaged ({error}).", "Download it again."
        ) from error


def _read_variables(index_path: Path) -> Iterator[tuple[str, Array]]:
    table = index_path.read_bytes()
    if not table.endswith(_MAGIC) or len(table) < _FOOTER_SIZE:
        raise ValueError("its footer is missing")
    footer = _TableReader(table[-_FOOTER_SIZE:])
    footer.read_varint(), footer.read_varint()  # The meta-index, which is empty.
    entries = dict(
        entry
        for _, handle in _read_block(table, footer)
        for entry in _read_block(table, _TableReader(handle))
    )
    header = _MESSAGES["Header"].FromString(entries.pop(b""))
    if header.big_endian:
        raise ValueError("it is big-endian")
    shards: dict[int, bytes] = {}
    for name, message in entries.items():
        entry = _MESSAGES["Entry"].FromString(message)
        if entry.dtype not in _DTYPES:
            continue  # Other types, such as strings, are not weights.
        if entry.shard_id not in shards:
            shard_path = index_path.with_suffix(f".data-{entry.shard_id:05}-of-{header.num_shards:05}")
            shards[entry.shard_id] = shard_path.read_bytes()
        content = _verify_checksum(
            shards[entry.shard_id][entry.offset : entry.offset + entry.size], entry.crc32c
        )
        shape = [dim.size for dim in entry.shape.dim]
        yield name.decode(), np.frombuffer(content, _DTYPES[entry.dtype]).reshape(shape).copy()


def _verify_checksum(content: bytes, masked_crc: int) -> bytes:
    crc = google_crc32c.value(content)
    if ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32 != masked_crc:
        raise ValueError("a checksum does not match")
    return content


class _TableReader:
    """A cursor over the bytes of the index, which is a LevelDB table of protobuf messages."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._content)

    def read_bytes(self, byte_count: int) -> bytes:
        if self._position + byte_count > len(self._content):
            raise ValueError("a record is truncated")
        self._position += byte_count
        return self._content[self._position - byte_count : self._position]

    def read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self.read_bytes(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a varint is longer than 10 bytes")


def _read_block(table: bytes, handle: _TableReader) -> Iterator[tuple[bytes, bytes]]:
    offset, size = handle.read_varint(), handle.read_varint()
    block_reader = _TableReader(table[offset:])
    block = _verify_checksum(
        block_reader.read_bytes(size + 1), int.from_bytes(block_reader.read_bytes(4), "little")
    )
    if block[-1]:
        raise ValueError("it is compressed")
    restart_count = int.from_bytes(block[-5:-1], "little")
    records = _TableReader(block[: max(size - 4 * restart_count - 4, 0)])
    key = b""
    while records:
        prefix_length = records.read_varint()
        suffix_length = records.read_varint()
        value_length = records.read_varint()
        key = key[:prefix_length] + records.read_bytes(suffix_length)
        yield key, records.read_bytes(value_length)
