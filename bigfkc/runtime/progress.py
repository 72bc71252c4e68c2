"""How a run tells its caller where it is."""

import logging

log = logging.getLogger("bigfkc")


class Progress:
    """Silent. Subclass it to show the phases of a run; it is called from the caller's own thread."""

    def begin(self, phase: str, total: int, done: int = 0) -> None:
        """A phase of `total` steps starts, or resumes after `done` of them."""

    def advance(self, steps: int) -> None: ...
