"""Seeds, interruptions, several processes, and mistakes."""

import signal
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from edgekit import EdgekitError
from edgekit.export.registry import MODELS
from tests.support import EDGEKIT, run_cli_expecting_error, run_cli_json

SHORT = {"steps": 6, "batch": 4, "device": "cpu", "keep": "last"}


def stop_after(steps):
    calls = iter(range(1, 10**6))
    return lambda: next(calls) >= steps


@pytest.fixture
def runs(clips, people, small_crops):
    osnet = {"data": people, "weights": "random", "settings": small_crops, "search_norm": True}
    return {"edgetrack": {"data": clips, **SHORT}, "osnet_x0_25": {**osnet, **SHORT}}


@pytest.mark.parametrize("model", ["edgetrack", "osnet_x0_25"])
@pytest.mark.slow
def test_a_resumed_run_writes_the_same_file_and_another_seed_does_not(train, runs, model, tmp_path):
    whole, cut, other = (tmp_path / f"{name}.safetensors" for name in "abc")
    expected = train(model, output=whole, **runs[model])
    for steps in (2, 2):
        assert train(model, output=cut, stopped=stop_after(steps), **runs[model]).kept is None
    assert not cut.exists()
    with pytest.raises(EdgekitError, match="seed was 0"):
        train(model, output=cut, seed=1, **runs[model])
    messages = []
    assert train(model, output=cut, force=True, log=messages.append, **runs[model]) == expected
    assert "Resuming at step 4 of 6." in messages
    train(model, output=other, seed=1, **runs[model])
    assert whole.read_bytes() == cut.read_bytes() != other.read_bytes()
    assert sorted(tmp_path.iterdir()) == [whole, cut, other]


@pytest.mark.slow
def test_weights_that_validate_worse_than_the_start_are_written_only_on_request(train, clips, tmp_path):
    ruinous = {**SHORT, "steps": 2, "rate": 1000}
    last = train("edgetrack", clips, tmp_path / "last.safetensors", **ruinous)
    assert last.kept.score < last.checks[0].score
    best = train("edgetrack", clips, tmp_path / "best.safetensors", **ruinous | {"keep": "best"})
    assert best.kept.step == 0
    start, written = load_file(MODELS["edgetrack"].starter.path), load_file(tmp_path / "best.safetensors")
    assert all(written[key].equal(start[key]) for key in start)


@pytest.mark.slow
def test_sigterm_then_the_same_command(clips, tmp_path):
    command = [
        "train",
        "edgetrack",
        "--data",
        clips,
        "--steps",
        30,
        "--batch",
        2,
        "-o",
        tmp_path / "w.safetensors",
    ]
    with subprocess.Popen([*EDGEKIT, *map(str, command)], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Step 0"))
        process.send_signal(signal.SIGTERM)
        assert "same command to resume" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
    assert [check["step"] for check in run_cli_json(*command)["checks"]] == [0, 30]


def train_in_two_processes(model, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = [f"--{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in options.items()]
    command = [*launcher, "--nproc-per-node=2", "-m", "edgekit", "train", model, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote") == 1 and "on 2 x cpu" in result.stderr


@pytest.mark.slow
def test_two_processes_search_though_it_leaves_parameters_unused(runs, tmp_path):
    train_in_two_processes("osnet_x0_25", output=tmp_path / "w.safetensors", **runs["osnet_x0_25"])
    assert "searched" in load_file(tmp_path / "w.safetensors")


@pytest.mark.slow
def test_two_processes_share_their_gradients(train, clips, tmp_path):
    train_in_two_processes("edgetrack", data=clips, output=tmp_path / "two.safetensors", **SHORT)
    train("edgetrack", clips, tmp_path / "one.safetensors", **SHORT)
    files = MODELS["edgetrack"].starter.path, tmp_path / "one.safetensors", tmp_path / "two.safetensors"
    start, one, two = (load_file(file)["head.tower.merge.0.weight"].float() for file in files)
    # The first process draws what a lone one does, so the second one's batches make the difference.
    assert (two - one).norm() > 0.3 * (one - start).norm() > 0


def test_a_gpu_trains_every_family(train, has_gpu, clips, runs, tmp_path):
    if not has_gpu:
        pytest.skip("needs an NVIDIA GPU")
    for model in ("edgetrack", "siamfc_res22", "siamrpn_res22", "memtrack", "osnet_x0_25"):
        options = {**runs.get(model, runs["edgetrack"]), "device": "cuda"}
        assert train(model, output=tmp_path / f"{model}.safetensors", **options).kept.step == 6


def test_mistakes_are_named_and_cost_nothing(train, clips, people, tmp_path):
    (mine := tmp_path / "mine.safetensors").write_text("mine")
    (tmp_path / "broken.safetensors.resume").write_text("mine")
    for model, options, message in [
        ("edgetrack", {"output": mine}, "already exists"),
        ("edgetrack", {"output": tmp_path / "w.pth"}, "ends in .safetensors"),
        ("edgetrack", {"output": tmp_path / "broken.safetensors"}, "damaged"),
        ("edgetrack", {"data": tmp_path}, "no labelled clip"),
        ("edgetrack", {"validation": clips / "disc1"}, "both --data and --val"),
        ("edgetrack", {"search_norm": True}, "for the OSNet models"),
        ("edgetrack", {"weights": "random"}, "--weights imagenet"),
        ("edgetrack", {"steps": 0}, "--steps"),
        ("memtrack", {"deformable": True}, "for edgetrack"),
        ("osnet_x0_25", {"weights": "random"}, "no images of people"),
        ("osnet_x0_25", {"weights": "random", "data": people, "validation": people}, "both --data and --val"),
    ]:
        with pytest.raises(EdgekitError, match=message):
            train(model, **{"data": clips, "output": tmp_path / "w.safetensors", **options})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine", "mine"]
    assert "does not exist" in run_cli_expecting_error(
        "train", "edgetrack", "--data", "nowhere", "-o", tmp_path / "w.safetensors"
    )
