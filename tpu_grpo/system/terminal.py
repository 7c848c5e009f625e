"""What the commands print. Prompts and completions stay text here: no markup, no control codes, no secrets."""

import re
import textwrap

from rich.console import Console

from tpu_grpo.system import redaction

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def printable(text: str) -> str:
    """The text with its secrets hidden, and its control characters written as escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redaction.hide(text))


def quoted(text: str) -> str:
    """The text with a bar before each line, so that its edges and blank lines show."""
    return textwrap.indent(text, "  | ", lambda _: True)


def say(text: str) -> None:
    """Prints to standard output."""
    console.print(printable(text))


def warn(text: str, *, this_host_only: bool = False) -> None:
    """Prints a warning: to standard error, or above the progress bar on a terminal."""
    if console.quiet and not this_host_only:  # one of several processes, which all have the same warnings
        return
    # A live progress bar redraws itself around its own console's lines only.
    target = console if console.is_terminal and not console.quiet else _errors
    target.print(f"Warning: {printable(text)}", style="yellow")


def fail(text: str) -> None:
    """Prints an error to standard error."""
    _errors.print(f"Error: {printable(text)}", style="red")
