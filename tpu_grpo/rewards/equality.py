"""Whether two final answers have the same value."""

from fractions import Fraction
from typing import Any

import regex

from tpu_grpo.rewards.final_answers import MAX_ANSWER_CHARS, WORD
from tpu_grpo.rewards.math_process import MathProcess, is_close

_MATH_VERIFY = MathProcess()
_SPELLINGS: list[tuple[str, Any]] = [  # Other ways to write one value, each with its replacement.
    (r"\\(?:text\w*|mathrm|mbox) ?\{([^{}]*)\}", r" \1"),
    (r"\\?[$€£¥₹]|(?<!\\)\\[()\[\]]|`|\^\{?\\circ\}?|°|\\!\s*|\.\s*$", ""),  # delimiters, currency and degrees
    (r"(?:(?<!\\)\\[, ;]|\s)+", " "),
    (r"^ ?(?:\p{L}[\p{L} ]*(?:: | is | are )|\p{L}*是)?(?:about |approximately |≈|\\approx)? ?", ""),  # a lead-in
    (r"^[-+*/\u00d7(). \d=]+= ?(?=-?[\d./]+ ?$)", ""),  # the sum before its result
    (r"^<([^<>,]*)>$|\\boxed (.*)", r"\1\2"),
    (r"\{,\}", ","),
    (r"(?<![\d.,(\[]|\\\{)\b[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d/)\]])", lambda found: regex.sub("[, ]", "", found[0])),
    (r"^(-?[\d.]+)[eE]([-+]?\d+)\b", r"\1 \\times 10^{\2}"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1"),
    (r" ?(?:\\?%|percent\b)", r"\\%"),
]
_UNIT = (  # A common measure, a word of another script, or any plural noun.
    r"[kcm]?[mgl]|[sh]|sec|min|hr|ft|in|yd|mi|lb|oz|mph|st|nd|rd|th|usd|feet|foot|inch|people|children|(?:wo)?men"
    r"|dollar|cent|second|minute|hour|day|week|month|year|mile|meter|liter|gallon|pound|cup|degree|unit"
    r"|[^a-z\p{Greek}万亿千百]+|(?=\w{4})\w*[aeiou]\w*(?<![su])s"
)
_CHANGES_VALUE = (
    r"\b(?:or|and|not|to|than|least|most|more|less|plus|minus|squared|cubed|factorial|hal(?:f|ves)|thirds?|quarters"
    r"|\w+(?<!mon|leng|wid)ths|(?:dozen|hundred|thousand|\w+illion)s?)\b"
)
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
    # math-verify would read a word as the product of its letters, and "4 5" as a sum.
    both = f"{reference}, {attempt}"
    has_word = any(len(word) > 2 and word != "and" for word in WORD.findall(both))
    is_text = has_word or (reference + attempt).isalpha() or regex.search(r"(?<![\w^{]|\\frac )\d+ \d", both)
    if is_text or reference == attempt or not attempt:
        return bool(attempt) and reference.casefold().split() == attempt.casefold().split()
    return _MATH_VERIFY.equal(reference, attempt)


def _tidy(answer: str) -> str:
    """In one spelling, and without a unit or a remark in brackets after its value."""
    for pattern, replacement in _SPELLINGS:
        answer = regex.sub(pattern, replacement, answer).strip()
    found = regex.fullmatch(r"(.*?[\d})%π]) ?(\p{L}[\p{L} /]*(?:\^\{?[23]\}?|[²³])?|(?<= )\(\p{L}{2}[^()]*\))", answer)
    if not found or regex.search(_CHANGES_VALUE, found[2].lower()):
        return answer
    # A lone letter is a unit only apart from a plain number: 3m and x + 3 m are products.
    shortest = 1 if regex.match(r"[-\d./]+(?: \p{L}|\p{Han})", answer) else 2
    words = regex.findall(rf"\p{{L}}{{{shortest},}}", found[2].lower())
    return found[1] if found[2][0] == "(" or any(regex.fullmatch(_UNIT, word) for word in words) else answer


def _value(number: regex.Match[str]) -> Fraction:
    value = Fraction(number["decimal"] or number["fraction"]) * Fraction(10) ** int(number["power"] or 0)
    return (value + int(number["whole"] or 0)) * (-1 if number["sign"] == "-" else 1)
