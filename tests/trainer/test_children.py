"""Our own children end with a killed trainer. test_vllm.py has vLLM's, and test_agent.py running agents."""

import subprocess
import sys

import psutil
import pytest

from tests import forked

# Its fork keeps the grader's input open, as a pool of a reward function would.
GRADER = """
import os, time
from tpu_grpo.rewards.math_process import MathProcess
grader = MathProcess()
assert grader.equal("x + 1", "1 + x")
if not os.fork():
    os.read(0, 1)
    os._exit(0)
print(grader._child.pid, flush=True)
time.sleep(600)
"""
IMPORTING_AGENT = """
import pathlib
from tpu_grpo.agents.agent import AgentPlayer
from tpu_grpo.config.loading import load_config
pathlib.Path("agent.py").write_text("import os, time; print(os.getpid(), flush=True); time.sleep(600)")
AgentPlayer(load_config(None, ["episode.agent=agent.py:run"]))
"""


@pytest.mark.parametrize("code", [GRADER, IMPORTING_AGENT], ids=["the maths grader", "an agent whose import hangs"])
def test_a_child_ends_with_its_killed_parent(tmp_path, code):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as parent:
        try:
            child = psutil.Process(int(parent.stdout.readline()))
        finally:
            parent.kill()
        forked.assert_they_end([child])
