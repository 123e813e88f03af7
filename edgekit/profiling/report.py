"""A profile as tables for the terminal, and as an HTML page."""

from collections.abc import Iterator, Sequence
from typing import Any

from edgekit.reports import page

Table = tuple[Sequence[str], list[Sequence[Any]]]

_METRIC_LABELS = {
    "p50_ms": "p50 ms",
    "p95_ms": "p95 ms",
    "p99_ms": "p99 ms",
    "fps": "Calls a second",
    "runs": "Calls timed",
    "added_memory_mb": "Memory added, MB",
    "power_w": "Power, W",
    "energy_mj": "Energy a call, mJ",
    "gpu_mhz": "GPU clock, MHz",
    "gpu_load": "GPU load",
    "cpu_mhz": "CPU clock, MHz",
    "temperature_c": "Hottest, °C",
    "throttled": "Throttled",
}
_PLOTTED_SCORES = {"success_auc": "Success AUC", "map": "mAP", "hota": "HOTA"}
_TERMINAL_LAYER_COUNT, _PAGE_LAYER_COUNT = 5, 25


def format_machine_line(report: dict[str, Any]) -> str:
    fields = {**report["machine"], "peak memory of this process, MB": report["peak_memory_mb"]}
    return "; ".join(
        f"{name.replace('_', ' ')}: {page.format_cell(value, 0)}" for name, value in fields.items()
    )


def build_overview_table(report: dict[str, Any]) -> Table:
    bundles = report["bundles"]
    scores = dict.fromkeys(name for bundle in bundles for name in bundle.get("accuracy", ()))
    rows: list[Sequence[Any]] = [
        (label, *(bundle[key] for bundle in bundles)) for key, label in _METRIC_LABELS.items()
    ]
    rows += [(name, *(bundle["accuracy"].get(name) for bundle in bundles)) for name in scores]
    return ("", *(bundle["bundle"] for bundle in bundles)), rows


def build_detail_tables(bundle: dict[str, Any]) -> Iterator[Table]:
    yield (
        ("Stage", "p50 ms", "p95 ms", "p99 ms", "Mean ms"),
        [(stage, *times.values()) for stage, times in bundle["stages"].items()],
    )
    if bundle["throughput"]:
        yield ("Targets", "p50 ms", "Targets a second"), [list(row.values()) for row in bundle["throughput"]]


def build_layer_table(bundle: dict[str, Any]) -> Table:
    return ("Slowest layers", "ms"), [*bundle["layers"].items()][:_TERMINAL_LAYER_COUNT]


def _render_accuracy_plots(bundles: Sequence[dict[str, Any]]) -> Iterator[str]:
    for score, title in _PLOTTED_SCORES.items():
        points = {
            bundle["bundle"]: (bundle["p50_ms"], bundle["accuracy"][score])
            for bundle in bundles
            if bundle.get("accuracy", {}).get(score) is not None
        }
        if points:
            yield page.render_heading(f"{title} against latency")
            yield page.render_scatter(points, "Median latency, ms", title)


def render_html(report: dict[str, Any]) -> str:
    bundles = report["bundles"]
    sections = [
        page.render_paragraph(format_machine_line(report)),
        page.render_table(*build_overview_table(report)),
    ]
    if len(bundles) > 1:
        sections += [
            page.render_heading("Median latency, ms"),
            page.render_bars({bundle["bundle"]: bundle["p50_ms"] for bundle in bundles}),
            *_render_accuracy_plots(bundles),
        ]
    for bundle in bundles:
        charts = {
            "Stages, mean ms": {
                stage: times["mean_ms"] for stage, times in bundle["stages"].items() if stage != "total"
            },
            "Targets a second": {
                f"{row['targets']} at once": row["targets_per_second"] for row in bundle["throughput"]
            },
            "Slowest layers, ms (on one probe, with the profiler's overhead)": dict(
                [*bundle["layers"].items()][:_PAGE_LAYER_COUNT]
            ),
        }
        sections += [
            page.render_heading(bundle["bundle"]),
            page.render_paragraph(f"{bundle['model']} on {bundle['backend']}"),
        ]
        sections.append(page.render_table(*next(build_detail_tables(bundle))))
        sections += [
            page.render_heading(title, 3) + page.render_bars(values)
            for title, values in charts.items()
            if values
        ]
    return page.render_page("edgekit profile", sections)
