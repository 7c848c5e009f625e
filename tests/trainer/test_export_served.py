"""Exported adapters in a real `vllm serve` on loopback, started as docs/export.md says."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from tests import support, tiny
from tests.agents.test_proxy_vllm import started
from tests.trainer.test_export import exported_adapters, trained, trained_model
from tests.trainer.test_stops import TURNS
from tpu_grpo import completion_logprobs

pytestmark = [pytest.mark.full, pytest.mark.slow]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Only the chat template of its base says that <end> is a stop."""
    folder = tmp_path_factory.mktemp("served")
    base = tiny.write(folder / "base", "qwen3-wide")
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    (base / "chat_template.jinja").write_text(TURNS.replace("ENDING", "<end>"))
    return trained(folder, base, "model.lora.rank=4", "model.lora.alpha=10.5", "rollout.max_prompt_tokens=32")


@pytest.fixture(scope="module")
def ask(run):
    """`ask(model, **options)` is the reply to one chat request."""
    out, log = exported_adapters(run, run.parent / "out"), run.parent / "vllm.log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = (
        f"--enable-lora --lora-modules tuned={out} --max-lora-rank 8 --tokenizer {out} --generation-config {out} "
        f"--host 127.0.0.1 --port {port} --served-model-name base --dtype float32 --max-model-len 128 "
        "--max-num-seqs 8 --max-num-batched-tokens 128"
    )
    script = Path(__file__).parent / "fixtures/serve_adapters.py"
    serve = ["env", "MODEL_IMPL_TYPE=vllm", sys.executable, script, "serve", run.parent / "base", *options.split()]
    key = {"Authorization": "Bearer the-upstream-key"}
    with (
        log.open("w") as output,
        started(serve, stdout=output, stderr=subprocess.STDOUT) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=key, timeout=600, trust_env=False) as client,
    ):
        server.output = log.read_text
        support.wait_for(lambda: "Application startup complete" in log.read_text(), server)

        def ask(model, **options):
            request = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "return_token_ids": True}
            return client.post("/v1/chat/completions", json=request | options).raise_for_status().json()

        yield ask


def test_the_server_gives_our_logprobs_with_the_adapters_and_others_without(run, ask):
    model, gaps = trained_model(run), {}
    for name in ("tuned", "base"):
        reply = ask(name, max_tokens=16, ignore_eos=True, logprobs=True, top_logprobs=1)
        (choice,) = reply["choices"]
        (ours,) = completion_logprobs(model, [reply["prompt_token_ids"]], [choice["token_ids"]])
        gaps[name] = np.abs(ours - np.array([each["logprob"] for each in choice["logprobs"]["content"]])).max()
    print(f"Largest differences from our logprobs: {gaps}")
    assert gaps["tuned"] < 1e-3 < 0.1 < gaps["base"]


def test_the_server_stops_where_training_did(ask):
    choices = ask("tuned", n=32, max_tokens=96, temperature=2)["choices"]
    samples = [choice["token_ids"] for choice in choices]
    assert any(ids[-1] == tiny.END_OF_TURN for ids in samples)
    assert not any(tiny.END_OF_TURN in ids[:-1] for ids in samples)
