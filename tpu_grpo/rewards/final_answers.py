"""Finds a text's final answer."""

import unicodedata

import regex

MAX_CHARS = 1000  # in an answer, to bound the work

CHANGES_VALUE = (
    r"(?i:\b(?:or|not|\w+n't|but|except|than|least|most|above|below|(?<!left )over|under|plus|minus|negative"
    r"|twice|times \w+|root|reciprocal|square of|squared|cubed|factorial|half|thirds?|quarters|\w+(?<!mon|g|wid)ths"
    r"|(?:ten|dozen|hundred|thousand|lakh)s?|\w+ill?i?on\w*|mil|menos|moins|nicht|минус|тыс\w*|миллио\w+)\b"
    r"|[负만]|(?=\p{L})\p{Numeric_Type=Numeric})"  # such as 万
)
_SKIP = "(*SKIP)(*FAIL)|"  # what stands before it never matches
_MATH = r"\\(?:text|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\b(?:pi|sqrt|sin|cos|tan|log|ln|mod|and|or)\b"
WORD = rf"(?:{_MATH}){_SKIP}(?<![\da-zA-Z])[a-zA-Z']{{2,}}|\b[aAI](?= \w)|[^\W\d_a-zA-Z\p{{Greek}}]+"
_FORMULA = r"(?s:\$\$[^$]+\$\$|\$[^$\n]*[^\s$]\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])"  # not "$5 or $6"
_BOX = r"\\(?:boxed|fbox) ?(?:(?P<box>\{(?:[^{}]++|(?&box))*+\})|\{.*)"  # closed or not
_TAG = r"<answer>(?P<tag>.*?)(?:</answer>|$)"
_HASHES = r"(?<!#)####(?!#| *(?:\d+\. +)?[a-z]{2,}(?:[ :].*)?\n)"  # not a heading
_LABEL = r"(?<![a-z] (?<!final ))\banswer *:|\bthe (?:final |correct )?answer is\b(?! correct| right) *:?"
_CLAUSE = rf",? (?:because|since|which|as) |(?:[,;] | \()(?!maybe|{CHANGES_VALUE}|{_MATH})[a-z]{{2,}} [\w$](?<=\d.*)"
_NUMBER = r"(?:(?<![\w)%])-)?\p{Sc}?(?:\d+ (?=\d+/\d))?\.?\d+(?:[, ]\d{3}(?!\d))*(?:[.,/]\d+)?(?: ?%)?"
_MORE_THAN_A_NUMBER = r"[a-zA-Z\\^π√]|[(\[].*, .*[)\]]|\d(?: ?[+*\xd7÷]| - )[^=]*$"


def plain_text(text: str) -> str:
    """Without bold, and with ASCII digits, powers and fractions."""
    text = regex.sub(r"(\p{Decomposition_Type=Super}+)|(?<=[\w)])\*\*(\d+|\([^()]*\))", r"^{\1\2}", text)
    text = unicodedata.normalize("NFKC", regex.sub(r"(?=\p{Decomposition_Type=Fraction})", " ", text))
    text = regex.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)
    return text.translate(str.maketrans("\u2212\u2013\u2044\u066b", "--/.")).replace("**", "")


def marked_answer(text: str) -> str | None:
    """What the last adjacent boxes or tags hold, or else what follows the last label."""
    answers, start = [], 0
    for mark in reversed(list(regex.finditer(f"(?is){_BOX}|{_TAG}", text))):
        if regex.search(rf"(?:maybe|perhaps){_SKIP}{WORD}|(?<![_{{])\d", text[mark.end() : start]):
            break
        content = (mark["tag"] or (mark["box"] or "")[1:-1])[: MAX_CHARS + 1]
        answers.append((marked_answer(content) or regex.split(_CLAUSE, content)[0]).strip())
        start = mark.start()
    if answers:
        return ", ".join(dict.fromkeys(reversed(answers)))
    *before, rest = regex.split(f"(?i){_HASHES}|{_LABEL}", text)
    end = rf"{_FORMULA}{_SKIP}\.\s|\n|</\w+>|<\||{_CLAUSE}"
    return regex.split(end, rest.lstrip()[: MAX_CHARS + 1])[0] if before else None


def between_words(text: str) -> list[str]:
    """What may be numbers or formulas."""
    return regex.split(rf"{_FORMULA}{_SKIP}{WORD}|\n|[.:!?] ", text)


def last_value(text: str) -> str:
    """The last number or formula, with up to three words after it."""
    if len(text) > MAX_CHARS:
        text = regex.sub(r"^\S*", "", text[-MAX_CHARS:])
    for part in reversed(between_words(text)):
        value = regex.sub(r"^\W*(?:and|or)\b|\W*\b(?:and|or)\W*$", "", part).strip(", ")
        if regex.search(r"[\d^]|\\[a-z]", value):
            if not regex.search(_MORE_THAN_A_NUMBER, value):
                value = regex.findall(_NUMBER, value)[-1]
            before, _, after = text.rpartition(value)
            if regex.search(rf"{CHANGES_VALUE}(?: (?:of|de|be|equal|to))*[ $]*$", before):
                return ""
            return value + regex.findall(r"^\$?((?:[ /-]?\p{L}+){0,3})", after)[0]
    return text
