"""The manifests against a real API server. It has no JobSet controller, so a JobSet is checked as its Jobs."""

import json
import re

import pytest
import yaml

from tests.deploy.cluster import Cluster
from tests.deploy.launching import AWKWARD_TEXT, BUCKET, ROOT, jobs_of, launch, write
from tpu_grpo.deploy.manifests import to_yaml
from tpu_grpo.system.hardware import SLICES

pytestmark = pytest.mark.full

APPLY = ("apply", "--dry-run=server", "--validate=strict", "--filename=-")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("kubernetes")) as started:
        started.start()
        yield started


def without_job_sets(text):
    """Other documents stay as they were printed, so that kubectl's own YAML reader gets them."""
    for document in text.split("\n---\n"):
        manifest = yaml.safe_load(document)
        if manifest["kind"] == "JobSet":
            yield from (to_yaml([job]) for job in jobs_of(manifest))
        else:
            yield document + "\n"


def test_the_server_takes_every_slice_and_example(cluster):
    options = ["--spot", "--queue", "1e3", "--service-account", "n", "--secret", "keys", "--pvc", "0o7"]
    texts = [file.read_text() for file in (ROOT / "gke/examples").iterdir()]
    for name, found in SLICES.items():
        for hosts in found.host_counts:
            words = ["--slice", name, "--hosts", hosts]
            texts.append(launch("quickstart", BUCKET, *words, *options).text)
            texts.append(launch("quickstart", f"run.dir=gs://BUCKET/{'Ab_' * 40}", "rollout.engine=vllm", *words).text)
    documents = [document for text in texts for document in without_job_sets(text)]
    assert (
        cluster.kubectl(*APPLY, text="---\n".join(documents)).count("created (server dry run)") == len(documents) > 80
    )


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("restartPolicy: Never", "restartPolicy: OnFailure"),
        ("mountPath", "mountpath"),
        ("Name: trainer", "Name: no-such-container"),
    ],
)
def test_the_server_notices_a_planted_fault(cluster, right, wrong):
    text = launch("quickstart", BUCKET, "--hosts", 2).text.replace(right, wrong)
    result = cluster.attempt(*APPLY, text="---\n".join(without_job_sets(text)))
    assert result.returncode == 1
    assert wrong.split()[-1] in result.stderr


def test_files_arrive_byte_for_byte_and_a_changed_launch_applies(cluster, tmp_path):
    files = {"a/x.txt": AWKWARD_TEXT, "b/x.txt": bytes(range(256)), "y": "n", "é (1)": "\0\x85\ufeff", "z": " a\n\n"}
    write(tmp_path, files)
    for steps, created in [(1, 2), (1, 0), (2, 2)]:
        made = launch("quickstart", "run.dir=gs://BUCKET/files", "--include", tmp_path, f"train.steps={steps}")
        assert cluster.kubectl("apply", "--filename=-", text=made.text).count("created") == created
    stored = made.files(cluster.get(f"configmap/{made.name}"))
    for name, content in files.items():
        (path,) = (path for path in stored if path.endswith(f"{tmp_path.name}/{name}"))
        assert stored[path] == (content if isinstance(content, bytes) else content.encode())


@pytest.mark.parametrize(("size", "plain_works"), [(250_000, True), (270_000, False), (1_040_000, False)])
def test_the_warning_about_size_is_right(cluster, tmp_path, size, plain_works):
    write(tmp_path, {"rows.jsonl": "a" * size})
    made = launch("quickstart", BUCKET, f"data.path={tmp_path / 'rows.jsonl'}")
    assert ("--server-side" not in made.messages) == (cluster.attempt(*APPLY, text=made.text).returncode == 0)
    assert ("--server-side" not in made.messages) == plain_works
    cluster.kubectl("apply", "--server-side", "--filename=-", text=made.text)


ENDINGS = {"wrong": (2, False), "crash": (1, False), "sigterm": (143, False), "preempted": (137, True)}


def end_first_pod(cluster, job, status, disrupted):
    """Reports a pod's end as its kubelet would."""
    name = job["metadata"]["name"]
    pod = cluster.wait(lambda: cluster.get("pods", f"--selector=job-name={name}")["items"])[0]
    container = pod["spec"]["containers"][0]
    # Long ago, so that the controller's back-off before a new pod is over.
    state = {"terminated": {"exitCode": status, "finishedAt": "2020-01-01T00:00:00Z"}}
    report = {
        "phase": "Failed",
        "conditions": [{"type": "DisruptionTarget", "status": "True"}] if disrupted else [],
        "containerStatuses": [{"name": container["name"], "image": container["image"], "state": state}],
    }
    cluster.kubectl(
        "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": report})
    )


