"""What a command shows and how it ends: logs, progress, its report, and a status that a scheduler can act on.

Logs and progress go to standard error: a bar on a terminal, and otherwise plain or JSON lines.
"""

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import FrameType
from typing import Any

import click

from bigfkc.errors import BigfkcError, DriftError, InputError, TemporaryError, without_secrets
from bigfkc.runtime.executor import Progress, log

Report = dict[str, Any]

_SECONDS_BETWEEN_LINES = 10
_GRACE_SECONDS = 8  # from a signal until the process exits, whatever it is doing


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return without_secrets(level + super().format(record))


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": without_secrets(super().format(record)),
        }
        return json.dumps(line | getattr(record, "fields", {}))


class _CurrentStderr(logging.Handler):
    """Looks the stream up for each line, since a progress bar replaces it to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def start_logging(*, quiet: bool = False, as_json: bool = False) -> None:
    handler = _CurrentStderr()
    handler.setFormatter(_JsonFormatter() if as_json else _PlainFormatter())
    log.handlers = [handler]
    log.propagate = False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


class _ProgressLines(Progress):
    def begin(self, phase: str, total: int, done: int = 0) -> None:
        self._done, self._total, self._phase = done, total, phase
        self._write()

    def advance(self, steps: int) -> None:
        self._done += steps
        if steps and (self._done == self._total or time.monotonic() > self._next):
            self._write()

    def _write(self) -> None:
        self._next = time.monotonic() + _SECONDS_BETWEEN_LINES
        fields = {"phase": self._phase, "done": self._done, "total": self._total}
        log.info(f"{self._phase}: {self._done:,} of {self._total:,}", extra={"fields": fields})


class _ProgressBars(Progress):
    def __init__(self) -> None:
        import rich.console
        import rich.progress

        self.bars = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        for task in self.bars.task_ids:
            self.bars.remove_task(task)
        self._task = self.bars.add_task(phase, total=total if total > 1 else None, completed=done)

    def advance(self, steps: int) -> None:
        self.bars.advance(self._task, steps)


@contextmanager
def show_progress(*, bars: bool) -> Iterator[Progress]:
    if bars and sys.stderr.isatty():
        progress = _ProgressBars()
        with progress.bars:
            yield progress
    else:
        yield _ProgressLines()


class Stopped(BaseException):
    """A signal has stopped the run. It is not an Exception, so that nothing catches it and retries."""


def stop_on_signals() -> None:
    def stop(number: int, frame: FrameType | None) -> None:
        for ignored in (signal.SIGINT, signal.SIGTERM):
            signal.signal(ignored, lambda *_: os._exit(TemporaryError.exit_status))
        # The result is safe at any moment, so a call that does not return need not be waited for.
        deadline = threading.Timer(_GRACE_SECONDS, os._exit, [TemporaryError.exit_status])
        deadline.daemon = True
        deadline.start()
        raise Stopped(f"Stopped by {signal.Signals(number).name}. Run the same command to resume.")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)


@dataclass
class Console:
    """Runs a command's work, and turns its outcome into output and an exit status."""

    as_json: bool = False
    quiet: bool = False
    log_format: str = "text"
    metrics_file: str | None = None

    @classmethod
    def pop_from(cls, flags: dict[str, Any]) -> "Console":
        """Take the flags about output away from a command's other flags."""
        return cls(**{name: flags.pop(name) for name in cls.__annotations__ if name in flags})

    def run(self, work: Callable[[Progress], Report], format_report: Callable[[Report], str]) -> None:
        """Do the work, print its report, and exit."""
        start_logging(quiet=self.quiet, as_json=self.log_format == "json")
        status, report = self._attempt(work)
        if self.metrics_file:
            self._write_metrics(self.metrics_file, status, report)
        if self.as_json:
            click.echo(json.dumps(report))
        elif status in (0, DriftError.exit_status) and not self.quiet:
            click.echo(
                format_report(report).encode(errors="backslashreplace").decode()
            )  # a path is any bytes
        sys.exit(status)

    def _attempt(self, work: Callable[[Progress], Report]) -> tuple[int, Report]:
        """Return the exit status and the report, also of work that fails."""
        try:
            with show_progress(bars=not self.quiet and self.log_format == "text") as progress:
                report = work(progress)
                return report.get("exit_status", 0), report
        except (BigfkcError, Stopped) as error:
            status = error.exit_status if isinstance(error, BigfkcError) else TemporaryError.exit_status
            log.error(error, extra={"fields": {"exit_status": status}})
            if isinstance(error, DriftError):
                return status, error.result.report
            return status, {"status": "failed", "exit_status": status, "error": without_secrets(str(error))}
        except Exception as error:
            log.exception("This is a bug in bigfkc.", extra={"fields": {"exit_status": 1}})
            return 1, {"status": "failed", "exit_status": 1, "error": without_secrets(repr(error))}

    def check_metrics_file(self) -> None:
        if self.metrics_file and not Path(self.metrics_file).parent.is_dir():
            raise InputError(
                f"The folder of --metrics-file {self.metrics_file} does not exist. Create it first."
            )

    @staticmethod
    def _write_metrics(path: str, status: int, report: dict[str, Any]) -> None:
        from bigfkc.cli.prometheus import write_metrics

        try:
            write_metrics(path, status, report)
        except OSError as error:
            log.warning(f"The metrics file was not written: {error}")
