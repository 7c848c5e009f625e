import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import regex

from benchmarks.host import DEGENERATE, grade_repeated
from tpu_grpo.rewards import equality, final_answers
from tpu_grpo.rewards.builtin import exact_match, math_answer, regex_format
from tpu_grpo.rewards.math_process import MathProcess


def grade(completion, answer, question="q"):
    return math_answer([question], [completion], [answer], other=[None])[0]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("So 9 * 2 = 18.", "9 * 2 = <<9*2=18>>18 in 1 day\n#### 18"),
        ("#### 18\nThat took 3 steps.", 18),
        ("#### 18 eggs", 18.0),
        ("#### 18 (that is 9*2)", "18"),
        ("#### 12 m^2", "12"),
        ("#### 12 km/h", "12"),
        *[(f"#### {line}", "18") for line in ("`18`", "<18>", "≈ 18", "18</answer>")],
        ("#### The answer is 18", "18"),
        ("#### Step 1: add\nWe get **18**.", "18"),
        ("#### 1. Add\nWe get 18", "18"),
        (r"First \boxed{3}, no: \boxed{18}, in 2 steps", r"It is $\boxed{18}$."),
        ("<answer>18</answer>", "018"),
        ("It costs $5 now and $1,234.50 later.", "1234.5"),
        (r"\boxed{\$1{,}234}", "1,234"),
        (r"\boxed{18 \text{ eggs}}", "18"),
        ("1,2,3", "3"),
        ("a loss of -$5", -5),
        ("It is \u22125.", "-5"),
        ("pages 10-12", "12"),
        ("about 50%", "50"),
        (r"\boxed{50\%}", "50 percent"),
        ("It is 3/4.", 0.75),
        ("1 1/2 cups", "1.5"),
        ("It is .5", r"\frac{1}{2}"),
        ("0.333333", "1/3"),
        ("0.0000001", 1e-7),
        ("12.5", "12,5"),
        ("１８", "18"),
        ("0", 0),
        ("x = 5", "5"),
        ("So 5 is the value of $x$.", "5"),
        (r"So \(2 + 3 = 5\).", "x=5"),
        ("4", ["3", "4"]),
        (r"\boxed{Paris}", "Paris"),
        (r"\boxed{\frac{1}{\sqrt{2}}}", r"\frac{\sqrt{2}}{2}"),
        (r"The side is $\sqrt{12}$.", r"2\sqrt{3}"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1"),
        ("#### 1024", "2^{10}"),
        (r"\boxed{(1, 2)}", "(1,2)"),
        (r"\boxed{3, 2}", "2,3"),
        (r"\boxed{\text{B}}", "B"),
    ],
)
def test_right_answers(completion, answer):
    assert grade(completion, answer) == 1.0


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("", "18"),
        ("no idea", "18"),
        ("Answer: 3} or 4 or 5", "3"),
        ("18 or 19", "18"),
        ("18 it is\n#### 19", "18"),
        ("#### 5 or 18", "18"),
        ("#### 5 million", "5"),
        ("#### 3:30", "30"),
        ("It is 118", "18"),
        ("It is 18.5", "18"),
        ("It is -18", "18"),
        ("5 + 13", "18"),
        ("1/0", "1"),
        ("0.33", "1/3"),
        ("0.0000001", "0"),
        ("10000000000000001", "10000000000000000"),
        ("0.5%", "50%"),
        ("9", "9 * 2 = 18\n#### 18"),
        (r"\boxed{}", "18"),
        (r"\boxed{17, 18}", "18"),
        (r"\boxed{18 million}", "18"),
        (r"The side is $2\sqrt{3}$.", "3"),
        ("3", r"2\sqrt{3}"),
        ("2", "(1, 2)"),
        (r"\boxed{2x}", "2"),
        ("#### 12 km/h", "12 m/s"),
        (r"\boxed{50\%}", "0.5"),
        ("#### 2^{10}", "1024"),
        ("Answer: Janet makes $18 at the farmers' market.", "18"),
        ("<answer>She makes $18 every day.</answer>", "18"),
    ],
)
def test_wrong_answers(completion, answer):
    assert grade(completion, answer) == 0.0


