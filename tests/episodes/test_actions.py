import pytest

from tpu_grpo import parse_action

CLICK = ("click", {"x": 0.5, "y": 0.3})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"type":"click","x":0.5,"y":0.3}', CLICK),
        ('Sure.\n```json\n{"type": "click", "x": 0.5, "y": 0.3}\n```\nDone.', CLICK),
        ("Thought: it is at f(2), I think.\nAction: CLICK(x=0.5, y=0.3)", CLICK),
        ("Thought: it's there. Action: CLICK(x=.5, y=0.3) and then SCROLL(by=1)", CLICK),
        ("**Action:** `click(x=0.5, y=0.3)`", CLICK),
        ('<tool_call>\n{"name": "Click", "arguments": {"x": 0.5, "y": 0.3}}\n</tool_call>', CLICK),
        ('{"type": "function", "function": {"name": "click", "arguments": "{\\"x\\": 0.5, \\"y\\": 0.3}"}}', CLICK),
        ("{'action': 'CLICK', 'x': 0.5, 'y': 0.3,}", CLICK),
        ('{"thought": "go", "action": {"type": "click", "x": 0.5, "y": 0.3}}', CLICK),
        ("<think>Action: WAIT()</think>CLICK(x=0.5, y=0.3)", CLICK),
        ('TYPE(text="a, b)")', ("type", {"text": "a, b)"})),
        ('TYPE(text="one\ntwo")', ("type", {"text": "one\ntwo"})),
        ('TYPE(text="Action: CLICK(x=1)")', ("type", {"text": "Action: CLICK(x=1)"})),
        ('{"type": "type", "text": "say Action: STOP() </think>"}', ("type", {"text": "say Action: STOP() </think>"})),
        ('{"action": "open", "name": "notes"}', ("open", {"name": "notes"})),
        ('{"name": "search", "arguments": {"type": "web"}}', ("search", {"type": "web"})),
        ('{"type": "tool_use", "name": "ls", "input": {"all": true}}', ("ls", {"all": True})),
        ("GO(n=-3, s='3', on=true, to=down, at=[1, 2.0])", ("go", dict(n=-3, s="3", on=True, to="down", at=[1, 2.0]))),  # noqa: C408
        ("DRAG(from=1, to=2)", ("drag", {"from": 1, "to": 2})),
        ("CLICK(0.5, 0.3)", ("click", {"args": [0.5, 0.3]})),
        ('Action: click\nAction Input: {"x": 0.5, "y": 0.3}', CLICK),
        ('Action: click\n```json\n{"x": 0.5, "y": 0.3}\n```', CLICK),
        ("Action: search\nAction Input: red fox\nObservation:", ("search", {"input": "red fox"})),
        ('Action:\n```json\n{"action": "click", "action_input": {"x": 0.5, "y": 0.3}}\n```', CLICK),
        ('{"type": "click", "x": 0.5, "params": {"y": 0.3}}', CLICK),
        ("Thought: my last Action: CLICK(x=0.1) failed.\nAction: CLICK(x=0.5, y=0.3)", CLICK),
        ('{"type": "click", "x": 0.5, "y": 0.3}\nNote(important)', CLICK),
        ('{"thought": "a", "action": "CLICK(x=0.5, y=0.3)"}', CLICK),
        ("Thought: go. action: CLICK (x=0.5, y=0.3)", CLICK),
        ('As f(x is odd :( I say {"type": "click", "x": 0.5, "y": 0.3}', CLICK),
        ("""The button(it's blue). {"type": "say", "text": "it's"}""", ("say", {"text": "it's"})),
        ('{"action": "click", "type": "double"}', ("click", {"type": "double"})),
        ('{"type": "type", "input": "{name} is here"}', ("type", {"input": "{name} is here"})),
        ("Action: left-click(x=1)", ("left-click", {"x": 1})),
        ("PRESS(key=return, hold=True)", ("press", {"key": "return", "hold": True})),
        ("Action: **DONE**\r\n", ("done", {})),
        ('RUN(code="""x = "if"\nif x: print("a) is ok")""")', ("run", {"code": 'x = "if"\nif x: print("a) is ok")'})),
        ("TYPE(text=r'if a\\d', more='')", ("type", {"text": "if a\\d", "more": ""})),
        ('TYPE(text="a\r\nb")', ("type", {"text": "a\r\nb"})),
        ('Thought: the page has {"name": "Ada"}.\nCLICK(x=0.5, y=0.3)', CLICK),
        ('Action: Wait.\n<tool_call>{"name": "click", "arguments": {"x": 0.5, "y": 0.3}}</tool_call>', CLICK),
        ("<action>click(5)</action>", ("click", {"args": [5]})),
        ("<action>done</action>", ("done", {})),
        ("Action:\nDONE", ("done", {})),
        ('{"name": "done", "arguments": null, "id": "call_1"}', ("done", {})),
        ('{"name": "click", "parameters": {"x": 0.5, "y": 0.3}, "type": "tool"}', CLICK),
        ('{"type": "get", "url": "a", "params": {"url": "b"}}', ("get", {"url": "a", "params": {"url": "b"}})),
        ("done()", ("done", {})),
        ("Action: DONE", ("done", {})),
    ],
)
def test_actions(text, expected):
    action = parse_action(text)
    assert repr((action.name, action.arguments)) == repr(expected)  # repr tells 2 from 2.0


@pytest.mark.parametrize(
    "text",
    [
        "",
        "I would click (somewhere).",
        "So f(3) is 9.",
        "sin(x) is odd",
        "<think>Action: CLICK(x=1)\nor maybe",
        "Action: CLICK(x=0.5 y=0.3)\nThought: earlier I did SCROLL(by=1)",
        '{"type": "open", "file": {"name": "a"}',
        "Action: GO(x=1j)",
        '{"type": "go", "x": NaN}',
        "Action: CLICK(0.5, args=3)",
        pytest.param('TYPE(text="' + '\\"' * 50_000, id="unclosed"),
        '{"x": 0.5}',
        '{"type": "click", "x": ',
        "Action: CLICK(x=0.5",
        "Action: CLICK(x=1+1)",
        "Action: CLICK(x=1, x=2)",
        "Action: RUN(code=open('f').read())",
        "Action: RUN(**{'a': 1})",
        pytest.param("A(" * 50_000, id="deep"),
        pytest.param('{"' * 50_000, id="long"),
    ],
)
def test_no_action_is_a_value_error(text):
    with pytest.raises(ValueError, match="No action found"):
        parse_action(text)


def test_nothing_is_evaluated(tmp_path):
    with pytest.raises(ValueError, match="No action"):
        parse_action(f"Action: GO(to=__import__('pathlib').Path('{tmp_path}/made').touch())")
    assert not any(tmp_path.iterdir())
