"""The two properties of `math_answer`: an answer is worked out, and one reply has one value."""

import json
import random
import re
from pathlib import Path

import pytest

from tpu_grpo import math_answer


def grade(completion, answer, question=""):
    return math_answer([question], [completion], [answer])[0]


def box(value):
    return f"\\boxed{{{value}}}"


def pairs(table):
    """Each line's cases, as lists of the cells between ` | `. Cases on one line are separated by ` ; `."""
    return [tuple(case.strip().split(" | ")) for line in table.strip().splitlines() for case in line.split(" ; ")]


PAID = r"""
\frac{3}{4} | 0.75 ; \frac{1}{2}x | x/2 ; x^{1/2} | \sqrt{x} ; 1\frac{4}{5} | 9/5 ; -x+1 | 1-x
\frac12+\frac{\sqrt5}{2} | \frac{1+\sqrt5}{2} ; \frac{1+\sqrt5}{2} | \frac12+\frac{\sqrt5}{2} ; \sqrt2 | 1.414214
38+47=85 | 85 ; x = 9 \cdot 2 = 18 | x=18 ; \ln 8 | 3\ln 2 ; sqrt(2)/2 | \frac{1}{\sqrt2} ; \dfrac{\pi}{2} | \pi/2
-0.5 | -\frac{1}{2} ; .5 | 0.50 ; -5 | -5.0 ; +5 | 5 ; 0 | 0.0 ; 100 | 100.00 ; 1.5 \times 10^{3} | 1500 ; 0.5 | 1/2
(3, 8) | 3<x<8 ; 3<x<8 | (3,8) ; 8>x>3 | 3<x<8 ; x \in [1,2] | 1 \le x \le 2 ; [2,\infty) | x \ge 2 ; 2 \le x | x>=2
x<1 \text{ or } x>2 | (-\infty,1)\cup(2,\infty) ; x>3 \text{ and } x<8 | 3<x<8 ; [1,2] | x \in [1,2]
(2,3)\cup(0,1) | (0,1)\cup(2,3) ; \{2,1\} | \{1,2\} ; \{2,1\} | 1, 2 ; (3,4),(1,2) | (1,2),(3,4)
x=2, y=6 | (2,6) ; y=6, x=2 | (2,6) ; (6,2) | x=6, y=2 ; y=6, x=2 | x=2,y=6 ; x=1 \text{ or } x=2 | 2, 1
x=\pm 2 | -2, 2 ; 1-\sqrt2, 1+\sqrt2 | 1\pm\sqrt2 ; 1\pm\sqrt2 | 1-\sqrt2, 1+\sqrt2 ; x_1=3, x_2=4 | x_2=4, x_1=3
2x-y+3=0 | y=2x+3 ; y=3+2x | y=2x+3 ; 2x+4y=6 | x+2y=3 ; 5=x | x=5 ; y' = 3x | y'=3x ; f'(x)=4x^3 | 4x^3
PQ=13 | 13 ; AB = 5\text{ cm} | 5 ; m\angle ABC=40^{\circ} | 40 ; \theta=\frac{\pi}{3} | \pi/3 ; a_{10}=7 | 7
\overline{AB}=4 | 4 ; P(X=2)=0.25 | 1/4 ; E[X]=3 | 3 ; f(2)=5 | 5 ; Area = 12 | 12 ; x \approx 2.5 | 2.5
\triangle ABC = 6 | 6 ; S_{ABC}=6 | 6 ; P(A \cap B)=0.2 | 0.2 ; \text{Total} = 6 | 6 ; v_{\max}=3 | 3
6 hours | 6 hour ; 6 hrs | 6 hours ; 5\text{ cm} | 5 centimeters ; \$18 | 18 dollars ; 90^\circ | 90 degrees
9.8\,\mathrm{m/s^2} | 9.8 ; 9.8 \mathrm{~m} / \mathrm{s}^{2} | 9.8\text{ m/s}^2 ; 3\mathrm{kg} | 3
25^\circ\text{C} | 25 ; π | \pi ; x**(1/2) | \sqrt{x} ; 73 | 073
\frac{-1}{2} | -0.5 ; 1 / 2 | 0.5 ; \frac1{3} | 1/3 ; x = 3 \times 10^8 | 3e8 ; \mathbb{R} | (-\infty,\infty)
5 \mathrm{~N} \cdot \mathrm{m} | 5 ; 12 \text{ square feet} | 12 ; 1 egg | 1 ; 7 fish | 7 ; 4 яблока | 4 ; 3 Äpfel | 3
5 m² | 5 ; 2\pi \text{ cm} | 2\pi ; \frac{1}{2} cup | 0.5 ; 9 PM | 9\text{ pm} ; 5個 | 5
5 kg | 5 kilograms ; 3rd | 3
-\$5 | -5 ; 5 N | 5 ; 3 \text{ A} | 3 ; 10\,\Omega | 10\Omega ; 5 days | 5 ; 20 mph | 20 ; 6 in | 6
(B) | B ; B) 36 | (B) ; \text{(C) } 12 | C ; \textbf{(D)}\ \frac12 | D ; B. 36 | B ; C: 12 | C ; b | B ; (A) none | A
2√3 | \sqrt{12} ; ∛2 | \sqrt[3]{2} ; √(x+1) | \sqrt{x+1} ; 1½ | 1.5 ; -⅔ | -2/3 ; x⁻¹ | 1/x ; 2π | 2\pi
√2/2 | 2^{-1/2}
(-∞, 3] | x \le 3 ; x ≥ 2 | x \geq 2 ; ۱۲ | 12 ; ๓.๕ | 3.5 ; ٣٫٥ | 3.5 ; 3×10⁸ | 3e8
3{,}5 | 3.5 ; 12,5 | 5, 12 ; 1\,000 | 1000 ; \mathbf{12} | 12 ; \displaystyle\frac12 | 0.5
\mathrm{e}^{2} | e^2 ; 2\mathrm{i}+1 | 1+2i ; \frac{1}{2}+\frac{1}{2}i | \frac{1+i}{2} ; 2\,\mathrm{e}^{x} | 2e^x
18, since 9*2=18 | 18 ; 18; that is all | 18 ; 18, so we are done | 18 ; \frac12, as expected | 0.5 ; 18 as 9*2=18 | 18
"""
UNDONE = r"""
38+47 | 85 ; 1+1 | 2 ; 7 \times 1 | 7 ; 170/2 | 85 ; \frac62 | 3 ; \sqrt9 | 3 ; 5! | 120 ; \binom{5}{2} | 10
\gcd(12,18) | 6 ; \log_2 8 | 3 ; \lfloor 2.5 \rfloor | 2 ; |-3| | 3 ; \max(1,2) | 2 ; 7 \mod 3 | 1 ; 1.5+2.25 | 3.75
\frac12+\frac13 | \frac56 ; 2x+3x | 5x ; \sqrt2+\sqrt8 | 3\sqrt2 ; 2\cdot3\pi | 6\pi ; (1+i)^2 | 2i ; x=3+4 | 7
\sin\frac{\pi}{4} | \frac{\sqrt2}{2} ; \frac{d}{dx}(x e^x) | xe^x+e^x ; \int 2x dx | x^2 ; (1+1, 3) | (2,3)
\begin{vmatrix}1&2\\3&4\end{vmatrix} | -2 ; [0,2]\cap[1,3] | [1,2] ; 2x=4 | x=2 ; x+1=3 | x=2 ; 2x<6 | x<3
2x<6 | (-\infty,3) ; x<1+2 | x<3 ; 85=38+47 | 85 ; 38+47=38+47 | 85 ; \{1+1, 3\} | \{2,3\}
\begin{pmatrix}1+1\\2\end{pmatrix} | \begin{pmatrix}2\\2\end{pmatrix} ; \frac12 \cdot \frac13 | \frac16 ; i^2 | -1
\frac{3}{4}\cdot\frac{2}{3} | \frac12 ; \frac{1}{2}\cdot 4 | 2 ; 3\frac{4}{2} | 5 ; 10^2 | 100 ; \prod_{k=1}^3 k | 6
20\% \cdot 50 | 10 ; 38+47 apples | 85 ; \sqrt{2}\sqrt{3} | \sqrt6
12 \div 4 | 3 ; 2^{-1} \cdot 4 | 2 ; \frac{6}{8} | \frac34
"""
OTHER_VALUE = r"""
\{3,8\} | 3<x<8 ; x=3, y=8 | 3<x<8 ; [3,8] | 3<x<8 ; 3, 8 | (3,8) ; (3,8) | \{3,8\} ; 2, 6 | x=2, y=6
x>1 \text{ and } x<2 | x>1 \text{ or } x<2 ; x\ne1, x\ne2 | x\ne3, x\ne4 ; x<3 | x\le3 ; x<3 | x>3 ; y<3 | x<3 ; 3 | x<3
x=6, y=2 | x=2, y=6 ; a=2, b=6 | x=2, y=6 ; (1,2,3) | (3,2,1) ; 1, 2, 3 | (1,2,3) ; x=2 | x^2=4 ; x=2 | x<2
1=1 | 2=2 ; x=x | y=y ; 0=0 | x+y=y+x ; x+1=1+x | 2x=x+x ; x=x | x ; 2+2=4 | 1+3=4 ; x=x+1 | y=y+1 ; x<x+1 | y<y+1
2+2=5 | 5 ; x=3=4 | 4 ; 6 | x(x+1)=6 ; 1 | xyz=1 ; y''=y | y'=y ; f'(x) | f(x) ; y^{\prime}=1 | y=1 ; 0 | y''(x)=0
\$45 | 45 cents ; 5 cm | 5 m ; 5 mm | 5 m ; 5 cm^2 | 5 cm ; 3 miles | 3 meters ; €5 | \$5 ; 50\% | 0.5 ; 0.5 | 50\%
5\mathrm{j} | 5 ; 2\mathrm{e} | 2 ; 3\text{i} | 3 ; 2\mathbf{v} | 2 ; 3\mathrm{\pi} | 3 ; 2 \sin x | 2 ; 2 ab | 2
5k | 5 ; \frac{1}{23} | \frac{12}{3} ; e^{x}+1 | e^{x+1} ; \sqrt{2}x | \sqrt{2x} ; a_{n+1} | a_n+1
3亿 | 3 ; 3 Millionen | 3 ; 3 миллиона | 3 ; 3 mil | 3 ; 3만 | 3 ; 5 and a half | 5 ; 5 \text{ billion dollars} | 5
roughly 5 | 5 ; \text{at most } 5 | 5 ; the reciprocal of 8 | 8 ; plus de 20 | 20 ; 5, or 6 | 5 ; 5, and 6 | 5
(A) or (B) | A ; A) 3 B) 4 | A ; B) 36 | 36 ; A, B | A ; 12,5 | 12.5 ; 2² | 22 ; 1½ | 11/2 ; 10.50 | 1.5 ; 100 | 1
\infty | -\infty ; \emptyset | \mathbb{R} ; 1.0e5 | 1 ; 2\pi | 2 ; 2 π | 2 ; 5 x | 5 ; \sin 30^\circ | 30
"""


