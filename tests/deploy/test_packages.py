"""`launch --pip`. The container's command really runs, on wheels that are built here."""

import ensurepip
import os
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import support
from tests.deploy.launching import BUCKET, ROOT, expand, launch, refusal, write
from tpu_grpo.deploy import image


def build_wheel(folder, name, version="1.0", needs=(), files=None):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}", *(f"Requires-Dist: {x}" for x in needs)]
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{info}/METADATA", "\n".join(metadata))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        wheel.writestr(f"{info}/RECORD", "")
        for file, text in (files or {}).items():
            wheel.writestr(file, text)
    return path


@pytest.fixture(scope="module")
def pip(tmp_path_factory):
    """The folder of the pip that `python -m venv` installs, as it does in the image."""
    (wheel,) = Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl")
    shutil.unpack_archive(wheel, folder := tmp_path_factory.mktemp("pip"), "zip")
    return folder


@pytest.fixture
def start_pod(tmp_path, pip):
    """Runs the command's first part, and then `code` in place of the trainer. pip sees only the wheels in tmp_path."""

    def start(*requirements, code="print('started')", **variables):
        made = launch("quickstart", BUCKET, *(f"--pip={each}" for each in requirements))
        program, *words = map(expand, made.container["command"])
        assert program == "python" and words[-3:] == ["-m", "tpu_grpo.train", "/etc/tpu-grpo/config.yaml"]
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
        environment = settings | {"PYTHONPATH": str(pip), "TMPDIR": str(tmp_path), "HOME": str(tmp_path)} | variables
        command = [sys.executable, *words[:-3], "-c", code]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return start


def test_packages_are_installed_beside_the_pins_and_replace_none(start_pod, tmp_path):
    build_wheel(tmp_path, "my_judge", needs=["my_helper", "numpy"], files={"my_judge.py": "from my_helper import x"})
    build_wheel(tmp_path, "my_helper", files={"my_helper.py": "x = 7", "yaml/__init__.py": "raise SystemExit(9)"})
    build_wheel(tmp_path, "numpy", "99.0", files={"numpy/__init__.py": "raise SystemExit(9)"})
    child = "import my_judge, numpy, yaml; print('found', my_judge.x)"
    code = f"import subprocess, sys; sys.exit(subprocess.call([sys.executable, '-c', {child!r}]))"
    # A shell, or Kubernetes, would expand the second. Its marker is false, so pip passes over it.
    result = start_pod("my-judge>=1", "other; os_name == '$(HOME) `touch made`'", code=code)
    assert result.returncode == 0 and "found 7" in result.stdout, result.stdout + result.stderr
    assert "$(HOME) `touch made`" in result.stdout and not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("requirement", "reason"),
    [
        ("my-judge", "The user requested (constraint) numpy=="),
        support.slow("numpy==99.0", "The user requested (constraint) numpy=="),
        support.slow("no-such-package", "No matching distribution found for no-such-package"),
        ("numpy @ file:///numpy-99.0-py3-none-any.whl", "would replace a package of the image"),
    ],
)
def test_a_clash_or_a_missing_package_is_wrong_input(start_pod, tmp_path, requirement, reason):
    build_wheel(tmp_path, "my_judge", needs=["numpy>=99"])
    build_wheel(tmp_path, "numpy", "99.0")
    result = start_pod(requirement)
    assert result.returncode == 2 and "started" not in result.stdout
    assert reason in result.stdout + result.stderr and "uild an image that has it" in result.stderr


@pytest.mark.slow
def test_an_index_that_cannot_be_reached_may_pass(start_pod):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        index = f"http://127.0.0.1:{closed.getsockname()[1]}"
        result = start_pod("my-judge", PIP_NO_INDEX="0", PIP_INDEX_URL=index, PIP_RETRIES="0")
    assert result.returncode == 1 and "may pass" in result.stderr


@pytest.mark.parametrize(
    "text", ["", "-r x", "--index-url=x", "a b", "a; rm x", "a --pre", "a @ file:///x\n-e.", "./a", "a.whl", "$(a)"]
)
def test_only_one_requirement_is_taken(text):
    assert "is not one requirement" in refusal("quickstart", BUCKET, f"--pip={text}")


@pytest.mark.parametrize(
    "text",
    [
        "a @ https://me:hunter2@example.com/a.whl",
        "https://me:hunter2@example.com/a.whl",
        "a @ https://example.com/a.whl?token=hunter2a8f3k29dk37d",
        "a @ https://${env:hunter2}@example.com/a.whl",
    ],
)
def test_a_credential_is_refused_and_not_shown(text):
    message = refusal("quickstart", BUCKET, f"--pip={text}")
    assert "holds a credential" in message and "hunter2" not in message


def test_a_checksum_in_a_url_is_no_credential():
    text = f"a @ https://example.com/a-1-py3-none-any.whl#sha256={'0f3a' * 16}"
    assert text in launch("quickstart", BUCKET, "--pip", text).container["command"]


REWARD = """
import json, yaml, sympy.abc, helper
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    import only_for_types
try:
    import optional
except (ImportError, OSError):
    pass
def score(completions):
    from my_judge.inner import judge
"""


def test_an_import_that_the_pod_would_lack_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"reward.py": REWARD, "helper.py": "import xdist"})  # here, but not in the image
    words = ["quickstart", BUCKET, "rewards=[reward.py:score, 'my_rewards.all:f']"]
    warnings = [line for line in launch(*words).messages.splitlines() if line.startswith("Warning")]
    expected = [
        "lacks the module my_rewards.all",
        "helper.py imports xdist, which",
        "reward.py imports my_judge, which",
    ]
    assert all(text in line and "--pip" in line for text, line in zip(expected, warnings, strict=True))
    assert (
        "Warning" not in launch(*words, "--pip", "My.Judge==1", "--pip", "my-rewards", "--pip", "pytest-xdist").messages
    )


@pytest.mark.full
def test_the_list_of_the_images_modules_is_current():
    pinned = image.pinned_modules(ROOT / "requirements/vllm.txt")
    assert image.MODULES_FILE.read_text().split() == pinned, (
        "Run: python -m tpu_grpo.deploy.image requirements/vllm.txt"
    )
