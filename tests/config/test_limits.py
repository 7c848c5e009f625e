"""Inputs of absurd size or shape get one quick message."""

import json
import re

import pytest

from tpu_grpo import cli
from tpu_grpo.config.limits import CEILINGS, SIZES
from tpu_grpo.config.loading import SHIPPED, dump_config, known_keys, load_config, parse_config
from tpu_grpo.errors import InputError
from tpu_grpo.runs.folder import RunFolder
from tpu_grpo.system import devices

MINIMAL = "model: {name: toy}\ndata: {path: tasks.csv}\nrewards:\n- function: f\n  args:\n"
COUNTS = [key for key, kind in known_keys() if re.search(r"\bint\b", str(kind)) and key != "run.seed"]
OF_A_SET = [key.removeprefix("eval.sets.") for key in COUNTS if key.startswith("eval.sets.")]
WHOLE_NUMBERS = [key for key in COUNTS if not key.startswith("eval.sets.")]


def with_args(*lines):
    return parse_config((MINIMAL + "".join(f"    {line}\n" for line in lines)).encode(), "mine.yaml")


def aliases(first, form, levels):
    return [f"a0: &a0 {first}", *(f"a{i + 1}: &a{i + 1} " + form.replace("*", f"*a{i}") for i in range(levels))]


@pytest.mark.parametrize("key", WHOLE_NUMBERS)
def test_every_count_has_a_limit_that_the_docs_state(key):
    limit = (SIZES | CEILINGS)[key]
    another_key = "exceeds (rollout.max_completion|train.prompts_per_step)"  # which has that limit itself
    with pytest.raises(InputError, match=f"{key}.* (above the limit of {limit:,}|{another_key})"):
        load_config("multi-turn", ["eval.holdout=1", f"{key}=1e15"])
    page = (SHIPPED.parent / "docs/configuration.md").read_text()
    assert re.search(rf"`{key}`.* \| {limit:,} \|", page)


@pytest.mark.parametrize("key", OF_A_SET)
def test_a_set_has_the_limits_of_eval(key):
    with pytest.raises(InputError, match=f"eval.sets.1.{key} .* limit of {(SIZES | CEILINGS)[f'eval.{key}']:,}"):
        load_config("mix", [f"eval.sets.words.{key}=1e15"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rl.num_generations=1e9", "rl.num_generations is 1,000,000,000, above the limit of 8,192"),
        ("rl.num_generations=8000 train.prompts_per_step=60000", "x rl.num_generations is 480,000,000, above"),
        ("train.prompts_per_step=60000 rollout.max_completion_tokens=1e6", r"max_completion_tokens\) is .* above"),
        ("rl.dynamic_sampling=true rl.max_draw_factor=999 train.prompts_per_step=999", "max_draw_factor x .* above"),
        ("train.steps=" + "9" * 5000, "does not suit its type"),
        ("rewards.0.args" + ".a" * 600 + "=1", "deeper than the limit of 100"),
    ],
    ids=["count", "episodes", "tokens", "draws", "digits", "deep key"],
)
def test_absurd_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        load_config(None, settings.split())


def test_a_very_large_real_run_is_accepted():
    settings = "train.prompts_per_step=2048 rl.num_generations=64 rollout.max_completion_tokens=65536 mesh.fsdp=4096"
    assert load_config(None, [*settings.split(), "eval.samples=1024", "train.steps=1e9"]).min_devices == 4096


def test_a_cpu_does_not_simulate_thousands_of_devices(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    monkeypatch.setenv("VLLM_XLA_CACHE_PATH", "unused")
    with pytest.raises(InputError, match="above the limit of 512"):
        devices.configure_jax(4096 * 4096, "bfloat16")


def test_a_stored_run_with_a_higher_ceiling_still_opens(tmp_path):
    text = dump_config(load_config()).replace("steps: 300", f"steps: {10**12}")
    (tmp_path / "config.yaml").write_text(text)
    folder = RunFolder(str(tmp_path))
    assert folder.config().train.steps == folder.config(["run.dir=moved"]).train.steps == 10**12
    with pytest.raises(InputError, match="above the limit"):
        folder.config(["train.steps=1e15"])


def test_the_host_running_out_of_memory_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr("tpu_grpo.commands.check.run", lambda _: bytearray(1 << 60))
    assert cli.main(["check"]) == 1
    assert "ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize("keyword", ["maxItems", "minItems"])
def test_a_json_schema_cannot_count_to_billions(keyword):
    def load(count):
        schema = {"anyOf": [{"properties": {"maxItems": {"type": "array", keyword: count}}}]}
        return load_config(None, [f"rollout.json_schema={json.dumps(schema)}"])

    assert load(1000).rollout.constrained
    with pytest.raises(InputError, match=f"{keyword} in rollout.json_schema is 2,147,483,647, above the limit"):
        load(2**31 - 1)


BAD_YAML = {
    "lists of aliases": (aliases("x", "[*, *, *, *, *, *, *, *, *]", 10), "limit of 200,000 values"),
    "merged aliases": (aliases("{k: v}", "{<<: [*, *, *, *]}", 30), "limit of 200,000 values"),
    "aliases of a long text": (aliases("x" * 100_000, "[*, *, *, *, *, *, *, *, *]", 4), "limit of 200,000 values"),
    "deep lists": (["a: " + "[" * 600 + "]" * 600], "line 6.*deeper than the limit of 100"),
    "deep mappings": ([" " * i + "a:" for i in range(600)], "deeper than the limit of 100"),
    "deep aliases": (aliases("x", "[[[*]]]", 200), "deeper than the limit of 100"),
    "cycle": (["a: &a {b: [*a]}"], r"line 6.*\*a is inside the value that it names"),
    "list as key": (["a: {[1, 2]: x}"], "line 6.*a key cannot be a list"),
    "mapping as key": (["? {b: 1}", ": x"], "a key cannot be a list or a mapping"),
    "alias as key": (["a: &a [1]", "*a : x"], "a key cannot be a list"),
    "wrong tag": (["a: !!bool perhaps"], "does not suit its type"),
    "large file": (["a: " + "x" * 5_000_000], "limit of 4 MiB"),
}


@pytest.mark.parametrize("name", BAD_YAML)
def test_yaml_that_is_too_large_too_deep_or_endless_is_refused(name):
    lines, message = BAD_YAML[name]
    with pytest.raises(InputError, match=message):
        with_args(*lines)


def test_ordinary_aliases_and_the_deepest_yaml_survive_a_dump():
    config = with_args("a: &a {k: [1]}", "b: {<<: *a, c: *a}", "deep: " + "[" * 96 + "]" * 96)
    assert config.rewards[0].args["b"] == {"k": [1], "c": {"k": [1]}}
    assert parse_config(dump_config(config).encode(), "a dump") == config
