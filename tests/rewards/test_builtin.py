import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tpu_grpo.rewards import builtin
from tpu_grpo.rewards.builtin import exact_match, math_answer, regex_format
from tpu_grpo.rewards.math_process import MathProcess


def grade(completion, answer):
    return math_answer(["q"], [completion], [answer], other=[None])[0]


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("So 9 * 2 = 18.", "9 * 2 = <<9*2=18>>18 in 1 day\n#### 18"),
        ("#### 18\nThat took 3 steps.", 18),
        ("#### 18 eggs", 18.0),
        ("#### 18 (that is 9*2)", "18"),
        ("#### 12 m^2", "12"),
        ("#### 12 km/h", "12 m/s"),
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
        (r"\boxed{50\%}", "0.5"),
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
        (r"#### 2^{10}", "1024"),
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


@pytest.mark.parametrize(
    "answer",
    ["18 eggs", "18 cm^2", "18 (nine times two)", "about 18", "A: 18", "It is $18.", "答案是18", "<answer>18</answer>"],
)
def test_an_answer_in_words_is_its_number(answer):
    assert (grade("18", answer), grade("2", answer)) == (1.0, 0.0)


def test_a_row_without_an_answer_is_unscored():
    assert math_answer([""] * 3, ["1"] * 3, [None, " ", float("nan")]) == [None] * 3


@pytest.mark.parametrize("unit", ["9", "1,", "1 ", "$", "\\(", "\\boxed{", "#### a\n", "1e999", "\ud83d", " "])
def test_degenerate_text_is_cheap(unit):
    start = time.process_time()
    assert grade(unit * 10_000, "18") == grade("\\boxed{" + unit * 10_000 + "}", "18") == 0.0
    assert time.process_time() - start < 1


def test_formulas_work_off_the_main_thread(capfd):
    builtin._MATH_VERIFY.close()  # the next child writes to this test's streams
    with ThreadPoolExecutor(4) as pool:
        scores = pool.map(grade, [rf"\boxed{{\sqrt{{{n}}}}}" for n in (4, 9, 4, 5)], ["2"] * 4)
    assert list(scores) == [1.0, 0.0, 1.0, 0.0]
    assert capfd.readouterr() == ("", "")


def test_an_endless_comparison_is_wrong_and_the_next_one_works(capfd):
    with contextlib.closing(MathProcess(seconds=0.5)) as process:
        assert not process.equal("2", "9^{9^{9^{9}}}")
        assert process.equal("2", "1 + 1")
    assert capfd.readouterr() == ("", "")


def test_exact_match():
    completions, answers = [" 007\n", "7", "7", "Yes", ""], ["007 ", "007", 7, "yes", None]
    assert exact_match([""] * 5, completions, answers) == [1.0, 0.0, 1.0, 0.0, None]


def test_regex_format():
    completions = ["<a>1\n2</a>", "so <a>1</a>", "<a></a>"]
    assert regex_format([""] * 3, completions, pattern="<a>.+</a>") == [1.0, 1.0, 0.0]
    assert regex_format([""] * 3, completions, pattern="^<a>.+</a>$") == [1.0, 0.0, 0.0]
