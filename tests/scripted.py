"""An engine whose replies a test chooses."""

import contextlib

import numpy as np

from tpu_grpo.rollout.requests import Sample
from tpu_grpo.rollout.stream import Stream

EOS = 0


class Scripted:
    """`say(request, round)` gives a reply's text. A round is one `add` of requests, and `batches` lists them.

    With `paced`, a reply takes an iteration for each token. Otherwise it ends at once.
    """

    policy_version = 0

    def __init__(self, say, paced=False):
        self.say, self.paced, self.batches, self.cancelled = say, paced, [], []

    def stream(self, sampling, demand):
        return contextlib.closing(_ScriptedStream(self))


class _ScriptedStream(Stream):
    def __init__(self, engine):
        super().__init__(1 << 30)
        self._engine, self._due = engine, {}

    def close(self):
        self.cancel(self.pending)

    def _add(self, requests):
        engine = self._engine
        if requests:
            engine.batches.append(list(requests.values()))
        for number, request in requests.items():
            whole = [*map(ord, engine.say(request, len(engine.batches) - 1)), EOS]
            ids = np.array(whole[: request.max_tokens], np.int32)
            sample = Sample(ids, -1 - ids.astype(np.float32), "length" if ids[-1] else "stop", not ids[-1])
            self._due[number] = self.usage.iterations + (len(ids) if engine.paced else 1), sample

    def _advance(self):
        self.usage.iterations += 1
        ended = [number for number, (time, _) in self._due.items() if time <= self.usage.iterations]
        return {number: self._due.pop(number)[1] for number in ended}

    def _cancel(self, numbers):
        self._engine.cancelled += numbers
        for number in numbers:
            del self._due[number]
