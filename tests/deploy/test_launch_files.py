import shutil
import subprocess
import sys

import pytest

from tests import support
from tests.deploy.launching import AWKWARD_TEXT, BUCKET, expand, launch, refusal, write
from tpu_grpo.config.loading import load_config

ROWS = '{"prompt": "a1=", "answer": "a"}\n{"prompt": "b2=", "answer": "bb"}\n'
REWARD = "def score(completions):\n    return [len(text) for text in completions]\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    write(folder, {"rows.jsonl": ROWS, "reward.py": REWARD})
    return folder


def mine(*words):
    return "quickstart", BUCKET, "data.path=rows.jsonl", "rewards=[reward.py:score]", *words


def test_the_config_and_its_files_travel_unchanged(project, tmp_path):
    made = launch(*mine(f"data.system_prompt={AWKWARD_TEXT}"))
    assert made.text.isascii()
    assert made.files().keys() == {"config.yaml", "rows.jsonl", "reward.py"}
    assert str(project) not in made.text
    there = load_config(str(made.mount(tmp_path / "pod") / "config.yaml"))
    here = load_config("quickstart", mine(f"data.system_prompt={AWKWARD_TEXT}")[1:])
    assert there.model_dump_json().replace(str(tmp_path / "pod"), str(project)) == here.model_dump_json()


@pytest.mark.parametrize("key", ["rewards.0.args", "episode.args", "data.task_hook_args", "data.template_kwargs"])
def test_the_pod_reads_the_values_that_a_local_run_reads(project, tmp_path, key):
    values = "{limit: .inf, by_count: {1: 0.5}, deep: [-.inf, .nan, {true: 1, null: 2, 0.5: '1'}], raw: !!binary /w==}"
    words = mine("episode.environment=reward.py:score", "data.task_hook=reward.py:score", f"{key}={values}")
    there = load_config(str(launch(*words).mount(tmp_path / "pod") / "config.yaml"))
    assert "{'limit': inf, 'by_count': {1: 0.5}," in repr(there)
    assert repr(there).replace(str(tmp_path / "pod"), str(project)) == repr(load_config("quickstart", words[1:]))


def test_any_name_and_any_bytes(project):
    files = {
        "a/x.bin": bytes(range(256)),
        "b/x.bin": AWKWARD_TEXT.encode(),
        "b/données (1).csv": "é\r\n".encode("utf-16"),
        "b/empty": b"",
        "config.yaml": b"mine",
    }
    write(project, files | {"b/.env": "TOKEN=1", "b/__pycache__/x.pyc": b"\0"})
    made = launch(*mine("--include", "a", "--include", "b", "--include", "config.yaml"))
    assert made.files().keys() == {*files, "_config.yaml", "rows.jsonl", "reward.py"}
    assert made.files().items() >= files.items()
    assert made.config()["model"]["name"] == "toy"
    assert made.container["workingDir"] == "/etc/tpu-grpo"


def test_imported_neighbours_travel_and_others_do_not(project):
    needed = {
        "reward.py": "import json, tpu_grpo, helper\ndef score(completions):\n    from pack.inner import deep\n",
        "helper.py": "import reward, numpy",
        "pack/__init__.py": "",
        "pack/inner/deep.py": "from .. import sibling\nfrom .near import name",
        "pack/inner/near.py": "name = 1",
        "pack/sibling.py": "",
    }
    write(project, needed | {"unused.py": "", "pack/unused.py": "", "json.py": "", "tpu_grpo/__init__.py": ""})
    assert launch(*mine()).files().keys() == {*needed, "config.yaml", "rows.jsonl"}


def test_episode_code_travels(project):
    write(project, {"env/game.py": "", "env/tools.py": "", "hooks/plan.py": "", "parse.py": ""})
    arguments = "{tools: 'env/tools.py:all', test: 'absent.py:case', folder: /tmp}"
    settings = ["episode.environment=env/game.py:Game", "episode.parser=parse:action", f"episode.args={arguments}"]
    made = launch(*mine(*settings, "data.task_hook=hooks/plan.py:hook"))
    assert made.files().keys() >= {"env/game.py", "env/tools.py", "hooks/plan.py", "parse.py"}
    assert made.config()["data"]["task_hook"] == "hooks/plan.py:hook"
    assert made.config()["episode"]["args"] == {"tools": "env/tools.py:all", "test": "absent.py:case", "folder": "/tmp"}
    assert "Warning" not in made.messages


@pytest.mark.parametrize(
    ("command", "there", "files"),
    [
        ([sys.executable, "agent.py", "/dev/null"], ["python", "agent.py", "/dev/null"], {"agent.py", "tools.py"}),
        (["python", "-m", "bot"], ["python", "-m", "bot"], {"bot/__main__.py"}),
        (["/bin/sh", "go.sh"], ["sh", "go.sh"], {"go.sh"}),
    ],
)
def test_a_command_takes_its_files_but_not_its_interpreter(project, command, there, files):
    write(project, {"agent.py": "import tools", "tools.py": "", "bot/__main__.py": "", "go.sh": ""})
    made = launch(*mine(f"episode.command={command}"))
    assert made.config()["episode"]["command"] == there
    assert made.files().keys() == {*files, "config.yaml", "rows.jsonl", "reward.py"}


def test_a_program_that_the_image_lacks_is_named(project):
    write(project, {"agent.js": ""})
    assert "the program node does not travel" in launch(*mine("episode.command=[node, agent.js]")).messages


