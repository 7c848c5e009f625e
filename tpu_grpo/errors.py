"""The failures that the commands report as one message, without a traceback."""

import contextlib
import re
from collections.abc import Iterator

_PASSING_STATUS = re.compile(r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED)\b")  # TensorStore's
_PASSING_TYPES = {"ConnectionError", "TimeoutError", "TransportError", "ClientConnectionError"}


class InputError(ValueError):
    """The config, the data or a user's function is wrong, so a retry is useless. Exit status 2."""


class RunError(RuntimeError):
    """The run cannot go on, though its inputs may be right. Exit status 1."""


class MissingExtra(InputError, ImportError):
    """An optional dependency is not installed. The message gives the command that installs it."""


@contextlib.contextmanager
def memory_explained() -> Iterator[None]:
    """Turns JAX's out-of-memory errors into a RunError that says what to lower."""
    try:
        yield
    except (RuntimeError, ValueError) as error:  # JAX raises both
        if isinstance(error, InputError | RunError) or not re.search("^RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        raise RunError(
            f"The devices ran out of memory ({str(error).splitlines()[0][:300]}). Try model.remat=true, or a lower "
            "train.row_tokens or rollout.max_concurrent. `tpu-grpo plan` shows what fits a slice."
        ) from error


def may_pass(error: BaseException) -> bool:
    """Whether the network or a busy server caused it. Then a retry may help, so it is no InputError."""
    # By name: each library has its own types, and wraps those of the next.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if "OfflineModeIsEnabled" in kinds:
        return False
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "code", None)
    if isinstance(status, int) and (status in (408, 429) or status >= 500):
        return True
    cause = error.__cause__ or error.__context__
    return bool(kinds & _PASSING_TYPES or _PASSING_STATUS.search(str(error)) or (cause and may_pass(cause)))


def classified(error: BaseException, message: str) -> Exception:
    """The error to raise for a failed read."""
    return RunError(f"{message} The fault may pass, so try again.") if may_pass(error) else InputError(message)