def failure(cluster, job):
    conditions = cluster.get("job", job["metadata"]["name"])["status"].get("conditions", [])
    return next((each for each in conditions if each["type"] in ("FailureTarget", "Failed")), None)


def started(cluster, prefix, *words):
    """For each ending, a workload whose Jobs the Job controller is running."""
    made = {name: launch("quickstart", f"run.dir=gs://BUCKET/{prefix}-{name}", *words).workload for name in ENDINGS}
    jobs = [job for workload in made.values() for job in jobs_of(workload)]
    cluster.kubectl("apply", "--filename=-", text="\n".join(map(json.dumps, jobs)))
    return made


def test_a_job_restarts_unless_the_input_is_wrong_and_counts_only_crashes(cluster):
    jobs = started(cluster, "one")
    for name, job in jobs.items():
        end_first_pod(cluster, job, *ENDINGS[name])
    assert cluster.wait(lambda: failure(cluster, jobs["wrong"]))["reason"] == "PodFailurePolicy"
    for name, counted in {"crash": 1, "sigterm": 0, "preempted": 0}.items():
        job_name = jobs[name]["metadata"]["name"]
        cluster.wait(lambda n=job_name: len(cluster.get("pods", f"--selector=job-name={n}")["items"]) == 2)
        status = cluster.get("job", job_name)["status"]
        assert status.get("failed", 0) + len(status["uncountedTerminatedPods"].get("failed", [])) == counted
        assert failure(cluster, jobs[name]) is None


def job_set_action(job_set, failed):
    """As JobSet documents it: the first rule whose reasons and patterns both match, or else a counted restart."""
    for rule in job_set["spec"]["failurePolicy"]["rules"]:
        patterns = rule.get("onJobFailureMessagePatterns", [""])
        if failed["reason"] in rule["onJobFailureReasons"] and any(re.search(p, failed["message"]) for p in patterns):
            return rule["action"]
    return "RestartJobSet"


@pytest.mark.parametrize("engine", ["jax", "vllm"])
def test_a_job_sets_rules_match_what_the_job_controller_reports(cluster, engine):
    job_sets = started(cluster, engine, "--hosts", 2, f"rollout.engine={engine}")
    # Under Pathways, it is the workers that lose their nodes.
    hit = {name: jobs_of(job_set)[-1 if name == "preempted" else 0] for name, job_set in job_sets.items()}
    for name, job in hit.items():
        end_first_pod(cluster, job, *ENDINGS[name])
    failures = {name: cluster.wait(lambda job=job: failure(cluster, job)) for name, job in hit.items()}
    assert {name: job_set_action(job_sets[name], failed) for name, failed in failures.items()} == {
        "wrong": "FailJobSet",
        "crash": "RestartJobSet",
        "sigterm": "RestartJobSetAndIgnoreMaxRestarts",
        "preempted": "RestartJobSetAndIgnoreMaxRestarts",
    }


def test_a_deadline_ends_each_kind_for_good(cluster):
    kinds = [[], ["--hosts", 2], ["--hosts", 2, "rollout.engine=vllm"]]
    made = [launch("quickstart", "run.dir=gs://BUCKET/late", "--deadline", "1s", *words).workload for words in kinds]
    cluster.kubectl("apply", "--filename=-", text="\n".join(json.dumps(jobs_of(each)[0]) for each in made))
    for workload in made:
        failed = cluster.wait(lambda workload=workload: failure(cluster, jobs_of(workload)[0]))
        assert failed["reason"] == "DeadlineExceeded"
        assert workload["kind"] == "Job" or job_set_action(workload, failed) == "FailJobSet"


def test_a_failed_preflight_is_not_restarted(cluster):
    job = launch("quickstart", BUCKET, "--preflight", "--pip", "some-package>=1").workload
    cluster.kubectl("apply", "--filename=-", text=json.dumps(job))
    end_first_pod(cluster, job, *ENDINGS["crash"])
    assert cluster.wait(lambda: failure(cluster, job))["reason"] == "BackoffLimitExceeded"


def test_the_log_command_follows_every_host(cluster):
    made = launch("quickstart", "run.dir=gs://BUCKET/logs", "--slice", "v5e-32")
    cluster.kubectl("apply", "--filename=-", text=json.dumps(jobs_of(made.workload)[0]))
    ((selector, most),) = re.findall(r"kubectl logs -f -l (\S+) .*--max-log-requests=(\d+)", made.messages)
    cluster.wait(lambda: len(cluster.get("pods", f"--selector={selector}")["items"]) == int(most) == 8)
