"""`--policy A B`, as short for `--policy A --policy B`."""

from typing import get_args

import click

from whicharm.policies import PolicyName

ALWAYS = "always:"


class ComparesPolicies(click.Command):
    """Click's options take a fixed number of words, so it would take the second policy for FILE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words: list[str] = []
        for word in args:
            if words[-2:-1] == ["--policy"] and (
                word in get_args(PolicyName) or word.startswith((ALWAYS, "{"))
            ):
                words.append("--policy")
            words.append(word)
        return super().parse_args(ctx, words)
