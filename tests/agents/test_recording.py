import json
import resource
from pathlib import Path

import pytest

from tpu_grpo import read_recording
from tpu_grpo.agents.capture import Capture
from tpu_grpo.agents.recording import Recorder
from tpu_grpo.errors import InputError

SAMPLE = Path(__file__).parent / "fixtures/recording-format-1.jsonl"


def record(path, *calls, episode="e"):
    recorder = Recorder(str(path))
    for prompt, *choices in calls:
        captures = [Capture(ids, [-token / 4 for token in ids], prompt, "stop") for ids in choices]
        recorder.call(episode, captures, 1.0, [])
    recorder.close()


def shape(episode):
    """Each trajectory's ids, the sampled ones negative."""
    return [(each.tokens * (1 - 2 * each.sampled)).tolist() for each in episode.trajectories]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([([1], [2]), ([1, 2, 3], [4]), ([1, 2, 3, 4], [5])], [[1, -2, 3, -4, -5]]),
        ([([1], [2]), ([1, 9, 3], [4])], [[1, -2], [1, 9, 3, -4]]),
        ([([1], [2], [3]), ([1, 3, 4], [5]), ([1, 2, 4], [6])], [[1, -2, 4, -6], [1, -3, 4, -5]]),
        ([([1], [2]), ([1, 2, 3], [4], [5])], [[1, -2, 3, -4], [1, 2, 3, -5]]),
        ([([1], [2]), ([1], [2]), ([1, 2], [3])], [[1, -2], [1, -2, -3]]),
        ([([1], [2] * 9), ([3] + [2] * 9, [4])], [[1] + [-2] * 9, [3] + [2] * 9 + [-4]]),
    ],
    ids=["extends", "rewritten", "interleaved", "two-choices", "identical", "same-end"],
)
def test_calls_merge_or_branch_and_each_sampled_token_appears_once(tmp_path, calls, expected):
    record(tmp_path / "calls.jsonl", *calls)
    (episode,) = read_recording(tmp_path / "calls.jsonl").values()
    assert shape(episode) == expected
    for each in episode.trajectories:
        assert each.logprobs.tolist() == (-each.tokens * each.sampled / 4).tolist()


def test_episodes_never_merge_and_a_second_proxy_appends(tmp_path):
    record(tmp_path / "calls.jsonl", ([1], [2]), episode="a")
    record(tmp_path / "calls.jsonl", ([1, 2], [3]), episode="b")
    episodes = read_recording(tmp_path / "calls.jsonl")
    assert {name: shape(episode) for name, episode in episodes.items()} == {"a": [[1, -2]], "b": [[1, 2, -3]]}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\n\n")])
def test_a_file_of_format_1_still_reads(tmp_path, encoding, newline):
    (tmp_path / "copy.jsonl").write_bytes(SAMPLE.read_text().replace("\n", newline).encode(encoding))
    scored, unscored = read_recording(tmp_path / "copy.jsonl").values()
    lines = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    first, second = (line["choices"][0] for line in lines[:2])
    merged, branch = scored.trajectories
    assert merged.tokens.tolist() == second["prompt_token_ids"] + second["token_ids"]
    assert merged.logprobs[merged.sampled].tolist() == pytest.approx(first["logprobs"] + second["logprobs"])
    assert (branch.num_sampled, branch.stop_reason, scored.reward, unscored.reward) == (4, "length", 0.5, None)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":1', '"format":2', "format 2.*Upgrade"),
        ('"format":1,', "", "no format number"),
        ('"token_ids":[3]', '"token_ids":[3,4]', "2 token ids but 1 logprobs"),
        ('"token_ids":[3]', '"token_ids":["3"]', "choices.0.token_ids.0"),
        ("-0.75", "NaN", "finite"),
        ("}]}", "", "not valid JSON"),
    ],
)
def test_a_damaged_line_is_named(tmp_path, old, new, message):
    path = tmp_path / "calls.jsonl"
    record(path, ([1], [2]), ([1], [3]))
    first, second = path.read_text().splitlines()
    path.write_text(f"{first}\n{second.replace(old, new)}\n")
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_recording(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read the recording .*none"):
        read_recording(tmp_path / "none")


@pytest.mark.parametrize(("cut", "kept"), [(1, [[1, -2], [1, -3]]), (30, [[1, -2]])])
def test_appending_after_a_crash_repairs_the_last_line(tmp_path, cut, kept):
    path = tmp_path / "calls.jsonl"
    record(path, ([1], [2]), ([1], [3]))
    path.write_bytes(path.read_bytes()[:-cut])
    record(path, ([1], [4]))
    assert shape(read_recording(path)["e"]) == [*kept, [1, -4]]


def test_a_full_disk_leaves_no_half_line(tmp_path):
    path = tmp_path / "calls.jsonl"
    record(path, ([1], [2]))
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            record(path, ([1], [3]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before


def test_a_file_in_use_or_of_another_kind_is_left_alone(tmp_path):
    recorder = Recorder(str(tmp_path / "calls.jsonl"))
    with pytest.raises(InputError, match="Another proxy"):
        Recorder(str(tmp_path / "calls.jsonl"))
    recorder.close()
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "a"')
    with pytest.raises(InputError, match="not a recording"):
        Recorder(str(tmp_path / "tasks.jsonl"))
    assert (tmp_path / "tasks.jsonl").read_text() == '{"prompt": "a"'
