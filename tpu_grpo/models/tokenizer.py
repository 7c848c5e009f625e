"""Loading and saving a model's tokenizer, and refusing one that loses text. No JAX."""

import hashlib
import json
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from tpu_grpo.errors import InputError
from tpu_grpo.protocols import Tokenizer

_PROBE = "How many legs have 12 cats?\nIt's 4 * 12 , so  48 ."


def load_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has no tokenizer files."""
    if not any((folder / file).exists() for file in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        return None
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # The class that tokenizer_config.json names would keep only the vocabulary of tokenizer.json, and put its
    # own splitting and decoding around that. Many published models name the wrong class.
    loader = PreTrainedTokenizerFast if (folder / "tokenizer.json").exists() else AutoTokenizer
    try:
        return loader.from_pretrained(folder, clean_up_tokenization_spaces=False)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise InputError(f"Cannot read the tokenizer in {folder}: {str(error)[:300]}. Download it again.") from error


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Under the class name with which both Transformers 4 and 5 take tokenizer.json as it is."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    settings = json.loads(file.read_bytes()) | {"tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(settings, indent=2) + "\n")


def end_of_reply(tokenizer: Tokenizer, template_kwargs: Mapping[str, object]) -> int | None:
    """The id of the token with which the chat template ends a reply: the first special one, or else an added one."""
    reply, follow_up = "ThisIsTheReply", "ThisIsTheFollowUp"
    turns = [("user", "a"), ("assistant", reply), ("user", follow_up)]
    messages = [{"role": role, "content": content} for role, content in turns]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, **template_kwargs)
    except Exception:  # There is no template, or it fails, which the first prompt will show with its cause.
        return None
    between, added = text.partition(reply)[2].partition(follow_up)[0].strip(), tokenizer.added_tokens_decoder
    ids = tokenizer.encode(between, add_special_tokens=False, verbose=False)
    special = [each for each in ids if each in added and added[each].special and each != tokenizer.unk_token_id]
    leading = [number for number, token in added.items() if token.content.strip() and between.startswith(token.content)]
    return next(iter([*special, *leading]), None)


def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """Of what decides a text's ids, and not of how the files or a version of the library spell it."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges", [])]
    probe = tokenizer.encode(_PROBE + " Ça va? 你好", verbose=False)
    content = [sorted(tokenizer.get_vocab().items()), merges, probe, tokenizer.eos_token_id]
    return f"digest {hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]}"


def check_round_trip(tokenizer: Tokenizer, question: str) -> None:
    """Refuses a tokenizer that does not give back plain English, or the `question` of one of the run's tasks.

    A model with a small alphabet, such as the toy, is not held to English, and may have an unknown token in a question.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def visible(text: str) -> str:
        """Tokenizers may normalise Unicode, and put a space after a special token."""
        return "".join(unicodedata.normalize("NFKC", text).split())

    unknown_token = getattr(tokenizer.backend_tokenizer.model, "unk_token", None) or tokenizer.unk_token
    unknown = {tokenizer.convert_tokens_to_ids(unknown_token)} if unknown_token else set()
    knows_english = all(set(encode(letter)) - unknown for letter in visible(_PROBE))
    probe = tokenizer.decode(encode(_PROBE))
    if knows_english and probe.strip() != _PROBE:
        raise _lossy(_PROBE, probe)
    ids = encode(question)
    if unknown.isdisjoint(ids) and visible(tokenizer.decode(ids)) != visible(question):
        raise _lossy(question, tokenizer.decode(ids))


def _lossy(text: str, decoded: str) -> InputError:
    return InputError(
        f"The model's tokenizer does not give text back: {text!r:.200} comes out as {decoded!r:.200}. The model would "
        "not see the prompts as written, nor the rewards its replies. Use the model's own tokenizer.json."
    )
