"""The proxy in front of a server that replays vLLM's real replies. A request's `model` names the reply."""

import asyncio
import contextlib
import http.client
import json
import select
import signal
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from tests import support
from tests.clock import PATIENCE, eventually
from tpu_grpo import read_recording
from tpu_grpo.agents import serving
from tpu_grpo.agents.proxy import Proxy
from tpu_grpo.agents.recording import Recorder
from tpu_grpo.commands.proxy import upstream_client
from tpu_grpo.errors import InputError

REPLIES = Path(__file__).parent / "fixtures/vllm-replies"
WHOLE, STREAM = "default_chat_return_token_ids.json", "default_chat_stream_return_token_ids.sse"
PARIS = [504, 3575, 282, 4649, 314, 7042, 30, 2]
KEY = "the-proxy-key"


@pytest.fixture(scope="module")
def upstream():
    state = SimpleNamespace(resume=threading.Event())

    async def pieces(data, mode):
        for start in range(0, len(data), 97):
            if start > len(data) / 2 and mode == "break":
                raise ConnectionError
            while start > len(data) / 2 and mode == "pause" and not state.resume.is_set():
                await asyncio.sleep(0.01)
            yield data[start : start + 97]

    async def replay(request):
        state.body, state.headers = await request.json(), request.headers
        data = (REPLIES / state.body["model"]).read_bytes()
        if state.body.get("stream"):
            return StreamingResponse(pieces(data, state.body.get("user")), media_type="text/event-stream")
        status = json.loads(data)["error"]["code"] if data.startswith(b'{"error"') else 200
        return Response(data, status, media_type="application/json")

    routes = [Route(path, replay, methods=["POST"]) for path in ("/v1/chat/completions", "/v1/completions")]
    routes.append(Route("/v1/models", lambda _: serving.json_response({"data": [{"id": "small"}]})))
    with contextlib.closing(serving.Server(serving.application(routes))) as server:
        state.url = server.url
        yield state


@contextlib.contextmanager
def running(url, path):
    with contextlib.closing(Recorder(str(path))) as recorder:
        proxy = Proxy(upstream_client(url, "the-upstream-key"), recorder, KEY)
        with (
            contextlib.closing(serving.Server(proxy.app)) as server,
            openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client,
        ):
            yield client


@pytest.fixture
def out(tmp_path):
    return tmp_path / "calls.jsonl"


@pytest.fixture
def client(upstream, out):
    with running(upstream.url, out) as client:
        yield client


def ask(client, reply, **options):
    messages = [{"role": "user", "content": "Hi"}]
    return client.chat.completions.create(model=reply, messages=messages, stream=reply.endswith(".sse"), **options)


def sampled(path):
    episodes = read_recording(path).values()
    return [each.tokens[each.sampled].tolist() for episode in episodes for each in episode.trajectories]


def test_it_asks_for_ids_and_the_client_gets_only_what_it_asked_for(client, upstream, out):
    reply = ask(client, WHOLE)
    assert reply.choices[0].message.content == "The capital of France is Paris."
    assert reply.choices[0].logprobs is None and "token_ids" not in reply.to_json()
    asked = {"return_token_ids": True, "logprobs": True, "temperature": 1, "top_k": 0, "repetition_penalty": 1}
    assert asked.items() <= upstream.body.items()
    assert upstream.headers["authorization"] == "Bearer the-upstream-key"
    reply = ask(client, WHOLE, logprobs=True, top_logprobs=1, extra_body={"return_token_ids": True})
    assert reply.to_dict() == json.loads((REPLIES / WHOLE).read_text())
    assert ask(client, WHOLE, logprobs=True).choices[0].logprobs.content[0].top_logprobs == []
    assert sampled(out) == [PARIS] * 3
    assert [model.id for model in client.models.list()] == ["small"]


