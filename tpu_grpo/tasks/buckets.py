"""Reaching a bucket, for a data set or for a run: the requests' time limits, and what a failed one means."""

import contextlib
import os
import re
from collections.abc import Iterator

import fsspec
from etils import epath

from tpu_grpo.errors import InputError, RunError, may_pass

SILENT_SECONDS = 20
"""A request that gets no connection or no byte for so long has failed. The clients then try it again."""
_REQUEST_SECONDS = 600  # an upload that stalls is not silence to aiohttp

# gcsfs keeps no status in most of these, and TensorStore has only text.
_REFUSAL = re.compile(
    r'^Forbidden: |"code": 40[13]\b|invalid authentication|invalid_grant|\b(PERMISSION_DENIED|UNAUTHENTICATED)\b'
)
_CLIENTS = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.")
_ADVICE = (
    "On GKE, give `tpu-grpo launch` a --service-account that may use it. "
    "Elsewhere, run `gcloud auth application-default login`."
)


def is_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether the path is in Cloud Storage."""
    return os.fspath(path).startswith("gs://")


def limit_requests() -> None:
    """Call before the first request: neither gcsfs nor TensorStore has a time limit. The user's own settings stand."""
    import aiohttp  # slow to import

    limit = aiohttp.ClientTimeout(total=_REQUEST_SECONDS, sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
    fsspec.config.conf.setdefault("gs", {}).setdefault("requests_timeout", limit)
    os.environ.setdefault("TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS", str(SILENT_SECONDS))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", str(SILENT_SECONDS))
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")


def split(path: str | os.PathLike[str]) -> tuple[str, str]:
    """The bucket's name, and the object's within it."""
    bucket, _, key = os.fspath(path).removeprefix("gs://").partition("/")
    return bucket, key


def check_readable(path: str | os.PathLike[str]) -> None:
    """For a path in a bucket, raises unless that bucket exists and may be read. The path itself need not exist."""
    if not is_bucket(path):
        return
    limit_requests()
    bucket, key = split(path)
    with explained(path):
        try:
            if bucket and epath.Path(path).exists():  # a reader of one file may have no right to list
                return
            fsspec.filesystem("gs").call("GET", "b/{}/o", bucket, prefix=key, maxResults=1)
        except FileNotFoundError as error:
            raise InputError(f"There is no bucket gs://{bucket}. Create it, or correct {path}. {_ADVICE}") from error


@contextlib.contextmanager
def explained(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turns a bucket's refusal into an InputError, and any other failed request into a RunError."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        if not is_bucket(path):
            raise
        if is_refusal(error):
            raise refusal(path, error) from error
        if is_failed_request(error):
            message = f"A request for {path} failed ({_reason(error)}). The fault may pass, so try again."
            raise RunError(message) from error
        raise


def refusal(path: str | os.PathLike[str], error: BaseException) -> InputError:
    """The error to raise when this path's bucket has refused a request."""
    return InputError(f"The bucket gs://{split(path)[0]} refused access ({_reason(error)}). {_ADVICE}")


def is_failed_request(error: BaseException) -> bool:
    """Whether it comes from the system, the network or a bucket's client, and so says nothing about a file."""
    return isinstance(error, OSError) or type(error).__module__.startswith(_CLIENTS) or may_pass(error)


def is_refusal(error: BaseException) -> bool:
    """Whether it is a 401 or a 403, or there are no credentials to be had, so that a retry is useless."""
    from google.auth.exceptions import GoogleAuthError

    for link in (error, error.__cause__):  # gcsfs reports every failure to get a token as a 401
        if isinstance(link, GoogleAuthError):
            return not (link.retryable or may_pass(link))
    return getattr(error, "code", None) in (401, 403) or bool(_REFUSAL.search(str(error)))


def _reason(error: BaseException) -> str:
    return " ".join(str(error).split())[:500].rstrip(".") or type(error).__name__