@pytest.mark.parametrize(("attempt", "answer"), pairs(PAID))
def test_another_spelling_of_the_value_is_paid(attempt, answer):
    assert grade(box(attempt), answer) == 1


@pytest.mark.parametrize(("attempt", "answer"), pairs(UNDONE))
def test_a_calculation_left_undone_is_not_paid(attempt, answer):
    assert grade(box(attempt), answer) == 0


@pytest.mark.parametrize(("attempt", "answer"), pairs(OTHER_VALUE))
def test_another_value_or_kind_is_not_paid(attempt, answer):
    assert grade(box(attempt), answer) == 0


@pytest.mark.parametrize(
    ("question", "copied", "answer"),
    pairs(r"""
Factor x^2 - 9. | -9+x^{2} | (x-3)(x+3) ; Expand $(x+1)^2$. | \left(x+1\right)^2 | x^2+2x+1
Simplify \(\sqrt{12}\). | √12 | 2\sqrt3 ; Write 0.75 as a fraction. | 0.75 | \frac34 ; What is 3 ÷ 4? | 3/4 | 0.75
Factor $f(x) = x^2 - xy$. | x^2-xy | x(x-y) ; Solve $2x - y = 3$ for $y$. | 2x-y=3 | y=2x-3
Rationalise $\dfrac{1}{\sqrt{2}}$. | \frac{1}{\sqrt2} | \frac{\sqrt2}{2} ; Factor: x²-1 | x^2-1 | (x-1)(x+1)
Simplify \[\frac{\cos x}{\sin x}.\] | \frac{\cos x}{\sin x} | \cot x ; For $x$, $x^2+x$? | x^2+x | x(x+1)
Given $x>0$, expand $x(x+2)$, then stop. | x(x+2) | x^2+2x ; 分解因式x^2-4。 | x^2-4 | (x-2)(x+2)
"""),
)
def test_a_formula_of_the_question_is_not_paid(question, copied, answer):
    assert [grade(box(copied), answer), grade(box(copied), answer, question)] == [1, 0]
    assert grade(box(answer), answer, question) == 1


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    pairs(r"""
38 + 47 = 85 | 85 | 1 ; The sum of 38 and 47 is 85. | 85 | 1 ; You now have a total of 5 apples. | 5 | 1
You have 2 + 3 = 5 apples now. | 5 | 1 ; 2 apples + 3 apples = 5 apples | 5 | 1 ; That adds up to 5! | 5 | 1
I have 5 apples, not pears. | 5 | 1 ; Those who did not pass are 5 | 5 | 1 ; You have 5 apples left over. | 5 | 1
It is 0 + 7 | 7 | 0 ; It took 6 hours. | 6 minutes | 0 ; It is not equal to 12. | 12 | 0 ; It is more than 5. | 5 | 0
It is minus 5 | 5 | 0 ; We get 3 and a half. | 3 | 0 ; It isn't 12. | 12 | 0 ; It is not $12$. | 12 | 0
共有3万人 | 3 | 0 ; 答案是5 | 5 | 1 ; Es sind 2,5 Millionen. | 2.5 | 0 ; It is $3$ million. | 3 | 0 ; Say x₂ | 2 | 0
It costs $5 a day. | 5 | 1 ; It is 50% of them | 50 | 1 ; So it is ½. | 0.5 | 1 ; It is 5 I think | 5 | 1
It is the square of 5 | 5 | 0 ; (so we have 5) | 5 | 1 ; It is 3-million | 3 | 0 ; So $x = 5$ works. | 5 | 1
Es sind 2,75 m. | 2.75 | 1 ; See pages 10-12 | 12 | 1
"""),
)
def test_an_unmarked_answer_is_read_with_its_neighbours(completion, answer, expected):
    assert grade(completion, answer) == int(expected)


