import json
import re
from pathlib import Path

import pytest

from tpu_grpo import capture_stream, capture_tokens

REPLIES = Path(__file__).parent / "fixtures/vllm-replies"
NAMES = sorted(path.name for path in REPLIES.glob("*_*"))
WITHOUT_IDS = [name for name in NAMES if re.fullmatch(r"default_[a-z]+_(plain|stream)\.\w+", name)]
SERVER_ERRORS = [name for name in NAMES if "seed" in name or "too_long" in name]
PARIS = [504, 3575, 282, 4649, 314, 7042, 30, 2]


def capture(name):
    text = (REPLIES / name).read_text()
    return capture_stream(text) if name.endswith(".sse") else capture_tokens(json.loads(text))


def chunks(name):
    return [json.loads(line[5:]) for line in (REPLIES / name).read_text().splitlines() if line.startswith("data: {")]


def chat(*tokens, logprob=-0.5, **choice):
    entries = [{"logprob": logprob} | (token if isinstance(token, dict) else {"token": token}) for token in tokens]
    return {"choices": [{"logprobs": {"content": entries}, **choice}]}


def completion(tokens, values, **choice):
    return {"choices": [{"logprobs": {"tokens": tokens, "token_logprobs": values}, **choice}]}


@pytest.mark.parametrize(
    "reply",
    [
        chat("a", "b", token_ids=[40, 0]),
        chat("token_id:40", "token_id:0"),
        chat("token_id:40", "token_id:0", token_ids=None),
        chat({"token": "a", "token_id": 40}, {"token": "b", "token_id": 0}),
        completion(["a", "b"], [-0.5, -0.5], token_ids=[40, 0]),
        completion(["token_id:40", "token_id:0"], [-0.5, -0.5]),
        # The model wrote the text "token_id:7".
        chat("token_id:7", "token_id:7", token_ids=[40, 0]),
        chat({"token": "token_id:7", "token_id": 40}, "token_id:0"),
    ],
)
def test_ids_come_from_any_of_the_three_places(reply):
    (only,) = capture_tokens(reply)
    assert (only.token_ids, only.logprobs) == ([40, 0], [-0.5, -0.5])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        *((chat(f"token_id:{text}"), "malformed") for text in ("", "abc", "-1", "1.5", " 4", "4\n", "٤", "9" * 5000)),
        (chat({"token_id": True}), "malformed"),
        (chat("a", "b", token_ids=[1]), "1 token ids but 2 logprobs"),
        (chat("a", token_ids=[]), "0 token ids but 1 logprobs"),
        ({"choices": [{"token_ids": [1, 2]}]}, "2 token ids but 0 logprobs"),
        (completion(["token_id:1", "token_id:2"], [-1.0]), "2 tokens but 1 logprobs"),
        (chat("a", "b"), "token 0 has no token id"),
        (chat("token_id:1", "b"), "token 1 has no token id"),
        ({"choices": [{"message": {"content": "token_id:7"}}]}, "no token ids"),
        (chat(token_ids=[]), "no token ids"),
        ({"choices": []}, "no choices"),
        *((chat("a", token_ids=ids), "whole numbers") for ids in (["1"], [1.0], [None], [-1], 1, "1")),
        *((chat("token_id:1", logprob=value), "place of a logprob") for value in (None, float("nan"), -9999.0, 3.2)),
        ({"choices": [{"logprobs": [-1.0], "token_ids": [1]}]}, "layout"),
        (chat("token_id:1") | {"prompt_token_ids": ["a"]}, "prompt_token_ids"),
        (chat("token_id:1") | {"usage": {"completion_tokens": 2}}, "counted 2 sampled tokens but sent 1"),
    ],
)
def test_a_doubtful_reply_names_the_cause_and_the_server_option(reply, cause):
    with pytest.raises(ValueError, match=f"{cause}.*return_token_ids.*--return-tokens-as-token-ids"):
        capture_tokens(reply)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("{}", "not a dict"),
        ({"choices": [None]}, "not a list of objects"),
        ({"choices": chat("token_id:1", index=0)["choices"] * 2}, "two choices with the index 0"),
    ],
)
def test_other_shapes_are_value_errors(reply, cause):
    with pytest.raises(ValueError, match=cause):
        capture_tokens(reply)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in WITHOUT_IDS + SERVER_ERRORS])
