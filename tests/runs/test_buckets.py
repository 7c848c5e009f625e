"""Refusals, faults and the lease, with the real gcsfs and a bucket on loopback."""

import json
import os
import threading

import fsspec
import google.auth.credentials
import pytest
from etils import epath
from google.auth import exceptions as auth

from tests.clock import PATIENCE, eventually
from tests.runs.bucket_server import NAME, error, serving
from tpu_grpo import cli
from tpu_grpo.errors import InputError, RunError
from tpu_grpo.runs import lock, storage
from tpu_grpo.runs.folder import claim, find_config
from tpu_grpo.tasks import buckets
from tpu_grpo.tasks.reading import read_tasks

RUN, LOCK = f"gs://{NAME}/run", "run/.lock"
NAMES_BOTH = rf"gs://{NAME} .*--service-account"


@pytest.fixture
def bucket(monkeypatch):
    with serving(monkeypatch) as server:
        yield server


@pytest.fixture
def quick_heart(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.01)


def claimed():
    return claim(find_config("quickstart", [f"run.dir={RUN}"]), {})


def test_the_write_check_leaves_nothing_in_a_bucket_and_a_live_run_alone(bucket):
    with claimed():
        before, generations = len(bucket.changes), dict(bucket.generations)
        storage.check_writable(epath.Path(RUN))
        written, deleted = bucket.changes[before:]
        assert written == deleted and bucket.generations == generations


def test_the_write_check_leaves_no_local_folder(tmp_path):
    storage.check_writable(epath.Path(tmp_path / "new/deeper"))
    storage.check_writable(epath.Path(tmp_path))
    assert not any(tmp_path.iterdir())
    (tmp_path / "file").touch()
    for path in ("file", "file/run", "x" * 300):
        with pytest.raises(InputError, match=f"Cannot write in .*{path}"):
            storage.check_writable(epath.Path(tmp_path / path))
    assert os.listdir(tmp_path) == ["file"]
    with pytest.raises(InputError, match="neither a local folder nor a gs://"):
        storage.check_writable(epath.Path("s3://bucket/run"))


@pytest.mark.parametrize("refused", ["settings", "start", "read", "list", "delete"])
def test_the_write_check_needs_each_permission(bucket, refused):
    bucket.fault = lambda action, key: error(403) if action == refused else None
    with pytest.raises(InputError, match=NAMES_BOTH):
        storage.check_writable(epath.Path(RUN))
    assert refused == "delete" or not bucket.objects


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error(401, "Invalid Credentials"), InputError),
        (error(401, "Request had invalid authentication credentials."), InputError),
        ((403, b"<html>no</html>"), InputError),
        (error(429), RunError),
        (error(502), RunError),
        (error(503), RunError),
    ],
)
def test_only_a_refusal_is_wrong_input(bucket, reply, kind):
    bucket.fault = lambda action, key: reply
    with pytest.raises(kind, match=NAMES_BOTH if kind is InputError else "may pass"):
        storage.check_writable(epath.Path(RUN))


@pytest.mark.parametrize(("cause", "kind"), [(None, InputError), (auth.TransportError("no answer"), RunError)])
def test_a_token_that_is_refused_is_wrong_input_and_one_that_is_late_is_not(bucket, cause, kind):
    class Tokenless(google.auth.credentials.Credentials):
        def refresh(self, request):
            raise auth.RefreshError("no token") from cause

    fsspec.config.conf["gs"]["token"] = Tokenless()
    with pytest.raises(kind):
        storage.check_writable(epath.Path(RUN))