def test_tool_calls_choices_and_completions_are_recorded(client, out):
    chunks = list(ask(client, "default_chat_tool_fewshot_stream.sse"))
    parts = [call.function.arguments or "" for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert json.loads("".join(parts)) == {"city": "Paris"}
    assert len(ask(client, "default_chat_n2.json", n=2).choices) == 2
    reply = client.completions.create(model="default_completions_return_token_ids.json", prompt="Hi", logprobs=0)
    assert len(reply.choices[0].logprobs.tokens) == 8
    assert [len(ids) for ids in sampled(out)] == [31, 16, 16, 8]


def test_a_stream_flows_and_is_recorded_before_the_client_sees_it_finish(client, upstream, out):
    upstream.resume.clear()
    text, recorded_at_finish = "", []
    for chunk in ask(client, STREAM, user="pause", timeout=PATIENCE):
        upstream.resume.set()
        text += chunk.choices[0].delta.content or ""
        if chunk.choices[0].finish_reason:
            recorded_at_finish.append(sampled(out))
    assert recorded_at_finish == [[PARIS]]
    assert text == "The capital of France is Paris."


@pytest.mark.parametrize("wanted", [False, True])
def test_the_usage_chunk_comes_only_if_asked_for(client, upstream, wanted):
    chunks = list(ask(client, "idsflag_chat_stream.sse", stream_options={"include_usage": wanted}))
    assert upstream.body["stream_options"] == {"include_usage": True}
    assert (chunks[-1].choices == []) == wanted


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("default_chat_plain.json", "no token id"),
        ("default_chat_stream.sse", "no token id"),
        ("idsflag_chat_plain.json", "no prompt_token_ids"),
    ],
)
def test_a_reply_without_ids_arrives_is_reported_and_leaves_no_record(client, out, capsys, reply, cause):
    result = ask(client, reply)
    parts = [chunk.choices[0].delta for chunk in result] if reply.endswith(".sse") else [result.choices[0].message]
    assert "".join(part.content or "" for part in parts) == "The capital of France is Paris."
    errors = capsys.readouterr().err
    assert "NOT recorded" in errors and cause in errors
    assert out.read_bytes() == b""


def test_a_stream_that_either_side_breaks_off_leaves_no_record(client, upstream, out, capsys):
    with pytest.raises(openai.APIError, match="broke off"):
        list(ask(client, STREAM, user="break"))
    upstream.resume.clear()
    with ask(client, STREAM, user="pause") as stream:
        next(stream)
    eventually(lambda: "left in the middle" in capsys.readouterr().err)
    assert out.read_bytes() == b""


