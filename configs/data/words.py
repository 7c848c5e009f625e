"""A reward that says why."""


def is_the_letter(completions: list[str], answer: list[str]) -> list[dict[str, object]]:
    """Half for starting with the right letter, and the other half for stopping there."""

    def judge(text: str, letter: str) -> dict[str, object]:
        if not text.startswith(letter):
            return {"score": 0.0, "reason": f"It should start with {letter}."}
        return {"score": 1.0} if text == letter else {"score": 0.5, "reason": "It goes on after the letter."}

    return list(map(judge, completions, answer))