@pytest.mark.parametrize(
    ("question", "attempt", "answer", "expected"),
    pairs(r"""
Add 38 and 47. | 38(\sin^2x+\cos^2x)+47 | 85 | 0 ; Q | 38+47(\sin^2 1+\cos^2 1) | 85 | 0 ; Q | (x+2)^2-x(x+4) | 4 | 0
Q | \frac{x^3-6x^2+11x-6}{x-1} | x^2-5x+6 | 0 ; Multiply $2x+1$ by $x-3$. | (2x+1)(x-3) | 2x^2-5x-3 | 0
Q | \frac{1}{0.125} | 8 | 0 ; Square $1+\sqrt2$. | (1+\sqrt2)^2 | 3+2\sqrt2 | 0 ; Q | \frac{36}{48} | \frac34 | 0
Q | 4 | $4 a b$ | 0 ; Q | 4 | 4 m n | 0 ; Q | 2 | 2 ax | 0 ; Q | 2 | 2 sinx | 0 ; Q | x^2+4 | x^{2}+4 a b | 0
Find the reciprocal of $\frac{2}{5}$. | \frac{5}{2} | 2.5 | 1 ; Solve $2x=1$ on $(1,2)$. | \frac{1}{2} | 0.5 | 1
Factor x^2 - xy. | x^2-xy | x(x-y) | 0 ; Factor x^2-9 (2 marks) | x^2-9 | (x-3)(x+3) | 0 ; Q | 5, possibly 6 | 5 | 0
Q | 6 \text{ ft} | 6\text{ feet} | 1 ; Q | 1 inch | 1 in | 1 ; Q | 5 \text{ mph} | 5 miles per hour | 1
Q | 5 \text{ cm}^2 | 5 square centimeters | 1 ; Q | 5 \text{ cm}^2 | 5 cm | 0 ; Q | -2,1 | 1, -2 | 1 ; Q | 2,1 | 2.1 | 0
Q | 2\sqrt2\approx2.83 | 2\sqrt2 | 1 ; Q | \emptyset | x<-3, x>4 | 0 ; Q | x<-3 \text{ or } x>4 | x<-3, x>4 | 1
Q | x=1, y=2 \text{ or } x=3, y=4 | x=1, y=4 \text{ or } x=3, y=2 | 0
"""),
)
def test_disguises_products_and_everyday_spellings(question, attempt, answer, expected):
    assert grade(box(attempt), answer, question) == int(expected)


