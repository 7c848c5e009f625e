"""Finds a text's final answer. docs/data-and-rewards.md states the rules."""

import unicodedata

import regex

MAX_CHARS = 1000  # Bounds the work on degenerate text. No real final answer is longer.

# The words that make a neighbouring number another value: "not 3", "3 million".
_BEFORE_A_VALUE = (
    r"(?i:\b(?:not|\w+n't|than|minus|negative|twice|half|root|reciprocal|square of|menos|moins|nicht|минус)\b|负)"
)
_SCALE = r"(?:ten|dozen|hundred|thousand|lakh)s?|\w+ill?i?on\w*|mil|тыс\w*|миллио\w+"
_PARTS = r"thirds|third(?! \w)|quarters of|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
_OPERATION = r"and a half|plus|minus|times (?!a |per |each )\w+|squared|cubed|factorial"
_NUMERAL = r"만|(?=\p{L})\p{Numeric_Type=Numeric}"  # a letter that is a number, such as 万
_AFTER_A_VALUE = rf"(?i:\b(?:or|{_SCALE}|{_PARTS}|{_OPERATION})\b|{_NUMERAL})"
_BOUND = r"(?i:\b(?:but|except|least|most|above|below|(?<!left )over|under)\b)"
CHANGES_VALUE = f"(?:{_BEFORE_A_VALUE}|{_AFTER_A_VALUE}|{_BOUND})"

_SKIP = "(*SKIP)(*FAIL)|"  # In `a{_SKIP}b`, b is never found inside an a.
_MATH_WORD = r"\\(?:text|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|\b(?:pi|sqrt|sin|cos|tan|log|ln|mod|and|or)\b"
_ENGLISH_WORD = r"(?<![\da-zA-Z])[a-zA-Z']{2,}|\b[aAI](?= \w)"
OTHER_SCRIPT = r"[^\W\d_a-zA-Z\p{Greek}]"
WORD = rf"(?:{_MATH_WORD}){_SKIP}{_ENGLISH_WORD}|{OTHER_SCRIPT}+"
_IN_DOLLARS = r"\$\$[^$]+\$\$|\$[^$\n]*[^\s$]\$(?!\d)"  # but "$5 or $6" is money
_FORMULA = rf"(?s:{_IN_DOLLARS}|\\\(.+?\\\)|\\\[.+?\\\])"

_BOX = r"\\(?:boxed|fbox) ?(?:(?P<box>\{(?:[^{}]++|(?&box))*+\})|\{.*)"  # One that is never closed holds nothing.
_TAG = r"<answer>(?P<tag>.*?)(?:</answer>|$)"
_HEADING = r" *(?:\d+\. +)?[a-z]{2,}(?:[ :].{0,200})?\n"  # a word, with lines below it
_HASHES = rf"(?<!#)####(?!#|{_HEADING})"
_ANSWER_COLON = r"(?<![a-z] (?<!final ))\banswer *:"  # "Final answer:", but not "to answer:"
_ANSWER_IS = r"\bthe (?:final |correct )?answer is\b(?! correct| right) *:?"

_HEDGE = "maybe|perhaps|possibly|else|otherwise|if"
_REASON = r",? (?:because|since|which|as) "
_REMARK = rf"(?:[,;] | \()(?!{_HEDGE}|{CHANGES_VALUE}|{_MATH_WORD})[a-z]{{2,}} [\w$](?<=\d.*)"  # "18, so she..."
_NEW_CLAUSE = f"{_REASON}|{_REMARK}"
_END_OF_SENTENCE = rf"{_FORMULA}{_SKIP}\.\s|\n|</\w+>|<\||{_NEW_CLAUSE}"

