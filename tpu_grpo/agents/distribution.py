"""The request parameters that make a server sample from something other than the model's own softmax."""

from collections.abc import Mapping
from typing import Any

from tpu_grpo.protocols import Fields

NEUTRAL = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""The value at which each of these parameters changes nothing."""
_RESHAPING = ("logit_bias", "allowed_token_ids", "bad_words", "min_tokens", "use_beam_search", "structured_outputs")


def reshaping(body: Mapping[str, Any]) -> Fields:
    """What this request sets to truncate, penalise or constrain sampling. Temperature is not among them."""
    found = {name: body[name] for name, neutral in NEUTRAL.items() if body.get(name) not in (None, neutral)}
    if found.get("top_k") == -1:
        del found["top_k"]
    for name, value in body.items():
        if value and (name in _RESHAPING or name.startswith("guided_")):
            found[name] = value
    if body.get("response_format") not in (None, {"type": "text"}):
        found["response_format"] = body["response_format"]
    if body.get("tool_choice") not in (None, "auto", "none"):
        found["tool_choice"] = body["tool_choice"]
    return found
