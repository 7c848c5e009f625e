import json
import subprocess
import sys

from tests.deploy.launching import ROOT

KILLED = """
import os, pathlib, sys
from benchmarks.results import Results

Results(pathlib.Path(sys.argv[1])).add("short", {"step": 1.5})
os._exit(134)
"""


def test_a_result_outlives_a_crash_of_the_next_measurement(tmp_path):
    file = tmp_path / "results.json"
    result = subprocess.run([sys.executable, "-c", KILLED, file], cwd=ROOT, env={}, capture_output=True, timeout=60)
    assert json.loads(result.stdout) == json.loads(file.read_text()) == {"short": {"step": 1.5}}