def test_a_generated_task_set_is_no_file(project):
    made = launch(*mine("data.path=reasoning-gym:chain_sum?size=9"))
    assert made.config()["data"]["path"] == "reasoning-gym:chain_sum?size=9"
    assert "lacks the module reasoning_gym. Add --pip" in made.messages


def test_a_script_stays_executable(project, tmp_path):
    write(project, {"go.sh": "#!/bin/sh\necho ran"})
    (project / "go.sh").chmod(0o700)
    folder = launch(*mine("episode.command=[./go.sh]")).mount(tmp_path / "pod")
    assert subprocess.check_output(load_config(str(folder / "config.yaml")).episode.command) == b"ran\n"


def test_text_that_looks_like_a_path_stays_text(project):
    write(project, {"private.py": ""})
    file = project / "private.py"
    made = launch(*mine(f"data.system_prompt={file}", f"rollout.regex={file}:f", f"rewards.0.args.words={file}"))
    assert "private.py" not in made.files()
    assert made.config()["data"]["system_prompt"] == made.config()["rewards"][0]["args"]["words"] == str(file)
    assert "rewards.0.args.words stays text" in made.messages


def test_a_file_that_the_code_reads_is_pointed_out(project):
    write(project, {"reward.py": f"WORDS = open('words.txt').read()\nLONG = '{'a' * 300}\\0'\n", "words.txt": "a"})
    assert "add --include words.txt" in launch(*mine()).messages
    assert "Warning" not in launch(*mine("--include", "words.txt")).messages


def test_what_is_elsewhere_is_left_alone():
    settings = ["model.name=/mnt/disk/model", "data.path=gs://BUCKET/rows.jsonl", "eval.path=/opt/absent/rows.jsonl"]
    made = launch("quickstart", BUCKET, *settings, "rewards=[math_answer, 'library.rewards:f']", "--pvc", "disk")
    assert made.files().keys() == {"config.yaml"}
    assert made.config()["model"]["name"] == "/mnt/disk/model"
    warned = [line.split(": ")[1] for line in made.messages.splitlines() if line.startswith("Warning")]
    assert warned == ["eval.path", "rewards.1.function"]


def test_a_data_folder_and_a_link_keep_their_names(project):
    write(project, {"set/train.jsonl": ROWS, "blobs/1a2b": ROWS})
    (project / "held.jsonl").symlink_to("blobs/1a2b")
    made = launch(*mine("data.path=set", "eval.path=held.jsonl"))
    assert made.files().keys() == {"config.yaml", "reward.py", "set/train.jsonl", "held.jsonl"}
    assert (made.config()["data"]["path"], made.config()["eval"]["path"]) == ("set", "held.jsonl")


@pytest.mark.parametrize(
    ("files", "words", "message"),
    [
        ({"rows.jsonl": "a" * 2**20}, [], "rows.jsonl (1,048,576)"),
        ({"model/config.json": "{}"}, ["model.name=model"], "Give a Hub id"),
        ({}, ["model.name=gs://BUCKET/model"], "Give a Hub id"),
        ({}, ["data.path=data/row.jsonl"], "data.path: there is no data/row.jsonl"),
        ({}, ["rewards=typo.py:score"], "rewards.0.function: there is no typo.py"),
        ({}, ["--include", "absent"], "--include absent"),
        ({"set/.keep": ""}, ["data.path=set"], "has no files"),
        ({"reward.py": "\ndef ("}, [], "reward.py, line 2, is not valid Python"),
    ],
)
def test_refusals(project, files, words, message):
    write(project, files)
    assert message in refusal(*mine(*words))


@pytest.mark.full
def test_the_containers_command_trains_and_resumes_on_the_config_maps_files(project, tmp_path):
    files = {
        "one/reward.py": "from helper import size\ndef score(completions):\n    return list(map(size, completions))",
        "one/helper.py": "size = len",
        "two/reward.py": "def letters(completions):\n    return [text.count('a') for text in completions]",
        "package/rewards.py": "def rare(completions):\n    return [len(open('letter.txt').read())] * len(completions)",
        "letter.txt": "abc",
    }
    write(project, files)
    rewards = "rewards=['one/reward.py:score', 'two/reward.py:letters', 'package.rewards:rare']"
    words = mine(rewards, "run.dir=/mnt/disk/a", "--pvc", "disk", "--include", "letter.txt", "--slice", "v5e-1")
    launches = [launch(*words, f"train.steps={steps}") for steps in (2, 3)]
    shutil.rmtree(project)
    for number, made in enumerate(launches):
        folder = made.mount(tmp_path / f"pod{number}")

        def moved(text, folder=folder):
            """Only the mount points differ from the pod's."""
            return text.replace("/etc/tpu-grpo", str(folder)).replace("/mnt/disk", str(tmp_path / "disk"))

        (folder / "config.yaml").write_text(moved((folder / "config.yaml").read_text()))
        program, *rest = (moved(expand(word)) for word in made.container["command"])
        assert program == "python"
        variables = {name: moved(value) for name, value in made.env().items()}
        result = subprocess.run(
            [sys.executable, *rest],
            cwd=moved(made.container["workingDir"]),
            env=support.environment(XLA_FLAGS=support.QUICK_COMPILE, **variables),
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert result.returncode == 0, result.stdout + result.stderr
    assert "Resuming after step 2" in result.stdout
    steps = support.records(tmp_path / "disk/a/metrics.jsonl")
    assert [step["step"] for step in steps] == [1, 2, 3]
    assert steps[-1]["reward/mean"] > 3
    assert any((tmp_path / "disk/compile-cache").iterdir())
