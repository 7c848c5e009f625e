"""Which earlier turn a conversation continues, and what text it adds to that turn's ids."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tpu_grpo.episodes.transcript import Turn, lineage
from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Fields
from tpu_grpo.records import Message
from tpu_grpo.tasks import thinking
from tpu_grpo.tasks.prompts import PromptBuilder


@dataclass(frozen=True)
class Conversation:
    """What one call sends. `text` is what the chat template makes of it."""

    messages: list[Message]
    tools: list[Fields]
    text: str


@dataclass(frozen=True)
class _Exchange:
    turn: Turn
    asked: Conversation
    reply: str
    ending: str  # the stop token, if the reply has one
    words: str  # of the reply


class Continuations:
    """Remembers what each turn of an episode was asked and what it replied."""

    def __init__(self, prompts: PromptBuilder) -> None:
        self._prompts = prompts
        self._exchanges: dict[Turn, _Exchange] = {}
        self._by_place: dict[int, list[_Exchange]] = {}  # by the number of messages before the reply

    def remember(self, turn: Turn, asked: Conversation) -> None:
        """Lets later conversations continue this turn."""
        reply = self._prompts.decode(turn.sample.text_tokens)
        self._exchanges[turn] = _Exchange(turn, asked, reply, _ending(self._prompts, turn), _words(reply))
        self._by_place.setdefault(len(asked.messages), []).append(self._exchanges[turn])

    def find(self, asked: Conversation) -> tuple[Turn | None, str]:
        """The furthest turn that the conversation continues, and the text after it. With none, the whole text.

        It continues a turn if its text starts with that turn's, or if it sends that turn's messages and reply back.
        A template often writes a past reply in another way than it was sampled, which is no change by the agent.
        """
        for earlier in self._closest_first(asked):
            start, tail = len(earlier.asked.text), earlier.reply + earlier.ending
            if asked.text.startswith(tail, start) and asked.text.startswith(earlier.asked.text):
                return earlier.turn, asked.text[start + len(tail) :]
            if _sends_back(asked, earlier) and self._shows_replies(asked.text, earlier.turn):
                before, after = earlier.asked.messages, asked.messages[len(earlier.asked.messages) + 1 :]
                added = text_after(self._prompts, earlier.turn, before, after, asked.tools)
                if added is not None:
                    return earlier.turn, added
        return None, asked.text

    def _closest_first(self, asked: Conversation) -> Iterator[_Exchange]:
        """Further along is closer. The first is nearly always the one, so the others are ranked only when needed."""
        for place in sorted(self._by_place, reverse=True):
            yield from sorted(self._by_place[place], key=lambda each: _closeness(each, asked), reverse=True)

    def _shows_replies(self, text: str, last: Turn) -> bool:
        """False where the template drops reasoning: the agent's model is then meant not to see it."""
        shown, position = _words(text), 0
        for turn in lineage(last):
            words = self._exchanges[turn].words
            position = shown.find(words, position)
            if position < 0:
                return False
            position += len(words)
        return True


def text_after(
    prompts: PromptBuilder,
    turn: Turn,
    before: Sequence[Message],
    after: Sequence[Message],
    tools: Sequence[Fields] = (),
) -> str | None:
    """The text from the end of a turn's sample to the start of the next, where its reply stands between these messages.

    None if the template leaves that reply out.
    """
    mark = f"reply{uuid.uuid4().hex}"
    _, found, rest = prompts.render([*before, {"role": "assistant", "content": mark}, *after], tools).rpartition(mark)
    return rest.removeprefix(_ending(prompts, turn)) if found else None


def check_shown(
    prompts: PromptBuilder, messages: list[Message], first: int, tools: Sequence[Fields], text: str
) -> None:
    """Raises if the template has left a message, from index `first` on, out of `text`. Many drop an unknown role."""
    for index, message in enumerate(messages[first:], first):
        if message["role"] == "user" or message["content"].strip() in text:
            continue
        mark = f"content{uuid.uuid4().hex}"  # the template may only have escaped the text
        if mark not in prompts.render([*messages[:index], message | {"content": mark}, *messages[index + 1 :]], tools):
            raise InputError(
                f"The model's chat template drops a {message['role']!r} message, so the model would never see it. "
                "Return that observation as text."
            )


def _ending(prompts: PromptBuilder, turn: Turn) -> str:
    return prompts.decode(turn.sample.tokens[-1:].tolist()) if turn.sample.has_stop_token else ""


def _closeness(earlier: _Exchange, asked: Conversation) -> tuple[bool, int]:
    """Among the choices of one call, the one that came back to the letter is closer, and then the longer."""
    place = len(earlier.asked.messages)
    verbatim = place < len(asked.messages) and asked.messages[place].get("content") == earlier.reply
    return verbatim, len(earlier.asked.text) + len(earlier.reply)


def _sends_back(asked: Conversation, earlier: _Exchange) -> bool:
    place = len(earlier.asked.messages)
    if place >= len(asked.messages):
        return False
    reply = asked.messages[place]
    if reply["role"] != "assistant" or reply.get("tool_calls") or reply["content"].strip() != earlier.reply.strip():
        return False
    return asked.tools == earlier.asked.tools and asked.messages[:place] == earlier.asked.messages


def _words(text: str) -> str:
    """Without the spacing and the think tags, which templates add and remove as they see fit."""
    return "".join(thinking.TAG.sub("", text).split())
