"""Says in words what the guardrails have found. Each result is empty, or sentences with a space before."""

from whicharm.reports.findings import listed, quoted
from whicharm.reports.guardrails import GuardrailResults
from whicharm.reports.lead import Lead


def clearance(guardrails: list[GuardrailResults], variant: int) -> str:
    """Says whether harm is ruled out, for a variant that no guardrail holds back."""
    if not guardrails or variant == guardrails[0].results.roster.control:
        return ""
    if uncleared := ", ".join(f"“{each.metric.name}”" for each in guardrails if not each.cleared[variant]):
        return f" No guardrail has found harm, though some harm to {uncleared} is not ruled out."
    return " The guardrails rule out harm from it."


def stops(guardrail: GuardrailResults) -> str:
    """Names the variants that the guardrail has stopped, and that are still disabled."""
    roster, sentences = guardrail.results.roster, ""
    opening = f" The guardrail “{guardrail.metric.name}” stopped"
    if (stopped := guardrail.stopped & ~roster.enabled).any():
        lead = Lead(guardrail.results, roster.control, int(stopped.argmax()))
        sentences += f"{opening} {listed(roster, stopped)}"
        if stopped.sum() == 1 and lead.is_clear:
            sentences += (
                f", which was worse than {quoted(roster, roster.control)} by at least {lead.least} on it"
            )
        sentences += "."
        if stopped.sum() == 1 and Lead(guardrail.main, int(stopped.argmax()), roster.control).is_clear:
            name, metric = listed(roster, stopped), guardrail.main.metric.name
            sentences += f" But {name} did better on “{metric}”, so it may be worth mending."
        if guardrail.is_in_doubt[stopped].all():
            sentences += " Later results have not borne that out, but are too few to rule it out."
    if (retracted := guardrail.retracted & ~roster.enabled).any():
        sentences += (
            f"{opening} {listed(roster, retracted)} on early results, which later ones have not borne"
            f" out. You can enable {'it' if retracted.sum() == 1 else 'them'} again."
        )
    return sentences
