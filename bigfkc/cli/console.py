"""Logs and progress on standard error: a bar on a terminal, and otherwise plain or JSON lines.

MERGED cli.outcome: How a command ends: its output, its metrics file, and an exit status that a scheduler can act on.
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
from typing import Any, TypeVar

import click

from bigfkc.errors import BigfkcError, DriftError, InputError, TemporaryError, without_secrets
from bigfkc.runtime.executor import Progress, log

_SECONDS_BETWEEN_LINES = 10


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
        return without_secrets(level + super().format(record))


class _Json(logging.Formatter):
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
    handler.setFormatter(_Json() if as_json else _Plain())
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.WARNING if quiet else logging.INFO)


class _Lines(Progress):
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


class _Bars(Progress):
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
def shown_progress(*, bars: bool) -> Iterator[Progress]:
    if bars and sys.stderr.isatty():
        progress = _Bars()
        with progress.bars:
            yield progress
    else:
        yield _Lines()


Command = TypeVar("Command", bound=Callable[..., Any])

_GRACE_SECONDS = 8


class Stopped(BaseException):
    """Not an Exception, so that nothing on the way up mistakes it for a fault and retries."""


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


def output_flags(command: Command) -> Command:
    formats = click.Choice(["text", "json"], case_sensitive=False)
    flags = [
        click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object."),
        click.option("--quiet", is_flag=True, help="Print only warnings and errors."),
        click.option(
            "--log-format", type=formats, default="text", help="The form of lines on standard error."
        ),
        click.option("--metrics-file", metavar="FILE", help="Write the run's figures there for Prometheus."),
    ]
    for add in reversed(flags):
        command = add(command)
    return command


@dataclass
class Outcome:
    as_json: bool = False
    quiet: bool = False
    log_format: str = "text"
    metrics_file: str | None = None

    @classmethod
    def taken_from(cls, flags: dict[str, Any]) -> "Outcome":
        return cls(**{name: flags.pop(name) for name in cls.__annotations__ if name in flags})

    def of(
        self, work: Callable[[Progress], dict[str, Any]], describe: Callable[[dict[str, Any]], str]
    ) -> None:
        start_logging(quiet=self.quiet, as_json=self.log_format == "json")
        try:
            with shown_progress(bars=not self.quiet and self.log_format == "text") as progress:
                report, status = work(progress), 0
        except DriftError as fault:
            report, status = fault.result.report, fault.exit_status
            log.error(fault, extra={"fields": {"exit_status": status}})
        except (BigfkcError, Stopped) as fault:
            status = fault.exit_status if isinstance(fault, BigfkcError) else TemporaryError.exit_status
            report = {"status": "failed", "exit_status": status, "error": without_secrets(str(fault))}
            log.error(fault, extra={"fields": {"exit_status": status}})
        except Exception as fault:
            status, report = 1, {"status": "failed", "exit_status": 1, "error": without_secrets(repr(fault))}
            log.exception("This is a bug in bigfkc.", extra={"fields": {"exit_status": 1}})
        if self.metrics_file:
            self._write_metrics(self.metrics_file, status, report)
        if self.as_json:
            click.echo(json.dumps(report))
        elif status in (0, DriftError.exit_status) and not self.quiet:
            click.echo(describe(report).encode(errors="backslashreplace").decode())  # a path is any bytes
        sys.exit(status)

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
        except OSError as fault:
            log.warning(f"The metrics file was not written: {fault}")
