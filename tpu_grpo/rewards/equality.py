"""Compares two final answers. Each is a value, perhaps with a name before it and a unit after it."""

import unicodedata
from typing import Any

import regex

from tpu_grpo.rewards.final_answers import CHANGES_VALUE, MAX_CHARS, OTHER_SCRIPT, WORD, between_words
from tpu_grpo.rewards.math_process import MathProcess, terms

_MATH = MathProcess()
_ROOTS = {"√": r"\sqrt", "∛": r"\sqrt[3]", "∜": r"\sqrt[4]"}
_UPRIGHT = "~"  # marks where \text began, which is a unit whatever it says
_CHOICE_TEXT = rf" (?!\W*{CHANGES_VALUE}|.*\b[A-J]\b).*"  # that names no other choice
_NOT_IN_A_LIST = r"(?<![\d.,(\[]|\\\{)"

_SPELLINGS: dict[str, tuple[str, Any]] = {  # Applied in order. Each gives one spelling to what has several.
    "delimiters and layout": (r"(?<!\\)\\[()\[\]]|`|\\!\s*|\\(?:left|right|displaystyle)\b|[.。]\s*$", ""),
    "spaces": (r"(?:(?<!\\)\\[, ;]|\\q?quad|[\s~])+", " "),
    "degrees": (r"\^\{?\\circ\}?", "°"),
    "$5 is 5$": (r"^\\?(\p{Sc})([\d.,]+)$", r"\2\1"),
    "5$ is 5 dollar": (r"(?<=^[-\d.,]+) ?\\?([%°\p{Sc}])$", lambda x: " " + unicodedata.name(x[1], "?").split()[0]),
    "other signs": (r"\\?[%\p{Sc}\p{So}]", ""),
    "an upright constant, or bold": (r"\\(?:mathrm|text)\{([deij])\}|\\mathbf\{(.*?)\}", r"\1\2"),
    "other upright text": (r"\\(?:text\w*|mathrm|mbox) ?\{ ?([^{}]*?) ?\} ?", rf" {_UPRIGHT}\1 "),
    "<5> and *5*": (r"^[<*]([^<>,]*)[>*]$", r"\1"),
    "= 5, and x in a set": (rf"^(?:[{_UPRIGHT}=≈]|\\boxed |\w ?\\in\b)+", ""),
    "B) 36 is B": (rf"^\(?([A-J]|[a-e](?=\)))[).:](?:{_CHOICE_TEXT})?$", r"\1"),
    "0{,}25": (r"(?<=\b0)\{,\}|\{,\}(?!\d{3}\b)", "."),
    "1{,}000": (r"\{,\}", ","),
    "1,000": (rf"{_NOT_IN_A_LIST}\b[1-9]\d{{0,2}}(?:[, ]\d{{3}})+(?![\d/)\]])", lambda x: regex.sub("[, ]", "", x[0])),
    "02.50": (r"(?<=\d)\.0+\b|(?<=\.\d+)0+\b|^0+(?=\d)", ""),
    "2e5 and 2*10^5": (r"(?<=(?:^|= ?)-?[\d.]+)(?:e| ?(?:\\times|\\cdot|[\xd7*]) ?10\^)\{?([-+]?\d+)\}?", r"E\1"),
    "frac12": (r"\\\w?frac ?(?|(\d)|\{(\d+)\}) ?(?|(\d)|\{(\d+)\})", r"\\frac{\1}{\2}"),
    "3 ÷ 4": (r"\\div\b|÷", "/"),
    "1 1/2": (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    "√2": (r"([√∛∜])([\d.]+|\w|[({].*?[)}])", lambda x: f"{_ROOTS[x[1]]}{{{x[2]}}}"),
    "names without a backslash": (r"(?<![\\a-zA-Z])(pi|sin|cos|tan|log|ln)\b", r"\\\1"),
    "the reals": (r"\\mathbb\{R\}", "(-∞,∞)"),
    "infinity": ("∞", r"\\infty "),
    "about": (r"\\approx", "≈"),
    "a decimal after the exact value": (r"(?<=\d.*) ?≈ ?-?[\d.]+$", ""),
    "3(4) is a product": (r"(?<=[\d)])(?<![_^]\d)(?=\(\d)", "*"),
}

_LETTER = r"(?:\p{L}|\\[a-z]+)(?:_\w|_\{.+?\})?"
_ARGUMENT = r"'*[(\[][^()+-]+[)\]](?! ?= ?0$)"  # P(A) = 1 is a name, and f(x) = 0 an equation
_SEGMENT, _SHAPE = r"\|?[A-Z]{2,}\|?", r"m?\\(?:\w*angle|overline) ?\{?[A-Z]+\}?"
_WORDS, _LETTERS = r"\p{L}{4}[\p{L} ]*", r"\(\w(?:, ?\w)+\)"  # Total, and (x, y)
_NAME = rf"(?:{_LETTER}(?:{_ARGUMENT})?|{_SEGMENT}|{_SHAPE}|{_WORDS}|{_LETTERS})"

# Outside \text, letters after a number may be a product: 2 ab, 4 m n, 2 sinx.
_ABBREVIATION = r"(?:[kcm]m|kg|ml|hr|ft|yd|lb|oz|mi|in|mph|st|nd|rd|th|[AP]M|[ap]m)s?\b"
_LONE_LETTER = r"(?<=^[-\d.,/]+ )[mglshJNVW](?=$|[/^]| ?\\cdot| [a-z]{3})"
_NOUN = r"(?<= )(?![a-d]+$|(?:sin|cos|tan|log)\w?\b)(?=[a-z]*[aeiouA-Z])(?:\p{L}{3}|\p{L}{1,2} \p{L}{3}|I )"
_UNIT_STARTS = f"{_UPRIGHT}|{_ABBREVIATION}|{_LONE_LETTER}|{_NOUN}|{OTHER_SCRIPT}"
_AFTER_A_NUMBER = r"(?<=[\d\\].*[^\\a-zA-Z]|\d)"
_UNIT = rf"{_AFTER_A_NUMBER}(?:{_UNIT_STARTS})(?:[\p{{L}}'/{_UPRIGHT} ]|\\cdot|\^\{{?-?\d\}}?)*+$"
_SHORT_UNITS = {
    "kilo": "k",
    "centi": "c",
    "milli": "m",
    "met(?:er|re)": "m",
    "gram": "g",
    "lit(?:er|re)": "l",
    "h(?:ou)?r": "h",
    "minute": "min",
    "sec(?:ond)?": "s",
    "f(?:ee|oo)t": "ft",
    "inche?": "in",
    "yard": "yd",
    "mile": "mi",
    "pound": "lb",
    "ounce": "oz",
    "mph": "mi/h",
    " per ": "/",
    r" +(?=[/^])|(?<=/) +": "",
    r"sq(?:uare)? (\w+)": r"\1^2",
    r"cubic (\w+)": r"\1^3",
}
_RELATION = r"[=<>≤≥]|\\[lgn]eq?\b"
_MISREAD = r"'|\\prime|\d:\d\d\b|\d_"  # by the parser: y', 3:30 and 52_8


def same_value(reference: str, attempt: str, question: str) -> bool:
    """False also if the attempt is not worked out, or is copied from the question."""
    if max(len(reference), len(attempt)) > MAX_CHARS:
        return False
    (a, unit_a), (b, unit_b) = _split_unit(reference), _split_unit(attempt)
    if "." in b:  # A row's 12,5 is then a decimal, as in much of Europe.
        a = regex.sub(r"(?<=(?:^|= ?)-?\d+),(?=\d+$)", ".", a)
    (name_a, value_a), (name_b, value_b) = _split_name(a), _split_name(b)
    *steps, result = regex.split(" ?= ?", value_b)
    if "=" not in value_a and all(terms(step) != terms(result) and _MATH.equal(step, result) for step in steps):
        value_b = result  # of a true calculation, such as 9*2=18
    names_count = (name_a and name_b) or regex.search(_RELATION, value_a + value_b)
    if name_a == name_b or not names_count:
        a, b = value_a, value_b
    units_agree = all(word_a == word_b for word_a, word_b in zip(unit_a, unit_b, strict=False))
    if not (b and units_agree and _equal(a, b)):
        return False
    return terms(value_a) == terms(value_b) or not _is_copied(b, a, question)


def _is_copied(attempt: str, reference: str, question: str) -> bool:
    """Whether the attempt is a formula of the question, or still holds a sum of it that the reference does not."""
    spelt = r"[\s{}]*".join(map(regex.escape, _compact(attempt)))
    if regex.search(rf"(?<![a-zA-Z\d]){spelt}(?![a-zA-Z\d])", question):
        return True
    sides = (side for text in between_words(question) for side in [text, *regex.split("[=$]| and | or ", text)])
    for formula in dict.fromkeys(_split_unit(side[:MAX_CHARS])[0] for side in sides):
        is_a_sum = "" in terms(formula) and "=" not in reference
        if is_a_sum and _compact(formula) in _compact(attempt) and _compact(formula) not in _compact(reference):
            return True
        if terms(formula) == terms(attempt) and _equal(formula, attempt):
            return True
    return False


def _compact(formula: str) -> str:
    return regex.sub(r"[\s{}]", "", formula)


def _split_unit(answer: str) -> tuple[str, list[str]]:
    """The answer in one spelling, and the words of its unit."""
    for pattern, replacement in _SPELLINGS.values():
        answer = regex.sub(pattern, replacement, answer).strip()
    found = regex.search(_UNIT, answer)
    unit = found[0] if found and not regex.search(CHANGES_VALUE, found[0]) else ""
    words = regex.sub(rf"[{_UPRIGHT}{{}}]|(?<=\w\w)s\b", "", unit.lower())  # without plurals
    for long, short in _SHORT_UNITS.items():
        words = regex.sub(long, short, words)
    return " ".join(answer.removesuffix(unit).replace(_UPRIGHT, " ").split()), words.split()


def _split_name(answer: str) -> tuple[str, str]:
    """The name and the value. Several values of one name are a list, and those of several names a tuple."""
    parts = regex.split(rf"(?:,? and |,? or |, ?)(?={_NAME} ?=)", answer)
    named = sorted(found.groups() for part in parts if (found := regex.fullmatch(rf"({_NAME}) ?[=≈] ?(.+)", part)))
    names, values = list(dict(named)), ", ".join(value for _, value in named)
    is_an_equation = any(name in regex.findall(_LETTER, value) for name, value in named)  # x = 2x - 1
    if len(named) < len(parts) or is_an_equation or len(names) not in (1, len(named)):
        return "", answer
    return (names[0], values) if len(names) == 1 else (f"({','.join(names)})", f"({values})")


def _equal(a: str, b: str) -> bool:
    if a.isdecimal() and b.isdecimal():
        return int(a) == int(b)
    is_prose = any(regex.search(WORD, each) and not regex.search(r"[-+*/^=\\]", each) for each in (a, b))

    def spelt(text: str) -> str:
        text = text.casefold() if is_prose or text.isalpha() else text
        return regex.sub(r"(?<!\d) | (?!\d)|(?<=_)\{(\d+)\}", r"\1", text)  # Only a space between digits counts.

    return spelt(a) == spelt(b) or (not is_prose and not regex.search(_MISREAD, f"{a} {b}") and _MATH.equal(a, b))
