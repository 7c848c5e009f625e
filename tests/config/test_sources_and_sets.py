"""The keys of `data.sources` and `eval.sets`."""

import pytest
import yaml

from tpu_grpo.config.loading import by_key, load_config, parse_config
from tpu_grpo.errors import InputError
from tpu_grpo.runs.evaluations.best import check_measure
from tpu_grpo.trainer.inputs.arguments import read_arguments

TEXT = """
model: {name: toy}
rewards: [math_answer]
data:
  system_prompt: Think.
  shuffle: false
  sources:
    - {name: sums, path: sums.csv, weight: 3}
    - {name: words, path: words.csv, system_prompt: "", shuffle: true, prompt_column: word, rewards: &own [exact_match]}
    - {name: more, path: more.csv, rewards: *own}
eval:
  samples: 2
  every: 5
  sets:
    - {name: sums, holdout: 4}
    - {name: hard, path: hard.csv, source: words, samples: 8, answer_column: solution}
"""


def parse(*overrides):
    return parse_config(TEXT.encode(), "mine.yaml", overrides)


def labels(config):
    return [reward.label for reward in config.rewards]


def test_what_an_item_leaves_out_comes_from_its_section():
    config = parse()
    sums, words, _ = config.sources.values()
    assert (sums.data.path, sums.data.system_prompt, sums.data.shuffle) == ("sums.csv", "Think.", False)
    assert (words.data.path, words.data.system_prompt, words.data.shuffle) == ("words.csv", "", True)
    assert (labels(sums), labels(words)) == (["math_answer"], ["exact_match"])
    own, hard = config.eval_sets.values()
    assert (own.eval.source, own.eval.holdout, own.eval.samples, own.eval.every) == ("sums", 4, 2, 5)
    assert (hard.eval.path, hard.eval.samples, labels(hard)) == ("hard.csv", 8, ["exact_match"])
    assert (hard.data.prompt_column, hard.data.answer_column, hard.data.system_prompt) == ("word", "solution", "")


def test_the_command_line_finds_an_item_by_name_or_index_and_takes_its_text_as_typed():
    words = ["data.sources.sums.system_prompt=Answer: 4 # done", "data.sources.0.task_ids=[1.10]"]
    config = parse(*words, "data.sources.more.rewards.0.weight=2", "eval.sets.hard.samples=null")
    assert (config.sources["sums"].data.system_prompt, config.data.sources[0].task_ids) == (
        "Answer: 4 # done",
        ("1.10",),
    )
    assert [source.rewards[0].weight for source in config.sources.values()] == [1, 1, 2]
    assert config.eval_sets["hard"].eval.samples == 2
    assert by_key(config)["data.sources.sums.weight"] == 3


def test_one_way_to_name_tasks_replaces_the_files_other():
    assert list(parse("data.path=one.csv", "eval.path=two.csv").sources) == [""]
    assert list(parse("eval.holdout=3").eval_sets) == ["sums", "words", "more"]
    assert list(parse("eval.holdout=3", "eval.source=more").eval_sets) == [""]
    assert list(load_config(None, ["data.sources=[{name: a, path: a.csv}]"]).sources) == ["a"]


def test_a_set_needs_no_source_where_all_are_alike():
    alike = "data.sources=[{name: a, path: a.csv}, {name: b, path: b.csv, weight: 2}]"
    assert parse(alike, "eval.path=test.csv").eval_sets[""].eval.source == "a"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("data.sources.sums.wieght=2", r"Did you mean data\.sources\.weight\?"),
        ("data.sources.sum.weight=2", "no item 'sum'. The items are: sums, words, more"),
        ("data.sources.weight=2", r"as in data\.sources\.0\.KEY"),
        ("data.sources.sums.weight=-1", "data.sources.0.weight: should be greater"),
        ("data.sources.sums.weight=0;data.sources.1.weight=0;data.sources.2.weight=0", "nothing to train on"),
        ("data.sources.more.name=Sums", "2 of them are called 'sums'"),
        ("data.sources.more.name=../up", "also names metrics and files"),
        ("data.sources.more.path=null", "data.sources.2.path is required"),
        ("data.sources={sums: {path: a.csv}}", "write a list"),
        ("data.path=a.csv;data.sources=[{name: a, path: a.csv}]", "data.path or data.sources, not both"),
        ("rewards=null", "rewards is required: .* for the source 'sums'"),
        ("rewards=null;episode.agent=a.py:f", "Give all some or none"),
        ("eval.sets.hard.source=word", "names the source 'word', but the sources are: sums, words, more"),
        ("eval.sets.hard.source=null", "the set 'hard' takes: set its `source` to one of"),
        ("eval.path=test.csv", "set eval.source to one of"),
        ("data.path=one.csv", "there is no data.sources"),
        ("eval.sets.hard.holdout=2", "either a path or a holdout"),
        ("eval.sets.sums.answer_column=x", "a holdout has its source's columns"),
        ("eval.sets.hard.name=rewards", "give the set another name"),
        ("run.best_by=pass@4", "the measures are: reward, pass@1, pass@2, rewards/math_answer, pass@8, rewards/exact"),
        ("run.best_by=sums/pass@8", "the measures are: reward, pass@1, pass@2, rewards/math_answer\\."),
        ("run.best_by=hard", "put its name first, as in sums/reward"),
        ("train.patience=2;eval.every=null;eval.sets.hard.every=3", "needs held-out tasks and eval.every"),
        ("train.patience=2;eval=null", "needs held-out tasks and eval.every"),
    ],
)
def test_a_wrong_key_is_explained(settings, message):
    with pytest.raises(InputError, match=message):
        check_measure(parse(*settings.split(";")))


@pytest.mark.parametrize("measure", ["pass@8", "hard/pass@8", "sums/rewards/math_answer", "rewards/exact_match/acc"])
def test_a_measure_that_some_set_has_is_accepted(measure):
    config = parse(f"run.best_by={measure}", "train.patience=2")
    assert check_measure(config) is None


def test_a_sources_rewards_may_be_callables():
    def shared(completions):
        return [0] * len(completions)

    sections = yaml.safe_load(TEXT)
    sections["data"]["sources"][0]["rewards"] = [shared, lambda completions: completions]
    sections["data"]["sources"][1]["rewards"] = [shared, lambda completions: completions]
    config, supplied = read_arguments(sections, None, None, None)
    assert [labels(source) for source in config.sources.values()][:2] == [["shared", "lambda"], ["shared", "lambda_2"]]
    assert supplied.functions["<python>:shared"] is shared is sections["data"]["sources"][0]["rewards"][0]
