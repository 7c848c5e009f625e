"""gs:// run folders, against an emulator on loopback. Every client gets that address and a fixed token."""

import json
import socket
import subprocess
import sys

import pytest
from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

from tests import support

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


def test_a_run_in_a_bucket_resumes_and_exports(tmp_path, tmp_path_factory, emulated):
    train = ["train", "run.dir=gs://emulated/run", "run.checkpoint_every=1", "train.prompts_per_step=4"]
    out = tmp_path_factory.mktemp("export") / "out"
    export = ["export", "gs://emulated/run", str(out)]
    support.run(*train, "train.steps=3", cwd=tmp_path, **emulated)
    later = [[*train, "train.steps=4"], [*export, "--step", "1"], export]
    statuses, result = statuses_and_output(later, tmp_path, emulated)
    assert statuses == [0, 2, 0], result.stderr[-6000:]
    assert "Resuming after step 3" in result.stdout
    assert "gs://emulated/run/report.html" in result.stdout
    assert not any(tmp_path.iterdir())
    assert "Saved steps: 4, 3." in result.stderr
    assert "Exported step 4" in result.stdout
    assert (out / "model.safetensors").exists()
