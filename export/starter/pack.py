"""Make the bundle that ships in the package from edgetrack's weights, after they or its graphs change.

python -m edgekit.export.starter.pack DATA/train_clips
"""

import tempfile
from pathlib import Path

import typer

from edgekit.backends.specs import ONNX_RUNTIME
from edgekit.bundle import included
from edgekit.bundle.store import MANIFEST_NAME
from edgekit.calib.pipeline import quantize
from edgekit.export.pipeline import export_model
from edgekit.files import write_atomically


def main(clips: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fp32 = export_model(included.INCLUDED_MODEL, Path(scratch, "fp32"))
        # The clips may not be redistributed, so none of their frames becomes a probe.
        result = quantize(fp32.path, clips, Path(scratch, "int8"), store_samples=False)
        if notes := [outcome.note for outcome in result.results if not outcome.content]:
            raise SystemExit(f"Nothing was packed: {notes[0]}.")
        bundle = result.bundle
        # What the CPU runs comes first, as a start decompresses no further than it reads.
        first = [
            MANIFEST_NAME,
            *(ONNX_RUNTIME.get_candidates(bundle, graph)[0].file for graph in bundle.manifest.graphs),
        ]
        rest = sorted(bundle.manifest.files.keys() - set(first), key=lambda name: name.split(".")[::-1])
        write_atomically(
            included.ARCHIVE_PATH, included.pack_archive(bundle.path / name for name in first + rest)
        )


if __name__ == "__main__":
    typer.run(main)