_SIGN, _WHOLE_PART, _THOUSANDS = r"(?:(?<![\w)%])-)?", r"(?:\d+ (?=\d+/\d))?", r"(?:[, ]\d{3}(?!\d))*"
_NUMBER = rf"{_SIGN}\p{{Sc}}?{_WHOLE_PART}\.?\d+{_THOUSANDS}(?:[.,/]\d+)?(?: ?%)?"
_DECIMAL_COMMA = r"(?<=^-?\d+),(?=(?:\d\d?|\d{4,})(?: |$))"  # In prose, 12,5 is 12.5.
_TUPLE, _SUM_WITH_NO_RESULT = r"[(\[].*, .*[)\]]", r"\d(?: ?[+*\xd7÷]| - )[^=]*$"
_MORE_THAN_A_NUMBER = rf"[a-zA-Z\\^π√]|{_TUPLE}|{_SUM_WITH_NO_RESULT}"


def plain_text(text: str) -> str:
    """Without bold, and with digits, powers and fractions in ASCII, by Unicode's own tables."""
    text = regex.sub(r"\p{Decomposition_Type=Super}+", r"^{\g<0>}", text)  # or NFKC would make 22 of 2²
    text = regex.sub(r"(?<=[\w)])\*\*(\d+|\([^()]*\))", r"^{\1}", text).replace("**", "")
    text = regex.sub(r"(?=\p{Decomposition_Type=Fraction})", " ", text)  # and 11/2 of 1½
    text = unicodedata.normalize("NFKC", text).translate(str.maketrans("\u2212\u2013\u2044\u066b", "--/."))
    return regex.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0], "?")), text)


def marked_answer(text: str) -> str | None:
    """What the last adjacent boxes or tags hold, or else what follows the last label. None if there is no mark."""
    marks = list(regex.finditer(f"(?is){_BOX}|{_TAG}", text))
    if not marks:
        *before, rest = regex.split(f"(?i){_HASHES}|{_ANSWER_COLON}|{_ANSWER_IS}", text)
        return regex.split(_END_OF_SENTENCE, rest.lstrip()[: MAX_CHARS + 1])[0] if before else None
    answers, start = [], marks[-1].end()
    for mark in reversed(marks):
        if regex.search(rf"(?:{_HEDGE}){_SKIP}{WORD}|(?<![_{{])\d", text[mark.end() : start]):
            break  # Words or numbers part it from the answers after it.
        content = (mark["tag"] or (mark["box"] or "")[1:-1])[: MAX_CHARS + 1]
        answers.append((marked_answer(content) or regex.split(_NEW_CLAUSE, content)[0]).strip())
        start = mark.start()
    if _is_changed(text[:start], text[marks[-1].end() :]):
        return ""
    return ", ".join({answer.strip("$"): answer for answer in reversed(answers)}.values())


def between_words(text: str) -> list[str]:
    """The stretches that may be numbers or formulas."""
    return regex.split(rf"{_FORMULA}{_SKIP}{WORD}|\n|[.:!] |\?", text)


def last_value(text: str) -> str:
    """The last number or formula, with up to three words after it that may be its unit."""
    if len(text) > MAX_CHARS:  # Cut between words, so that the end of a long number is not taken for a number.
        text = regex.sub(r"^\S*", "", text[-MAX_CHARS:])
    for part in reversed(between_words(text)):
        value = regex.sub(r"^\W*(?:and|or)\b|\W*\b(?:and|or)\W*$", "", part).strip(", ")
        if regex.search(r"[\d^]|\\[a-z]", value):
            if not regex.search(_MORE_THAN_A_NUMBER, value):
                value = regex.findall(_NUMBER, value)[-1]
            before, _, after = text.rpartition(value)
            (unit,) = regex.findall(rf"^\$?((?:[ /-]?(?!{CHANGES_VALUE})\p{{L}}++){{0,3}})", after)
            return "" if _is_changed(before, after) else regex.sub(_DECIMAL_COMMA, ".", value) + unit
    return text


def _is_changed(before: str, after: str) -> bool:
    """Whether the word next to a value, on either side, makes it another."""
    minus_sign = r"(?<![\w)%])-(?! )"  # and not a bullet, or the dash of 10-12
    negated = rf"(?:{_BEFORE_A_VALUE}(?: (?:of|de|be|equal|to))*|{minus_sign})(?:[ $]|\\\()*\Z"
    return bool(regex.search(negated, before[-50:]) or regex.match(rf"(?:[ $-]|\\\))*{_AFTER_A_VALUE}", after))
