"""Times what a start does with the tasks of a mix, at sizes that grow tenfold. No model is loaded."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

from tpu_grpo.config.loading import load_config
from tpu_grpo.runs.folder import claim
from tpu_grpo.system import quiet, terminal
from tpu_grpo.tasks.history import History
from tpu_grpo.tasks.order import Place, place_after
from tpu_grpo.tasks.stream import TaskStream
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs

_SOURCES = ("a", "b")


def _write(folder: Path, count: int, first: int) -> None:
    for name in _SOURCES:
        rows = ({"prompt": f"{name}{i:o}=".replace("0", "8"), "answer": "a"} for i in range(first, count // 2))
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _seconds(count: int) -> list[float]:
    """Of a new run, and of its resume halfway through an epoch, after a row of each source was removed."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = [{"name": name, "path": f"{scratch}/{name}.jsonl"} for name in _SOURCES]
        settings = ["eval.holdout=100", "rollout.max_prompt_tokens=16", "run.accept_new_data=true"]
        config = load_config(None, [f"data.sources={sources}", f"run.dir={scratch}/run", *settings])
        times = []
        places: dict[str, Place] = {}
        for step in (0, 1):
            _write(Path(scratch), count, first=step)
            start = time.process_time()
            with contextlib.closing(load_inputs(config)) as inputs, claim(config, fingerprints(inputs)) as folder:
                inputs.usable_sets()
                folder.continue_with(config, step, fingerprints(inputs), inputs.holdouts)
                TaskStream(inputs.supplies, 0, History(1), places).draw(8, ())
                times.append(time.process_time() - start)
                folder.metrics.append([{"step": 1}])
            for name, each in inputs.supplies.items():
                places[name] = place_after(len(each.tasks) // 2, each.tasks, 0, True, each.origin)
    return times


def main() -> None:
    """Prints a Markdown table, in seconds of one core."""
    quiet.quiet_libraries(verbose=False)
    terminal.console.quiet = True
    _seconds(1000)  # imports the tokenizer's library
    rows = [(count, *_seconds(count)) for count in (10_000, 100_000, 1_000_000)]
    print("| Tasks | A new run | A resume on changed rows |\n|---|---|---|")
    for count, new, resumed in rows:
        print(f"| {count:,} | {new:.2f} | {resumed:.2f} |")


if __name__ == "__main__":
    main()
