"""`episode.environment: openenv`, against OpenEnv's own server and client on loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests import support
from tests.agents.fixtures.playing import TOKENIZER, config, play, task, texts
from tpu_grpo import cli
from tpu_grpo.errors import InputError
from tpu_grpo.trainer.inputs.players import load_player

full = pytest.mark.full


@pytest.fixture(scope="module")
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script, number = Path(__file__).with_name("openenv_server.py"), listener.fileno()
        process = subprocess.Popen([sys.executable, script, str(number)], pass_fds=[number])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    try:
        httpx.get(f"{url}/guess/health", timeout=300).raise_for_status()
        yield url
    finally:
        process.kill()
        process.wait()


def episodes(url, replies, tasks, parser=None, **args):
    player = load_player(config(environment="openenv", args={"url": url, **args}, parser=parser, max_turns=5))
    return play(player, tasks, lambda prompt: replies[prompt.count("<eos>")], budget=900)


def observations(episode):
    return [message["content"] for message in episode.session.messages if message["role"] != "assistant"]


@full
def test_a_reply_fills_the_one_field_and_an_invalid_one_is_sent_back(server):
    replies = ["2", "seven", '<think>{"number": 7}', '<think>1</think>{"number": 9}', " 7\n"]
    (episode,) = episodes(f"{server}/guess", replies, [task(reset={"secret": 7})], show="hint")
    first, up, invalid, unfinished, down = observations(episode)
    assert unfinished.startswith("End your thinking")
    assert (first, up, down) == ("hi\n\ngo", "up", "down")
    assert invalid.startswith("That is not a valid action") and "integer" in invalid
    assert (episode.outcome.reward, episode.outcome.measures) == (1, {"environment/tries": 3})


@full
@pytest.mark.parametrize("parser", [None, "parse_action"])
def test_thinking_that_the_template_opened_holds_no_action(server, parser, monkeypatch):
    monkeypatch.setattr(TOKENIZER, "chat_template", TOKENIZER.chat_template + "<think>")
    replies = [f'{thought}{{"type": "guess", "number": 7}}' for thought in ("Maybe ", "Yes</think>")]
    if not parser:
        replies = [reply.replace('"type": "guess", ', "") for reply in replies]
    (episode,) = episodes(f"{server}/guess", replies, [task(reset={"secret": 7})], parser)
    assert (len(observations(episode)), episode.outcome.reward) == (2, 1)
    assert episode.outcome.measures == {"environment/tries": 1}


@full
def test_a_tasks_episodes_start_alike_and_two_tasks_do_not(server):
    played = episodes(f"{server}/guess", ["-1"] * 5, [task("a"), task("a"), task("b")])
    one, same, other = (json.loads(observations(episode)[1]) for episode in played)
    assert one == same != other
    assert list(one) == ["hint", "secret"]


@full
@pytest.mark.parametrize(
    ("parser", "reply"), [(None, 'So: {"x": 2, "y": 3}'), ("parse_action", "GO(x=2, y=3)")], ids=["json", "parser"]
)
def test_several_fields_come_from_json_or_a_parser(server, parser, reply):
    (episode,) = episodes(f"{server}/move", ["6", reply], [task(reset={"secret": 6})], parser)
    assert (episode.outcome.reward, len(observations(episode))) == (1, 2)


@full
def test_mcp_tools_are_shown_called_and_answered_in_tool_turns(server):
    def call(name, **arguments):
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    replies = [call("addUp", a=2, b=3), call("addUp", a=2), call("other"), "It is f(5)"]
    (episode,) = episodes(f"{server}/tools", replies, [task()])
    ((text, trained),) = texts(episode)
    assert text.startswith(f"[addUp]u:hi;a:{replies[0]}<eos>t:5;a:")
    assert trained == "<eos>".join([*replies, ""])
    _, _, error, unknown = observations(episode)
    assert "required" in error.lower() and unknown == "The tools are: addUp."


@full
def test_a_wrong_address_or_field_is_named(server):
    (episode,) = episodes(f"{server}/nothing", [], [task()])
    assert "no OpenEnv server answers at episode.args.url" in episode.error
    (episode,) = episodes(f"{server}/guess", [], [task()], show=["hnt"])
    assert "'hnt', but the fields are: metadata, hint, secret" in episode.error


@full
def test_a_run_trains_on_a_server_that_has_one_session(server, tmp_path):
    (tmp_path / "move.py").write_text("def read(reply):\n    return {'x': len(reply), 'y': 1}")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "reset": {"secret": 4}}))
    settings = f"episode.environment=openenv episode.args.url={server}/move episode.args.show=hint episode.max_turns=3"
    settings += f" episode.parser={tmp_path}/move.py:read data.path={tmp_path}/rows.jsonl episode.max_turn_tokens=4"
    settings += f" train.steps=2 train.prompts_per_step=1 run.dir={tmp_path}/run"
    assert cli.main(["train", "multi-turn", *settings.split()]) == 0
    for line in support.records(tmp_path / "run" / "metrics.jsonl"):
        assert line["episodes/failed"] == 0 and line["reward/mean"] > 0
        assert line["environment/tries"] == line["episodes/turns"] / 8
        assert line["logprob_gap/max"] < 1e-4


def test_without_the_package_the_error_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "tpu_grpo.episodes.openenv_client", raising=False)
    monkeypatch.setitem(sys.modules, "openenv.core.generic_client", None)
    with pytest.raises(InputError, match="pip install openenv"):
        load_player(config(environment="openenv"))
