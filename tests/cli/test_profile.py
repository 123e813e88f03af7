import json
import shutil

import pytest

from tests.support import format_box, run_cli, run_cli_json, write_sequence


def test_report_lists_stages_and_unmeasured_power_is_null(siamfc_int8_bundle, video, clip):
    report = run_cli_json(
        "profile",
        siamfc_int8_bundle,
        "--runs",
        5,
        "--source",
        video,
        "--box",
        format_box(clip[1][0]),
        "--backend",
        "onnxruntime",
    )
    total = report["stages"].pop("total")
    assert total["p50_ms"] <= total["p95_ms"] <= total["p99_ms"]
    assert list(report["stages"]) == ["decode", "crop", "copy", "network", "decision"]
    assert "QLinearConv" in "".join(report["layers"])
    assert [row["targets"] for row in report["throughput"]] == [1, 2, 4, 8]
    assert report["machine"]["sensors"] or report["power_w"] is report["energy_mj"] is None


@pytest.mark.slow
def test_comparison_over_budget_fails_and_writes_escaped_html(siamfc_int8_bundle, untrained_osnet, tmp_path):
    renamed_bundle = shutil.copytree(untrained_osnet, tmp_path / "<script>")
    result = run_cli(
        "profile",
        siamfc_int8_bundle,
        renamed_bundle,
        "--runs",
        3,
        "--budget-ms",
        0,
        "--report",
        tmp_path / "r.html",
        "--json",
    )
    assert result.returncode == 3 and "over budget" in result.stderr
    assert [bundle["model"] for bundle in json.loads(result.stdout)["bundles"]] == [
        "siamfc_res22",
        "osnet_x0_25",
    ]
    html = (tmp_path / "r.html").read_text()
    assert "<script" not in html and "&lt;script&gt;" in html and "http" not in html


def test_data_option_adds_accuracy(siamfc_int8_bundle, clip, tmp_path):
    write_sequence(tmp_path / "disc", clip[0][:6], clip[1][:6])
    result = run_cli("profile", siamfc_int8_bundle, "--runs", 3, "--data", tmp_path, "--budget-ms", 1e6)
    assert result.returncode == 0 and "success_auc" in result.stdout and "within budget" in result.stderr


def test_multi_object_pipeline_reports_every_stage(untrained_osnet, data):
    arguments = "--detector", data / "weights" / "yolox_nano.onnx", "--source", data / "mot" / "TUD-Campus"
    report = run_cli_json("profile", untrained_osnet, *arguments, "--runs", 5, "--budget-ms", 1e6)
    assert list(report["stages"]) == ["decode", "detect", "camera_motion", "embed", "associate", "total"]
    assert (report["budget_ms"], report["budget_met"]) == (1e6, True)
