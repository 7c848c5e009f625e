"""The packages of `launch --pip`: checked at the launch, and installed at the pod's start.

There, `python -m tpu_grpo.deploy.packages REQUIREMENT ... -- WORD ...` installs them and becomes `python WORD ...`.
"""

import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from tpu_grpo.errors import InputError, RunError
from tpu_grpo.system import credentials, terminal

_ARCHIVE = re.compile(r"\.(whl|zip|tar|tgz|tar\.\w+)$", re.IGNORECASE)  # pip takes such a name for a file's
# pip has one status for every failure, and reports an index that it cannot reach as one without the package.
_PASSING = re.compile(
    r"Max retries exceeded|Read timed out|Connection broken|No space left|\b(5\d\d Server|(408|429) Client) Error"
)


def check_requirement(text: str) -> None:
    """Raises InputError unless pip will read the text as one requirement, and it may stand in a manifest."""
    if credentials.names_in(text) or any(is_plain for _, _, is_plain in credentials.literals(text)):
        raise InputError(
            "A --pip holds a credential, and the manifest is stored and shown. Give the package's name alone, and "
            "put its index's URL with the login in the Secret of --secret, as PIP_EXTRA_INDEX_URL."
        )
    try:
        is_sound = text.isprintable() and not _ARCHIVE.search(Requirement(text).name)
    except InvalidRequirement:
        is_sound = False
    if not is_sound:
        raise InputError(
            f"--pip {text!r} is not one requirement. Write NAME, NAME==VERSION or 'NAME @ URL', with a --pip for each."
        )


def name_of(requirement: str) -> str:
    """The package's name, in the one spelling by which names are compared."""
    return canonicalize_name(Requirement(requirement).name)


def python_command(requirements: Sequence[str], words: Sequence[str]) -> list[str]:
    """The container's command for `python WORD ...` with these packages. No shell reads it."""
    install = ["-m", "tpu_grpo.deploy.packages", *requirements, "--"] if requirements else []
    return ["python", *install, *words]


def install(requirements: Sequence[str], folder: Path) -> dict[str, str]:
    """Installs in `folder` what this Python lacks of them. Returns the variables with which a process finds that."""
    pins = {canonicalize_name(each.name): each.version for each in importlib.metadata.distributions()}
    for text in requirements:
        if Requirement(text).url and name_of(text) in pins:  # at the same version, a constraint would let it pass
            raise InputError(f"--pip {text!r} would replace a package of the image. Build an image that has it.")
    constraints, log = folder / "pins.txt", folder / "pip.log"
    constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
    options = [f"--prefix={folder}", f"--constraint={constraints}", f"--log={log}", "--progress-bar=off"]
    options += ["--no-input", "--no-warn-script-location", "--no-warn-conflicts", "--disable-pip-version-check"]
    pip = subprocess.run([sys.executable, "-m", "pip", "install", *options, "--", *requirements], cwd=folder)
    if pip.returncode:
        failed = f"pip could not install {', '.join(requirements)}"
        if pip.returncode < 0 or (log.exists() and _PASSING.search(log.read_text(errors="replace"))):
            raise RunError(f"{failed}. The fault may pass, so try again.")
        raise InputError(
            f"{failed}; its reason is above. Each --pip must exist, and must agree with the versions in the image, "
            "which are never changed. Correct it, or build an image that has it."
        )
    places = sysconfig.get_paths(vars={"base": str(folder), "platbase": str(folder)})
    # PYTHONPATH itself comes before the image's packages, so that a module of the same name would replace one.
    lines = [f"site.addsitedir({each!r})" for each in sorted({places["purelib"], places["platlib"]})]
    (folder / "start").mkdir()
    (folder / "start/sitecustomize.py").write_text("\n".join(["import site", *lines, ""]))
    paths = {
        "PYTHONPATH": [str(folder / "start"), os.environ.get("PYTHONPATH")],
        "PATH": [os.environ.get("PATH"), places["scripts"]],
    }
    return {name: os.pathsep.join(filter(None, parts)) for name, parts in paths.items()}


def _start(words: list[str]) -> NoReturn:
    split = words.index("--")
    try:
        variables = install(words[:split], Path(tempfile.mkdtemp(prefix="tpu-grpo-packages-")))
    except (InputError, RunError) as error:
        terminal.fail(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    os.execve(sys.executable, [sys.executable, *words[split + 1 :]], os.environ | variables)


if __name__ == "__main__":
    _start(sys.argv[1:])
