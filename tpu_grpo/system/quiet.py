"""Keeps the libraries' own logs and prints off the terminal."""

import contextlib
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator

from tpu_grpo.errors import InputError
from tpu_grpo.system import redaction

_NO_ADVICE = "TRANSFORMERS_NO_ADVISORY_WARNINGS"
_QUIET = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    _NO_ADVICE: "1",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
}
_LIBRARIES = ("absl", "jax", "tunix", "flax", "orbax", "torch", "torchax", "qwix", "etils", "asyncio")


class _WithoutSecrets(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redaction.hide(super().format(record))


def quiet_libraries(verbose: bool) -> None:
    """Hides the libraries' logs. Ours, and those of users' functions, still show."""
    handler = logging.StreamHandler()
    handler.setFormatter(_WithoutSecrets("%(levelname)s: %(message)s"))
    logging.basicConfig(level=logging.INFO if verbose else logging.WARNING, handlers=[handler])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if verbose:
        return
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    quiet_vllm()
    if not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for name in _LIBRARIES:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    # Importing absl puts a logger of its own class in the place of the one above.
    logging.getLogger().handlers[0].addFilter(
        lambda record: "site-packages" not in record.pathname or record.name.startswith("tpu_grpo")
    )
    warnings.filterwarnings("ignore", module=rf"({'|'.join(_LIBRARIES)}|vllm|tpu_inference|transformers|google)\b")
    sys.unraisablehook = _unless_loop_closed


def quiet_vllm() -> None:
    """Before vLLM's import: hides its log, which has ten lines a step, unless the program logs at that level too."""
    if not logging.getLogger().isEnabledFor(logging.INFO):
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it says that there is no CUDA
        # JAX warns of every fork, and vLLM's children never use JAX.
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning, r"multiprocessing\.")


@contextlib.contextmanager
def without_advice() -> Iterator[None]:
    """Hides Transformers' advice meanwhile. Without torch it says that models are unavailable, and ours need none."""
    if _NO_ADVICE in os.environ:
        yield
        return
    os.environ[_NO_ADVICE] = "1"
    try:
        yield
    finally:
        os.environ.pop(_NO_ADVICE, None)


def _unless_loop_closed(report: "sys.UnraisableHookArgs") -> None:
    """After a failed save, each of TensorStore's pending writes reports this. The failure has its own message."""
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


@contextlib.contextmanager
def without_greeting() -> Iterator[None]:
    """Drops the standard output of one short call that is known to print nothing of use. Standard error still shows."""
    with open(os.devnull, "w") as nowhere, _redirected(1, nowhere.fileno()), contextlib.redirect_stdout(nowhere):
        yield


@contextlib.contextmanager
def output_to_errors() -> Iterator[None]:
    """Meanwhile standard output goes to standard error, also that of native code and of child processes."""
    with _redirected(1, 2), contextlib.redirect_stdout(sys.stderr):
        yield


@contextlib.contextmanager
def muffled() -> Iterator[None]:
    """Holds back what native code prints, and shows it only after an exception. A crash loses it, so no run uses it."""
    if logging.getLogger().isEnabledFor(logging.INFO):
        yield
        return
    with tempfile.TemporaryFile() as held:
        try:
            with _redirected(1, held.fileno()), _redirected(2, held.fileno()):
                yield
        except InputError:
            raise
        except Exception:
            held.seek(0)
            os.write(2, held.read())
            raise


@contextlib.contextmanager
def _redirected(descriptor: int, target: int) -> Iterator[None]:
    stream = sys.stdout if descriptor == 1 else sys.stderr
    saved = os.dup(descriptor)
    stream.flush()
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        stream.flush()
        os.dup2(saved, descriptor)
        os.close(saved)
