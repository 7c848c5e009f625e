"""Whether two final answers have the same value."""

from fractions import Fraction
from typing import Any

import regex

from tpu_grpo.rewards.final_answers import MAX_ANSWER_CHARS, WORD
from tpu_grpo.rewards.math_process import MathProcess, is_close

_MATH_VERIFY = MathProcess()
_CHANGES_VALUE = (
    r"(?i:\b(?:or|and|not?|to|than|but|except|least|most|maybe|plus|minus|negative|twice|root|log|over|under"
    r"|squared|cubed|half|halves|factorial|thirds?|quarters|\w+(?<!mon|leng|wid)ths|north|south|east|west"
    r"|(?:ten|dozen|hundred|thousand|lakh|\w+illion)s?)\b)"
)
_WORDS = rf"(?:(?!{_CHANGES_VALUE})\p{{L}}[\p{{L}}'\u2019]*+[ ,/]?)"  # one word that leaves a value as it is
_LEAD_IN = rf"^(?:{_WORDS}{{2,}}?(?<= )|\p{{L}}+: |\p{{Han}}*是|\p{{L}}{{4}}[\p{{L}} ]*= ?|about |approximately |≈ ?)"
_UNIT = (  # A common measure, or any plural noun.
    rf"(?!{_CHANGES_VALUE})"
    r"(?:[kcm]?m|k?g|m?l|[sh]|sec|min|hr|ft|in|yd|mi|lb|oz|mph|st|nd|rd|th|feet|foot|inch|people|children|(?:wo)?men"
    r"|dollar|cent|second|minute|hour|day|week|month|year|mile|meter|liter|gallon|pound|cup|degree|unit"
    r"|old|left|each|total|[个元米岁天人]|(?=\w{4})\w*[aeiou]\w*(?<![su])s)(?:\^\{?[23]\}?|[²³])?"
)
_SPELLINGS: list[tuple[str, Any]] = [  # Other ways to write one value, each with its replacement.
    (r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]]|`|\^\{?\\circ\}?|\p{So}|\\!\s*|[.。]\s*$", ""),  # delimiters, currency, degrees
    (r"(?:(?<!\\)\\[, ;]|\\q?quad|\s)+", " "),
    (rf"(?<=[\d}})])\ ?\\(?:text|mathrm|mbox) ?\{{ ?{_WORDS}+\}}(?:\^\{{?[23]\}}?)?$", ""),  # a unit that LaTeX marks
    (r"\\(?:text\w*|mathrm|mbox) ?\{ ?([^{}]*?) ?\} ?", r" \1 "),
    (r"^[<*]([^<>,]*)[>*]$|\\boxed (.*)", r"\1\2"),
    (rf"{_LEAD_IN}(?=-?\d|\\)", ""),
    (r"^(?:[-+*/\u00d7(). \d=]|\\times)+= ?(?=-?[\d./]+$)", ""),  # the sum before its result
    (r"\{,\}", ","),
    (r"(?<![\d.,(\[]|\\\{)\b[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d/)\]])", lambda found: regex.sub("[, ]", "", found[0])),
    (r"^(-?[\d.]+)[eE]([-+]?\d+)\b", r"\1 \\times 10^{\2}"),
    (r" ?(?:\\?%|percent\b)", r"\\%"),
    # After a plain number: words that end in a unit, the rest of a sentence, or a remark. 3m is a product.
    (rf"(?i)^(-?[\d./ ]*\d(?:\\%)?)(?: {_WORDS}*?\b|(?![a-z]\b)){_UNIT}$", r"\1"),
    (rf"^(-?[\d./]+) (?:(?:{_WORDS}(?<=\W|$)){{4,}}|\((?:{_WORDS}(?<= )){{2}}[^()]*\))$", r"\1"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1"),
    (r"(?<=[\d)])(?<![_^]\d)(?=\(\d)", r" \\cdot "),
]
_PLAIN_NUMBER = regex.compile(
    r"(?P<sign>[-+]?) ?(?:(?P<decimal>\d+\.?\d*|\.\d+)"
    r"(?: ?(?:\\times|\\cdot|[\u00d7*]) ?10\^\{?(?P<power>[-+]?\d{1,3})\}?)?"
    r"|(?:(?P<whole>\d+) )?(?P<fraction>\d+/0*[1-9]\d*))(?P<percent>\\%)?",
    regex.ASCII,
)


def same_value(reference: str, attempt: str) -> bool:
    """Plain numbers and words are compared here, and all else by math-verify."""
    if max(len(reference), len(attempt)) > MAX_ANSWER_CHARS:
        return False
    reference, attempt = _tidy(reference), _tidy(attempt)
    with_point = regex.sub(r"^(-?\d+),(\d+)$", r"\1.\2", reference)  # Much of Europe writes 12.5 as 12,5.
    a, b = _PLAIN_NUMBER.fullmatch(with_point), _PLAIN_NUMBER.fullmatch(attempt)
    if a and b:  # As in math-verify, 50% is both 50 and 0.5.
        rounded, one_is_percent = "." in a[0] + b[0], a["percent"] != b["percent"]
        shares = [_value(number) / (100 if number["percent"] else 1) for number in (a, b)]
        return is_close(_value(a), _value(b), rounded) or (one_is_percent and is_close(shares[0], shares[1], rounded))
    is_text = (reference + attempt).isalpha() or _is_text(reference) or _is_text(attempt)
    if is_text or reference == attempt or not attempt:
        spelt = [regex.sub("[{}]", "", answer).casefold().split() for answer in (reference, attempt)]
        return bool(attempt) and spelt[0] == spelt[1]
    return _MATH_VERIFY.equal(reference, attempt)


def _tidy(answer: str) -> str:
    for pattern, replacement in _SPELLINGS:
        answer = regex.sub(pattern, replacement, answer).strip()
    return answer


def _is_text(answer: str) -> bool:
    """math-verify reads a word as a product of letters, "4 5" as a sum, 3:30 as a ratio, and 52_8 as 52."""
    is_prose = any(len(word) > 2 for word in WORD.findall(answer)) and not regex.search(r"[-+*/^=\\]", answer)
    return is_prose or bool(regex.search(r"(?<![\w^{]|\\frac )\d+ \d|\d:\d\d\b|\d_", answer))


def _value(number: regex.Match[str]) -> Fraction:
    value = Fraction(number["decimal"] or number["fraction"]) * Fraction(10) ** int(number["power"] or 0)
    return (value + int(number["whole"] or 0)) * (-1 if number["sign"] == "-" else 1)
