"""A tokenizer, an environment and an engine whose replies a test chooses."""

import time

import numpy as np
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tpu_grpo.rollout.requests import Sample
from tpu_grpo.rollout.stream import Engine, Stream

EOS, AB = 0, 128
PLAIN = "{% for m in messages %}{{ m.content }}{{ '<eos>' if m.role == 'assistant' }}{% endfor %}"


def tokenizer(template):
    """One token a character, except that `ab` merges."""
    core = Tokenizer(models.BPE({"<eos>": EOS, "ab": AB} | {chr(i): i for i in range(1, 128)}, [("a", "b")]))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)


def environment(step, closed=None, start=""):
    class Env:
        def __init__(self, task):
            self.task, self.turn = task, 0

        def reset(self):
            return start, {}

        def step(self, action):
            self.turn += 1
            return step(self, action)

        def close(self):
            if closed is not None:
                closed.append(self.task["id"])

    return Env


class Scripted(Engine):
    """`say(request, round)` gives a reply's text. A round is one `add` of requests, and `batches` lists them.

    With a `pace`, a reply takes an iteration of that many seconds for each token. Otherwise it ends at once.
    """

    def __init__(self, say, pace=None):
        super().__init__(1 << 30)
        self.say, self.pace, self.batches, self.cancelled, self.iterations = say, pace, [], [], 0

    def _new_stream(self, sampling, demand):
        return _ScriptedStream(self)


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
            self._due[number] = self.usage.iterations + (1 if engine.pace is None else len(ids)), sample

    def _advance(self):
        time.sleep(self._engine.pace or 0)
        self._engine.iterations += 1
        self.usage.iterations += 1
        ended = [number for number, (due, _) in self._due.items() if due <= self.usage.iterations]
        return {number: self._due.pop(number)[1] for number in ended}

    def _cancel(self, numbers):
        self._engine.cancelled += numbers
        for number in numbers:
            del self._due[number]
