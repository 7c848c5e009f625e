"""gs:// run folders, against an emulator on loopback. Every client gets that address and a fixed token."""

import json
import socket
import subprocess
import sys

import httpx
import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from tests import support
from tests.clock import PATIENCE

pytestmark = pytest.mark.full


@pytest.fixture
def emulated(monkeypatch):
    download = objects.download

    def with_generation(request, response, storage):
        """Cloud Storage sends this header, and TensorStore needs it. The emulator leaves it out."""
        download(request, response, storage)
        if response.status < 300:
            found = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
            response["x-goog-generation"] = found["generation"]

    monkeypatch.setattr(objects, "download", with_generation)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="emulated")
    server.start()
    url = f"http://127.0.0.1:{port}"
    yield {
        "STORAGE_EMULATOR_HOST": url,
        "TENSORSTORE_GCS_HTTP_URL": url,
        "GCE_METADATA_ROOT": f"127.0.0.1:{port}",
        "GCE_METADATA_HOST": f"127.0.0.1:{port}",
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
        "FSSPEC_GCS_TOKEN": "anon",
    }
    server.stop()


def statuses_and_output(commands, cwd, variables):
    """Of commands that share one new process. A forked one would have read the addresses before they were set."""
    code = "import json, sys, tpu_grpo.cli; print([tpu_grpo.cli.main(words) for words in json.loads(sys.argv[1])])"
    words, environment = [sys.executable, "-c", code, json.dumps(commands)], support.environment(**variables)
    result = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout.splitlines()[-1]), result


THIEF = """
from etils import epath

calls = []

def score(completions):
    calls.append(1)
    if len(calls) == 2:
        epath.Path("gs://emulated/lost/.lock").write_text("another run")
    return list(range(len(completions)))
"""


def objects_under(emulated, prefix):
    url = f"{emulated['STORAGE_EMULATOR_HOST']}/storage/v1/b/emulated/o"
    items = httpx.get(url, params={"prefix": prefix}, trust_env=False).json()["items"]
    return {item["name"].removeprefix(prefix): int(item["size"]) for item in items}


def test_a_run_in_a_bucket_resumes_and_exports_and_one_that_lost_its_lease_stops(tmp_path, tmp_path_factory, emulated):
    train = ["train", "run.dir=gs://emulated/run", "run.checkpoint_every=1", "train.prompts_per_step=4"]
    train += ["eval.holdout=4", "eval.samples=8"]
    out = tmp_path_factory.mktemp("export") / "out"
    export = ["export", "gs://emulated/run", str(out)]
    support.run(*train, "train.steps=3", cwd=tmp_path, **emulated)
    (thief := out.with_name("thief.py")).write_text(THIEF)
    lost = ["train", "run.dir=gs://emulated/lost", "train.prompts_per_step=4", f"rewards={thief}:score"]
    later = [[*train, "train.steps=4"], [*export, "--step", "1"], export, [*lost, "train.steps=2"]]
    later.append(["eval", "gs://emulated/run", "--step", "best"])
    statuses, result = statuses_and_output(later, tmp_path, emulated)
    assert statuses == [0, 2, 0, 1, 0], result.stderr[-6000:]
    assert "It is shown in gs://emulated/run/report.html" in result.stdout
    assert objects_under(emulated, "run/eval-completions/").keys() == {f"step-{step}.jsonl" for step in (0, 3, 4)}
    assert "Resuming after step 3" in result.stdout
    assert "gs://emulated/run/report.html" in result.stdout
    assert not any(tmp_path.iterdir())
    assert "Saved steps: 4, 3." in result.stderr
    assert "Exported step 4" in result.stdout
    assert (out / "model.safetensors").exists()

    assert "no longer holds the lock of gs://emulated/lost" in result.stderr
    assert "step 1/2" in result.stdout  # so there is a step to save, and to log, on the way out
    left = objects_under(emulated, "lost/")
    assert left.keys() == {".lock", "config.yaml", "identity.json"}
    assert left[".lock"] == len("another run")


@pytest.mark.slow
def test_a_bucket_keeps_the_completions_the_best_checkpoint_and_what_eval_found(tmp_path, emulated):
    run = "gs://emulated/mix"
    train = ["train", "mix", f"run.dir={run}", "eval.every=1", "run.keep_checkpoints=1", "train.learning_rate=0"]
    commands = [[*train, "train.steps=2"], [*train, "train.steps=3"], *[["eval", run, "--step", "best"]] * 2]
    statuses, result = statuses_and_output(commands, tmp_path, emulated)
    assert statuses == [0] * 4 and "does not show" not in result.stderr, result.stderr[-6000:]
    stored = objects_under(emulated, "mix/")
    assert {name.split("/")[1] for name in stored if name.startswith("checkpoints/") and stored[name]} == {"1", "3"}
    assert all(stored[name] for name in ("holdout.json", "groups.jsonl", "eval-completions/words/step-3.jsonl"))
    (about,) = (name for name in stored if name.endswith("about.json"))
    url = f"{emulated['STORAGE_EMULATOR_HOST']}/download/storage/v1/b/emulated/o/mix%2Freport.html?alt=media"
    assert about.removesuffix("/about.json") in httpx.get(url, trust_env=False).text
    assert not any(tmp_path.iterdir())


STALLED_READ = """
import tensorstore
from tpu_grpo.errors import may_pass
from tpu_grpo.tasks import buckets

buckets.SILENT_SECONDS = 1
buckets.limit_requests()
store = {"driver": "gcs", "bucket": "emulated", "context": {"gcs_request_retries": {"max_retries": 1}}}
try:
    tensorstore.KvStore.open(store).result().read("array").result()
except ValueError as error:
    print(may_pass(error), error)
"""


@pytest.mark.slow
def test_tensorstore_gives_up_on_a_bucket_that_never_answers(emulated):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = emulated | {"TENSORSTORE_GCS_HTTP_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        words, environment = [sys.executable, "-c", STALLED_READ], support.environment(**variables)
        result = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout.startswith("True") and "too slow" in result.stdout, result.stdout + result.stderr
