"""What the commands print. Prompts and completions stay text here: no markup, no control codes, no secrets."""

import contextlib
import re
import textwrap
import threading
import time
from collections.abc import Iterator

from rich.console import Console

from tpu_grpo.system import redaction, watchdog

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SILENT_SECONDS = 10

_shown_work: list[threading.Event] = []  # the `slow_work` in progress that has printed its title, outermost first
_subjects: list[str] = []

# In a notebook too, lines go to the standard streams. Rich would make a box of each.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)
_errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False, stderr=True)


def printable(text: str) -> str:
    """The text with its secrets hidden, and its control characters written as escapes."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redaction.hide(text))


def quoted(text: str) -> str:
    """The text with a bar before each line, so that its edges and blank lines show."""
    return textwrap.indent(text, "  | ", lambda _: True)


def say(text: str) -> None:
    """Prints to standard output."""
    console.print(printable(text))


@contextlib.contextmanager
def slow_work(title: str, every_seconds: float = 15, *, silent_seconds: float = 0) -> Iterator[None]:
    """Prints the title, the time so far while the work goes on, and how long it took. Its end is progress.

    Work that ends within `silent_seconds` prints nothing. Work within other work is indented, and ticks in its place.
    """
    start, ended, shown = time.monotonic(), threading.Event(), threading.Event()
    indent = "  " * len(_shown_work)

    def show() -> None:
        if not shown.is_set() and time.monotonic() - start >= silent_seconds:
            shown.set()
            _shown_work.append(shown)
            say(indent + title)

    def tick() -> None:
        ended.wait(silent_seconds)
        show()
        # Ever more rarely, so that an hour's work does not fill the screen.
        while not ended.wait(min(max(every_seconds, (time.monotonic() - start) / 4), 20 * every_seconds)):
            if _shown_work[-1:] == [shown]:
                say(f"{indent}  {time.monotonic() - start:.0f} s so far")

    show()
    ticker = threading.Thread(target=tick, daemon=True)
    ticker.start()
    try:
        yield
    finally:
        ended.set()
        ticker.join()
        if shown.is_set():
            _shown_work.remove(shown)
    watchdog.progress()
    if shown.is_set():
        say(f"{indent}  done in {time.monotonic() - start:.0f} s")


def slow_phase(title: str) -> contextlib.AbstractContextManager[None]:
    """`slow_work` for what is slow only with a large model, so that a small run does not print it."""
    return slow_work(title, silent_seconds=_SILENT_SECONDS)


@contextlib.contextmanager
def warning_about(subject: str) -> Iterator[None]:
    """Meanwhile each warning starts with these words."""
    _subjects.append(subject)
    try:
        yield
    finally:
        _subjects.pop()


def warn(text: str, *, this_host_only: bool = False) -> None:
    """Prints a warning: to standard error, or above the progress bar on a terminal."""
    if console.quiet and not this_host_only:  # one of several processes, which all have the same warnings
        return
    # A live progress bar redraws itself around its own console's lines only.
    target = console if console.is_terminal and not console.quiet else _errors
    target.print(f"Warning: {printable(''.join(_subjects[-1:]) + text)}", style="yellow")


def fail(text: str) -> None:
    """Prints an error to standard error."""
    _errors.print(f"Error: {printable(text)}", style="red")
