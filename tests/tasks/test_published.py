"""Data in the layouts in which it is published, from the file to the text that the model sees."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import tiny
from tpu_grpo.errors import InputError
from tpu_grpo.records import Task
from tpu_grpo.tasks.prompts import PromptBuilder, tools_of
from tpu_grpo.tasks.reading import read_tasks
from tpu_grpo.tasks.rows import answer_of
from tpu_grpo.trainer.inputs.data import with_answers

FIXTURES = Path(__file__).parent / "fixtures"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)
ADD = {"type": "function", "function": {"name": "add", "parameters": {"a": 1}}}
NOW = {"type": "function", "function": {"name": "now", "parameters": {"zone": "UTC"}}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def builder(template=TEMPLATE, **options):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return PromptBuilder(tokenizer, **options)


def seen(task, **options):
    prompts = builder(**options)
    return prompts.decode(prompts.encode(task))


@pytest.fixture
def read(tmp_path):
    def read(*rows, table=None, **options):
        path = tmp_path / ("rows.tsv" if table else "rows.jsonl")
        path.write_text(table or "\n".join(map(json.dumps, rows)))
        return read_tasks(path, **options)

    return read


@pytest.mark.parametrize("name", ["problem_column", "sharegpt_prompt_only"])
def test_other_prompt_columns(name):
    assert read_tasks(FIXTURES / f"{name}.jsonl")[0] == Task("0", [message("user", "What is 8 * 4?")], {"answer": "32"})


def test_they_are_ordinary_columns_beside_a_usual_one(read):
    columns = {"Problem": "b", "Messages": "c", "system": "d"}
    assert read({"question": "a"} | columns) == [Task("0", [message("user", "a")], columns)]
    assert read(table="Problem\t7\nquestion\tanswer\na\t1\n")[0].columns == {"answer": "1"}
    assert read(table="Sums\nProblem\tanswer\na\t1\n") == [Task("0", [message("user", "a")], {"answer": "1"})]


def test_sharegpt_turns(read):
    turns = [{"from": who, "value": who[0]} for who in ("human", "GPT", "observation")]
    expected = [message("system", "s"), message("user", "h"), message("assistant", "G"), message("tool", "o")]
    assert read({"conversations": turns, "system": "s"})[0].messages == expected
    assert read(table=f"conversations\tsystem\n{turns!r}\ts\n")[0].messages == expected
    assert read({"prompt": json.dumps(turns)})[0].messages == [message("user", json.dumps(turns))]
    with pytest.raises(InputError, match=r"line 1: .* the role 'narrator'"):
        read({"conversations": [{"from": "narrator", "value": "x"}]})


@pytest.mark.parametrize(
    ("value", "fault"),
    [
        ('**[{"from": "human", "value": "a"}]**', "should be a list of messages"),
        ([message("user", " "), message("assistant", "<think>")], "no text before its last assistant message"),
    ],
)
def test_a_damaged_conversation_is_refused(read, value, fault):
    with pytest.raises(InputError, match=f"line 1: 'conversations' .*{fault}"):
        read({"conversations": value})


def test_verls_answer_is_found_and_its_rows_stay_as_they_are():
    task = read_tasks(FIXTURES / "verl_rows.jsonl")[1]
    assert list(task.columns) == ["data_source", "ability", "reward_model", "extra_info"]
    assert answer_of(task) == "6"


@pytest.mark.parametrize(
    ("path", "columns"),
    [
        ("final_answer", {"Final Answer": 7, "answer": "other"}),
        ("a.b", {"a": {"b": 7}}),
        ("a.b", {"a.b": 7}),
        ("a.b", {"a": "{'b': 7}"}),
        ("a.1.b", {"a": [0, {"b": 7}]}),
    ],
)
def test_answer_column(path, columns):
    prompt = [{"role": "user", "content": "Q"}]
    tasks = with_answers([Task("0", prompt, columns), Task("1", prompt, {"a": "{broken"})], path)
    assert [task.columns["answer"] for task in tasks] == [7, None]


def test_a_wrong_answer_column_lists_the_paths():
    with pytest.raises(InputError, match=r"no row has a value at 'reward_model.truth'.*'reward_model.ground_truth'"):
        with_answers(read_tasks(FIXTURES / "verl_rows.jsonl"), "reward_model.truth")


def test_the_model_continues_a_last_assistant_message(capsys):
    (task,) = read_tasks(FIXTURES / "assistant_prefill.jsonl")
    assert seen(task) == "user:Make 31 from 3, 8 and 20.<eos>assistant:Working:\n<think>"
    assert capsys.readouterr().err == ""
    assert builder().render(task.messages).endswith("<think><eos>assistant:")  # as an agent's call asks
    assert seen(Task("0", [message("user", "a"), message("assistant", "")])) == "user:a<eos>assistant:"


@pytest.mark.parametrize(
    ("last", "columns", "result"),
    [
        (message("assistant", "Answer:"), {}, "taken"),
        (message("assistant", "<think>Well, 32 is even."), {"answer": 32}, "taken"),
        (message("assistant", "```python\n"), {}, "taken"),
        (message("assistant", "It is 32.", prefix=True), {"answer": 32}, "taken"),
        (message("assistant", "Step by step."), {"answer": 32}, "warned"),
        (message("assistant", "Step by step."), {}, "refused"),
        (message("assistant", "It is 32."), {"solution": "$32$"}, "refused"),
        (message("assistant", "It is 32."), {"reward_model": {"ground_truth": "32"}}, "refused"),
        (message("assistant", "So \\boxed{2^5}."), {"answer": 32}, "refused"),
        (message("assistant", "<answer>32</answer><end>"), {"answer": 32}, "refused"),
        (message("assistant", "", tool_calls=[{"name": "f"}]), {"answer": 32}, "refused"),
    ],
)
def test_a_whole_answer_is_told_from_the_start_of_one(read, capsys, last, columns, result):
    row = {"messages": [message("user", "8 * 4?"), last], **columns}
    if result == "refused":
        with pytest.raises(InputError, match=r"line 1: .*would show the model its answer.*prefix"):
            read(row)
    else:
        assert read(row)[0].messages[-1] == last
        assert ("may be a whole reply" in capsys.readouterr().err) == (result == "warned")


def test_a_rows_tools_reach_the_template(read, tmp_path):
    rows = [{"prompt": "a", "tools": [ADD]}, {"prompt": "a", "tools": [NOW]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    as_text = read(*({"prompt": "a", "tools": json.dumps(row["tools"])} for row in rows))
    for tasks in (read(*rows), as_text, read_tasks(tmp_path / "rows.parquet")):
        assert list(map(tools_of, tasks)) == [[ADD], [NOW]]
        assert seen(tasks[0]) == f"{json.dumps(ADD)}user:a<eos>assistant:"
    assert seen(tasks[0], row_tools=False) == "user:a<eos>assistant:"


@pytest.mark.parametrize(
    ("tools", "options", "reason"),
    [
        (["hammer"], {}, "not a list of function schemas"),
        ([ADD], {"template": "{{ messages[0].content }}"}, "no chat template that shows tools"),
        ([ADD], {"chat_template": False}, "no chat template that shows tools"),
    ],
)
def test_tools_that_the_model_will_not_see_are_a_warning(capsys, tools, options, reason):
    plain = Task("0", [message("user", "a")], {"tools": []})
    task = Task("1", plain.messages, {"tools": tools})
    assert seen(task, **options) == seen(plain, **options)
    builder(**options).warn_of_surprises([plain, task])
    assert (
        f"of 1 tasks, such as '1': {'that column is ' if 'schemas' in reason else ''}{reason}"
        in capsys.readouterr().err
    )


def test_a_templated_prompt_is_a_warning_unless_it_is_taken_raw(capsys):
    (task,) = read_tasks(FIXTURES / "already_templated.jsonl")
    tasks = [task, Task("1", [message("user", "user:a<eos>assistant:")]), Task("2", [message("user", "<think> a|b")])]
    builder().warn_of_surprises(tasks)
    assert "2 prompts seem to be templated already" in capsys.readouterr().err
    builder(chat_template=False).warn_of_surprises(tasks)
    assert capsys.readouterr().err == ""
    assert seen(task, chat_template=False) == task.question
    with pytest.raises(InputError, match=r"data\.chat_template is false"):
        builder(chat_template=False, template_kwargs={"tools": []})
