"""A registry entry and its weights, as a PyTorch network."""

import hashlib
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from edgekit.bundle.manifest import Weights
from edgekit.errors import EdgekitError
from edgekit.export.checkpoints import (
    is_exact_match,
    load_state_dict_strictly,
    read_state_dict,
    resolve_checkpoint,
)
from edgekit.export.family import Network
from edgekit.export.registry import MODELS, RANDOM, ModelSpec, find_model


@dataclass(frozen=True)
class Loaded:
    network: Network
    weights: Weights
    unused_keys: list[str]


def load_network(model: str, weights: str | None = None) -> Loaded:
    """`weights` is a path, hf://OWNER/REPO/FILE, "random", or None for the model's default weights."""
    spec = find_model(model)
    if weights == RANDOM:
        record = Weights("random numbers, for profiling only", "none", random=True)
        return Loaded(create_network(spec, {}), record, [])
    if location := weights or spec.download:
        path = resolve_checkpoint(location)
        terms = "as the checkpoint's author states"
        origin = location if location.startswith("hf://") else path.name
    elif spec.starter:
        path, origin, terms = spec.starter.path, spec.starter.origin, spec.starter.license
    else:
        raise EdgekitError(
            f"{model} has no starter weights.",
            f"Its authors publish theirs at {spec.published_at}. Download them and pass --weights FILE."
            if spec.published_at
            else "Its authors publish none. Pass your own with --weights FILE, or --weights random to profile it.",
        )
    stored = read_state_dict(path)
    network = create_network(spec, stored)
    tensors = network.adapt_checkpoint(stored)
    # A related variant can hold every tensor of this one and more, so an exact fit elsewhere decides.
    if not is_exact_match(network, tensors) and (owner := _find_matching_model(stored)) not in (None, model):
        raise EdgekitError(
            f"{weights} is a checkpoint of another model: {owner}, not {model}.",
            f"Run: edgekit export {owner} --weights {weights} -o BUNDLE",
        )
    unused = load_state_dict_strictly(network, tensors, model, weights or origin)
    return Loaded(network, Weights(origin, terms, hashlib.sha256(path.read_bytes()).hexdigest()), unused)


def create_network(spec: ModelSpec, tensors: Mapping[str, Tensor], seed: int = 0) -> Network:
    """With random weights, and the sizes that the checkpoint `tensors` has."""
    network_type: type[Network] = pkgutil.resolve_name(spec.network)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return network_type(**spec.arguments, **network_type.infer_arguments(tensors)).eval()


def _find_matching_model(tensors: Mapping[str, Tensor]) -> str | None:
    for name, spec in MODELS.items():
        with torch.device("meta"):
            network = create_network(spec, tensors)
        if is_exact_match(network, network.adapt_checkpoint(tensors)):
            return name
    return None