@pytest.mark.parametrize(
    ("answer", "last_number"),
    [
        *[(answer, 2) for answer in ("a^2+2ab+b^2", "3xy^2", "sqrt(2)", "2*pi", "1 or 2", "x = 1 or x = 2", "xy + 2")],
        ("sin(x)+1", 1),
        ("3:30", 30),
        ("3:30 pm", 30),
        ("5 million", 5),
    ],
)
def test_an_answer_with_letters_in_it_is_not_its_last_number(answer, last_number):
    for form in ("{}", "So \\boxed{{{}}}.", "Thus\n#### {}"):
        assert grade(form.format(answer), answer) == 1.0
        assert grade(form.format(last_number), answer) == 0.0
    assert grade(f"#### {answer}", last_number) == 0.0


@pytest.mark.parametrize("answer", ["18 eggs", "18 cm^2", "$18", "<answer>18</answer>", "Answer: 18 (nine times two)"])
def test_an_answer_with_a_unit_or_a_mark_is_its_number(answer):
    assert (grade("18", answer), grade("2", answer)) == (1.0, 0.0)


@pytest.mark.parametrize(
    "answer",
    [
        *("18 (nine times two)", "about 18", "A: 18", "It is $18.", "答案是18", "She has 18 eggs."),
        *("She makes 9 * 2 = 18 dollars.", "She has 9 eggs. Each sells for 2, so she makes 18"),
    ],
)
def test_an_answer_without_a_mark_is_taken_whole(answer):
    assert (grade("18", answer), grade(answer, answer)) == (0.0, 1.0)


def test_a_row_without_an_answer_is_unscored():
    assert math_answer([""] * 3, ["1"] * 3, [None, " ", float("nan")]) == [None] * 3


class Metered:
    """Stands for the regex module or a pattern, and adds up the lengths of the texts that they are given."""

    def __init__(self, real, lengths):
        self._real, self._lengths = real, lengths

    def __getattr__(self, name):
        found = getattr(self._real, name)
        if name not in ("search", "match", "fullmatch", "findall", "finditer", "split", "sub"):
            return found
        place = (name == "sub") + (self._real is regex)
        return lambda *words, **options: self._lengths.append(len(words[place])) or found(*words, **options)


@pytest.mark.parametrize("unit", DEGENERATE)
def test_degenerate_text_is_read_a_few_times_and_no_more(unit, monkeypatch):
    """Backtracking within one pattern cannot be counted. `python -m benchmarks.host` times that."""
    lengths, compared = [], mock.Mock(wraps=equality._MATH.equal)
    monkeypatch.setattr(equality._MATH, "equal", compared)
    for module in (final_answers, equality):
        for name, value in list(vars(module).items()):
            if value is regex or isinstance(value, regex.Pattern):
                monkeypatch.setattr(module, name, Metered(value, lengths))
    assert grade_repeated(unit, 10_000) == [0.0, 0.0]
    assert 2 * len(unit) * 10_000 < sum(lengths) <= 2 * (8 * len(unit) * 10_000 + 20 * final_answers.MAX_CHARS)
    assert all(len(text) <= 2 * final_answers.MAX_CHARS for call in compared.call_args_list for text in call.args)


def test_formulas_work_off_the_main_thread(capfd):
    equality._MATH.close()  # the next child writes to this test's streams
    with ThreadPoolExecutor(4) as pool:
        scores = pool.map(grade, ["2"] * 4, [rf"\sqrt{{{n}}}" for n in (4, 9, 4, 5)])
    assert list(scores) == [1.0, 0.0, 1.0, 0.0]
    assert capfd.readouterr() == ("", "")


def test_an_endless_comparison_is_wrong_and_the_next_one_works(capfd):
    with contextlib.closing(MathProcess(seconds=0.5)) as process:
        assert not process.equal("2", "9^{9^{9^{9}}}")
        process._command[-1] = "60"  # the next child's limit, which a busy host must not reach
        assert process.equal("1 + 1", "2")
    assert capfd.readouterr() == ("", "")


def test_the_examples_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/data-and-rewards.md").read_text()
    examples = re.findall(r"^\| `(.+)` \| `(.+?)`.* \| ([01])\.0", page, re.MULTILINE)
    assert len(examples) == 16
    assert [grade(completion, answer) for completion, answer, _ in examples] == [int(row[2]) for row in examples]


def test_exact_match():
    completions, answers = [" 007\n", "7", "7", "Yes", ""], ["007 ", "007", 7, "yes", None]
    assert exact_match([""] * 5, completions, answers) == [1.0, 0.0, 1.0, 0.0, None]


def test_regex_format():
    completions = ["<a>1\n2</a>", "so <a>1</a>", "<a></a>"]
    assert regex_format([""] * 3, completions, pattern="<a>.+</a>") == [1.0, 1.0, 0.0]
    assert regex_format([""] * 3, completions, pattern="^<a>.+</a>$") == [1.0, 0.0, 0.0]


