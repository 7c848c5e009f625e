"""What we ask of a tokenizer, and the names of the kinds of value whose types only a user knows."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Protocol

from tpu_grpo.records import Message

if TYPE_CHECKING:
    import tokenizers

Fields = dict[str, Any]
"""Values by name, as a JSON object or a YAML mapping holds them. What they are depends on their names."""

type UserFunction = Callable[..., Any]
"""A function or a class that a config names. Whoever calls it checks what it returns."""


class Tokenizer(Protocol):
    """A fast tokenizer of Transformers."""

    chat_template: str | dict[str, str] | None
    bos_token: str | None
    bos_token_id: int | None
    eos_token_id: int | None
    unk_token: str | None
    unk_token_id: int | None
    added_tokens_decoder: Mapping[int, "tokenizers.AddedToken"]
    backend_tokenizer: "tokenizers.Tokenizer"

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = True) -> list[int]:
        """The text's ids."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """The ids' text, special tokens included."""

    def apply_chat_template(self, conversation: Sequence[Message], **options: object) -> str:
        """The conversation as the model reads it. We always pass `tokenize=False`."""

    def convert_tokens_to_ids(self, tokens: str) -> int:
        """One token's id."""

    def get_vocab(self) -> dict[str, int]:
        """Every token's id."""

    def save_pretrained(self, save_directory: PathLike[str]) -> object:
        """Writes its files."""

    def __len__(self) -> int: ...
