"""Building one variant's engine, validating it against its probes and timing it."""

import logging
import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from edgekit import cache
from edgekit.backends.trt.builder import TensorRTBuilder
from edgekit.backends.trt.engine import Engine, deserialise_engine
from edgekit.backends.trt.gpu import Gpu
from edgekit.bundle.manifest import Variant
from edgekit.bundle.store import Bundle
from edgekit.errors import EdgekitError
from edgekit.jetson import board
from edgekit.timing import measure_latencies
from edgekit.validation.candidates import get_scale_options, read_engine_source
from edgekit.validation.crash_guard import detect_crashes
from edgekit.validation.outputs import ProbeSet, VariantResult, validate_outputs

log = logging.getLogger("edgekit")

# Long enough for a Jetson's clocks to rise.
_TIMING_SECONDS = 1.0
_MEMINFO_PATH = Path("/proc/meminfo")


@dataclass(frozen=True)
class EngineFactory:
    """Builds engines of the graph `graph_name` of `bundle`. `force` ignores crashes of earlier attempts."""

    bundle: Bundle
    graph_name: str
    builder: TensorRTBuilder
    gpu: Gpu
    force: bool = False

    @property
    def machine(self) -> tuple[str, str]:
        """The part of a cache key that an engine depends on besides its graph."""
        return self.builder.description, self.gpu.description

    @property
    def timings_path(self) -> Path:
        return cache.get_entry_path(".timings", self.machine)

    def build_variant(self, variant: Variant) -> tuple[VariantResult, bytes]:
        """Return the result and the serialised engine of the first source that passes, or the last failure."""
        label = f"`{self.graph_name}` ({variant.precision}, {variant.form})"
        for attempt, half_scales in enumerate(get_scale_options(self.bundle, self.graph_name, variant)):
            if attempt:
                label += " with FP32 scales"
            source_hash = self.bundle.manifest.files[variant.file]
            marker_path = cache.get_entry_path(".unfinished", source_hash, half_scales, self.machine)
            try:
                with detect_crashes(marker_path, self.force):
                    log.info("Building %s. This is done once, and can take minutes.", label)
                    serialised = self._build_source(variant, half_scales)
                    result = self.validate_engine(self.load_built_engine(serialised), variant)
            except EdgekitError as error:
                result = VariantResult(variant, failure=f"{error.cause} {error.remedy}")
            if not result.failure:
                return result, serialised
            log.warning(
                "The engine of %s is dropped. %s `edgekit build --force` tries again.", label, result.failure
            )
        return result, b""

    def load_built_engine(self, serialised: bytes) -> Engine:
        engine = deserialise_engine(self.builder, serialised)
        if engine is None:
            raise EdgekitError(
                "TensorRT cannot load the engine that it just built.", "Its reason is printed above."
            )
        return engine

    def validate_engine(self, engine: Engine, variant: Variant) -> VariantResult:
        """Run the probes through the runner that frames use, and time the engine if it passes."""
        from edgekit.validation.tolerances import ensure_tolerances

        probe_set = ProbeSet.from_bundle(self.bundle, self.graph_name)
        with_tolerances = ensure_tolerances(self.bundle, self.graph_name, variant, probe_set)
        with closing(engine.create_runner(self.gpu)) as runner:
            validation = validate_outputs(runner.run, probe_set, with_tolerances)
            if validation.failure:
                return VariantResult(variant, failure=f"It gives wrong results: {validation.failure}.")
            if not runner.is_captured:
                log.warning(
                    "The `%s` engine cannot be captured as a CUDA graph, so it will run slower.",
                    self.graph_name,
                )
            inputs = probe_set.probes[0].inputs
            (milliseconds,) = measure_latencies(
                {"engine": lambda: runner.run(inputs)}, _TIMING_SECONDS
            ).values()
        return VariantResult(variant, validation.error, milliseconds)

    def _build_source(self, variant: Variant, half_scales: bool) -> bytes:
        try:
            source = read_engine_source(self.bundle, self.graph_name, variant, half_scales)
        except EdgekitError:
            raise
        except Exception as error:  # ONNX's converter and checker share no base class.
            raise EdgekitError(f"Its scales cannot be converted to FP16: {error}", "") from error
        serialised, timings = self.builder.build(
            source,
            self.bundle.manifest.graphs[self.graph_name].dims,
            cache.load_entry(self.timings_path) or b"",
            available_bytes=_read_available_memory() if self.gpu.is_integrated else None,
        )
        cache.save_entry(self.timings_path, timings)
        return serialised


def _read_available_memory() -> int | None:
    """Return the kernel's MemAvailable in bytes, or None where it is not reported."""
    match = re.search(r"MemAvailable:\s*(\d+) kB", board.read_system_file(_MEMINFO_PATH) or "")
    return int(match[1]) * 1024 if match else None
