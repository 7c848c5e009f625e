"""The `tpu-grpo` command: picks a command, runs it, and turns its failure into one message and an exit status."""

import argparse
import contextlib
import faulthandler
import traceback
from collections.abc import Sequence
from typing import NoReturn

import tpu_grpo
from tpu_grpo.commands import check, evaluate, export, launch, plan, preflight, proxy, report, train, translate
from tpu_grpo.errors import InputError, RunError, memory_explained
from tpu_grpo.system import quiet, redaction, signals, terminal

_COMMANDS = {
    "train": train,
    "check": check,
    "preflight": preflight,
    "eval": evaluate,
    "export": export,
    "report": report,
    "plan": plan,
    "translate": translate,
    "launch": launch,
    "proxy": proxy,
}


def run(argv: Sequence[str] | None = None) -> NoReturn:
    """The entry point: runs the command, and ends the process with its status."""
    signals.end_process(main(argv))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default the process's own arguments, and returns its exit status."""
    arguments = _parse(argv)
    quiet.quiet_libraries(arguments.verbose)
    if not faulthandler.is_enabled():  # a crash in native code then names the Python function that called it
        faulthandler.enable(file=2, all_threads=False)
    runs_user_code = arguments.command in ("train", "check", "preflight", "eval")  # the others print whole configs
    try:
        secrets_hidden = redaction.hidden_in_prints() if runs_user_code else contextlib.nullcontext()
        with signals.owning_the_process(), memory_explained(), secrets_hidden:
            _COMMANDS[arguments.command].run(arguments)
    except (InputError, RunError) as error:
        if arguments.verbose:
            terminal.say(traceback.format_exc())  # rich's own would wrap a secret over two lines
        terminal.fail(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        if arguments.command == "train":
            terminal.say("Stopped. The same command resumes from the last checkpoint.")
        elif arguments.command == "preflight":  # whose standard output may be its JSON
            terminal.fail("Preflight was stopped before its end.")
        else:
            terminal.say("Stopped.")
        return getattr(stop, "exit_status", 130)
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tpu-grpo", description="Exact, fast GRPO training on TPU.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {tpu_grpo.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.SUMMARY, description=command.SUMMARY)
        subparser.add_argument("--verbose", action="store_true", help="show the libraries' logs, and tracebacks")
        command.add_arguments(subparser)
    # argparse stops filling a list of words at the first option, as in `CONFIG --verbose key=value`.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("words" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)} (settings are written key=value, with no dashes)")
    if rest:
        arguments.words += rest
    return arguments
