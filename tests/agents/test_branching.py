"""When an agent's calls are one trajectory. The cases in the fixture file are model-labelled."""

import contextlib
import importlib.metadata
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from tests import support
from tests.agents.fixtures.playing import task
from tpu_grpo.agents.endpoint import Endpoint
from tpu_grpo.episodes.driver import play_all
from tpu_grpo.episodes.session import Outcome
from tpu_grpo.episodes.transcript import Limits
from tpu_grpo.rollout.requests import Sample
from tpu_grpo.tasks.prompts import PromptBuilder

CASES = support.records(Path(__file__).parent / "fixtures/agent_branching.jsonl")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = '<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>'
SPECIAL = ["<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>"]


def template(content="m.content", end="<|im_end|>", opening=""):
    listed = "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    return (
        listed + "{% for m in messages %}{{ m.role }}:{{ " + content + " }}" + end + "{% endfor %}assistant:" + opening
    )


TRIMS = template("m.content | trim", "<|eot_id|>")
FORGETS = "m.content.split('</think>')[-1]"
# Each has the habit that matters here of the published template of its name.
SMALL = {
    "llama3_1.jinja": TRIMS,
    "llama3_2.jinja": TRIMS,
    "qwen2_5.jinja": template(),
    "qwen3.jinja": template(FORGETS, opening="{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}"),
}


@pytest.fixture(scope="module")
def endpoint():
    with contextlib.closing(Endpoint("the-model", 1.0)) as endpoint:
        yield endpoint


def played(play, chat_template, reply, stop_token, template_kwargs=None):
    """The trajectories, after a check that each reply is trained on once, behind the ids that it was sampled after."""
    # `ad` merges, and the model samples its letters apart, so a reply that is encoded again shows.
    core = Tokenizer(models.BPE({chr(i): i for i in range(128)} | {"ad": 128}, [("a", "d")]))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template)
    ids, calls = np.array([*map(ord, reply), core.token_to_id(stop_token)], np.int32), []

    def sample(waiting):
        calls.append(waiting[0].prompt + ids.tolist())
        return [Sample(ids, np.full(len(ids), -len(calls), np.float32), "stop", True)]

    prompts = PromptBuilder(tokenizer, None, template_kwargs)
    (episode,) = play_all(SimpleNamespace(play=play), [task()], prompts, Limits(20_000, 20_000), 60, sample)
    assert episode.error is None
    found = episode.session.transcript.trajectories(0)
    for number, whole in enumerate(calls, 1):
        (holder,) = (each for each in found if -number in each.logprobs)
        assert holder.tokens[: len(whole)].tolist() == whole
        places = np.flatnonzero(holder.sampled & (holder.logprobs == -number))
        assert places.tolist() == list(range(len(whole) - len(ids), len(whole)))
    return [each.tokens.tolist() for each in found]


def agent(endpoint, turns, tools=TOOLS, edit=lambda body: None):
    """It sends each reply back with an answer to it. `edit` changes the last request."""

    def play(session):
        messages = list(session.task.messages)
        with endpoint.line(session, lambda: None) as line, httpx.Client(base_url=line.url) as http:
            for turn in range(1, turns + 1):
                body = {"messages": messages, "tools": tools}
                if turn == turns:
                    edit(body)
                answer = http.post("chat/completions", json=body, headers={"authorization": f"Bearer {line.key}"})
                reply = answer.raise_for_status().json()["choices"][0]["message"]
                messages += [reply, {"role": "tool" if "tool_calls" in reply else "user", "content": "3"}]
        return Outcome()

    return play


def environment(turns):
    def play(session):
        session.answer(session.task.messages)
        for _ in range(turns - 1):
            session.follow({"role": "user", "content": "3"})
        return Outcome()

    return play


@pytest.mark.parametrize("source", ["small", pytest.param("trl", marks=pytest.mark.full)])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['kind']}-{case['template']}")
def test_a_reply_sent_back_is_one_trajectory_as_in_an_environment(endpoint, case, source):
    text = SMALL[case["template"]]
    if source == "trl":
        text = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{case['template']}").read_text()
    model, turns = (text, case["reply"], case["stop_token"], case["template_kwargs"]), case["turns"]
    assert len(played(agent(endpoint, turns), *model)) == case["expected_trajectories"]
    assert played(agent(endpoint, turns, tools=[]), *model) == played(environment(turns), *model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda body: body["messages"][0].update(content="h i"),
        lambda body: body["messages"][1].update(content="add less"),
        lambda body: body["messages"][1].update(role="user"),
        lambda body: body["messages"][2].update(content="4"),
        lambda body: body["messages"][3].update(content="add more, please"),
        lambda body: body["messages"].pop(0),
        lambda body: body.update(tools=[]),
    ],
    ids=["question", "early reply", "role", "observation", "last reply", "window", "tools"],
)
def test_an_agent_that_rewrites_its_history_branches(endpoint, edit):
    assert len(played(agent(endpoint, 3, edit=edit), TRIMS, "add more\n", "<|eom_id|>")) == 2


@pytest.mark.parametrize(("reply", "trajectories"), [("<think>\n\n</think>\n\nadd", 1), ("<think>so</think>add", 3)])
def test_a_template_branches_only_by_dropping_words(endpoint, reply, trajectories):
    assert len(played(agent(endpoint, 3), template(FORGETS), reply, "<|im_end|>")) == trajectories


@pytest.mark.parametrize(("reply", "role"), [(f"maybe {CALL}", "user"), (f"so</think>{CALL}", "tool")])
def test_thinking_that_the_template_opened_calls_no_tool(endpoint, reply, role):
    seen = []
    watch = agent(endpoint, 2, edit=lambda body: seen.append(body["messages"][-1]["role"]))
    played(watch, template(opening="{{ '<think>\n' }}"), reply, "<|im_end|>")
    assert seen == [role]
