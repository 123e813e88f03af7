"""A slow, accurate box tracker built on SAM 2.1, with bounded and serialisable memory."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import safetensors.torch
import torch
from PIL import Image
from transformers import Sam2VideoInferenceSession, Sam2VideoModel
from transformers.utils import logging

from edgekit.arrays import Array, BgrImage, Box
from edgekit.errors import EdgekitError
from edgekit.export.hub import limit_hub_timeouts
from edgekit.jetson.board import read_system_file

_MEAN, _STD = np.array([0.485, 0.456, 0.406], np.float32), np.array([0.229, 0.224, 0.225], np.float32)
# SAM's labels for the points at a box's top left and bottom right.
_CORNER_LABELS = [2, 3]
# The outputs of a frame that the model reads in later frames.
_MEMORY_KEYS = ("maskmem_features", "maskmem_pos_enc", "object_pointer")
# Mask components below this fraction of the largest one's area are noise, which would enlarge the box.
_MIN_COMPONENT_AREA_RATIO = 0.02


class SamTracker:
    """Tracks the objects whose (x, y, w, h) `boxes` are given for frame 0.

    `model` is a Hugging Face repository or a local directory. `device` is "auto", "cpu" or "cuda".
    """

    def __init__(self, model: str, boxes: Sequence[Box], device: str = "auto") -> None:
        on_gpu = device == "cuda" or (device == "auto" and torch.cuda.is_available())
        if on_gpu and not torch.cuda.is_available():
            raise EdgekitError("torch finds no GPU.", "Install torch with CUDA, or use --device cpu.")
        self.device = torch.device("cuda" if on_gpu else "cpu")
        self._dtype = torch.bfloat16 if _has_bfloat16(on_gpu) else torch.float32
        self._boxes = boxes
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        limit_hub_timeouts()
        try:
            loaded: Any = Sam2VideoModel.from_pretrained(
                model, dtype=self._dtype, use_safetensors=True, output_loading_info=True
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise _create_load_error(model, str(error).splitlines()[0]) from error
        network, loading_info = loaded
        if loading_info["missing_keys"]:
            raise _create_load_error(model, "it lacks weights that SAM 2.1 has.")
        self._model = network.to(self.device).eval()
        self._session = Sam2VideoInferenceSession(
            inference_device=self.device,
            inference_state_device=self.device,
            video_storage_device=self.device,
            dtype=self._dtype,
        )
        for object_index in range(len(boxes)):
            self._session.obj_id_to_idx(object_index)

    @torch.inference_mode()
    def update(self, index: int, frame: BgrImage) -> Array:
        """Track the objects in the BGR `frame`. `index` must count up from 0, in steps of 1.

        Returns the masks' bounding boxes as [objects, (x, y, w, h)] in pixels, with NaN for an absent object.
        """
        if index == 0:
            self._add_box_prompts(frame)
        output = self._model(self._session, frame_idx=index, frame=self._preprocess_frame(frame))
        self._prune_memory(index)
        masks = output.pred_masks[:, 0].float().cpu().numpy()
        boxes = np.array([compute_enclosing_box(cv2.resize(mask, frame.shape[1::-1]) > 0) for mask in masks])
        boxes[output.object_score_logits.float().cpu().numpy().reshape(-1) <= 0] = np.nan
        return boxes

    def get_state(self) -> bytes:
        """Return the tracker's memory, serialised for `restore`."""
        tensors = {
            f"{object_index}/{kind}/{index}/{name}": tensor.cpu().contiguous().clone()
            for object_index, outputs_by_kind in self._session.output_dict_per_obj.items()
            for kind, frames in outputs_by_kind.items()
            for index, outputs in frames.items()
            for name, tensor in outputs.items()
        }
        return safetensors.torch.save(tensors)

    def restore(self, state: bytes) -> None:
        """Load `state`, which `get_state` returned."""
        for key, tensor in safetensors.torch.load(state).items():
            object_index, kind, index, name = key.split("/")
            frames = self._session.output_dict_per_obj[int(object_index)][kind]
            frames.setdefault(int(index), {})[name] = tensor.to(self.device, self._dtype)

    def _add_box_prompts(self, frame: BgrImage) -> None:
        scale = self._model.config.image_size / np.array(frame.shape[1::-1])
        for object_index, (x, y, w, h) in enumerate(self._boxes):
            corners = torch.tensor(np.array([(x, y), (x + w, y + h)]) * scale, dtype=torch.float32)
            labels = torch.tensor(_CORNER_LABELS, dtype=torch.int32)
            prompt = {"point_coords": corners[None, None], "point_labels": labels[None, None]}
            self._session.add_point_inputs(object_index, 0, prompt)
        self._session.obj_with_new_inputs = list(range(len(self._boxes)))

    def _preprocess_frame(self, frame: BgrImage) -> torch.Tensor:
        """Resize and normalise `frame` as the transformers processor does. That processor requires torchvision."""
        image_size = self._model.config.image_size
        rgb = np.asarray(
            Image.fromarray(frame[..., ::-1]).resize((image_size, image_size), Image.Resampling.BILINEAR)
        )
        return torch.from_numpy((rgb.astype(np.float32) / 255 - _MEAN) / _STD).permute(2, 0, 1)

    def _prune_memory(self, index: int) -> None:
        """Drop old frames and masks from the session. The model reads only the first and the latest frames."""
        session = self._session
        session.processed_frames.clear()
        for object_index, outputs_by_kind in session.output_dict_per_obj.items():
            session.frames_tracked_per_obj[object_index].clear()
            recent_outputs = outputs_by_kind["non_cond_frame_outputs"]
            recent_outputs.pop(index - self._model.config.max_object_pointers_in_encoder, None)
            if expired_outputs := recent_outputs.get(index - self._model.config.num_maskmem):
                recent_outputs[index - self._model.config.num_maskmem] = {
                    "object_pointer": expired_outputs["object_pointer"]
                }
            for frames in outputs_by_kind.values():
                if index in frames:
                    frames[index] = {name: frames[index][name] for name in _MEMORY_KEYS}


def compute_enclosing_box(mask: Array) -> Array:
    """Return the (x, y, w, h) bounding box of the boolean [height, width] `mask`, or NaN if the mask is empty."""
    components = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:]
    if not len(components):
        return np.full(4, np.nan)
    areas = components[:, cv2.CC_STAT_AREA]
    components = components[areas >= _MIN_COMPONENT_AREA_RATIO * areas.max()]
    top_left, bottom_right = components[:, :2].min(0), (components[:, :2] + components[:, 2:4]).max(0)
    return np.concatenate([top_left, bottom_right - top_left]).astype(float)


def _has_bfloat16(on_gpu: bool) -> bool:
    """Return True if the hardware supports bfloat16. Emulated bfloat16 is slower than FP32."""
    if on_gpu:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(re.search(r"\b(avx512|amx)_bf16\b", read_system_file(Path("/proc/cpuinfo")) or ""))


def _create_load_error(model: str, reason: str) -> EdgekitError:
    return EdgekitError(
        f"Cannot load {model}: {reason}",
        "It is downloaded from Hugging Face once. Offline, give --model a directory with its config.json and weights.",
    )