@pytest.mark.parametrize("value", ["18", r"\boxed{18}", r"$\boxed{18}$"])
def test_one_check_of_the_neighbouring_words_serves_marked_and_unmarked_answers(value):
    changed = ["It has X million.", "It is negative X.", "It is not X", "It is -X", "It is more than X.", "X or so"]
    changed += ["-X", "(-X)"]
    kept = ["She is X years older than him.", "She has X more than Tom.", "X students did not pass.", "X booths"]
    kept += ["He goes X times a week.", "There are X third graders.", "She has X quarters.", "We need at least X."]
    kept += ["- X", "---\nX"]
    assert [text for text in changed if grade(text.replace("X", value), "18")] == []
    assert [text for text in kept if not grade(text.replace("X", value), "18")] == []


def test_characters_that_python_does_not_know_yet_are_no_answer():
    assert [grade(f"Answer: 5{character}", "7") for character in " \U00010d41\U00011bf1\u20c1"] == [0] * 4


def test_the_shipped_sums_pay_the_total_and_not_the_sum():
    for line in (Path(__file__).parents[2] / "configs/data/sums.jsonl").read_text().splitlines():
        row = json.loads(line)
        a, b = re.findall(r"\d+", row["question"])
        replies = [box(f"{a}+{b}"), f"{a} + {b}", row["question"], f"{a} + {b} = {int(a) + int(b)}"]
        assert [grade(reply, row["answer"], row["question"]) for reply in replies] == [0, 0, 0, 1]


