"""What the docs promise of links and of one experiment, in plain dicts, for test_against_a_model.py."""

from dataclasses import dataclass, field
from typing import NamedTuple

MAIN, SPEND, LOAD = "reward", "spend", "load"  # a first reward, a sum and a mean


@dataclass(frozen=True)
class Rules:
    """What a metric takes."""

    window_ms: int
    delivery_ms: int = 0
    high: float = 1

    def counts(self, reward):
        if reward.age_ms <= self.window_ms:
            return True
        has_occurred = reward.occurred_ms is not None and reward.occurred_ms <= self.window_ms
        return has_occurred and reward.age_ms <= self.window_ms + self.delivery_ms


RULES = {MAIN: Rules(10_000), SPEND: Rules(20_000), LOAD: Rules(5000, delivery_ms=10_000)}


class Reward(NamedTuple):
    amount: float
    age_ms: int  # of its trial, when it came
    occurred_ms: int | None  # likewise


@dataclass(eq=False)
class Decision:
    """A trial, or a deferred decision that may become one."""

    answer: dict
    at_ms: int
    context: dict | None
    is_trial: bool = False
    had_user: bool = False
    rewards: dict = field(default_factory=lambda: {metric: {} for metric in RULES})  # by event id

    @property
    def shown(self):
        return {self.answer["variant"], self.answer.get("rival")} - {None}


class Links:
    def __init__(self):
        self.account_of = {}  # by device, in the order of their linking

    def add(self, user, device):
        if device:
            self.account_of.setdefault(device, user)

    def person(self, each):
        """Returns the account and its devices, or just an id that has no link."""
        account = self.account_of.get(each, each)
        return [account, *(device for device, own in self.account_of.items() if own == account)]

    def ids(self, sent):
        """Returns a person's ids, in the order in which their decisions take precedence."""
        return list(dict.fromkeys([sent, *self.person(sent)])) if sent else []

    def erase(self, each):
        person = self.person(each)
        self.account_of = {device: own for device, own in self.account_of.items() if device not in person}
        return person


class Experiment:
    def __init__(self, name, kind, clock, links):
        self.name, self.kind, self._clock, self._links = name, kind, clock, links
        self.enabled, self.state, self.winner, self.deleted = {"a": True, "b": True}, "running", None, False
        self.rules, self.trials = dict(RULES), []
        self.trial_of, self.draws = {}, {}  # by the id that started each
        self.layer = []  # all its experiments, if this is in one
        self.ever_crossed = set()  # a trial of each person who has had two variants

    @property
    def control(self):
        return next(name for name, enabled in self.enabled.items() if enabled)

    def serves(self, decision):
        return all(self.enabled[name] for name in decision.shown)

    def has_expired(self, decision):
        return self._clock() > decision.at_ms + self.rules[MAIN].window_ms

    def find(self, user):
        """Returns a person's trial, or else their deferred decision, if any."""
        if trials := self.trials_of(user):
            return trials[0]
        for each in self._links.ids(user):
            if each in self.draws and not self.has_expired(self.draws[each]):
                return self.draws[each]
            self.draws.pop(each, None)
        return None

    def trials_of(self, user):
        return [self.trial_of[each] for each in self._links.ids(user) if each in self.trial_of]

    def is_elsewhere(self, user):
        """Whether a person has a trial, or else their earliest deferred decision, elsewhere in the layer."""
        held = []
        for other in (each for each in self.layer if each.state != "archived" and not each.deleted):
            draws = [other.draws[each] for each in self._links.ids(user) if each in other.draws]
            held += [(0, other.name)] * len(other.trials_of(user))
            held += [(draw.at_ms, other.name) for draw in draws if not other.has_expired(draw)]
        return bool(held) and min(held)[1] != self.name

    def user_id(self, trial):
        """Returns a trial's `user_id` in the history."""
        if (holder := next((each for each, own in self.trial_of.items() if own is trial), None)) is None:
            return None
        account = self._links.person(holder)[0]
        return account if self.trials_of(account)[0] is trial else holder

    def crossed(self):
        """Returns how many people have two variants now."""
        people = map(self.trials_of, set(self._links.account_of.values()))
        crossed = [trials for trials in people if len({each.answer["variant"] for each in trials}) > 1]
        self.ever_crossed |= {trials[0] for trials in crossed if self.ever_crossed.isdisjoint(trials)}
        return len(crossed)

    def add(self, answer, user, context, defers):
        decision = Decision(answer, self._clock(), context, is_trial=not defers, had_user=bool(user))
        self.trials += [] if defers else [decision]
        if user:
            (self.draws if defers else self.trial_of)[user] = decision
        return decision

    def expose(self, decision):
        if decision is None or (self.state == "archived" and decision.answer["reason"] == "deferred"):
            return "ignored"
        if decision.is_trial:
            return "duplicate"
        if self.state != "running" or not self.serves(decision):
            return "ignored"
        if self.has_expired(decision):
            return "late"
        if decision.had_user:
            holder = next((each for each, own in self.draws.items() if own is decision), None)
            if holder is None or self.is_elsewhere(holder):
                return "ignored"
            del self.draws[holder]
            if self.trials_of(holder):
                return "ignored"
            self.trial_of[holder] = decision
        decision.is_trial = True
        self.trials.append(decision)
        return "counted"

    def amounts(self, trial, metric, in_time):
        counts = self.rules[metric].counts
        return [reward.amount for reward in trial.rewards[metric].values() if counts(reward) == in_time]

    def total(self, trial, metric, in_time):
        """Returns the export's `reward`, or its `late_reward`."""
        amounts = self.amounts(trial, metric, in_time)
        return sum(amounts) / (len(amounts) if metric == LOAD else 1) if amounts else None

    def change(self, metric, new):
        """Changes a first reward's or a mean's rules, unless a counted reward would not fit."""
        old = self.rules[metric]
        for reward in (reward for trial in self.trials for reward in trial.rewards[metric].values()):
            if old.counts(reward) > new.counts(reward):
                return False
            if new.counts(reward) and new.high < min(reward.amount, old.high):
                return False
        self.rules[metric] = new
        return True

    def credit(self, decision, metric, event_id, amount, occurred_at_ms=None):
        """Exposes the decision if need be, rewards it, and returns the status."""
        if self.state == "archived" or decision is None or (self.kind == "duel" and len(decision.shown) == 1):
            return "ignored"
        if (exposure := self.expose(decision)) in ("ignored", "late"):
            return exposure
        rules, rewards = self.rules[metric], decision.rewards[metric]
        occurred_ms = occurred_at_ms and occurred_at_ms - decision.at_ms
        reward, earlier = Reward(amount, self._clock() - decision.at_ms, occurred_ms), rewards.get(event_id)
        if earlier and rules.counts(earlier):
            # A counted reward is remembered for as long again as one could count.
            return "duplicate" if reward.age_ms < 2 * (rules.window_ms + rules.delivery_ms) else "late"
        if earlier is None or rules.counts(reward):
            rewards[event_id] = reward
        return "counted" if rules.counts(reward) else "late"

    def erase(self, user):
        self.draws.pop(user, None)
        if user in self.trial_of:
            self.trial_of.pop(user).context = None
