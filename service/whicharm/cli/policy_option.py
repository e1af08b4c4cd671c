"""The option `--policy`."""

import click
import msgspec

from whicharm.policies import KINDS, Policy
from whicharm.problems import invalid

ALWAYS = "always:"


def parse_policy(text: str, decisions: int, also: str = "") -> Policy:
    """Parses a policy's name or JSON. The name `ucb` gets `decisions`, the run's length, as its horizon.

    `also` lists other values that the command accepts, such as "always:VARIANT, ", for the error message.
    """
    if text.lstrip().startswith("{"):
        try:
            return msgspec.json.decode(text, type=Policy)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise invalid("--policy", f"is not a policy's JSON: {error}.") from None
    if text not in KINDS:
        raise invalid("--policy", f"takes {also}{', '.join(KINDS)} or a policy's JSON, not {text!r}.")
    horizon = max(decisions, 2) if "horizon" in KINDS[text].parameters else None
    return Policy(text, horizon=horizon)


class ComparesPolicies(click.Command):
    """A command that reads `--policy A B` as two policies. Plain Click would read B as the FILE argument."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if words[-2:-1] == ["--policy"] and (word in KINDS or word.startswith((ALWAYS, "{"))):
                words.append("--policy")
            words.append(word)
        return super().parse_args(ctx, words)