@pytest.mark.parametrize(
    ("body", "sent"),
    [
        ({"stream": False}, b""),
        ({"stream": False}, b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n{"),
        ({"stream": True}, b""),
        (None, b""),
    ],
    ids=["whole", "half read", "stream before its headers", "models"],
)
def test_a_call_that_its_client_abandons_is_closed_upstream(out, body, sent):
    chat = {"model": "any", "messages": [{"role": "user", "content": "Hi"}]}
    call = ("POST", "/v1/chat/completions", json.dumps(chat | body)) if body else ("GET", "/v1/models")
    with (
        socket.create_server((serving.LOOPBACK, 0)) as listener,
        running(f"http://{serving.LOOPBACK}:{listener.getsockname()[1]}", out) as client,
        contextlib.closing(http.client.HTTPConnection(client.base_url.host, client.base_url.port)) as caller,
    ):
        caller.request(*call, headers={"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"})
        listener.settimeout(PATIENCE)
        with listener.accept()[0] as connection:
            connection.settimeout(PATIENCE)
            assert connection.recv(1 << 16)
            connection.sendall(sent)
            client.post("/episodes", cast_to=object)  # a round trip, in which the proxy reads what was sent
            assert select.select([caller.sock], [], [], 0)[0] == [], "the call has no answer yet"
            caller.close()
            while connection.recv(1 << 16):  # times out unless the proxy hangs up
                pass
    assert out.read_bytes() == b""


def test_upstream_errors_pass_through(client, out):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256"):
        ask(client, "default_chat_too_long.json")
    with pytest.raises(openai.InternalServerError):
        ask(client, "default_chat_seed.json")
    assert out.read_bytes() == b""


def test_an_upstream_that_is_down_is_a_502(out):
    stopped = serving.Server(serving.application([]))
    with running(stopped.url, out) as client:
        httpx.get(stopped.url)
        stopped.close()
        with pytest.raises(openai.InternalServerError, match=r"502.*did not answer"):
            ask(client, WHOLE)


def test_a_reshaped_distribution_is_passed_on_and_marked(client, upstream, out, capsys, caplog):
    ask(client, WHOLE, top_p=0.9, temperature=0.5)
    assert upstream.body["top_p"] == 0.9
    warnings = capsys.readouterr().err
    assert "top_p" in warnings and "processed_logprobs" in warnings
    assert {"temperature": 0.5, "reshaped_by": ["top_p"]}.items() <= support.records(out)[0].items()
    assert sampled(out) == [PARIS] and "top_p" in caplog.text


def test_an_episode_has_its_own_key_until_it_finishes(client, out):
    first, second = (client.post("/episodes", cast_to=object) for _ in range(2))
    for episode in (first, second, first):
        ask(client.with_options(api_key=episode["api_key"]), WHOLE)
    agent, result = client.with_options(api_key=first["api_key"]), {"api_key": first["api_key"], "reward": 1}
    with pytest.raises(openai.PermissionDeniedError):
        agent.post("/episodes/finish", cast_to=object, body=result)
    with pytest.raises(openai.BadRequestError, match="reward must be a number"):
        client.post("/episodes/finish", cast_to=object, body=result | {"reward": "good"})
    client.post("/episodes/finish", cast_to=object, body=result)
    with pytest.raises(openai.AuthenticationError):
        ask(agent, WHOLE)
    with pytest.raises(openai.NotFoundError):
        client.post("/episodes/finish", cast_to=object, body=result)
    episodes = {name: (len(each.trajectories), each.reward) for name, each in read_recording(out).items()}
    assert episodes == {first["id"]: (2, 1.0), second["id"]: (1, None)}
    assert not any(key in out.read_text() for key in (KEY, first["api_key"], second["api_key"]))


def test_bad_requests_are_refused_in_openais_shape(client, out):
    large, good = b" " * (serving.MAX_BODY_BYTES + 1), json.dumps({"model": WHOLE})
    with httpx.Client(base_url=str(client.base_url)) as http:
        for status, path, key, body in [
            (401, "chat/completions", "wrong", good),
            (401, "chat/completions", None, good),
            (413, "chat/completions", KEY, large),
            (413, "chat/completions", KEY, iter([large])),
            *((400, "completions", KEY, body) for body in ("{", "[]", '{"a": NaN}', '{"a": "\\ud83d"}', "[" * 10**5)),
            (404, "responses", KEY, good),
        ]:
            reply = http.post(path, content=body, headers={"authorization": f"Bearer {key}"} if key else {})
            assert (reply.status_code, reply.json()["error"]["type"]) == (status, "invalid_request_error")
        assert http.get("models").status_code == 401
    assert out.read_bytes() == b""


@pytest.mark.parametrize("url", ["127.0.0.1:1", "http://", "http://me:secret@127.0.0.1", "http://127.0.0.1:secret"])
def test_a_bad_upstream_is_refused_without_quoting_it(url):
    with pytest.raises(InputError, match="http://HOST:PORT") as error:
        upstream_client(url)
    assert "secret" not in str(error.value)


def test_the_command_keeps_its_key_private_and_fails_if_a_reply_was_lost(upstream, out):
    words = support.command("proxy", "--upstream", f"{upstream.url}/v1/", "--out", out, "--port", 0, "--verbose")
    environment = support.environment(TPU_GRPO_PROXY_KEY="", VLLM_API_KEY="the-upstream-key")
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as proxy:
        try:
            log = ""
            for line in proxy.stdout:
                log += line
                if line.startswith("OPENAI_BASE_URL=http://127.0.0.1:"):
                    break
            key_file = Path(f"{out}.key")
            assert key_file.stat().st_mode & 0o777 == 0o600
            client = openai.OpenAI(base_url=line.strip().partition("=")[2], api_key=key_file.read_text())
            ask(client, WHOLE), ask(client, "default_chat_plain.json")
        finally:
            proxy.send_signal(signal.SIGTERM)
        log += proxy.stdout.read()
    assert proxy.returncode == 1 and "Calls recorded: 1" in log and "not recorded: 1" in log
    assert client.api_key not in log and "the-upstream-key" not in log and not key_file.exists()
    assert sampled(out) == [PARIS]
