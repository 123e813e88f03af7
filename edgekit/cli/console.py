"""Terminal I/O and signals. Results go to standard output; progress and messages go to standard error."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from time import monotonic
from typing import Any

from edgekit.progress import Progress
from edgekit.redaction import redact_json, redact_text

_PROGRESS_LINE_INTERVAL_SECONDS = 5.0


class _RedactingWriter(io.BufferedWriter):
    """Redacts below the text layer, because Typer writes to `sys.stderr.buffer` under some encodings."""

    def write(self, content: Any) -> int:
        text = bytes(content).decode(errors="surrogateescape")
        super().write(redact_text(text).encode(errors="surrogateescape"))
        self.flush()
        return len(content)


def redact_stderr() -> None:
    """Replace `sys.stderr` with a stream that redacts URLs: in messages, logs, usage errors and tracebacks."""
    if sys.stderr is None:
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
        return
    writer = _RedactingWriter(io.FileIO(sys.stderr.fileno(), "w", closefd=False))
    sys.stderr = io.TextIOWrapper(writer, sys.stderr.encoding, sys.stderr.errors, line_buffering=True)


def reserve_stdout() -> None:
    """Move `sys.stdout` to a new file descriptor, and redirect descriptor 1 to standard error.

    TensorRT's logger, Argus and NVIDIA's V4L2 layer all print on descriptor 1, which would corrupt CSV and JSON.
    """
    if sys.stdout is None:
        return
    original = sys.stdout
    original.flush()
    sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=original.encoding, errors=original.errors)
    os.dup2(sys.stderr.fileno(), 1)


def print_status(message: str) -> None:
    """Print `message` on standard error."""
    print(message, file=sys.stderr)


def print_json(report: dict[str, Any]) -> None:
    import json

    print(json.dumps(redact_json(report), indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], digits: int = 3) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from edgekit.reports.page import format_cell, is_numeric

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, name in enumerate(header):
        justify: Any = "right" if is_numeric(rows, column) else "left"
        table.add_column(Text(redact_text(name)), justify=justify, overflow="fold")
    for row in rows:
        # Text prevents Rich from parsing a name in brackets as markup.
        table.add_row(*(Text(redact_text(format_cell(cell, digits))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 160).print(table)


def show_progress() -> AbstractContextManager[Progress]:
    """Return a context that reports progress on standard error: as bars on a terminal, otherwise as lines."""
    return _show_progress_bars() if sys.stderr.isatty() else _print_progress_lines()


@contextmanager
def _show_progress_bars() -> Iterator[Progress]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
    )
    display = bars.Progress(
        *columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4
    )
    tasks: dict[str, bars.TaskID] = {}

    def report_progress(stage: str, completed: int, total: int | None) -> None:
        if stage not in tasks:
            display.start()
            tasks[stage] = display.add_task(stage, total=total)
        display.update(tasks[stage], completed=completed, total=total)

    try:
        yield report_progress
    finally:
        if tasks:
            display.stop()


@contextmanager
def _print_progress_lines() -> Iterator[Progress]:
    """Print each stage's count when the stage starts and ends, and at a fixed interval between."""
    next_print_times: dict[str, float] = {}
    printed_counts: dict[str, int] = {}

    def report_progress(stage: str, completed: int, total: int | None) -> None:
        is_due = completed == total or monotonic() >= next_print_times.get(stage, 0)
        if is_due and completed != printed_counts.get(stage):
            next_print_times[stage] = monotonic() + _PROGRESS_LINE_INTERVAL_SECONDS
            printed_counts[stage] = completed
            sys.stderr.write(f"{stage}: {completed}/{total}\n" if total else f"{stage}: {completed}\n")

    yield report_progress


def get_termination_signals() -> list[signal.Signals]:
    """Return SIGTERM, and SIGHUP unless it is ignored, as under `nohup`."""
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        return [signal.SIGTERM, signal.SIGHUP]
    return [signal.SIGTERM]


@contextmanager
def defer_stop_signals() -> Iterator[Callable[[], int]]:
    """Defer SIGINT, SIGTERM and SIGHUP, so that a loop can stop between frames and close its files.

    The yielded function returns the first signal's number, or 0. A second SIGINT or SIGTERM raises KeyboardInterrupt.
    """
    received_signal = 0
    signal_numbers = (signal.SIGINT, *get_termination_signals())
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}
    terminals = [stream.fileno() for stream in (sys.stdout, sys.stderr) if stream and stream.isatty()]

    def handle_signal(number: int, frame: object) -> None:
        nonlocal received_signal
        if number not in (signal.SIGINT, signal.SIGTERM):
            # After SIGHUP, writes to the terminal fail. Both the terminal and the shell may send the signal.
            for terminal in terminals:
                os.dup2(os.open(os.devnull, os.O_WRONLY), terminal)
        elif received_signal:
            raise KeyboardInterrupt
        received_signal = received_signal or number

    for number in signal_numbers:
        signal.signal(number, handle_signal)
    try:
        yield lambda: received_signal
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
