"""What to say to someone whose reward function seems to be written for another `style`."""

import re
from collections.abc import Collection

_TEXT_AS_MESSAGES = re.compile(r"string indices must be integers|'str' object has no attribute '(get|items|keys)'")
_MESSAGES_AS_TEXT = re.compile(r"'list' object has no attribute|expected string or bytes-like object, got 'list'")


def for_parameters(style: str, parameters: Collection[str], missing: str, given_by_trl: Collection[str]) -> str:
    """For a function with these parameters, of which nothing fills `missing`. A sentence after a space, or nothing."""
    if style != "verl" and "solution_str" in parameters:
        return " If it is written for verl, give the reward `style: verl`."
    if style == "verl" and missing in ("prompts", "completions"):
        return " With `style: verl` it gets one completion, as `solution_str`."
    if missing == "answer" or (style, missing) == ("trl", "solution"):
        return " If another column holds the answers, name it in data.answer_column."
    is_factory = not {"prompts", "completions"}.intersection(parameters)
    if style == "text" and (missing == "solution" or missing in given_by_trl or is_factory):
        return " If it is written for TRL, give the reward `style: trl`."
    return ""


def for_exception(style: str, raw_prompts: bool, error: BaseException | None) -> str:
    """For a function that raised `error`. A sentence after a space, or nothing."""
    # `completion[0]` of an empty completion fails before `["content"]` can.
    wanted_messages = _TEXT_AS_MESSAGES.search(str(error)) or str(error) == "string index out of range"
    if style == "text" and wanted_messages:
        return " It was given text. If it expects chat messages, as in TRL, give the reward `style: trl`."
    if style == "trl" and raw_prompts and wanted_messages:
        return " With data.chat_template=false, `style: trl` gives text and not chat messages, as TRL does."
    if style == "trl" and not raw_prompts and _MESSAGES_AS_TEXT.search(str(error)):
        return " It was given chat messages. If it expects text, give the reward `style: text`."
    return ""
