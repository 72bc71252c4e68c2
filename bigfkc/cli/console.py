"""Logs and progress on standard error: a bar on a terminal, and otherwise plain or JSON lines."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from bigfkc.errors import without_secrets
from bigfkc.runtime.progress import Progress, log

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
