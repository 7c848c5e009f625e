"""The `tpu-grpo` command: parse, set the environment, call. Heavy imports wait until the config is read."""

import argparse
from collections.abc import Sequence

import tpu_grpo
from tpu_grpo.commands import launch, proxy
from tpu_grpo.errors import InputError, RunError, memory_explained
from tpu_grpo.system import quiet


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse stops filling a list of words at the first option, as in `CONFIG --verbose key=value`.
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("words" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)} (settings are written key=value, with no dashes)")
    if rest:
        arguments.words += rest
    quiet.quiet_libraries(arguments.verbose)
    from tpu_grpo.commands import train
    from tpu_grpo.system import terminal

    try:
        with memory_explained():
            getattr(train, f"run_{arguments.command}")(arguments)
    except (InputError, RunError) as error:
        if arguments.verbose:
            terminal.console.print_exception()
        terminal.fail(str(error))
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        terminal.say(
            "Stopped." + " The same command resumes from the last checkpoint." * (arguments.command == "train")
        )
        return getattr(stop, "exit_status", 130)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tpu-grpo", description="Exact, fast GRPO training on TPU.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {tpu_grpo.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, configured: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("--verbose", action="store_true", help="show the libraries' logs, and tracebacks")
        if configured:
            sub.add_argument(
                "words",
                nargs="*",
                metavar="[CONFIG] key=value",
                help="a YAML file or a shipped config's name (default: quickstart), then settings to override",
            )
        return sub

    command("train", "Train, or resume the run in run.dir.")
    command("check", "Validate the config, every data row and the rewards, without loading weights.")
    command("eval", "Evaluate the base model and the last checkpoint on held-out tasks. CONFIG may be a run folder.")
    export = command("export", "Write a run's weights as a Hugging Face folder.", configured=False)
    export.add_argument("run", metavar="RUN")
    export.add_argument("out", metavar="OUT")
    export.add_argument("words", nargs="*", metavar="key=value", help="such as model.name=PATH, if the base has moved")
    export.add_argument("--step", type=int, help="default: the last checkpoint")
    export.add_argument(
        "--dtype", choices=["float32", "bfloat16"], default="float32", help="default: float32, which is exact"
    )
    command("report", "Write a run's report.html.", configured=False).add_argument("run", metavar="RUN")
    plan = command("plan", "Show the HBM that a run needs on a TPU slice, without a TPU or the weights.")
    plan.add_argument("--slice", default="v5e-8", help="such as v5e-8 (the default) or v6e-16")
    plan.add_argument("--quick", action="store_true", help="answer by arithmetic, without the TPU compiler")
    translate = command("translate", "Print a MaxText RL config, or its flags, as one of ours.", configured=False)
    translate.add_argument("words", nargs="+", metavar="[RL.yml] key=value", help="what you give MaxText's train_rl")
    launch.add_to(command("launch", "Print the Kubernetes manifests that run a config on a GKE TPU slice."))
    proxy.add_options(command("proxy", "Record the token ids of calls to a vLLM server.", configured=False))
    return parser
