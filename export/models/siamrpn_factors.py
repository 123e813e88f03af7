"""A factorisation of SiamRPN's head, which stores 2.4 million weights in place of 32 million.

The factors are one 3x3 convolution of the template, one of the search, and a matrix that mixes the channels of
their depthwise correlation into the output maps.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

FACTOR_PREFIX = "connect_model.factors."
_ANCHOR_COUNT = 5


def expand_head_factors(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Replace the keys under `FACTOR_PREFIX`, if there are any, with the equivalent tensors of the authors' head."""
    factors = {
        key.removeprefix(FACTOR_PREFIX): value.float()
        for key, value in tensors.items()
        if key.startswith(FACTOR_PREFIX)
    }
    if factors.keys() != {"mix", "template.weight", "template.bias", "search.weight", "search.bias"}:
        return tensors
    class_mix, box_mix = factors["mix"][:_ANCHOR_COUNT], factors["mix"][_ANCHOR_COUNT:]
    head = {
        "adjust.weight": torch.eye(len(box_mix))[..., None, None],
        "adjust.bias": torch.zeros(len(box_mix)),
    }
    for branch, mix in (("cls", class_mix), ("reg", box_mix)):
        head[f"template_{branch}.weight"] = (mix[..., None, None, None] * factors["template.weight"]).flatten(
            0, 1
        )
        head[f"template_{branch}.bias"] = (mix * factors["template.bias"]).flatten()
        head[f"search_{branch}.weight"] = factors["search.weight"]
        head[f"search_{branch}.bias"] = factors["search.bias"]
    others = {key: value for key, value in tensors.items() if not key.startswith(FACTOR_PREFIX)}
    return others | {f"connect_model.{key}": value for key, value in head.items()}
