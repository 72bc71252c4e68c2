"""Progress, checkpoints, threads and stop checks, as a core sees them."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from bigfkc.engine.scan import Scan
from bigfkc.runtime.executor import check_stopped
from bigfkc.stages import R, S, Stages, T


class InTask(Stages):
    """On a worker, whose neighbours have the other cores."""

    def check(self) -> None:
        check_stopped()


class OnDriver(Stages):
    """For a fit that runs between passes. Only one with a `name` shows and saves its stages."""

    def __init__(self, scan: Scan, name: str | None = None) -> None:
        self._scan, self._name, self.workers = scan, name, scan.threads

    def once(self, name: str, compute: Callable[[], T]) -> T:
        if self._name is None:
            return compute()
        self._scan.progress.begin(name, 1)
        value = self._scan.once(f"{self._name} {name}", compute)
        self._scan.progress.advance(1)
        return value

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        if self.workers == 1:
            return super().map(function, items)
        self.check()
        with ThreadPoolExecutor(self.workers, "bigfkc-fit") as pool:
            return list(pool.map(function, items))

    def spread(self, function: Callable[[S, T], R], shared: S, items: Sequence[T]) -> list[R]:
        return self._scan.map(function, shared, items)

    def check(self) -> None:
        self._scan.lock.check()