@pytest.mark.parametrize(
    ("words", "refused"),
    [
        (["train", f"run.dir={RUN}"], {"start", "write"}),
        (["train", f"run.dir={RUN}"], {"describe", "list"}),
        (["train", f"run.dir=gs://{NAME}-not/run"], {}),
        (["train", f"data.path=gs://{NAME}/tasks.jsonl"], {"read"}),
        (["check", f"data.path=gs://{NAME}-not/tasks.jsonl"], {}),
        (["report", RUN], {"describe", "list"}),
        (["eval", f"gs://{NAME}-not/run"], {}),
    ],
)
def test_a_refusal_or_a_missing_bucket_exits_2_before_a_model_loads(
    bucket, words, refused, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tpu_grpo.trainer.grpo_trainer.GRPOTrainer._run", lambda *_: pytest.fail("A model loads."))
    bucket.put("tasks.jsonl", json.dumps({"prompt": "a", "answer": "a"}).encode())
    bucket.fault = lambda action, key: error(403) if action in refused else None
    assert cli.main(words) == 2
    message = capsys.readouterr().err
    assert f"bucket gs://{NAME}" in message and "--service-account" in message
    assert ("refused" if refused else "There is no bucket") in message


@pytest.mark.parametrize("use", [lambda: storage.check_writable(epath.Path(RUN)), lambda: read_tasks(f"{RUN}.jsonl")])
def test_a_bucket_that_never_answers_is_given_up(bucket, monkeypatch, use):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(buckets, "SILENT_SECONDS", 0.05)
    bucket.fault = lambda action, key: bucket.closing.wait(PATIENCE) and None
    with pytest.raises(RunError, match=r"Timeout.*may pass"):
        use()


def test_the_heartbeat_survives_any_error(bucket, quick_heart, capsys):
    # Each is raised as another type, and the last is no JSON.
    faults = [error(403), error(400, "invalid"), error(400), *[error(502)] * 6, (200, b"<html>")]
    with claimed() as folder:
        bucket.fault = lambda action, key: faults.pop(0) if faults and action == "describe" else None
        eventually(lambda: not faults)
        generation = bucket.generations[LOCK]
        eventually(lambda: bucket.generations[LOCK] != generation)
        folder.metrics.append([{"step": 1}])
    assert capsys.readouterr().err.count("Could not renew the lock") == 5
    assert "run/metrics.jsonl" in bucket.objects and LOCK not in bucket.objects


def test_a_live_lease_is_refused_and_an_abandoned_one_is_taken(bucket, quick_heart):
    bucket.put(LOCK, b"another")
    bucket.fault = lambda action, key: bucket.put(LOCK, b"another") if key == LOCK else None
    with pytest.raises(InputError, match="Another run is using"), lock.lock(epath.Path(RUN)):
        pass
    bucket.fault = lambda action, key: None
    with lock.lock(epath.Path(RUN)):
        assert bucket.objects[LOCK] != b"another"


def test_of_two_runs_that_start_together_one_goes_on(bucket):
    bucket.fault = lambda action, key: bucket.put(LOCK, b"another") if action == "write" else None
    with pytest.raises(InputError, match="Another run is using"), lock.lock(epath.Path(RUN)):
        pass
    assert bucket.objects == {LOCK: b"another"}


def test_a_renewal_that_arrives_late_does_not_take_the_lease_back(bucket, quick_heart):
    taken = threading.Event()

    def take_just_before(action, key):
        if action == "write" and not taken.is_set():
            bucket.put(LOCK, b"another")
            taken.set()

    with pytest.raises(lock.LeaseLost), claimed() as folder:
        bucket.fault = take_just_before
        assert taken.wait(PATIENCE)
        eventually(lambda: folder.evaluations.log.append([]))  # until the heartbeat has seen it
    assert bucket.objects[LOCK] == b"another"


def test_an_owner_that_lost_the_lease_writes_nothing_even_before_its_next_heartbeat(bucket, tmp_path):
    (tmp_path / "events").touch()
    with pytest.raises(lock.LeaseLost), claimed() as folder:
        folder.metrics.append([{"step": 1}])
        bucket.put(LOCK, b"another")
        before = len(bucket.changes)
        with pytest.raises(lock.LeaseLost), storage.retried_later():
            storage.publish(tmp_path, folder.path / "tensorboard")
        with pytest.raises(lock.LeaseLost):
            storage.write_whole(folder.path / "report.html", "")
    assert bucket.changes[before:] == [] and bucket.objects[LOCK] == b"another"
