"""Output files, which are written as NAME.partial.EXT and renamed when they are complete."""

import itertools
import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from edgekit.errors import EdgekitError, create_write_error
from edgekit.files import create_replacement, replace_file
from edgekit.media.frames import IMAGE_SUFFIXES

log = logging.getLogger("edgekit")

_STDOUT_PATHS = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")


class OutputFile:
    """A file to be written at `path`. Error messages refer to it by `label`, such as an option's name.

    `current_path` is where the content is: the partial file inside `write_outputs`, and `path` after the rename.
    """

    def __init__(self, path: str | os.PathLike[str], label: str = "The output") -> None:
        self.path = self.current_path = Path(path)
        self.label = label
        # The CLI moves standard output off descriptor 1, to which these paths point.
        is_stdout = str(path) in _STDOUT_PATHS
        self.destination = Path(f"/dev/fd/{sys.stdout.fileno()}") if is_stdout else self.path
        self.is_partial = False

    def create(self) -> None:
        """Create the partial file. A pipe or a device is written to directly instead."""
        if self.destination.exists() and not self.destination.is_file():
            self.current_path = self.destination
            return
        target = self.destination.resolve()
        names = (f"{target.stem}.partial{number or ''}{target.suffix}" for number in itertools.count())
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            partial_path = next(path for name in names if not (path := target.with_name(name)).exists())
            create_replacement(partial_path, target)
        except OSError as error:
            raise create_write_error(self.path, error) from error
        self.current_path = partial_path
        self.is_partial = True

    def would_replace_content(self) -> bool:
        """Return whether `commit` would replace a file that is not empty."""
        has_content = self.destination.is_file() and self.destination.stat().st_size > 0
        return has_content and self._find_standard_stream() is None

    def commit(self) -> None:
        """Rename the partial file. A file that the shell opened, as with `>> log`, is appended to instead."""
        if self.is_partial and (stream := self._find_standard_stream()):
            stream.flush()
            with self.current_path.open("rb") as content, open(stream.fileno(), "wb", closefd=False) as file:
                shutil.copyfileobj(content, file)
            self.current_path.unlink()
        elif self.is_partial:
            replace_file(self.current_path, self.destination.resolve())
        self.current_path = self.path
        self.is_partial = False

    def remove_if_empty(self) -> None:
        """Remove the partial file if nothing was written to it."""
        if self.is_partial and self.current_path.stat().st_size == 0:
            self.current_path.unlink()
            self.is_partial = False

    def _find_standard_stream(self) -> TextIO | None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                if os.path.samestat(os.fstat(stream.fileno()), self.destination.stat()):
                    return stream
        return None


def validate_outputs(outputs: Sequence[OutputFile], input_paths: Sequence[Path]) -> None:
    """Raise EdgekitError if an output is not writable, or is the same file as an input or another output."""
    descriptions = {path.resolve(): "an input" for path in input_paths}
    if any(output.destination.resolve().suffix.lower() in IMAGE_SUFFIXES for output in outputs):
        frame_paths = (
            path for directory in input_paths if directory.is_dir() for path in directory.rglob("*")
        )
        descriptions |= {path.resolve(): "an input frame" for path in frame_paths}
    for output in outputs:
        path = output.destination
        subject = f"{output.label} {output.path}"
        if description := descriptions.get(path.resolve()):
            raise EdgekitError(f"{subject} would overwrite {description}.", "Choose another name.")
        if path.is_dir():
            raise EdgekitError(f"{subject} is a directory.", "Name a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise EdgekitError(f"{subject} is read-only.", "Choose another name.")
        descriptions[path.resolve()] = "another output"


@contextmanager
def write_outputs(
    outputs: Sequence[OutputFile], is_complete: Callable[[], bool] = lambda: True
) -> Iterator[None]:
    """Create the partial files of `outputs`, and commit them all on exit.

    They keep their partial names after an exception, and also if `is_complete()` is false and any of them
    would replace an existing file. Existing files are then unchanged.
    """
    try:
        for output in outputs:
            output.create()
        yield
    except BaseException as error:
        for output in outputs:
            output.remove_if_empty()
        if outputs and isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise _add_partial_paths(_convert_os_error(error, outputs), outputs) from error
        if isinstance(error, EdgekitError) and any(output.is_partial for output in outputs):
            raise _add_partial_paths(error, outputs) from error
        raise
    if not is_complete() and (existing := [output for output in outputs if output.would_replace_content()]):
        names = " and ".join(str(output.path) for output in existing)
        log.warning("The run is incomplete, so it does not replace the existing %s.", names)
        return
    for output in outputs:
        output.commit()


@contextmanager
def open_atomic_outputs(
    outputs: Mapping[str, Path | None], input_paths: Sequence[Path]
) -> Iterator[dict[str, Path]]:
    """Validate and write `outputs`, which maps option names to paths. Yield the partial paths by option name."""
    files = [OutputFile(path, option) for option, path in outputs.items() if path is not None]
    validate_outputs(files, input_paths)
    with write_outputs(files):
        yield {file.label: file.current_path for file in files}


def _convert_os_error(error: OSError, outputs: Sequence[OutputFile]) -> EdgekitError:
    """A failed write has no `filename`. An error that names a file is from opening it, and it may be an input."""
    if error.filename:
        return EdgekitError(
            f"Cannot open {error.filename}: {error.strerror}.", "Check the path and its permissions."
        )
    return create_write_error(" or ".join(str(output.path) for output in outputs), error)


def _add_partial_paths(error: EdgekitError, outputs: Sequence[OutputFile]) -> EdgekitError:
    names = " and ".join(str(output.current_path) for output in outputs if output.is_partial)
    suffix = f" The frames done so far are in {names}." if names else ""
    return EdgekitError(error.cause + suffix, error.remedy)
