"""Self-verification is evaluated on rollouts of tasks that the run never trains on."""

import pytest

from tests import support
from tests.rewards_by_name import load_reward
from tests.scripted import PLAIN, Scripted, tokenizer
from tpu_grpo.config.loading import load_config
from tpu_grpo.episodes.collector import Collector
from tpu_grpo.records import Task
from tpu_grpo.rewards.calling import RewardCaller
from tpu_grpo.runs.evaluations.statistics import Evaluation
from tpu_grpo.runs.log_lines import EvaluationLine
from tpu_grpo.runs.metrics import mean
from tpu_grpo.tasks.history import TaskHook, self_verification
from tpu_grpo.tasks.prompts import PromptBuilder
from tpu_grpo.tasks.stream import TaskPreparer
from tpu_grpo.trainer.evaluation import Evaluator
from tpu_grpo.trainer.inputs.loading import load_inputs
from tpu_grpo.trainer.inputs.sources import TaskSet, Usable

PROMPTS = PromptBuilder(tokenizer(PLAIN))
ACCURACY = "verification/balanced_accuracy"


def evaluate(verdict, right_members=3, wrong="n"):
    """The model answers `y`, which is right, in so many of a task's 4 samples. `verdict` judges the answer shown."""

    def say(request, _):
        prompt = PROMPTS.decode(request.prompt)
        if "[" in prompt:
            return verdict(prompt.partition("[")[2][0])
        return "y" if request.seed[-1] < right_members else wrong

    config = load_config(
        None, ["data.task_hook=self_verification", "eval.samples=4", "rollout.max_completion_tokens=80"]
    )
    preparer = TaskPreparer(PROMPTS, 64, TaskHook(self_verification, {"template": "{prompt}[{completion}]"}))
    tasks = [Task(str(i), [{"role": "user", "content": "Q"}], {"answer": "y", "exclude": str(i)}) for i in range(6)]
    options = {"player": None, "grammar": None, "has_reward_functions": True}
    collector = Collector(Scripted(say), {"": PROMPTS}, config.rollout, config.episode, **options)
    rewards = RewardCaller([load_reward("exact_match")], None)
    held_out = TaskSet(tasks, preparer, rewards)
    return Evaluator("", config, held_out, Usable(preparer.first(tasks, 6)), collector).evaluate(0).evaluation


@pytest.mark.parametrize(
    ("verdict", "accuracy"),
    [({"y": "1", "n": "0"}.get, 1), ({"y": "0", "n": "1"}.get, 0), (lambda _: "1", 0.5), (lambda _: "0", 0.5)],
)
def test_a_constant_guess_gets_one_half_though_most_rollouts_are_right(verdict, accuracy):
    record = evaluate(verdict).as_record()
    EvaluationLine.model_validate(record)
    estimates = Evaluation(**record).estimates()
    assert estimates[ACCURACY].mean == accuracy
    assert estimates[ACCURACY].low < estimates[ACCURACY].high
    assert estimates["reward"].mean == 0.75, "verdicts are no part of it"


def test_a_rollout_that_is_too_long_to_judge_counts_as_misjudged(capsys):
    assert evaluate({"y": "1", "n": "0"}.get, wrong="n" * 64).estimates()[ACCURACY].mean == 0.5
    assert "6 of 24 held-out rollouts do not fit" in capsys.readouterr().err


def test_with_one_kind_of_rollout_there_is_no_figure():
    assert ACCURACY not in evaluate(lambda _: "1", right_members=4).estimates()


def test_the_shipped_example_never_trains_on_a_held_out_prompt(tmp_path):
    inputs = load_inputs(load_config("self-verification", [f"run.dir={tmp_path}"]))
    trained, held_out = ({task.question for task in tasks} for tasks in (inputs.leading.tasks, inputs.sets[""].tasks))
    assert len(held_out) >= 3 and not trained & held_out


@pytest.mark.slow
def test_the_shipped_example_learns_to_judge_its_training_rollouts_and_reports_the_held_out_ones(tmp_path):
    support.run("train", "self-verification", f"run.dir={tmp_path}", XLA_FLAGS="")
    last = support.records(tmp_path / "metrics.jsonl")[-50:]
    assert mean([line.get(ACCURACY) for line in last]) >= 0.75
    assert ACCURACY in Evaluation(**support.records(tmp_path / "eval.jsonl")[-1]).estimates()
