"""Where a sample stops, in training and in the export, for tokenizers as base models ship them."""

import json

import pytest
from tokenizers import AddedToken

from tests import support, tiny
from tests.trainer.test_export import trained
from tpu_grpo import cli
from tpu_grpo.config.loading import load_config
from tpu_grpo.trainer.inputs.loading import load_inputs

TURNS = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}ENDING\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def base_model(folder, ending="<end>", eos="<eos>", opening=""):
    """Its configs name only <eos> as a stop."""
    tiny.write(folder, "qwen3")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = AddedToken(eos), TURNS.replace("ENDING", ending) + opening
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("ending", "stops"), [("<end>", True), (" <end>", True), ("</a><end>", True), ("<eos>", False), (".", False)]
)
def test_the_token_with_which_the_template_ends_a_reply_is_a_stop(tmp_path, ending, stops):
    words = [f"model.name={base_model(tmp_path, ending)}", "rollout.max_prompt_tokens=32"]
    assert load_inputs(load_config(None, words)).architecture.stop_ids == (tiny.EOS, tiny.END_OF_TURN)[: 1 + stops]


@pytest.mark.parametrize("eos", ["<eos>", "<end>"], ids=["only in the template", "only in the tokenizer"])
def test_samples_and_the_export_stop_there(tmp_path, eos):
    from transformers import GenerationConfig

    settings = "train.steps=1 rollout.max_prompt_tokens=32 rollout.max_completion_tokens=96 rollout.temperature=3"
    run = trained(tmp_path, base_model(tmp_path / "model", eos=eos), *settings.split())
    samples = support.records(run / "samples.jsonl")
    assert not any("<end>" in sample["completion"] for sample in samples)
    assert sum(sample["tokens"] for sample in samples) > 400, "enough for <end> to be drawn"
    assert cli.main(["export", str(run), str(tmp_path / "out")]) == 0
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [tiny.EOS, tiny.END_OF_TURN]


def test_a_tokenizer_that_changes_before_a_resume_is_refused(tmp_path, capsys):
    model = base_model(tmp_path / "model")
    run = trained(tmp_path, model, "train.steps=1", "rollout.max_prompt_tokens=32")
    content = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps(content, indent=4))
    assert cli.main(["train", str(run)]) == 0, "the same tokenizer, spelt otherwise"
    vocabulary = content["model"]["vocab"]
    vocabulary["Y"], vocabulary["Z"] = vocabulary["Z"], vocabulary["Y"]
    (model / "tokenizer.json").write_text(json.dumps(content))
    assert cli.main(["train", str(run), "train.steps=2"]) == 2
    assert "tokenizer: was 'digest" in capsys.readouterr().err
