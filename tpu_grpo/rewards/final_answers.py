"""Finds the final answer of a completion or a reference. docs/data-and-rewards.md states the rule."""

import regex

MAX_ANSWER_CHARS = 1000  # Bounds the work on degenerate text. No real final answer is longer.

WORD = regex.compile(
    r"(?:\\(?:text|mathrm|begin|end)\{[^{}]*\}|\\[a-zA-Z]+)(*SKIP)(*FAIL)"  # LaTeX holds no words,
    r"|\b(?:pi|sqrt|sin|cos|tan|log|ln|mod|and|or)\b(*SKIP)(*FAIL)"  # and these belong to formulas
    r"|(?<![\da-zA-Z])[a-zA-Z'\u2019]{2,}|\b[aAI](?= \w)|[^\W\d_a-zA-Z\p{Greek}]+"
)
_WORD_OR_NUMBER = regex.compile(rf"{WORD.pattern}|(?<![_{{])\d")
_MARK = regex.compile(
    r"\\(?:boxed|fbox) ?(?:(?P<box>\{(?:[^{}]++|(?&box))*+\})|(?P<unclosed>\{.*))|<answer>(?P<tags>.*?)(?:</answer>|$)"
    r"|(?<!#)####(?!#| *(?:\d+\. +)?[a-z]{2,}(?:[ :][^\n]*)?\n)"  # a word, and lines below it, make a heading
    r"|(?:(?<![a-z] )|(?<=final ))\banswer *:|\bthe (?:final |correct )?answer is\b(?! (?:correct|right)\b) *:?",
    regex.IGNORECASE | regex.DOTALL,
)
# A closing $ touches its formula, and is not followed by a digit: "$5 or $6" is money.
_FORMULA = r"(?s:\$\$[^$]+\$\$|\$[^$\n]*[^\s$]\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\])"
_NUMBER = r"(?:(?<![\w)%])-)?[$€£]?(?:\d+ (?=\d+/\d))?\.?\d+(?:[, ]\d{3}(?!\d))*(?:[./]\d+)?(?: ?%| percent)?"
_MATH_MARK = regex.compile(r"(?<!\\)\$|\\boxed|\\[(\[]")  # but not the dollar sign, \$
_ARITHMETIC = regex.compile(r"(?:[-+*/=%.\d\s\p{Sc}]|,\d{3})*+")
_BESIDE_AN_OPERATOR = regex.compile(r"(?<=[-+^_{}] ?)|\w+ ?[-+^_{}]")  # as the letters xy are in x^2 + xy
# Minus signs, odd spaces and full-width characters. NFKC would also turn 2² into 22.
_TO_ASCII = str.maketrans("\u2212\u2013\xa0\u2009\u202f", "--   ") | {i: i - 0xFEE0 for i in range(0xFF01, 0xFF5F)}


def final_answer(text: str, is_reference: bool = False) -> str:
    """The last marked answer. Without a mark, the last number or formula, or all of a reference that is only that."""
    text = regex.sub(r"(?<=[\w)])\*\*(?=[\d(])", "^", text.translate(_TO_ASCII)).replace("**", "")  # power, or bold
    if _MARK.search(text):
        return _last_marked(text)
    has_steps = regex.search(r"\n|\. +\w|\d ?= ?\$?[\d,.]*\d[ a-z]*\.$", text)  # several sentences, or a calculation
    is_worked_solution = has_steps and len(WORD.findall(text)) > 1
    return text if is_reference and not is_worked_solution else _last_value(text)


def is_bare_formula(text: str) -> bool:
    """Whether the text is a formula with no mark around it. Words and mere arithmetic are not."""
    if _MATH_MARK.search(text) or _ARITHMETIC.fullmatch(text):
        return False
    return all(_BESIDE_AN_OPERATOR.match(text, word.start()) for word in WORD.finditer(text))


def _last_marked(text: str) -> str:
    marks = list(_MARK.finditer(text))
    if not marks or marks[-1]["unclosed"]:
        return "" if marks else text
    if marks[-1].lastgroup is None:  # The answer is the rest of the sentence.
        rest = text[marks[-1].end() :].lstrip()[: MAX_ANSWER_CHARS + 1]
        return regex.findall(rf"^((?:{_FORMULA}|.)*?)(?:\.\s|,? (?:because|since|which) |\n|</\w+>|<\||$)", rest)[0]
    answers, start = [], marks[-1].end()
    for mark in reversed(marks):
        between = _WORD_OR_NUMBER.findall(text[mark.end() : start])
        if mark.lastgroup is None or set(between) - {"maybe", "perhaps"}:
            break  # It is not adjacent to the answers after it.
        content = (mark["box"][1:-1] if mark["box"] else mark["tags"])[: MAX_ANSWER_CHARS + 1]
        answers.append(_last_marked(content).strip())
        start = mark.start()
    return ", ".join(dict.fromkeys(reversed(answers)))


def _last_value(text: str) -> str:
    if len(text) > MAX_ANSWER_CHARS:  # Cut between words, so that the end of a long number is not taken for a number.
        text = "".join(regex.split(r"\s", text[-MAX_ANSWER_CHARS:], maxsplit=1)[1:])
    lists = regex.finditer(rf"{_FORMULA}(?:(?:,|,? and|,? or) {_FORMULA})*", text)
    formulas = [found for found in lists if len(found[0].strip("$\\()[] ")) > 1]  # $x$ is only a name
    if formulas and not regex.search(r"\d", text[formulas[-1].end() :]):
        return formulas[-1][0]
    for stretch in reversed(regex.split(rf"{WORD.pattern}|\n|[.:!?] ", text)):
        if regex.search(r"\d|\\[a-z]", stretch):
            stretch = regex.sub(r"^\W*(?:and|or)\b|\W*\b(?:and|or)\W*$", "", stretch)
            # Mere arithmetic, such as "5 + 13", may be an echo of the question, so only its last number counts.
            is_formula = regex.search(r"[a-zA-Z\\^π√]|[(\[].*, .*[)\]]", stretch)
            return stretch if is_formula else (regex.findall(_NUMBER, stretch) or [stretch])[-1]
    return text
