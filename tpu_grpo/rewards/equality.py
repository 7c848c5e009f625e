"""Compares answers: values, each with an optional name and unit."""

import unicodedata

import regex

from tpu_grpo.rewards.final_answers import CHANGES_VALUE, MAX_CHARS, WORD, between_words
from tpu_grpo.rewards.math_process import MathProcess, terms

_MATH = MathProcess()
_SPELLINGS = [
    (r"(?<!\\)\\[()\[\]]|`|\\!\s*|\\(?:left|right|displaystyle)\b|[.。]\s*$", ""),  # layout
    (r"(?:(?<!\\)\\[, ;]|\\q?quad|[\s~])+", " "),
    (r"\^\{?\\circ\}?", "°"),
    (r"^\\?(\p{Sc})([\d.,]+)$", r"\2\1"),  # $5, 5$, 5 dollar
    (r"(?<=^[-\d.,]+) ?\\?([%°\p{Sc}])$", lambda x: " " + unicodedata.name(x[1]).split()[0]),
    (r"\\?[%\p{Sc}\p{So}]|\\(?:mathrm|text)\{([deij])\}|\\mathbf\{(.*?)\}", r"\1\2"),  # signs, fonts
    (r"\\(?:text\w*|mathrm|mbox) ?\{ ?([^{}]*?) ?\} ?", r" ~\1 "),  # ~ starts upright text
    (r"^[<*]([^<>,]*)[>*]$|^(?:[~=≈]|\\boxed |\w ?\\in\b)+", r"\1"),  # <5>, = 5, x \in
    (rf"^\(?([A-J]|[a-e](?=\)))[).:](?: (?!\W*{CHANGES_VALUE}|.*\b[A-J]\b).*)?$", r"\1"),  # B) 36
    (r"\{,\}", ","),
    (r"(?<![\d.,(\[]|\\\{)\b[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d/)\]])", lambda x: regex.sub("[, ]", "", x[0])),  # 1,000
    (r"(?<=\d)\.0+\b|(?<=\.\d+)0+\b|^0+(?=\d)", ""),  # 02.50
    (r"(?<=(?:^|= ?)-?[\d.]+)(?:e| ?(?:\\times|\\cdot|[\xd7*]) ?10\^)\{?([-+]?\d+)\}?", r"E\1"),  # 2e5
    (r"(?|\\\w?frac ?(\d) ?(\d)|(?<=\d) (\d+)/(\d+))", r"\\frac{\1}{\2}"),  # \frac12 and 1 1/2
    (r"([√∛∜])([\d.]+|\w|[({].*?[)}])", lambda x: rf"\sqrt{['', '[3]', '[4]']['√∛∜'.index(x[1])]}{{{x[2]}}}"),
    (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1"),
    (r"\\mathbb\{R\}", "(-∞,∞)"),
    ("∞", r"\\infty "),
    (r"\\approx", "≈"),
    (r"(?<=[\d)])(?<![_^]\d)(?=\(\d)", "*"),  # 3(4)
]
_LETTER = r"(?:\p{L}|\\[a-z]+)(?:_\w|_\{.+?\})?"
_ARGUMENT = r"'*[(\[][^()+-]+[)\]](?! ?= ?0$)"  # f(x) = 0 is an equation
_GEOMETRY = r"\|?[A-Z]{2,}\|?|m?\\(?:\w*angle|overline) ?\{?[A-Z]+\}?"
_NAME = rf"(?:{_LETTER}(?:{_ARGUMENT})?|{_GEOMETRY}|\p{{L}}{{4}}[\p{{L}} ]*|\(\w(?:, ?\w)+\))"  # Total, (x, y)
_MEASURE = r"(?:[kcm]m|kg|ml|hr|ft|yd|lb|mph|st|nd|rd|th)s?\b|(?<=^[-\d.,/]+ )[mglshJNVW]\b"
_NOUN = r"(?<= )(?![a-d]+$)(?=[a-z]*[aeiouA-Z])\p{L}[\p{L} ]|[^\W\d_a-zA-Z\p{Greek}]"  # not xy or ab
_UNIT = rf"(?<=[\d\\].*[^\\a-zA-Z]|\d)(?:~|{_MEASURE}|{_NOUN})(?:[\p{{L}}'/~ ]|\\cdot|\^\{{?-?\d\}}?)*+$"
_INITIALS = r"(?|(k)ilo|(c)enti|(m)illi|(m)et[er]+|(g)ram|(l)it[er]+|(h)o?u?r|(min)ute|(s)ec(?:ond)?)s?"
_SPACING = r"(?<!\d) | (?!\d)|(?<=_)\{(\d+)\}"
_RELATION = r"[=<>≤≥]|\\[lgn]eq?\b"
_DECIMAL_COMMA = r"(?<=(?:^|= ?)-?\d+),(?=\d+$)"


def same_value(reference: str, attempt: str, question: str) -> bool:
    """False also if the attempt is unfinished, or copied from the question."""
    if max(len(reference), len(attempt)) > MAX_CHARS:
        return False
    (a, unit_a), (b, unit_b) = _split_unit(reference), _split_unit(attempt)
    b = regex.sub(_DECIMAL_COMMA, ".", b)
    a = regex.sub(_DECIMAL_COMMA, ".", a) if "." in b else a
    (name_a, value_a), (name_b, value_b) = _split_name(a), _split_name(b)
    *steps, result = regex.split(" ?= ?", value_b)
    if "=" not in value_a and all(terms(x) != terms(result) and _MATH.equal(x, result) for x in steps):  # 9*2=18
        value_b = result
    if name_a == name_b or not ((name_a and name_b) or regex.search(_RELATION, value_a + value_b)):
        a, b = value_a, value_b
    if not b or not all(map(str.__eq__, unit_a, unit_b)) or not _equal(a, b):
        return False
    given = (side for text in between_words(question) for side in [text, *regex.split("[=$]| and | or ", text)])
    return terms(value_a) == terms(value_b) or terms(b) not in (terms(_split_unit(x[:MAX_CHARS])[0]) for x in given)


def _split_unit(answer: str) -> tuple[str, list[str]]:
    for pattern, replacement in _SPELLINGS:
        answer = regex.sub(pattern, replacement, answer).strip()
    found = regex.search(_UNIT, answer)
    unit = found[0] if found and not regex.search(CHANGES_VALUE, found[0]) else ""
    words = regex.sub(rf"{_INITIALS}|[~{{}}]|(?<=\w\w)s\b| +(?=[/^])|(?<=/) +", r"\1", unit.lower()).split()
    return " ".join(answer.removesuffix(unit).replace("~", " ").split()), words


def _split_name(answer: str) -> tuple[str, str]:
    """Values of one name are a list, and of several a tuple."""
    parts = regex.split(rf"(?:,? and |,? or |, ?)(?={_NAME} ?=)", answer)
    named = sorted(x.groups() for part in parts if (x := regex.fullmatch(rf"({_NAME}) ?[=≈] ?(.+)", part)))
    if len(named) < len(parts) or any(name in regex.findall(_LETTER, value) for name, value in named):
        return "", answer
    names, values = ",".join(dict(named)), ", ".join(value for _, value in named)
    return (f"({names})", f"({values})") if len(dict(named)) > 1 else (names, values)


def _equal(*pair: str) -> bool:
    if all(map(str.isdecimal, pair)):
        return int(pair[0]) == int(pair[1])
    is_prose = any(regex.search(WORD, x) and not regex.search(r"[-+*/^=\\]", x) for x in pair)
    a, b = (regex.sub(_SPACING, r"\1", x.casefold() if is_prose or x.isalpha() else x) for x in pair)
    misread = regex.search(r"'|\\prime|\d:\d\d\b|\d_", f"{a} {b}")  # by the parser: y', 3:30, 52_8
    return a == b or (not (is_prose or misread) and _MATH.equal(*pair))
