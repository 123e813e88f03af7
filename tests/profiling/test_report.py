import re
from xml.etree import ElementTree

from edgekit.profiling import report


def render_report(*results):
    bundles = [
        dict.fromkeys(report._METRIC_LABELS)
        | {"bundle": name, "model": "edgetrack", "backend": "onnxruntime", "p50_ms": ms}
        | {"stages": {}, "throughput": [], "layers": {}}
        | ({"accuracy": {"success_auc": auc}} if auc else {})
        for name, ms, auc in results
    ]
    return report.render_html({"machine": {}, "peak_memory_mb": 1, "bundles": bundles})


def test_accuracy_is_plotted_against_latency():
    html = render_report(("fast <b>", 1.0, 0.5), ("accurate", 4.0, 0.7))
    plot = ElementTree.fromstring(re.search("<svg.*</svg>", html)[0])
    fast, accurate = plot.iter("circle")
    assert float(fast.get("cx")) < float(accurate.get("cx"))
    assert float(fast.get("cy")) > float(accurate.get("cy"))
    assert "fast <b>" in plot.itertext()


def test_there_is_no_plot_without_accuracy():
    assert "<svg" not in render_report(("one", 1.0, None), ("other", 4.0, None))
