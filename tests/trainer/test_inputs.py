"""What only the whole of a run's inputs decides."""

import dataclasses
import json

import pytest

from tpu_grpo.config.loading import load_config
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.runs.folder import claim
from tpu_grpo.tasks.digests import fingerprint
from tpu_grpo.trainer.inputs.loading import fingerprints, load_inputs


def config_with(folder, row, *settings):
    (folder / "tasks.json").write_text(json.dumps([row]))
    return load_config(None, [f"data.path={folder}/tasks.json", f"run.dir={folder}/run", *settings])


@pytest.mark.parametrize(
    ("first_release", "steps", "prompt"), [(False, 1, "abc4="), (True, 1, "c4="), (True, 0, "abc4=")]
)
def test_a_run_keeps_the_prompts_that_it_has_trained_on(tmp_path, first_release, steps, prompt):
    template = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{{ messages[0].content }}"
    row = {"prompt": "c4=", "answer": "cccc", "tools": [{"name": "ab", "description": "a"}]}
    (tmp_path / "held.json").write_text(json.dumps([row]))
    settings = [f"data.template_kwargs={json.dumps({'chat_template': template})}", f"eval.path={tmp_path}/held.json"]
    config = config_with(tmp_path, {"prompt": "a1=", "answer": "a"}, *settings)
    started = fingerprints(load_inputs(config))
    if first_release:
        started = {name: started[name] for name in ("data set", "RoPE", "chat template")}
    with claim(config, started) as folder:
        folder.metrics.append([{"step": 1, "reward/mean": 0}] * steps)
    inputs = load_inputs(config)
    assert inputs.leading.preparer.prompts.decode(inputs.usable_sets()[""].tasks[0].prompt) == prompt
    with claim(config, fingerprints(inputs)):  # it is not refused as another run
        pass


@pytest.mark.parametrize(
    ("typed", "stop", "warns"),
    [("\\n", "\\n", True), ("'a'", "'a'", True), ('["\\n"]', "\n", False), ("[1.10]", "1.10", False)],
)
def test_a_stop_string_is_what_was_typed(tmp_path, capsys, typed, stop, warns):
    config = config_with(tmp_path, {"prompt": "a1=", "answer": "a"}, f"rollout.stop={typed}")
    assert load_inputs(config).config.rollout.stop == (stop,)
    assert ("just as it stands" in capsys.readouterr().err) == warns


@dataclasses.dataclass
class Puzzle:
    words: set


@pytest.mark.parametrize(
    "holder",
    [set, Puzzle, lambda words: {(0, 0): words}, lambda words: {frozenset(words): "x"}],
    ids=["a set", "a dataclass", "under a tuple key", "as a key"],
)
def test_rows_that_are_built_again_are_the_same_data_whatever_objects_they_hold(holder):
    def tasks(words):
        return [Task("0", [], {"checker": object(), "words": holder(set(words))})]

    # 0 and 8 share a slot, so a set gives them in the order that they were added.
    first, again, other = tasks([0, 8]), tasks([8, 0]), tasks([0, 9])
    assert fingerprint(first) == fingerprint(again) != fingerprint(other)


def test_a_prompt_may_not_show_what_is_in_the_answer_column(tmp_path):
    messages = [{"role": "user", "content": "c4="}, {"role": "assistant", "content": "cccc"}]
    config = config_with(tmp_path, {"prompt": messages, "gold": "cccc", "label": "x"}, "data.answer_column=gold")
    with pytest.raises(InputError, match="would show the model its answer"):
        load_inputs(config)
