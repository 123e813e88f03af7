import subprocess
import sys

import pytest
from typer.main import get_command
from typer.testing import CliRunner

from edgekit.cli import app, console
from tests.support import run_cli_expecting_error, run_cli_json, write_images, write_sequence


def get_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "edgekit", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_help_and_track_import_no_unneeded_modules(siamfc_int8_bundle, clip, tmp_path):
    assert not {"numpy", "cv2", "rich", "torch"} & get_imported_modules("--help")
    assert "torch" not in get_imported_modules("models")
    frames = write_images(tmp_path / "frames", clip[0][:2])
    assert not {"torch", "onnx"} & get_imported_modules(
        "track", frames, "--model", siamfc_int8_bundle, "--box", "9,9,40,40", "--backend", "onnxruntime"
    )


def test_models_are_listed_and_a_misspelt_name_gets_a_suggestion(export, tmp_path):
    assert "siamfc_res22" in [model["name"] for model in run_cli_json("models")["models"]]
    assert "Did you mean siamfc_res22" in run_cli_expecting_error(
        "export", "siamfc-res22", "-o", tmp_path / "b"
    )


@pytest.mark.parametrize("name", get_command(app).commands)
def test_a_repeated_option_uses_every_value_or_is_an_error(name):
    parameters = get_command(app).commands[name].params
    for option in (parameter for parameter in parameters if parameter.param_type_name == "option"):
        values = [] if option.is_flag else ["1"] * option.nargs
        result = CliRunner().invoke(app, [name, *[option.opts[0], *values] * 2, "--help"])
        assert ("was given 2 times" in result.output) != option.multiple, option.opts


def test_redirected_progress_is_printed_periodically(monkeypatch, capsys):
    with console.show_progress() as progress:
        for second in range(13):
            monkeypatch.setattr(console, "monotonic", lambda second=second: second)
            progress("Stage", second, 12)
        assert capsys.readouterr().err.splitlines() == [f"Stage: {count}/12" for count in (0, 5, 10, 12)]


def test_eval_scores_a_sequence_and_rejects_an_unlabelled_directory(siamfc_int8_bundle, clip, tmp_path):
    write_sequence(tmp_path / "disc", clip[0][:10], clip[1][:10])
    report = run_cli_json("eval", siamfc_int8_bundle, tmp_path)
    assert report["success_auc"] > 0.8 and report["precision"] == 1 and report["frames"] == 10
    assert "no labelled sequence" in run_cli_expecting_error("eval", siamfc_int8_bundle, siamfc_int8_bundle)
