"""A reader for `torch.save`'s format from before PyTorch 1.6, which the OSNet and SiamDW authors' files have.

torch 2.16 reads this format only with `weights_only=False`, which executes code from the file. Here the unpickler
can create only containers and plain records, and the tensors are built from those records afterwards.

The file has five pickles: a magic number, a version, system information, the saved object and its storage keys.
Each key's storage follows, as a little-endian 64-bit element count and then the elements.
"""

import io
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.BoolStorage": torch.bool,
    "torch.ByteStorage": torch.uint8,
    "torch.CharStorage": torch.int8,
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
    "torch.ShortStorage": torch.int16,
}
# Types that trainers save beside the weights, such as a NumPy learning rate. Their values are discarded.
_IGNORED_GLOBALS = {
    "__builtin__.set",
    "_codecs.encode",
    "builtins.set",
    "collections.Counter",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "torch.Size",
    "torch.device",
}


class _StorageRecord(NamedTuple):
    key: str
    offset: int


class _TensorRecord(NamedTuple):
    storage: _StorageRecord
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _IgnoredValue:
    def __setstate__(self, state: object) -> None:
        """Discard `state`."""


class _RecordUnpickler(pickle.Unpickler):
    """Unpickles each tensor as a `_TensorRecord`, and collects each storage's dtype by key."""

    def __init__(self, stream: io.BytesIO) -> None:
        # latin1 decodes the strings that Python 2 wrote.
        super().__init__(stream, encoding="latin1")
        self.storage_dtypes: dict[str, torch.dtype] = {}

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what this returns, so it returns no shared mutable object.
        qualified_name = f"{module}.{name}".replace("torch.cuda.", "torch.")
        if qualified_name == "collections.OrderedDict":
            return OrderedDict
        if qualified_name in _STORAGE_DTYPES:
            return qualified_name
        if qualified_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *arguments: _TensorRecord(*arguments[:4])
        if qualified_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if qualified_name in _IGNORED_GLOBALS:
            return lambda *_: _IgnoredValue()
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> _StorageRecord:
        _kind, storage_type, key, _device, _element_count, view = persistent_id
        self.storage_dtypes[key] = _STORAGE_DTYPES[storage_type]
        # Early releases saved a view of a storage as (view key, offset, size).
        return _StorageRecord(key, view[1] if view else 0)


def read_legacy_checkpoint(path: Path) -> Any:
    """Return the object saved at `path`, with CPU tensors as the values of its nested dictionaries.

    Raises `pickle.UnpicklingError` naming the global if the file refers to any other class or function.
    """
    stream = io.BytesIO(path.read_bytes())
    magic_number, _version, _system = (_RecordUnpickler(stream).load() for _ in range(3))
    if magic_number != _MAGIC_NUMBER:
        raise ValueError(f"{path} does not start with torch's magic number")
    unpickler = _RecordUnpickler(stream)
    content = unpickler.load()
    storage_keys = _RecordUnpickler(stream).load()
    storages = {key: _read_storage(stream, unpickler.storage_dtypes[key]) for key in storage_keys}
    _replace_tensor_records(content, storages, visited_ids=set())
    return content


def _read_storage(stream: io.BytesIO, dtype: torch.dtype) -> Tensor:
    byte_count = int.from_bytes(_read_exactly(stream, 8), "little") * dtype.itemsize
    if byte_count == 0:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer(bytearray(_read_exactly(stream, byte_count)), dtype=dtype)


def _read_exactly(stream: io.BytesIO, byte_count: int) -> bytes:
    content = stream.read(byte_count)
    if len(content) != byte_count:
        raise EOFError(f"expected {byte_count} bytes of a storage, but read {len(content)}")
    return content


def _replace_tensor_records(content: Any, storages: dict[str, Tensor], visited_ids: set[int]) -> None:
    if not isinstance(content, dict) or id(content) in visited_ids:
        return
    visited_ids.add(id(content))
    for name, value in list(content.items()):
        if isinstance(value, _TensorRecord):
            # as_strided raises if the view exceeds the storage.
            offset = value.storage.offset + value.offset
            content[name] = storages[value.storage.key].as_strided(value.shape, value.strides, offset)
        else:
            _replace_tensor_records(value, storages, visited_ids)