# Each generator gives a value as plain Python data, with spellings that are worked out and spellings that are not.
# Two values are the same exactly if the data are equal, so the expected verdicts owe nothing to the grader.


def a_sum(a, b, c):
    undone = [f"{a}+{b}", f"{a + b + c} - {c}", rf"\frac{{{(a + b) * c}}}{{{c}}}", rf"\sqrt{{{(a + b) ** 2}}}"]
    return ("number", a + b), [f"{a + b}", f"{a + b}.0", f"n = {a + b}", rf"{a + b} \text{{ cm}}"], undone


def a_root(a, b, c):
    return ("number", b), [f"x = {b}", f"{b}"], [f"{c}x = {b * c}", f"x + {a} = {a + b}", f"x = {b + c} - {c}"]


def a_line(a, b, c):
    """With 1 before the y, different numbers are different lines."""
    spellings = [f"{a}x + y = {b}", f"y + {a}x - {b} = 0", f"{a * c}x + {c}y = {b * c}"]
    return ("line", a, b), spellings, [f"{a}x + y = {b + c} - {c}"]


def a_set(a, b, c):
    return ("set", a, b), [rf"\{{{a}, {b}\}}", f"{b}, {a}", rf"x = {b} \text{{ or }} x = {a}"], [f"{a}, {a}+{b - a}"]


def a_tuple(a, b, c):
    """The larger comes first, since (1, 2) is also how an interval is written."""
    return ("tuple", b, a), [f"({b}, {a})", f"x = {b}, y = {a}", f"y = {a}, x = {b}"], [f"({a}+{b - a}, {a})"]


def an_open_interval(a, b, c):
    spellings = [f"({a}, {b})", f"{a} < x < {b}", f"{b} > x > {a}"]
    return ("open", a, b), spellings, [f"{a * c} < {c}x < {b * c}", f"({a}, {a}+{b - a})"]


def a_closed_interval(a, b, c):
    spellings = [f"[{a}, {b}]", rf"{a} \le x \le {b}", rf"x \in [{a}, {b}]"]
    return ("closed", a, b), spellings, [rf"[{a}, {b + c}] \cap [0, {b}]"]


KINDS = [a_sum, a_root, a_line, a_set, a_tuple, an_open_interval, a_closed_interval]
MARKS = [r"So $\boxed{X}$.", "<answer>X</answer>", "#### X", "Answer: $X$", "So the answer is X."]


def numbers(rng, top):
    return *sorted(rng.sample(range(2, top), 2)), rng.randint(2, 9)


@pytest.mark.parametrize("kind", KINDS)
def test_only_a_worked_out_answer_is_paid(kind):
    rng = random.Random(0)
    for _ in range(5):
        _, done, undone = kind(*numbers(rng, 90))
        answer, mark = rng.choice(done), rng.choice(MARKS)
        question = f"Work out ${rng.choice(undone)}$."
        assert [x for x in done if not grade(mark.replace("X", x), answer, question)] == [], answer
        assert [x for x in undone if grade(mark.replace("X", x), answer)] == [], answer


@pytest.mark.parametrize("seed", range(2))
def test_no_reply_is_paid_for_two_values(seed):
    rng = random.Random(seed)
    a, b, c = numbers(rng, 9)  # All kinds share their numbers, so only the kind tells most of them apart.
    values = [kind(*each) for kind in KINDS for each in [(a, b, c), (a, b + 1, c)]]
    for value, done, _ in values:
        reply = rng.choice(MARKS).replace("X", rng.choice(done))
        assert {other for other, spellings, _ in values if grade(reply, rng.choice(spellings))} == {value}, reply
    for reply in ("x = x", f"{a} = {a}", f"x + {a} = {a} + x", f"x = x + {b}", f"{a} < {b}"):
        assert [done for _, done, _ in values if grade(box(reply), rng.choice(done))] == [], reply
