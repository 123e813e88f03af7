"""The report of `quantize`: a table, and an HTML page that adds layer sensitivities and ranges."""

from typing import Any

import numpy as np

from edgekit.calib.gate import QuantizationResult
from edgekit.calib.pipeline import Quantized
from edgekit.graphs.analysis import compute_low_precision_fraction
from edgekit.reports import page

_COLUMNS = {
    "backend": "Backend",
    "form": "Form",
    "precision": "Precision",
    "int8_layers": "INT8 layers",
    "int8_share": "Of the arithmetic",
    "score": "Score",
    "uncertainty": "±",
    "cpu_ms": "CPU ms",
    "megabytes": "MB",
    "note": "Note",
}
HEADER = tuple(_COLUMNS.values())


def create_rows(result: Quantized) -> list[dict[str, Any]]:
    """Return a row for the float graph, then one for each backend and form."""
    first = result.results[0]
    baseline = QuantizationResult(
        first.backend,
        first.source,
        first.quantiser,
        result.float_score,
        milliseconds=result.float_milliseconds,
    )
    return [
        _create_row(result, baseline) | {"backend": "before"},
        *(_create_row(result, outcome) for outcome in result.results),
    ]


def _create_row(result: Quantized, outcome: QuantizationResult) -> dict[str, Any]:
    content = outcome.content or result.bundle.read(outcome.source.file)
    notes = [outcome.note]
    if outcome.backend.on_gpu and outcome.content:
        notes.append("simulated; `build` times it against FP16")
    cells = (
        outcome.backend.name,
        outcome.source.form,
        "int8" if outcome.content else "fp32",
        outcome.int8_layer_count,
        compute_low_precision_fraction(content, result.bundle.manifest.graphs[result.graph].dims, "int8"),
        outcome.score if outcome.content else result.float_score,
        outcome.uncertainty,
        outcome.milliseconds,
        len(content) / 1e6,
        "; ".join(filter(None, notes)),
    )
    return dict(zip(_COLUMNS, cells, strict=True))


def format_caption(result: Quantized) -> str:
    calibration = result.bundle.manifest.calibration
    assert calibration is not None
    warning = (
        "" if result.float_score - result.cache_score <= calibration.max_drop else ", which is past the limit"
    )
    return (
        f"Score is {result.metric} on {result.data}, under ONNX Runtime; it may fall by {calibration.max_drop}. "
        f"± is the standard error of that fall. Ranges: {calibration.method}, seed {calibration.seed}. "
        f"With the calibration cache, as in DeepStream or trtexec, it is {result.cache_score:.3f} "
        f"in simulation{warning}."
    )


def format_html(result: Quantized) -> str:
    sections = [
        page.render_paragraph(format_caption(result)),
        page.render_table(HEADER, (list(row.values()) for row in create_rows(result))),
    ]
    for outcome in (outcome for outcome in result.results if outcome.sensitivity):
        sections += [
            page.render_heading(f"Sensitivity of each layer: {outcome.backend.name}, {outcome.source.form}"),
            page.render_paragraph(
                "Error of the outputs, as a fraction of their variance, with that layer alone in INT8. "
                "Orange layers stay in float."
            ),
            page.render_bars(outcome.sensitivity, outcome.float_layers),
        ]
    for form, quantiser in {outcome.source.form: outcome.quantiser for outcome in result.results}.items():
        figures = []
        for name, histogram in quantiser.histograms.items():
            value_range = histogram.low, max(histogram.high, histogram.low + 1e-9)
            values, counts = histogram.get_occupied_bins()
            heights = np.histogram(values.clip(*value_range), 60, value_range, weights=counts)[0]
            figures.append(
                page.render_histogram(name, np.log1p(heights).tolist(), value_range, quantiser.ranges[name])
            )
        sections += [
            page.render_heading(f"Ranges: {form}"),
            page.render_paragraph(
                "Each tensor's values, with counts on a log scale. INT8 covers the shaded part."
            ),
            page.render_grid(figures),
        ]
    return page.render_page(f"INT8: {result.bundle.manifest.model} ({result.bundle.path.name})", sections)
