"""What we tell our scheduler and our runner about a request. It travels in the request's SamplingParams."""

import zlib
from typing import Any, NamedTuple

_NAME = "tpu_grpo"


class Notes(NamedTuple):
    """Numbers only, since SamplingParams are pickled on their way."""

    key: tuple[int, int]
    """Of the request's random numbers."""
    group: int
    grammar: int | None
    """Its number among the runner's grammars."""

    def as_extra_args(self) -> dict[str, "Notes"]:
        """The value for `SamplingParams.extra_args`."""
        return {_NAME: self}


def notes_of(request: Any) -> Notes:
    """Those of vLLM's record of a request. One that was given to the engine directly has none, and gets its own."""
    notes = (request.sampling_params.extra_args or {}).get(_NAME)
    name = getattr(request, "req_id", None) or request.request_id  # the runner's record, or the scheduler's
    return notes or Notes((0, zlib.crc32(name.encode())), 0, None)
