"""The shipped agent under the real trainer."""

import ast
from pathlib import Path

import numpy as np
import pytest

from tests import forked, support

AGENT = Path(__file__).parents[2] / "configs/data/halves.py"


def train(folder, *settings):
    forked.run("train", "agent-toy", f"run.dir={folder}", *settings)
    metrics = support.records(folder / "metrics.jsonl")
    assert max(line["logprob_gap/max"] for line in metrics) < 1e-3
    return metrics


def test_the_shipped_agent_imports_only_openai():
    imports = [node for node in ast.walk(ast.parse(AGENT.read_text())) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert list(map(ast.unparse, imports)) == ["import openai"]


CARELESS = """
import pathlib, openai
def solve(task):
    client = openai.OpenAI()
    (pathlib.Path(__file__).parent / "keys" / client.api_key).touch()
    client.chat.completions.create(model="any", messages=[{"role": "user", "content": f"asked {client.api_key}"}])
    print("printed", client.api_key)
    return f"returned {client.api_key}"
"""


@pytest.mark.full
def test_a_key_that_an_agent_gives_away_reaches_neither_the_terminal_nor_the_run_folder(tmp_path):
    (tmp_path / "keys").mkdir()
    (tmp_path / "careless.py").write_text(CARELESS)
    settings = f"run.dir={tmp_path}/run episode.agent={tmp_path}/careless.py:solve"
    settings += " train.steps=1 train.prompts_per_step=1 rl.num_generations=2 rollout.max_prompt_tokens=64"
    result = forked.run("train", "agent-toy", "--verbose", *settings.split())
    output = result.stdout + result.stderr
    stored = "".join(path.read_text("latin-1") for path in (tmp_path / "run").rglob("*") if path.is_file())
    keys = [path.name for path in (tmp_path / "keys").iterdir()]
    assert len(keys) >= 2 and not any(key in output + stored for key in keys)
    assert "asked [key]" in stored and "returned [key]" in stored and "printed [key]" in output


@pytest.mark.slow
def test_its_reward_rises(tmp_path):
    rewards = [line["reward/mean"] for line in train(tmp_path, "train.steps=30", "train.prompts_per_step=4")]
    assert np.mean(rewards[-5:]) > 2 * np.mean(rewards[:5])


@pytest.mark.full
def test_it_trains_with_vllm(tmp_path):
    """vLLM's samples depend on when the agents' calls arrive, so this reward differs whatever they are."""
    (tmp_path / "rank.py").write_text("def f(completions): return list(range(len(completions)))")
    settings = f"rollout.engine=vllm rewards={tmp_path}/rank.py:f train.steps=2 train.prompts_per_step=2"
    metrics = train(tmp_path / "run", *settings.split())
    assert [line["updated"] for line in metrics] == [1, 1]