def test_a_real_reply_gives_the_numbers_that_its_text_holds(name):
    text = re.sub(r'"top_logprobs":\[(\{"token".*?\]\}\]|.*?\}\])', "", (REPLIES / name).read_text())
    text = re.sub(r'"prompt_logprobs":\[.*?\}\}\]', "", text)
    ids = ",".join(re.findall(r'"token_ids":\[(.*?)\]', text) or re.findall(r'"token_id:(\d+)"', text))
    logprobs = ",".join(re.findall(r'"(?:logprob":|token_logprobs":\[)([-\d.e,]*\d)', text))
    prompt = re.search(r'"prompt_token_ids":(\[.*?\])', text)
    captures = capture(name)
    assert len(captures) == (2 if "n2" in name else 1)
    assert [token for each in captures for token in each.token_ids] == json.loads(f"[{ids}]")
    assert [value for each in captures for value in each.logprobs] == json.loads(f"[{logprobs}]")
    assert all(each.prompt_token_ids == (prompt and json.loads(prompt[1])) for each in captures)


@pytest.mark.parametrize("name", WITHOUT_IDS + SERVER_ERRORS)
def test_a_real_reply_without_ids_is_an_error(name):
    with pytest.raises(ValueError, match="server error" if name in SERVER_ERRORS else "no token id.*return_token_ids"):
        capture(name)


def test_streams_and_whole_replies_agree():
    assert capture("idsflag_chat_stream.sse")[0].token_ids == capture("idsflag_chat_plain.json")[0].token_ids == PARIS
    whole, streamed = capture("default_chat_tool_fewshot.json"), capture("default_chat_tool_fewshot_stream.sse")
    assert whole[0].finish_reason == streamed[0].finish_reason == "tool_calls"
    assert (whole[0].prompt_token_ids, whole[0].token_ids) == (streamed[0].prompt_token_ids, streamed[0].token_ids)


def test_a_stream_may_be_chunks_or_a_body_with_comments_and_other_line_ends():
    body = b": ping\n\n" + (REPLIES / "idsflag_chat_stream.sse").read_bytes()
    assert capture_stream(body.replace(b"\n", b"\r\n")) == capture_stream(iter(chunks("idsflag_chat_stream.sse")))


def test_interleaved_choices_stay_apart():
    parts = [(1, 10, None), (0, 20, None), (1, 11, "stop"), (0, 21, "length")]
    first, second = capture_stream([chat("x", index=i, token_ids=[k], finish_reason=end) for i, k, end in parts])
    assert (first.token_ids, first.finish_reason, second.token_ids) == ([20, 21], "length", [10, 11])


def test_a_damaged_stream_is_never_a_shorter_list():
    counted, uncounted = chunks("idsflag_chat_stream.sse"), chunks("default_chat_stream_return_token_ids.sse")
    bare = {"choices": [{"index": 0, "delta": {"content": " of"}}]}
    for stream, cause in [
        (counted[:4], "ended before"),
        (counted[:3] + counted[4:], "counted 8 sampled tokens but sent 7"),
        ([*uncounted[:3], bare, *uncounted[4:]], "chunk 4 has text but no token ids"),
        ([*uncounted[:3], {"error": {"message": "engine died"}}], "engine died"),
        ([chat("a", "b", token_ids=[1]), chat("c", token_ids=[2, 3], finish_reason="stop")], "chunk 1 has 1 token ids"),
        ('data: {"choices": [', "not JSON"),
        ([], "no choices"),
    ]:
        with pytest.raises(ValueError, match=cause):
            capture_stream(stream)
