"""Selecting a graph's engine: from the cache, or by building the candidates and keeping the fastest valid one."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from edgekit import cache
from edgekit.backends.trt.engine import Engine, deserialise_engine
from edgekit.bundle.manifest import Variant
from edgekit.errors import create_write_error
from edgekit.validation.candidates import get_buildable_tiers
from edgekit.validation.engine_factory import EngineFactory
from edgekit.validation.outputs import VariantResult, create_no_valid_variant_error

log = logging.getLogger("edgekit")

# Increment it when a change to the builder's settings, the sources or the validation invalidates cached engines.
_CACHE_VERSION = 2


@dataclass(frozen=True)
class SelectedEngine:
    """`results` holds one entry for each variant that was built. It is empty if the engine came from the cache."""

    engine: Engine
    variant: Variant
    cache_path: Path
    results: Sequence[VariantResult] = ()


def select_engine(factory: EngineFactory) -> SelectedEngine:
    """Return the cached engine of the factory's graph, or build one. `factory.force` bypasses the cache."""
    manifest = factory.bundle.manifest
    tiers = get_buildable_tiers(factory.bundle, factory.graph_name, factory.builder)
    variants = [variant for tier in tiers for variant in tier]
    hashes = [[manifest.files[variant.file] for variant in tier] for tier in tiers]
    dims = sorted(manifest.graphs[factory.graph_name].dims.items())
    cache_path = cache.get_entry_path(".engine", _CACHE_VERSION, hashes, dims, factory.machine)
    if selected := _load_cached_engine(factory, cache_path, variants):
        return selected
    with lock_builds():
        # Another process may have built the engine while this one waited for the lock.
        if selected := _load_cached_engine(factory, cache_path, variants):
            return selected
        results, variant, serialised = _build_fastest_variant(factory, tiers)
        engine = factory.load_built_engine(serialised)
        cache.save_entry(cache_path, bytes([variants.index(variant)]) + serialised)
    return SelectedEngine(engine, variant, cache_path, results)


@contextmanager
def lock_builds() -> Iterator[None]:
    """Allow one build at a time for each cache. Concurrent builds compete for memory and distort the timings."""
    from filelock import FileLock

    directory = cache.get_cache_directory()
    lock = FileLock(directory / "build.lock")
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except TimeoutError:
                log.info("Waiting for another process to finish building engines.")
                stack.enter_context(lock.acquire())
        except OSError as error:
            raise create_write_error(
                f"the engine cache {directory} (XDG_CACHE_HOME moves it)", error
            ) from error
        yield


def _load_cached_engine(
    factory: EngineFactory, path: Path, variants: Sequence[Variant]
) -> SelectedEngine | None:
    """An entry is one byte with the selected index into `variants`, followed by the serialised engine."""
    entry = None if factory.force else cache.load_entry(path)
    if entry and (engine := deserialise_engine(factory.builder, entry[1:])):
        return SelectedEngine(engine, variants[entry[0]], path)
    return None


def _build_fastest_variant(
    factory: EngineFactory, tiers: Sequence[Sequence[Variant]]
) -> tuple[list[VariantResult], Variant, bytes]:
    """Build each tier until one has a valid variant. Return all results, and the fastest variant with its engine."""
    results: list[VariantResult] = []
    for tier in tiers:
        built = [factory.build_variant(variant) for variant in tier]
        results += [result for result, _ in built]
        valid = [(result, serialised) for result, serialised in built if not result.failure]
        if not valid:
            continue
        fastest, serialised = min(valid, key=lambda pair: pair[0].milliseconds or 0.0)
        precision = fastest.variant.precision
        if precision != "int8" and any(result.variant.precision == "int8" for result, _ in valid):
            log.info(
                "INT8 is not faster for `%s` on this GPU, so it runs in %s.", factory.graph_name, precision
            )
        return results, fastest.variant, serialised
    raise create_no_valid_variant_error(
        factory.graph_name,
        " on ".join(factory.machine),
        results,
        "`edgekit build --force` tries again. Otherwise try another TensorRT release, "
        "or run on the CPU with --backend onnxruntime.",
    )
