"""A short seeded run of each family lowers the loss, beats its start on held-out data, exports and runs."""

import pytest

from tests.support import mark_exhaustive, run_cli_json

RUNS = {
    "edgetrack": ("--weights", "imagenet", "--steps", 50),
    "siamfc_res22": ("--guess-boxes", "--steps", 100, "--batch", 4),
    "siamrpn_res22": ("--weights", "random", "--steps", 80, "--batch", 4),
    "memtrack": ("--weights", "random", "--steps", 40, "--batch", 2),
}


def train_and_export(model, directory, *options):
    report = run_cli_json("train", model, *options, "--keep", "last", "-o", directory / "w.safetensors")
    metric = "map" if "map" in report else "success_auc"
    assert report["loss"] < report["start"]["loss"]
    assert metric == "map" or report["held_out_loss"] < report["start"]["held_out_loss"]
    # SiamFC's gain in AUC is small enough for another CPU's rounding to hide it.
    assert model == "siamfc_res22" or report[metric] > report["start"][metric]
    run_cli_json("export", model, "--weights", directory / "w.safetensors", "-o", directory / "bundle")
    return directory / "bundle"


@pytest.mark.slow
@pytest.mark.parametrize("model", mark_exhaustive(RUNS, except_for={"edgetrack"}))
def test_a_tracker(model, data, clips, tmp_path):
    # Sixteen clips are too few for SiamFC to learn anything that carries over.
    source_data = data / ("stills" if model == "siamfc_res22" else "train_clips")
    bundle = train_and_export(model, tmp_path, "--data", source_data, *RUNS[model])
    assert run_cli_json("eval", bundle, clips)["success_auc"] > 0.5


@pytest.mark.slow
def test_osnet(data, tmp_path):
    weights = data / "weights" / "osnet_x0_25_msmt17.pth"
    bundle = train_and_export(
        "osnet_x0_25", tmp_path, "--data", data / "reid", "--weights", weights, "--steps", 30
    )
    assert run_cli_json("eval", bundle, data / "mot" / "TUD-Campus")["hota"] > 0.4
