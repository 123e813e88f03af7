"""Train one of the included weights files. After an interruption, the same command resumes.

python -m edgekit.export.training.pretraining MODEL COCO SEGMENTER.safetensors OUTPUT.safetensors --steps N
"""

import math
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file
from torch import Tensor

from edgekit.errors import EdgekitError
from edgekit.export.training import snapshots
from edgekit.export.training.pretraining.edgetrack import EdgeTrackObjective
from edgekit.export.training.pretraining.memtrack import MemTrackObjective
from edgekit.export.training.pretraining.objective import Objective
from edgekit.export.training.pretraining.pool import ImagePool
from edgekit.export.training.pretraining.records import (
    ImageRecord,
    YoloImages,
    read_clip_records,
    read_person_records,
    stream_batches,
)
from edgekit.export.training.pretraining.segmenter import BoxSegmenter
from edgekit.export.training.pretraining.siamdw import SiamFCObjective, SiamRPNObjective
from edgekit.export.training.pretraining.trainer import PretrainingStep
from edgekit.files import require_writable, write_atomically

OBJECTIVES: dict[str, type[Objective]] = {
    "edgetrack": EdgeTrackObjective,
    "siamfc_res22": SiamFCObjective,
    "siamrpn_res22": SiamRPNObjective,
    "memtrack": MemTrackObjective,
}
# Every `_REFRESH_STEPS` steps, the oldest of the pool's `_POOL_SEGMENTS` segments is replaced with new images.
_REFRESH_STEPS, _POOL_SEGMENTS = 50, 32
# The fractions of samples that are drawn from real clips and from re-identification images, if there are any.
_CLIP_FRACTION, _PERSON_FRACTION = 0.07, 0.08
_WARM_UP_STEPS, _DECAY_FRACTION = 60, 0.75
_SNAPSHOT_SECONDS = 30


def pretrain_model(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(OBJECTIVES)}.")],
    coco: Annotated[Path, typer.Argument(help="A directory with images/ and YOLO labels/.")],
    segmenter: Annotated[Path, typer.Argument(help="The weights that the `segmenter` module writes.")],
    output: Path,
    steps: int = 20000,
    seconds: Annotated[float, typer.Option(help="Shorten the schedule to end within this time.")] = math.inf,
    clips: Annotated[list[Path] | None, typer.Option(help="Labelled sequences to add.")] = None,
    people: Annotated[Path | None, typer.Option(help="Market-1501 images to add.")] = None,
    max_images: int | None = None,
    batch_size: int | None = None,
    pool_size: Annotated[
        int, typer.Option(help="Images validation_set on the device, at 0.24 MB each.")
    ] = 8192,
    workers: int = 3,
    imagenet_weights: str | None = None,
    seed: int = 0,
    cuda_graph: bool = True,
) -> None:
    if model not in OBJECTIVES:
        raise EdgekitError(
            f"There is no pre-training for {model!r}.", f"Choose one of {', '.join(OBJECTIVES)}."
        )
    require_writable(output)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(seed)
    objective_type = OBJECTIVES[model]
    objective = objective_type(imagenet_weights or objective_type.imagenet_weights or "")
    objective.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = YoloImages(coco, max_images)
    segment_size = math.ceil(pool_size / _POOL_SEGMENTS)
    pool = _create_pool(segment_size * _POOL_SEGMENTS, segmenter, clips or [], people, device)
    training_step = PretrainingStep(objective, pool, batch_size or objective.batch_size, cuda_graph)

    options = {"model": model, "steps": steps, "images": len(images), "pool": len(pool.masks), "seed": seed}
    state = snapshots.TrainingState(options | {"batch_size": batch_size}, 0, [])
    # The fraction of the schedule that is complete. As a buffer, it is saved in each snapshot.
    progress = torch.zeros((), dtype=torch.float64)
    objective.register_buffer("progress", progress)
    snapshot_path = output.with_name(output.name + ".resume")
    if snapshot_path.exists():
        state, _ = snapshots.restore_snapshot(
            snapshot_path, state.options, objective, training_step.optimisers
        )
        torch.manual_seed(seed + state.step)
        typer.echo(f"Resuming at step {state.step}.")

    first_batch = state.step // _REFRESH_STEPS
    batches = enumerate(stream_batches(images, segment_size, first_batch, seed, workers), first_batch)
    _refresh_pool(pool, batches, _POOL_SEGMENTS)
    snapshot_time = monotonic()
    start_time = snapshot_time - (float(progress) * seconds if math.isfinite(seconds) else 0)
    while progress < 1:
        training_step.run(min((state.step + 1) / _WARM_UP_STEPS, 1, float(1 - progress) / _DECAY_FRACTION))
        state.step += 1
        progress.fill_(max(state.step / steps, (monotonic() - start_time) / seconds))
        if state.step % _REFRESH_STEPS == 0:
            _refresh_pool(pool, batches, 1)
        if progress >= 1 or monotonic() - snapshot_time > _SNAPSHOT_SECONDS:
            _log_losses(state.step, training_step.losses)
            snapshots.save_snapshot(snapshot_path, state, objective, training_step.optimisers, {})
            _write_weights(output, objective, state.step)
            snapshot_time = monotonic()
    snapshot_path.unlink()


def _create_pool(
    capacity: int, segmenter_path: Path, clips: list[Path], people: Path | None, device: torch.device
) -> ImagePool:
    segmenter = BoxSegmenter().eval()
    segmenter.load_state_dict(load_file(segmenter_path))
    resident_groups = []
    if clips:
        resident_groups.append((read_clip_records(clips), _CLIP_FRACTION))
    if people:
        resident_groups.append((read_person_records(people), _PERSON_FRACTION))
    return ImagePool(capacity, resident_groups, segmenter.to(device), device)


def _refresh_pool(pool: ImagePool, batches: Iterator[tuple[int, ImageRecord]], segment_count: int) -> None:
    for _ in range(segment_count):
        batch_index, batch = next(batches)
        pool.write_batch(batch_index % _POOL_SEGMENTS * len(batch.image), batch)
    pool.update_index()


def _log_losses(step: int, losses: dict[str, Tensor]) -> None:
    if not all(loss.isfinite() for loss in losses.values()):
        raise EdgekitError(
            f"The loss is not finite at step {step}.", "Run the command again to resume from the snapshot."
        )
    typer.echo(f"Step {step}: " + ", ".join(f"{name} {loss:.3f}" for name, loss in losses.items()))


def _write_weights(path: Path, objective: Objective, step: int) -> None:
    tensors = snapshots.convert_weights(objective.get_checkpoint(), torch.float16)
    write_atomically(path, snapshots.serialise_tensors(tensors, {"steps": str(step)}))


if __name__ == "__main__":
    typer.run(pretrain_model)
