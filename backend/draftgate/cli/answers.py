"""Shows an answer in the terminal, with each token coloured by its origin."""

from typing import Any

from rich.text import Text

from draftgate.base.commands import printable

STYLES = {"accepted": "green", "relaxed": "bold red", "recovered": "blue", "bonus": "magenta"}


def coloured(response: dict[str, Any]) -> Text:
    receipt = response["receipt"]
    text, left = Text(), len(response["text_output"])
    for piece, origin in zip(receipt["pieces"], receipt["origins"], strict=True):
        text.append(printable(piece[:left]), STYLES[origin])  # a stop word is not part of the text
        left = max(0, left - len(piece))
    return text


def legend() -> Text:
    return Text(" ").join(Text(origin, style) for origin, style in STYLES.items())


def statistics(response: dict[str, Any], seconds: float) -> str:
    tokens, receipt = response["num_output_tokens"], response["receipt"]
    parts = [f"{tokens} tokens in {seconds:.1f} s"]
    if response["total_draft_tokens"]:
        kind = "synthetic acceptance" if receipt.get("synthetic_acceptance") else "acceptance"
        parts += [
            f"{kind} {response['acceptance_rate']:.0%}",
            f"{tokens / receipt['rounds']:.1f} tokens a round",
            f"{receipt['relaxed_tokens']} relaxed",
        ]
    return ", ".join(parts)
