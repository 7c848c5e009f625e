"""Finds a text's final answer. docs/data-and-rewards.md states the rules."""

import unicodedata

import regex

MAX_ANSWER_CHARS = 1000  # Bounds the work on degenerate text.

CHANGES_VALUE = (
    r"(?i:\b(?:or|not|never|maybe|but|except|than|least|most|above|below|over|under|plus|minus|negative|twice"
    r"|times \w+|root|reciprocal|square of|squared|cubed|factorial|half|halves|thirds?|quarters|\w+(?<!mon|g|wid)ths"
    r"|(?:ten|dozen|hundred|thousand|lakh|\w+illion)(?:s|en)?|mil|millones|menos|moins|nicht|минус|тыс\w*)\b"
    r"|负|(?=\p{L})\p{Numeric_Type=Numeric})"  # such as 万
)
_LATEX = r"\\(?:text|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\b(?:pi|sqrt|sin|cos|tan|log|ln|mod|and|or)\b"
WORD = rf"(?:{_LATEX})(*SKIP)(*FAIL)|(?<![\da-zA-Z])[a-zA-Z']{{2,}}|\b[aAI](?= \w)|[^\W\d_a-zA-Z\p{{Greek}}]+"
_FORMULA = r"(?s:\$\$[^$]+\$\$|\$[^$\n]*[^\s$]\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])"  # "$5 or $6" is money
_BOX = r"\\(?:boxed|fbox) ?(?:(?P<box>\{(?:[^{}]++|(?&box))*+\})|\{.*)"  # or one left open
_TAG = r"<answer>(?P<tag>.*?)(?:</answer>|$)"
_HASHES = r"(?<!#)####(?!#| *(?:\d+\. +)?[a-z]{2,}(?:[ :][^\n]*)?\n)"  # but not a heading
_LABEL = r"(?<!(?<!final)(?<=[a-z]) )\banswer *:|\bthe (?:final |correct )?answer is\b(?! correct| right\b) *:?"
_NEW_CLAUSE = rf",? (?:because|since|which) |(?:[,;] | \()(?!{CHANGES_VALUE}|{_LATEX})[a-z]{{2,}} [\w$](?<=\d.*)"
_NUMBER = r"(?:(?<![\w)%])-)?\p{Sc}?(?:\d+ (?=\d+/\d))?\.?\d+(?:[, ]\d{3}(?!\d))*(?:[.,/]\d+)?(?: ?[%°])?"
_MORE_THAN_A_NUMBER = r"[a-zA-Z\\^π√]|[(\[].*, .*[)\]]|\d(?: ?[+*\xd7÷]| - )[^=]*$"


def plain_text(text: str) -> str:
    """Without bold marks, and with Unicode's digits, powers and fractions in ASCII."""
    text = regex.sub(r"\p{Decomposition_Type=Super}+|(?<=[\w)])\*\*(\d+)", lambda x: f"^{{{x[1] or x[0]}}}", text)
    text = unicodedata.normalize("NFKC", regex.sub(r"(?=\p{Decomposition_Type=Fraction})", " ", text))
    text = regex.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    return text.translate(str.maketrans("\u2212\u2013\u2044", "--/")).replace("**", "")


def marked_answer(text: str) -> str | None:
    """What the last boxes or tags hold, or else what follows the last label. None without a mark."""
    answers, start = [], None
    for mark in reversed(list(regex.finditer(f"(?is){_BOX}|{_TAG}", text))):
        if start and regex.search(rf"(?!maybe|perhaps)\b(?:{WORD}|\d(?<![_{{].))", text[mark.end() : start]):
            break  # It is not adjacent to those after it.
        content = (mark["tag"] or (mark["box"] or "")[1:-1])[: MAX_ANSWER_CHARS + 1]
        answers.append((marked_answer(content) or regex.split(_NEW_CLAUSE, content)[0]).strip())
        start = mark.start()
    if answers:
        return ", ".join(dict.fromkeys(reversed(answers)))
    *before, rest = regex.split(f"(?i){_HASHES}|{_LABEL}", text)
    end = rf"{_FORMULA}(*SKIP)(*FAIL)|\.\s|\n|</\w+>|<\||{_NEW_CLAUSE}"
    return regex.split(end, rest.lstrip()[: MAX_ANSWER_CHARS + 1])[0] if before else None


def between_words(text: str) -> list[str]:
    """The stretches that may be numbers or formulas."""
    return regex.split(rf"{_FORMULA}(*SKIP)(*FAIL)|{WORD}|\n|[.:!?] ", text)


def last_value(text: str) -> str:
    """The last number or formula and up to three words after it, unless the words before it change it."""
    if len(text) > MAX_ANSWER_CHARS:  # Cut between words, never inside a number.
        text = text[-MAX_ANSWER_CHARS:].partition(" ")[2]
    for stretch in reversed(between_words(text)):
        if regex.search(r"[\d^]|\\[a-z]", stretch):
            value = regex.sub(r"^\W*(?:and|or)\b|\W*\b(?:and|or)\W*$", "", stretch).strip(", ") or stretch
            if not regex.search(_MORE_THAN_A_NUMBER, value):
                value = regex.findall(_NUMBER, value)[-1]
            before, _, after = text.rpartition(value)
            if regex.search(rf"{CHANGES_VALUE}(?: (?:of|de|be|equal|to))* ?$", before):
                return ""
            return value + regex.findall(r"^(?:[ /]?\p{L}+){0,3}", after)[0]
    return text
