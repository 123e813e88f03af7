"""The README's and the walk-throughs' commands and Python blocks run, and every link and path resolves."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from edgekit.media.frames import open_source
from tests.support import write_video

pytestmark = pytest.mark.checkout

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("export/starter/*.md")])
BLOCK = re.compile(r"(?:<!-- (needs a \w+) -->\n)?```(sh|python)\n(.*?)```", re.DOTALL)


# A code span that contains a slash, and so may be a path.
PATH_SPAN = re.compile(r"`([\w.-]+/[\w./-]*)`")
# Commands name these scripts outside code spans too.
SCRIPT_PATH = re.compile(r"(?<![\w/])(?:examples|tests|\.ci)/[\w./-]*\w")
BENCHMARK_MODULE = re.compile(r"\bbenchmarks\.(\w+)")
# A path in the docs is relative to one of these.
PATH_ROOTS = [ROOT, ROOT / "edgekit"]
TEST_ASSET_DIRECTORIES = {"data/", "reference/"}


def get_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in get_anchors(target), f"{file}#{anchor}"


def is_repository_path(path, page):
    """Return whether `path` refers to the repository. On a user's page, it may also refer to a data set."""
    if page.name == "development.md":
        return path not in TEST_ASSET_DIRECTORIES
    return path.endswith(".py") or any((root / Path(path).parts[0]).is_dir() for root in PATH_ROOTS)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_exist(page):
    text = page.read_text()
    paths = [path for path in PATH_SPAN.findall(text) if is_repository_path(path, page)]
    paths += SCRIPT_PATH.findall(text)
    paths += [f"benchmarks/{module}.py" for module in BENCHMARK_MODULE.findall(text)]
    # NAME is a placeholder for a new module.
    paths = [path.removesuffix("NAME.py") for path in paths]
    assert [path for path in paths if not any((root / path).exists() for root in PATH_ROOTS)] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/follow.md", "docs/count.md", "docs/finetune.md"])
def test_page_code_blocks_run(page, data, osnet_msmt, tmp_path):
    # The input files that the pages assume, and the outputs of the blocks that need a download.
    frames = list(open_source(data / "mot" / "PETS09-S2L1"))[:30]
    write_video(tmp_path / "street.mp4", frames)
    (tmp_path / "osnet.fp32").symlink_to(osnet_msmt)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    clips = sorted((data / "train_clips").iterdir())
    for directory, selected_clips in (("my_clips", clips[:6]), ("test_clips", clips[-1:])):
        for clip in selected_clips:
            shutil.copytree(clip, tmp_path / directory / clip.name)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "EDGEKIT_DETECTOR_URL": (data / "weights" / "yolox_nano.onnx").as_uri(),
    }
    blocks = [
        (language, code) for mark, language, code in BLOCK.findall((ROOT / page).read_text()) if not mark
    ]
    assert blocks
    for language, code in blocks:
        # Five training steps are enough to test the command.
        code = re.sub(r"--steps \d+", "--steps 5", code)
        # The tests already run in the environment that ./dev sets up, and must not start themselves.
        code = re.sub(r"(?m)^\./dev (pytest.*)?", "", code)
        command = ["bash", "-ec", code] if language == "sh" else [sys.executable, "-c", code]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{code}\n{result.stderr}"
