"""Fetching a text model from the Hugging Face hub or its cache. Only weights and JSON are fetched."""

import errno
import glob
import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from bigfkc.encodings.model_files import GRAPH_FILES, ModelFiles
from bigfkc.errors import BigfkcError, InputError, TemporaryError, import_optional, without_secrets
from bigfkc.runtime.executor import log

_FIRST_PATTERNS = ["*.json", *GRAPH_FILES]  # The graph then names any other files of weights.
_DOWNLOAD_LOCK = threading.Lock()  # A download changes the logging of the whole process while it lasts.


def fetch_snapshot(name: str, commit: str | None, is_whole: Callable[[ModelFiles], bool]) -> ModelFiles:
    """Return the files of a commit, or else of the latest one. They fail `is_whole` only if the hub's do."""
    hub = import_optional("huggingface_hub", "text")
    cached = _find_in_cache(hub, name, commit)
    if cached and not is_whole(cached):
        cached = None
    if cached and commit:  # A commit never changes, so the hub need not be asked again.
        return cached
    if not cached:
        log.info(f"Fetching {name} from the Hugging Face hub")
    try:
        with _DOWNLOAD_LOCK, _relay_messages(hub):
            return _download(hub, name, commit, is_whole)
    except (BigfkcError, MemoryError):
        raise
    except Exception as error:  # The hub's client lets through the errors of whichever transport it uses.
        failure = _explain_failure(hub, name, error)
    if cached:
        return cached
    raise failure  # It is not chained to the client's error, which may show a password in the hub's URL.


def _find_in_cache(hub: ModuleType, name: str, commit: str | None) -> ModelFiles | None:
    try:
        folder = hub.snapshot_download(
            name, revision=commit, allow_patterns=_FIRST_PATTERNS, local_files_only=True
        )
    except (OSError, ValueError):
        return None
    return ModelFiles(Path(folder))


def _download(
    hub: ModuleType, name: str, commit: str | None, is_whole: Callable[[ModelFiles], bool]
) -> ModelFiles:
    files = ModelFiles(Path(hub.snapshot_download(name, revision=commit, allow_patterns=_FIRST_PATTERNS)))
    commit = files.folder.name
    if files.external_weights:
        patterns = [glob.escape(file) for file in files.external_weights]
        hub.snapshot_download(name, revision=commit, allow_patterns=patterns)
    if not is_whole(files):
        # Without the hub, its client returns whatever part of the model is cached. This call fails instead.
        hub.HfApi().list_repo_files(name, revision=commit)
    return files


def _explain_failure(hub: ModuleType, name: str, error: Exception) -> BigfkcError:
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if status in (401, 403, 404) or isinstance(error, hub.errors.HFValidationError):
        return InputError(
            f"{name!r} is neither a folder nor a model that the Hugging Face hub gives you. Check the "
            "name, or set HF_TOKEN for a private one."
        )
    cache = f"The Hugging Face cache, {hub.constants.HF_HUB_CACHE},"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return TemporaryError(f"{cache} has no room for {name}. Free some space, or set HF_HOME.")
    if isinstance(error, OSError) and error.filename:
        return InputError(
            f"{cache} cannot be written ({error.strerror}). Set HF_HOME to a folder that can, or give "
            "the model's folder to --embed."
        )
    return TemporaryError(
        f"This machine's cache does not hold all of {name}, and the Hugging Face hub cannot be reached or "
        "broke off. Run again when it answers, or copy the model here and give its folder to --embed."
    )


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.log(record.levelno, without_secrets(record.getMessage()))


@contextmanager
def _relay_messages(hub: ModuleType) -> Iterator[None]:
    """Send what the client has to say to our log, which may be JSON, and hide its progress bars."""
    logger = hub.utils.logging.get_logger()
    handlers, propagates = logger.handlers, logger.propagate
    shows_bars = not hub.utils.are_progress_bars_disabled()
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: log.warning(without_secrets(str(message)))
        logger.handlers, logger.propagate = [_Relay()], False
        if shows_bars:
            hub.utils.disable_progress_bars()
        try:
            yield
        finally:
            logger.handlers, logger.propagate = handlers, propagates
            if shows_bars:
                hub.utils.enable_progress_bars()
