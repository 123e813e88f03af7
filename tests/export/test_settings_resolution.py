import pytest

from edgekit import EdgekitError
from edgekit.export.registry import MODELS

pytest.importorskip("torch")

from edgekit.export.settings_resolution import resolve_preset


def resolve_with_overrides(tmp_path, text, preset="otb2013"):
    (tmp_path / "settings.toml").write_bytes(text.encode())
    return resolve_preset(MODELS["siamfc_res22"], preset, tmp_path / "settings.toml")


def test_settings_override_the_preset_regardless_of_bom_case_and_line_endings(tmp_path):
    settings, pixels = resolve_with_overrides(
        tmp_path, '\ufeff[Tracker]\r\nscale_rate = 1\r\n\r\n[pixels]\r\norder = "RGB"\r\n'
    )
    assert (settings.scale_rate, settings.scale_step, pixels.order) == (1, 1.0482, "rgb")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tracker]\nscale_stepp = 1.1", "unknown field `scale_stepp`"),
        ("[tracker]\nwindow_influence = 35", "window_influence"),
        ("[tracker]\nwindow_influence = nan", "window_influence"),
        ("[pixels]\nmean = [0.485, 0.456, 0.406]", "white = 1"),
        ("[pixels]\nwhite = 1\nmean = [123, 116, 103]", "white = 255"),
        ("scale_step = 1.1", "top level"),
        ("[tracker", "not valid TOML"),
    ],
)
def test_invalid_settings_are_reported(tmp_path, text, message):
    with pytest.raises(EdgekitError, match=message):
        resolve_with_overrides(tmp_path, text)


def test_an_unknown_preset_lists_the_known_ones(tmp_path):
    with pytest.raises(EdgekitError, match="vot2017"):
        resolve_with_overrides(tmp_path, "", "vot2018")