VERDICTS = [
    json.loads(line) for line in (Path(__file__).parent / "fixtures/math_answer.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", VERDICTS, ids=lambda case: case["kind"])
def test_model_labelled_verdicts(case):
    assert grade(case["completion"], case["answer"], case.get("question", "q")) == case["expected"]


MARKS = [
    r"So $\boxed{X}$, in 2 steps.",
    "<answer>X</answer>\nThat took 2 steps.",
    "<answer>\n$X$\n</answer>",
    r"<answer>It is \boxed{X}.</answer>",
    "In 2 steps:\n#### X",
    "#### X\nThat took 2 steps.",
    "In 2 steps.\nAnswer: X",
    "**Final Answer:** $X$\n\nThat took 2 steps.",
    "So the answer is X. That took 2 steps.",
    "The final answer is:\n\\[\nX\n\\]",
    r"<think>\boxed{2}</think>The answer is **X**.",
]
SAME = [
    (r"5\sqrt{7}", r"\sqrt{175}"),
    ("3x + 2y - 5 = 0", "$3x + 2y = 5$"),
    ("6, 2", "$2$ or $6$"),
    ("-4, 6", "$-4$ and $6$."),
    (r"2 \times 10^{5}", "2e5"),
    ("2E5", "200000"),
    ("1234", "1 234"),
    (r"1\,234\,567", "1,234,567"),
    ("x = 1,234", "1234"),
    ("0.125", "0,125"),
    (r"6.626 \cdot 10^{-34}", "6.626e-34"),
    (r"(0.333333, 2)", r"(\frac13, 2)"),
    ("0.3", 0.1 + 0.2),
    ("1.414214", r"\sqrt2"),
    (r"\frac{1}{2^{70}}", "2^{-70}"),
    ("8", "2**3"),
    ("18 more apples", "18"),
    *[(rf"18 \text{{ {unit}}}", "18") for unit in ("J", "kW", "mol", "sheep", "m/s")],
    (r"\text{Total} = 9 \times 2 = 18", "18"),
    ("xyz+1", "1+xyz"),
    ("12", "3(4)"),
    ("52_8", "52_{8}"),
    ("(1, 2)", "(x, y) = (1, 2)"),
    ("x = 2 \\cdot 9 = 18", "18"),
    (r"\frac{1,000}{3}", "1000/3"),
    (r"\log_2 3", r"\frac{\ln 3}{\ln 2}"),
    (r"\frac 1 2", "0.5"),
    ("18 red apples", "18"),
    ("3cm", "3"),
    (r"5\sqrt{2} \text{ cm}^2", r"\sqrt{50}"),
    ("90°", r"90^\circ"),
    (r"\text{Even}", "even"),
    (r"\text{(B)}", "B"),
    ("x + 3 m", "3m + x"),
    ("2x", "f(x) = 2x"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"),
    ("18", r"<think>Is it \boxed{9}?</think> 18"),
]
DIFFERENT = [
    (r"5\sqrt{7}", "7"),
    *[(hedge, "4") for hedge in ("3 or 4", "4 or 3", "3, 4", "4 or more", "not 4", "at least 4", "4 (or 5)")],
    *[(f"4 {word}", "4") for word in ("xy", "abc", "x", "hundred", "dozen eggs", "thirds", "fifths", "squared", "pi")],
    (r"4 \text{ million}", "4"),
    ("4m", "4"),
    ("x + 2 m", "x + 2"),
    ("4 5", "9"),
    ("2**3", "23"),
    *[(f"5 {more}", "5") for more in ("(maybe 6)", "(xy+1)", "times x", "tens", "degrees below zero", "тысяч")],
    *[(f"{before} 5", "5") for before in ("It is not", "anything but", "the square root of", "x + y =", "x^2 =")],
    *[("0", equation) for equation in (r"\sin x = 0", "f(x,y) = 0", "|z| = 0", "R - r")],
    ("It is 3 xy", "3"),
    (r"\frac{1}{3}", r"\frac{1}{3}ML^2"),
    ("2", "2mg"),
    ("7 (mod 8)", "7 (mod 9)"),
    ("5 km south", "5 km north"),
    (r"5 \text{ m east}", r"5 \text{ m west}"),
    ("R - r", "r - R"),
    ("52_9", "52_8"),
    ("2:20", "3:30"),
    (r"3 \quad 4", "7"),
    ("(3)(4)", "7"),
    ("A or B is D", "D"),
    ("Alice is taller", "Bob is taller"),
    ("4", "The roots are 3 and 4. Both are valid."),
    ("6", "The solutions are $2$ and $6$. Done"),
    ("0", "3x + 2y - 5 = 0"),
    ("0", "The line is 3x + 2y - 5 = 0."),
    ("5", "x + y = 5"),
    ("1", "xy = 1"),
    ("6", "$2$ or $6$"),
    ("6", "The roots are 2 and 6."),
    ("2", "All real numbers except 2."),
    ("5", "at least 5"),
    ("y = 5", "x = 5"),
    ("on", "no"),
    ("silent", r"\text{listen}"),
    ("solution no", "no solution"),
    (r"3 \times 10^{-19}", r"8 \times 10^{-25}"),
    ("0.0000001", r"\frac{1}{2^{30}}"),
    (r"(10^{-20}, 1)", r"(10^{-21}, 1)"),
    (r"10^{-20} x", r"10^{-21} x"),
    (r"\sqrt{2} \cdot 10^{-20}", r"\sqrt{3} \cdot 10^{-20}"),
    ("1/1000000", "1/1000001"),
    ("1234567.25", "1234567.75"),
    ("3.14", r"\pi"),
]


@pytest.mark.parametrize(("attempt", "answer"), SAME)
def test_every_mark_pays_the_same_value(attempt, answer):
    assert [mark for mark in MARKS if grade(mark.replace("X", attempt), answer) != 1] == []


@pytest.mark.parametrize(("attempt", "answer"), DIFFERENT)
def test_no_mark_pays_another_value(attempt, answer):
    assert [mark for mark in MARKS if grade(mark.replace("X", attempt), answer) != 0] == []


@pytest.mark.parametrize(
    ("completion", "paid", "unpaid"),
    [
        (r"So we get 5\sqrt{7} in all.", r"5\sqrt{7}", "7"),
        ("It is 2x + 3", "3 + 2x", "3"),
        ("The point is (4, 9).", "(4, 9)", "9"),
        ("That's a 5 dollar bill", "5", "5a"),
        (r"$x = \boxed{-4}$ or $x = \boxed{6}$", "6, -4", "6"),
        (r"\boxed{3}\boxed{4}", "3, 4", "4"),
        ("<answer>3</answer> or <answer>4</answer>", "3, 4", "4"),
        ("\\boxed{4}\n\n\\boxed{4}", "4", "44"),
        (r"\boxed{3}, so the answer is 4", "3", "4"),
        ("<answer>4", "4", "3"),
        ("\\boxed{18}\n\n**Answer:** She makes 18 dollars per day.", "18", "8"),
        (r"\boxed{18}. So the answer is correct.", "18", "8"),
        ("The answer is *18*, which is 9 * 2.", "18", "2"),
        ("**Final Answer: 18 eggs per day** 🎉", "18", "8"),
        ("To find the answer: first 16-7=9. Then 9*2 = 18", "18", "9"),
        (r"\boxed{3} or maybe \boxed{4}", "3, 4", "4"),
        ("It is 3 or 4", "3, 4", "4"),
        ("He has 3 and she has 4 and so on", "4", "3"),
        ("Yes.", "yes", "no"),
        ("\\[ 16 - 7 = \\boxed{9} \\]\n\\[ 9 \\times 2 = \\boxed{18} \\]", "18", "9, 18"),
        (r"$x_1 = \boxed{3}$, $x_2 = \boxed{4}$", "3, 4", "4"),
        ("[THINK]It is 3.[/THINK]It is \u20134.", "-4", "4"),
        ("It is 12 000", "12000", "0"),
        ("The answer is 4, because 3 is odd", "4", "3"),
    ],
)
def test_which_part_of_a_completion_is_its_answer(completion, paid, unpaid):
    assert (grade(completion, paid), grade(completion, unpaid)) == (1, 0)


@pytest.mark.parametrize(
    "completion",
    [
        "<think>It might be 15, or maybe 16",
        "<think>a</think>16<think>or",
        "<think>16</think>",
        "[THINK]16",
        r"\boxed{16",
    ],
)
def test_what_is_unfinished_scores_0(completion):
    assert grade(completion, "16") == 0


def test_thinking_that_the_template_opened_must_end_too():
    completions = [r"Maybe \boxed{16}, or", r"Maybe 15.</think>\boxed{16}", r"\boxed{16}"]
    assert math_answer([""] * 3, completions, ["16"] * 3, starts_in_thinking=[True, True, None]) == [0, 1, 1]
