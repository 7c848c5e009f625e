"""Runs `tpu-grpo launch`, and does with its manifests what the kubelet would."""

import argparse
import base64
import contextlib
import io
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tpu_grpo.commands import launch as launch_command
from tpu_grpo.errors import InputError

ROOT = Path(__file__).parents[2]
IMAGE = "registry.example.com/tpu-grpo:1"
BUCKET = "run.dir=gs://BUCKET/runs/first"
AWKWARD_TEXT = "yes: $(HOME) $$ {a} #b\n---\n  'c' \"d\" \\n\t<é😀>  \n\n\r\u2028\x7f"


@dataclass
class Launched:
    text: str
    messages: str

    def __post_init__(self):
        self.config_map, self.workload = yaml.safe_load_all(self.text)
        self.name = self.workload["metadata"]["name"]
        self.pod = jobs_of(self.workload)[0]["spec"]["template"]["spec"]
        self.container = self.pod["containers"][0]

    def files(self, config_map=None):
        config_map = config_map or self.config_map
        content = {key: text.encode() for key, text in config_map["data"].items()}
        content |= {key: base64.b64decode(text) for key, text in config_map.get("binaryData", {}).items()}
        return {item["path"]: content[item["key"]] for item in self._items()}

    def config(self):
        (file,) = (word for word in self.container["command"] if word.startswith("/etc/tpu-grpo/"))
        return yaml.safe_load(self.files()[Path(file).name])

    def env(self):
        """The variables that have a value, expanded as Kubernetes would."""
        return {each["name"]: expand(each["value"]) for each in self.container["env"] if "value" in each}

    def mount(self, folder):
        """Like the kubelet's volume: links at the top, into a hidden folder."""
        modes = {item["path"]: item.get("mode", 0o644) for item in self._items()}
        for name, content in self.files().items():
            (file := folder / "..2026_01_01" / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            file.chmod(modes[name])
        for entry in list((folder / "..2026_01_01").iterdir()):
            (folder / entry.name).symlink_to(entry)
        return folder

    def _items(self):
        (source,) = (volume["configMap"] for volume in self.pod["volumes"] if "configMap" in volume)
        assert source["name"] == self.config_map["metadata"]["name"]
        return source["items"]


def expand(text):
    return re.sub(r"\$\$|\$\(\w+\)", lambda found: "$" if found[0] == "$$" else "EXPANDED", text)


def jobs_of(workload):
    """The Job itself, or those that the JobSet controller would make."""
    if workload["kind"] == "Job":
        return [workload]
    made = []
    for each in workload["spec"]["replicatedJobs"]:
        name = f"{workload['metadata']['name']}-{each['name']}-0"
        metadata = each["template"].get("metadata", {}) | {"name": name}
        made.append({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": each["template"]["spec"]})
    return made


def launch(config, *words):
    """In this process, without the entry point's changes to logging and the environment."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--verbose", action="store_true")
    launch_command.add_arguments(parser)
    arguments = parser.parse_intermixed_args(["--image", IMAGE, *map(str, (config, *words))])
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        launch_command.run(arguments)
    return Launched(out.getvalue(), err.getvalue())


def refusal(*words):
    with pytest.raises(InputError) as caught:
        launch(*words)
    return str(caught.value)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
