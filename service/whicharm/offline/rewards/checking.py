"""Checks rewards against their experiments' definitions, so that a bad one is found before any is sent."""

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from whicharm.client import Client, Problem
from whicharm.client.messages import DEFAULT_ID, ChooseRequest, RewardRequest
from whicharm.client.transport import Json
from whicharm.model import ids
from whicharm.model.requests import MAX_BATCH
from whicharm.offline.files import names
from whicharm.offline.files.table import Chunk
from whicharm.problems import bad_file

_WIDEN = "Mend it, widen `reward_range`, or set `clip_rewards`"


class _Rule(NamedTuple):
    """What one metric of one experiment takes."""

    subject: str  # names them both, for a message
    low: float
    high: float
    clips: bool
    adds_up: bool
    duellists: frozenset[str] | None = None  # the variants, if it is a duel

    def complaint(self, request: RewardRequest) -> str | None:
        reward, preferred, tie = request.get("reward"), request.get("preferred"), request.get("tie")
        if self.duellists is not None:
            if reward is not None or bool(preferred) == bool(tie):
                return f"{self.subject} is a duel's, so give either `preferred` or `tie`, and no reward"
            return None if tie or preferred in self.duellists else f"{preferred!r} is no variant of the duel"
        if preferred or tie:
            return f"{self.subject} is no duel's, so give a reward in place of `preferred`"
        if reward is None:
            is_click = (self.low, self.high) == (0, 1)
            return None if is_click else f"{self.subject} needs an amount. Name it with --reward-column"
        if self.low <= reward <= self.high or self.clips:
            return None
        remedy = "If each row is one conversion, give --reward 1" if self.high == 1 else _WIDEN
        return f"{reward:g} is outside the range of {self.subject}, {self.low:g} to {self.high:g}. {remedy}"


class Checker:
    """Reads the definitions, if the key may. `experiment` is the only one that the rewards may be for."""

    def __init__(self, client: Client, experiment: str | None) -> None:
        self._client, self._experiment, self._rules = client, experiment, cache(self._find_rules)
        self._definitions: dict[str, Json] | None
        try:
            listed = [client.admin.experiment(experiment)] if experiment else client.admin.experiments()
            self._definitions = {each["name"]: each for each in listed}
        except Problem as problem:
            if problem.status != 403:
                raise
            self._definitions = None

    @property
    def has_definitions(self) -> bool:
        return self._definitions is not None

    def check(self, chunk: Chunk, requests: Sequence[RewardRequest]) -> list[bool]:
        """Returns whether each reward may be added to its trial's others. Raises a Problem at a bad one."""
        adds_up = []
        for position, request in enumerate(requests):
            target: str | int | None = request.get("experiment")
            if decision_id := request.get("decision_id"):
                if decision_id == DEFAULT_ID:
                    adds_up.append(False)
                    continue
                if (target := ids.claimed_experiment(decision_id)) is None:
                    raise chunk.bad_cell(position, "decision", "is not a whole decision id, as /choose gives")
            try:
                rules, may_add_up = self._rules(target, request.get("metric"))
                # A reward to every experiment is bad only if none would take it: its user may be in few.
                complaint = None
                for rule in rules:
                    if (complaint := rule.complaint(request)) is None:
                        break
            except ValueError as error:
                complaint = str(error)
            if complaint:
                raise bad_file(chunk.path, f"row {chunk.rows[position]}: {complaint}.")
            adds_up.append(may_add_up)
        return adds_up

    def _find_rules(self, target: str | int | None, metric: str | None) -> tuple[list[_Rule], bool]:
        """`target` is an experiment's name or id, or None for all. Errors are ValueErrors, for the user."""
        if self._definitions is None:
            return [], True
        if target is None:
            definitions = [each for each in self._definitions.values() if each["state"] != "archived"]
        elif isinstance(target, int):
            if target not in self._by_id:
                owner = repr(self._experiment) if self._experiment else "any experiment that this key reaches"
                raise ValueError(f"its decision id is not from {owner}")
            definitions = [self._by_id[target]]
        elif target in self._definitions:
            definitions = [self._definitions[target]]
        else:
            raise ValueError(f"no experiment is named {target[:60]!r}")
        by_name = [
            (each, {each["metric"]: each} | {own["name"]: own for own in each["metrics"]})
            for each in definitions
        ]
        rules = [
            self._rule(each, name, metrics[name])
            for each, metrics in by_name
            if (name := metric or each["metric"]) in metrics
        ]
        if not rules:
            owner = "no experiment has a" if target is None else f"{definitions[0]['name']!r} has no"
            known = names.listed({name: None for _, metrics in by_name for name in metrics}) or "none"
            raise ValueError(f"{owner} metric {str(metric)[:60]!r}. The metrics are {known}")
        return rules, any(rule.adds_up for rule in rules)

    def _rule(self, definition: Json, name: str, metric: Json) -> _Rule:
        subject, (low, high) = f"the metric {name!r} of {definition['name']!r}", metric["reward_range"]
        rule = _Rule(subject, low, high, metric["clip_rewards"], metric["aggregate"] != "first")
        if definition["kind"] != "duel":
            return rule
        variants = chain(definition["variants"], self._client.admin.retired(definition["name"]))
        return rule._replace(duellists=frozenset(each["name"] for each in variants))

    @cached_property
    def _by_id(self) -> dict[int | None, Json]:
        """Learns each experiment's id from the decision id of a preview, which is no trial."""
        definitions, by_id = list((self._definitions or {}).values()), {}
        for start in range(0, len(definitions), MAX_BATCH):
            some = definitions[start : start + MAX_BATCH]
            previews = [ChooseRequest(experiment=each["name"], force=each["control"]) for each in some]
            for definition, decision in zip(some, self._client.choose_batch(previews), strict=True):
                if isinstance(decision, Problem):
                    raise decision
                by_id[ids.claimed_experiment(decision.decision_id)] = definition
        return by_id
