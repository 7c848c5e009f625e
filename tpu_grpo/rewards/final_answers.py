"""Finding the final answer in a text, and reading it if it is a plain number."""

import re
from dataclasses import dataclass
from fractions import Fraction

# Bounds the work on degenerate text; no real final answer is longer.
MAX_ANSWER_CHARS = 1000

_NUMBER = re.compile(
    r"""
    (?P<minus>(?<![\w)}%])-)? (?:\\?[$€£¥₹][ ]?(?P<inner_minus>-)?)?
    (?:
        \\[dt]?frac\{(?P<top>-?\d+)\}\{(?P<bottom>0*[1-9]\d*)\}
      | (?:(?P<whole>\d+)[ ])? (?P<numerator>\d+)/(?P<denominator>0*[1-9]\d*)(?![.,]?\d)
      | (?P<decimal>
            (?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+) (?:[eE][-+]?\d{1,3}(?!\d))?
        )
    )
    (?P<percent>[ ]?(?:\\?%|percent\b))?
    """,
    re.VERBOSE | re.ASCII,
)
_UNIT = re.compile(r"(?: +[^\W\d_]{2,}| *\\text\{[^{}\d]*\})*[ .$€£°]*")
# Words after a number that change its value or hedge it.
_NOT_A_UNIT = re.compile(r"\b(?:pi|or|hundred|thousand|million|billion|squared|cubed)\b")
_REMARK = re.compile(
    r"(?<=\d) +(?:\((?!or\b)[a-zA-Z]{2}[^()]*\)|(?:[ck]?m|ft|in)(?:\^[23]|[²³])|(?!pi)(?:[a-z]{2,}|m)/[a-z]+)\.?$"
)
_WRAPPING = re.compile(r"^(?:`(.*)`|<([^<>,]*)>|≈(.*)|(.*?)(?:</\w+>|<\|\w+\|>)+)\.?$")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u202f\u2009])(?=\d{3})")
# The minus sign, the no-break space and full-width characters. NFKC would also turn 2² into 22.
_TO_ASCII = {0x2212: "-", 0xA0: " "} | {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)}
_BOX = re.compile(r"\\(?:boxed|fbox) ?\{")
_HASHES = re.compile(r"(?<!#)####(?!#)\s*([^\n]*)")
# An opening $ touches its formula, and a closing one is not followed by a digit: "$5 or $6" is money.
_FORMULA = re.compile(
    r"\$\$([^$]{1,300})\$\$|\$([^\s$](?:[^$\n]{0,300}[^\s$])?)\$(?!\d)|\\\((.{1,300}?)\\\)|\\\[(.{1,300}?)\\\]",
    re.DOTALL,
)
_LATEX_WORDS = re.compile(r"\\(?:text|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_PROSE = re.compile(r"[^\W\d_]{2}|[:\n]")
# Several lines, a tag, a label, or a word before another word or a number. "3xy", "sin x" and "1 or 2" have none.
_SENTENCE = re.compile(
    r"\n|</?\w+>|[^\W\d_]:|[^\W\d_a-zA-Z]{2}"
    r"|\b(?!(?:or|and|to|mod|pi|sqrt|sin|cos|tan|log|ln)\b)[a-zA-Z]{2,}[,.]? +(?:[\w$€£]|-\d)"
)
_SYMBOLIC = re.compile(r"[a-zA-Z\\^π√]|^[(\[].*,.*[)\]]$")


@dataclass(frozen=True, slots=True)
class Number:
    """An answer that is one plain number."""

    value: Fraction
    percent: bool

    def matches(self, other: "Number") -> bool:
        """As in math-verify, 50% is both 50 and 0.5, and fractions are compared to six decimals."""
        if _close(self.value, other.value):
            return True
        percent, plain = (self, other) if self.percent else (other, self)
        return self.percent != other.percent and _close(percent.value / 100, plain.value)


def _close(a: Fraction, b: Fraction) -> bool:
    return a == b or (not a.is_integer() and not b.is_integer() and round(a, 6) == round(b, 6) != 0)


def final_answer(text: str, is_reference: bool = False) -> str | None:
    r"""The last `\boxed{x}` or `#### x`; without either, the last number or formula."""
    text = _THOUSANDS.sub(",", text.translate(_TO_ASCII).replace("**", "")).strip()
    if marked := [found for found in (_last_box(text), _last_hashes(text)) if found]:
        return max(marked)[1]
    # A completion's "5 + 13" may be an echo of the question, so only a reference is taken whole.
    return _whole(text) if is_reference else _unmarked(text)


def plain_number(answer: str) -> Number | None:
    """The value of an answer that is one number, perhaps after `x =` or with a currency sign or a unit."""
    answer = re.sub(r"^[a-zA-Z] ?= ?|^\+", "", answer.strip())
    match = _NUMBER.match(answer)
    if not match or not _UNIT.fullmatch(answer, match.end()) or _NOT_A_UNIT.search(answer):
        return None
    if match["decimal"]:
        value = Fraction(match["decimal"].replace(",", ""))
    else:
        value = Fraction(int(match["top"] or match["numerator"]), int(match["bottom"] or match["denominator"]))
        value += int(match["whole"] or 0)
    return Number(-value if match["minus"] or match["inner_minus"] else value, bool(match["percent"]))


def _last_box(text: str) -> tuple[int, str] | None:
    """Where the last box ends, and its content."""
    start = max((match.end() for match in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for index in range(start, len(text)):
        depth += (text[index] == "{") - (text[index] == "}")
        if depth == 0:
            return index, text[start:index].strip()
    return None


def _last_hashes(text: str) -> tuple[int, str] | None:
    """Where the last `####` answer starts, and its content."""
    for match in reversed(list(_HASHES.finditer(text))):
        line = match[1].strip()[:MAX_ANSWER_CHARS]
        if plain_number(bare := _bare(line)):
            return match.start(), bare
        # Before the last line, anything but a number is a Markdown heading, such as "#### Step 2".
        if line and match.end() == len(text):
            # "5 or 18", "5 million" and "3:30" do not mean their last number.
            return match.start(), line if _NUMBER.match(line) and "=" not in line else _whole(line) or line
    return None


def _bare(line: str) -> str:
    """Without back-ticks or a closing tag, and without a remark or compound unit after its number."""
    return _REMARK.sub("", _WRAPPING.sub(lambda match: match[match.lastindex or 0].strip(), line))


def _whole(text: str) -> str | None:
    """All of an answer such as "2, 3", "a^2 + 2ab" or "3:30", and the last number or formula of a sentence."""
    bare = _bare(text[-MAX_ANSWER_CHARS:])
    if _SENTENCE.search(_LATEX_WORDS.sub("", bare)) or _FORMULA.search(bare):
        return _unmarked(text)
    return _result_of(bare) if len(text) <= MAX_ANSWER_CHARS else text


def _unmarked(text: str) -> str | None:
    if len(text) > MAX_ANSWER_CHARS:
        # Cut between words, so that the end of a long number is not taken for a number.
        text = "".join(re.split(r"\s", text[-MAX_ANSWER_CHARS:], maxsplit=1)[1:])
    if _SYMBOLIC.search(text) and not _PROSE.search(_LATEX_WORDS.sub("", text)) and not _FORMULA.search(text):
        return _result_of(text)
    number = next(reversed(list(_NUMBER.finditer(text))), None)
    formula = next(reversed(list(_FORMULA.finditer(text))), None)
    if formula:
        content = formula[formula.lastindex or 0].strip()
        # In "so 5 is the value of $x$", the formula only names the unknown.
        if not number or (formula.end() >= number.end() and len(content) > 1):
            return _result_of(content)
    return number[0] if number else None


def _result_of(formula: str) -> str:
    before, _, result = formula.rpartition("=")
    return result.strip() if plain_number(result) and not re.search(r",|\bor\b|\band\b", before) else formula
