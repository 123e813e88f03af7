"""Loading of checkpoints in their published formats, without executing code from the file."""

import pickle
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from edgekit.errors import EdgekitError
from edgekit.export.hub import download_hub_file
from edgekit.export.legacy_checkpoint import read_legacy_checkpoint
from edgekit.export.tf_checkpoint import find_index, read_checkpoint

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "net")
# Matches keys that belong to a different registry model when the requested network does not use them.
_OTHER_MODEL_KEY_PATTERN = r"connect_model\.(template|search)_|features\.features\.layer|conv\d\.\d\.IN\."
# A checkpoint is attributed to a code base only if every pattern matches at least one of its keys.
_OTHER_CODE_BASES = {
    "pysot or one of its forks": (r"backbone\.", r"(rpn_head|ban_head|head\.box\d)\.(rpn\d\.)?(cls|loc)\b"),
    "siamfc-pytorch (an AlexNet)": (r"backbone\.conv1\.0\.weight", r"backbone\.conv5\.0\.weight"),
    "pytracking": (r"feature_extractor\.", r"bb_regressor\."),
    "FastReID": (r"backbone\.", r"heads\.(weight|bottleneck|bnneck)"),
    "an image classifier (torchvision or timm)": (r"layer4\.", r"fc\.weight"),
}


def resolve_checkpoint(location: str) -> Path:
    """Return the local file for `location`: a path, a TensorFlow checkpoint prefix, or hf://OWNER/REPO/FILE.

    An hf:// file is downloaded to the Hugging Face cache if it is not already there.
    """
    if not location.startswith("hf://"):
        if index := find_index(Path(location)):
            return index
        if not Path(location).is_file():
            raise EdgekitError(
                f"There is no checkpoint file at {location}.", "Check the path given to --weights."
            )
        return Path(location)
    parts = location.removeprefix("hf://").split("/", 2)
    if len(parts) < 3:
        raise EdgekitError(f"{location} does not name a file.", "Write it as hf://OWNER/REPO/FILE.")
    try:
        return download_hub_file(f"{parts[0]}/{parts[1]}", parts[2])
    except Exception as error:  # The exception types of huggingface_hub's HTTP client vary by release.
        raise EdgekitError(
            f"Could not download {location} ({type(error).__name__}).",
            f"Check the name and the network, or fetch the file from https://huggingface.co/{parts[0]}/{parts[1]} "
            "elsewhere and pass it as --weights FILE.",
        ) from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the named tensors of the checkpoint at `path`, without wrapper prefixes or batch norm counters."""
    content = _deserialise_checkpoint(path)
    while isinstance(content, Mapping):
        wrapped = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), None)
        if wrapped is None:
            break
        content = wrapped
    entries = content.items() if isinstance(content, Mapping) else ()
    tensors = {
        _strip_wrapper_prefixes(str(key)): value for key, value in entries if isinstance(value, Tensor)
    }
    if not tensors:
        raise EdgekitError(
            f"{path} contains no named tensors.", "Save it as torch.save(model.state_dict(), path)."
        )
    return {key: value for key, value in tensors.items() if not key.endswith("num_batches_tracked")}


def _strip_wrapper_prefixes(key: str) -> str:
    """Remove from `key` the `_orig_mod` components of torch.compile and the `module.` prefix of DataParallel."""
    return ".".join(part for part in key.split(".") if part != "_orig_mod").removeprefix("module.")


def is_exact_match(network: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Return True if `tensors` has exactly the keys and shapes of `network`."""
    return {k: v.shape for k, v in _get_loadable_tensors(network).items()} == {
        k: v.shape for k, v in tensors.items()
    }


def _get_loadable_tensors(network: nn.Module) -> dict[str, Tensor]:
    return {
        key: value for key, value in network.state_dict().items() if not key.endswith("num_batches_tracked")
    }


def load_state_dict_strictly(
    network: nn.Module, tensors: Mapping[str, Tensor], model: str, source: str
) -> list[str]:
    """Copy `tensors` into `network`, and return the unused keys.

    Raises EdgekitError if a tensor is missing, has the wrong shape or is not finite. The message calls the
    network `model` and the checkpoint `source`.
    """
    expected = _get_loadable_tensors(network)
    unused_keys = sorted(tensors.keys() - expected.keys())
    missing_keys = [key for key in expected if key not in tensors]
    remedy = f"Pass a checkpoint of {model}, or export the model that this one belongs to (`edgekit models`)."
    if missing_keys and (origin := _detect_code_base(unused_keys)):
        raise EdgekitError(
            f"{source} comes from another code base: it looks like {origin}, whose network is not {model}.",
            remedy,
        )
    # An unused key is usually harmless, but an unused head or residual unit would have changed the outputs.
    if other_model_keys := [key for key in unused_keys if re.match(_OTHER_MODEL_KEY_PATTERN, key)]:
        raise EdgekitError(
            f"{source} is a checkpoint of another model: {model} has no {other_model_keys[0]}.", remedy
        )
    if missing_keys:
        raise EdgekitError(
            f"{source} is not a checkpoint of {model}: it lacks {len(missing_keys)} of {len(expected)} tensors, "
            f"such as {missing_keys[0]}"
            + (f", and has others, such as {unused_keys[0]}." if unused_keys else "."),
            remedy,
        )
    for key, target in expected.items():
        if tensors[key].shape != target.shape:
            raise EdgekitError(
                f"{source} is a checkpoint of another model: {key} is {list(tensors[key].shape)}, "
                f"and {model} needs {list(target.shape)}.",
                remedy,
            )
        if not tensors[key].isfinite().all():
            raise EdgekitError(
                f"{key} in {source} contains NaN or infinity.",
                "Use an earlier checkpoint.",
            )
        target.copy_(tensors[key].detach())
    return unused_keys


def _detect_code_base(keys: list[str]) -> str | None:
    for name, patterns in _OTHER_CODE_BASES.items():
        if all(any(re.match(pattern, key) for key in keys) for pattern in patterns):
            return name
    return None


def _deserialise_checkpoint(path: Path) -> Any:
    if path.suffix == ".index":
        return {name: torch.from_numpy(array) for name, array in read_checkpoint(path).items()}
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        if not _has_zip_signature(path):
            return read_legacy_checkpoint(path)
        with torch.serialization.safe_globals(_get_numpy_scalar_types()), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # latin1 decodes the strings that Python 2 wrote.
            return torch.load(path, map_location="cpu", weights_only=True, encoding="latin1")
    except Exception as error:  # A corrupt file can make the unpickler raise almost any exception type.
        global_match = re.search(r"GLOBAL ([\w.]+)", str(error))
        if global_match and isinstance(error, pickle.UnpicklingError):
            raise EdgekitError(
                f"Loading {path} would run code ({global_match[1]}), which edgekit never does.",
                "If you trust the file, load it yourself and keep only the tensors: "
                "torch.save(model.state_dict(), path).",
            ) from error
        raise EdgekitError(
            f"{path} is truncated, damaged or not a checkpoint.",
            "Download it again. PyTorch state dicts, .safetensors and TensorFlow 1 checkpoints are read.",
        ) from error


def _has_zip_signature(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PK\x03\x04"


def _get_numpy_scalar_types() -> list[Any]:
    """Return the globals needed to unpickle a NumPy 1 or NumPy 2 scalar, such as a saved learning rate."""
    scalar = np.float64(0).__reduce__()[0]
    names = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    return [*names, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}]
