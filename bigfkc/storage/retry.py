"""Bounded retries of input and output."""

import errno
import logging

import tenacity

_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOTDIR}


def _may_pass(fault: BaseException) -> bool:
    return isinstance(fault, OSError) and fault.errno not in _LASTING


# Four attempts over about two seconds.
retried = tenacity.retry(
    retry=tenacity.retry_if_exception(_may_pass),
    stop=tenacity.stop_after_attempt(4) | tenacity.stop_after_delay(60),
    wait=tenacity.wait_exponential(multiplier=0.25),
    before_sleep=tenacity.before_sleep_log(logging.getLogger("bigfkc"), logging.WARNING),
    reraise=True,
)
