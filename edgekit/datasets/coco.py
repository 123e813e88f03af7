"""COCO's JSON format, and edgekit's boxes.json."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec

from edgekit.arrays import Box
from edgekit.datasets.labels import NO_TRACK_ID, Labels, stack_rows, validate_labels
from edgekit.datasets.media import Media, find_named_frames, list_images
from edgekit.errors import EdgekitError
from edgekit.files import read_text

_REMEDY = "Export it as COCO, with `images`, `categories`, and `annotations` that have a `bbox`."


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str
    width: int = 0
    height: int = 0
    video_id: int | str = 0


class _CocoAnnotation(msgspec.Struct):
    image_id: int | str
    bbox: tuple[float, float, float, float]
    category_id: int = 0
    iscrowd: int | bool = 0
    track_id: int | str | None = None
    instance_id: int | str | None = None
    attributes: dict[str, Any] | list[Any] = msgspec.field(default_factory=dict)

    def get_track_key(self) -> str:
        """Return the track id as text, or "". TAO, COCO-VID and CVAT each store it in a different field."""
        cvat_id = self.attributes.get("track_id") if isinstance(self.attributes, dict) else None
        return next((str(key) for key in (self.track_id, self.instance_id, cvat_id) if key is not None), "")


class _CocoCategory(msgspec.Struct):
    id: int
    name: str = ""


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory] = msgspec.field(default_factory=list)


def read_coco(path: Path, directory: Path) -> Iterator[Labels]:
    """Yield the labels at `path` for each video or image directory that it names in `directory`."""
    try:
        coco = msgspec.json.decode(read_text(path), type=_CocoFile, strict=False)
    except msgspec.DecodeError as error:
        raise EdgekitError(f"{path} is not a COCO file of boxes: {error}.", _REMEDY) from error
    # A category without a name gets its id as one, so it matches no detector's class by position.
    names = {annotation.category_id: str(annotation.category_id) for annotation in coco.annotations}
    names |= {category.id: category.name or str(category.id) for category in coco.categories}
    class_ids = {category_id: index for index, category_id in enumerate(names)}
    track_ids = _assign_track_ids(coco.annotations)
    annotations = defaultdict(list)
    for annotation in coco.annotations:
        annotations[annotation.image_id].append(annotation)
    image_ids = {image.id for image in coco.images}
    if len(image_ids) < len(coco.images):
        raise EdgekitError(f"{path} gives one id to several images.", "Give each image an id of its own.")
    if unknown_ids := annotations.keys() - image_ids:
        raise EdgekitError(f"{path} has boxes on image {unknown_ids.pop()}, which it does not list.", _REMEDY)
    clips = defaultdict(list)
    for image in coco.images:
        clips[image.video_id, PureWindowsPath(image.file_name).parent].append(image)
    used_frames: set[tuple[Path, int]] = set()
    for images in clips.values():
        media, frame_indices = find_named_frames([image.file_name for image in images], path, directory)
        rows = []
        for index, image in zip(frame_indices, images, strict=True):
            frame_key = (media.video, index) if media.video else (media.images[index], 0)
            if frame_key in used_frames:
                raise EdgekitError(
                    f"Two of the images that {path} lists are {frame_key[0]}.", "Copy all its images."
                )
            used_frames.add(frame_key)
            media.require_frame_size(index, (image.width, image.height), path)
            for entry in annotations[image.id]:
                track_id = track_ids[entry.get_track_key()]
                rows.append((index, track_id, *entry.bbox, not entry.iscrowd, class_ids[entry.category_id]))
        yield validate_labels(Labels(path, "COCO", media, stack_rows(rows), tuple(names.values())))


def _assign_track_ids(annotations: list[_CocoAnnotation]) -> dict[str, int]:
    """Map track keys to ids. Numbers are kept, unless any key is text."""
    keys = sorted({annotation.get_track_key() for annotation in annotations} - {"", "-1"})
    track_ids = map(int, keys) if all(map(str.isdecimal, keys)) else range(len(keys))
    return {"": NO_TRACK_ID, "-1": NO_TRACK_ID, **dict(zip(keys, track_ids, strict=True))}


def read_box_lists(path: Path) -> Labels:
    """Read the boxes.json at `path`, which maps the names of the images beside it to their boxes."""
    try:
        boxes = msgspec.json.decode(read_text(path), type=dict[str, list[Box]])
    except msgspec.DecodeError as error:
        raise EdgekitError(
            f"{path} is not a list of boxes for each image: {error}.",
            'Write it as {"photo.jpg": [[x, y, w, h], ...], ...}, in pixels counted from 0.',
        ) from error
    media = Media(tuple(list_images(path.parent)))
    indices = {name: media.find_frame_index(PureWindowsPath(name).name, path) for name in boxes}
    rows = [(indices[name], NO_TRACK_ID, *box, 1, 0) for name in boxes for box in boxes[name]]
    return validate_labels(Labels(path, "boxes.json", media, stack_rows(rows)))
