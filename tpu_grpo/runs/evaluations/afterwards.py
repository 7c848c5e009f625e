"""What `tpu-grpo eval` saves in a run's folder. Each result has a folder of its own, so the run may be live."""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass

from etils import epath

from tpu_grpo.config.schema import Config
from tpu_grpo.runs import earlier_releases, log_lines, storage
from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.evaluations.store import Evaluated, EvaluationStore
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.runs.identity import changed_settings
from tpu_grpo.tasks.digests import digest_of

_RESULTS, _ABOUT = "eval-results", "about.json"


@dataclass(frozen=True)
class SavedResult:
    """One call's evaluations, and how its settings differed from the run's."""

    name: str
    time: str
    changes: list[str]
    as_best: bool
    """Whether its step was asked for as the best."""
    evaluations: list[Evaluation]
    store: EvaluationStore


def save_result(run: RunFolder, config: Config, results: Sequence[Evaluated], as_best: bool = False) -> epath.Path:
    """Returns the result's folder. It replaces an earlier one of the same step and settings."""
    step, changes = results[-1].evaluation.step, changed_settings(run.config(), config)
    digest = digest_of([changes, [each.evaluation.settings for each in results]])
    folder = run.path / _RESULTS / f"step-{step}-{digest[:8]}"
    with storage.writing(folder):
        (folder / _ABOUT).unlink(missing_ok=True)  # it is written last, and makes the result count
    store = EvaluationStore(folder)
    store.rewind(-1)
    store.add(results)
    store.log.flush()
    time = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    about = {"step": step, "time": time, "run": run.fingerprint(earlier_releases.RUN_ID), "changes": changes}
    storage.write_lines(folder / _ABOUT, [about | {"as_best": as_best}])
    return folder


def saved_results(run: RunFolder) -> list[SavedResult]:
    """Those of this run, newest first. Another may have had the folder before it."""
    results, run_id = [], run.fingerprint(earlier_releases.RUN_ID)
    for folder in (run.path / _RESULTS).iterdir() if (run.path / _RESULTS).exists() else ():
        for about in storage.read_lines(folder / _ABOUT, log_lines.ResultLine) if folder.is_dir() else ():
            store = EvaluationStore(folder)
            if about["run"] == run_id:
                results.append(
                    SavedResult(folder.name, about["time"], about["changes"], about["as_best"], store.read(), store)
                )
    return sorted(results, key=lambda result: (result.time, result.name), reverse=True)
