"""One episode's way to the model. Environments and outside agents both play through it."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tpu_grpo.episodes.continuation import Continuations, Conversation, text_after
from tpu_grpo.episodes.transcript import Limits, Transcript, Turn, ids_through
from tpu_grpo.errors import InputError
from tpu_grpo.records import Message, StopReason, Task
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.tasks.prompts import PromptBuilder


class EpisodeFailed(Exception):
    """The episode gets no reward. The message says why."""


@dataclass(frozen=True)
class Reply:
    """With no `tokens` and the stop reason `length`, the prompt did not fit, and the episode's budget is spent."""

    text: str
    stop_reason: StopReason
    prompt: Sequence[int] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class Outcome:
    """What a player reports of an episode that ran to its end."""

    reward: float | None = None  # added to the reward functions' total
    result: str | None = None  # what the reward functions get as the completion; by default the last reply
    counts: Mapping[str, int] = field(default_factory=dict)  # logged, summed over the step


class Player(Protocol):
    """What plays episodes: an environment or an outside agent."""

    def play(self, session: "Session") -> Outcome:
        """Runs one episode, on a thread of its own. An exception leaves the episode unscored."""

    def close(self) -> None:
        """Ends whatever the player has started."""


class Session:
    """`sample(prompt, max_tokens)` blocks until the driver has sampled, and raises EpisodeFailed if it never will."""

    def __init__(
        self, task: Task, prompts: PromptBuilder, limits: Limits, sample: Callable[[list[int], int], Sample]
    ) -> None:
        self.task, self.prompts, self.transcript = task, prompts, Transcript(limits)
        self.messages: list[Message] = []
        """The conversation up to the last reply."""
        self._sample = sample
        self._continuations = Continuations(prompts)
        self._one_call = threading.Lock()  # a call's limit depends on what the calls before it used
        self._cleanups: list[Callable[[], Any]] | None = []
        self._cleanup_lock = threading.Lock()

    def answer(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Replies to a whole conversation. Where it continues an earlier call's, so do its ids."""
        with self._one_call:
            asked = Conversation(list(messages), list(tools or ()), self.prompts.render(messages, tools))
            parent, added = self._continuations.find(asked)
            reply = self._turn(parent, added, messages, max_tokens, stop)
            if reply.tokens:
                self._continuations.remember(self.transcript.turns[-1], asked)
            return reply

    def follow(self, observation: Message) -> Reply:
        """Replies to one more message. The ids grow even where the template would rewrite earlier turns."""
        with self._one_call:
            last = self.transcript.turns[-1]
            added = text_after(self.prompts, last, self.messages[:-1], [observation])
            if added is None:
                raise InputError("The model's chat template drops earlier replies, so it cannot hold a conversation.")
            return self._turn(last, added, [*self.messages, observation], None, ())

    def on_end(self, cleanup: Callable[[], Any]) -> None:
        """Calls it once when the episode ends, also while the player hangs, and at once if it has ended."""
        with self._cleanup_lock:
            if self._cleanups is not None:
                self._cleanups.append(cleanup)
                return
        cleanup()

    def end(self) -> None:
        """Runs the clean-ups that `on_end` collected, the last first, and all of them even if one raises."""
        with self._cleanup_lock:
            cleanups, self._cleanups = self._cleanups or [], None
        with contextlib.ExitStack() as stack:
            for cleanup in cleanups:
                stack.callback(cleanup)

    def _turn(
        self, parent: Turn | None, added: str, messages: Sequence[Message], max_tokens: int | None, stop: Sequence[str]
    ) -> Reply:
        added_ids = self.prompts.encode_text(added)
        prompt = ids_through(parent)
        prompt += added_ids
        if not prompt:
            raise EpisodeFailed("the prompt has no tokens")
        room = self.transcript.room(parent, added_ids)
        if room < 1 or self.transcript.exhausted:
            self.transcript.exhausted = True
            return Reply("", "length", prompt)
        sample, text = self._cut(self._sample(prompt, min(room, max_tokens or room)), stop)
        self.transcript.add(Turn(parent, added_ids, sample))
        self.messages = [*messages, {"role": "assistant", "content": text}]
        return Reply(text, sample.stop_reason, prompt, sample.tokens.tolist(), sample.logprobs.tolist())

    def _cut(self, sample: Sample, stop: Sequence[str]) -> tuple[Sample, str]:
        """Ends the sample at the token that completes a stop string, as if sampling had stopped there."""
        ids = sample.text_tokens
        text = self.prompts.decode(ids)
        if not any(mark and mark in text for mark in stop):
            return sample, text
        for length in range(1, len(ids) + 1):
            text = self.prompts.decode(ids[:length])
            found = [text.index(mark) for mark in stop if mark and mark in text]
            if found:
                break
        return Sample(sample.tokens[:length], sample.logprobs[:length], "stop"), text[: min(found)]
