"""The command line. Each command imports its dependencies when it runs, which keeps `--help` fast."""

import atexit
import gc
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from edgekit.cli import (
    build,
    demo,
    doctor,
    evaluate,
    export,
    inspect,
    label,
    models,
    mot,
    profile,
    quantize,
    track,
    train,
)
from edgekit.cli.console import get_termination_signals, redact_stderr, reserve_stdout
from edgekit.errors import EdgekitError


class _StrictCommand(TyperCommand):
    """Rejects a repeated single-value option, of which the parser would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser consumes its list, and returns one entry for each occurrence of a parameter.
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not parameter.multiple:
                names = " / ".join([*parameter.opts, *parameter.secondary_opts])
                ctx.fail(f"{names} was given {count} times, but takes one value. Give it once.")
        return super().parse_args(ctx, args)


_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "doctor": doctor.doctor,
    "models": models.models,
    "inspect": inspect.inspect,
    "export": export.export,
    "quantize": quantize.quantize,
    "build": build.build,
    "track": track.track,
    "mot": mot.mot,
    "eval": evaluate.evaluate,
    "profile": profile.profile,
    "label": label.label,
    "train": train.train,
}

app = typer.Typer(
    no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False
)
for _name, _function in _COMMANDS.items():
    app.command(_name, cls=_StrictCommand)(_function)

_EXTRAS = {
    "torch": "export",
    "google_crc32c": "export",
    "safetensors": "export",
    "huggingface_hub": "export",
    "trackeval": "eval",
    "transformers": "label",
}


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"edgekit {version('edgekit')}")
        raise typer.Exit


@app.callback()
def _configure_logging(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Take a tracker from a checkpoint to a fast, checked deployment: export, quantize, build, track."""
    import logging

    logger = logging.getLogger("edgekit")
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]
    # edgekit reports damaged video itself, with a remedy.
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")


def main() -> None:
    redact_stderr()
    reserve_stdout()
    # This skips the full collections at interpreter exit, which take about 5% of a short run's CPU time.
    atexit.register(gc.freeze)
    # SystemExit unwinds the stack, which removes temporary files.
    for signal_number in get_termination_signals():
        signal.signal(signal_number, lambda number, frame: sys.exit(128 + number))
    try:
        app(prog_name="edgekit")
    except EdgekitError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}\nCheck the path, its permissions and the free space on its disk.")
    except ImportError as error:
        if error.name not in _EXTRAS:
            sys.exit(
                f"Error: a library does not load: {error}\nRun `edgekit doctor` for the command that fixes it."
            )
        sys.exit(
            f"Error: this command needs {error.name}, which is not installed.\n"
            f'In a clone of edgekit, run: pip install ".[{_EXTRAS[error.name]}]"'
        )
