"""What the docs promise of one experiment, in plain dicts, for test_against_a_model.py."""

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
    user_id: str | None = None
    rewards: dict = field(default_factory=lambda: {metric: {} for metric in RULES})  # by event id

    @property
    def shown(self):
        return {self.answer["variant"], self.answer.get("rival")} - {None}


class Experiment:
    def __init__(self, name, kind, clock):
        self.name, self.kind, self._clock = name, kind, clock
        self.enabled, self.state, self.winner, self.deleted = {"a": True, "b": True}, "running", None, False
        self.rules, self.trials = dict(RULES), []
        self.trial_of = {}  # by user or device
        self.links = {}  # each linked device's account's trial
        self.draws = {}  # by user or device: a deferred decision, and whether it is held as a linked device

    @property
    def control(self):
        return next(name for name, enabled in self.enabled.items() if enabled)

    def serves(self, decision):
        return all(self.enabled[name] for name in decision.shown)

    def has_expired(self, decision):
        return self._clock() > decision.at_ms + self.rules[MAIN].window_ms

    def drop(self, draw):
        """Takes a deferred decision from those who hold it, and returns them."""
        holders = {each: is_device for each, (held, is_device) in self.draws.items() if held is draw}
        for each in holders:
            del self.draws[each]
        return holders

    def find(self, user, device):
        """Links the two, and returns their decision, if any, and the device unless it is another's."""
        decision = self._decision_of(user)
        its_own = self._decision_of(device)
        if device is None or device in self.links or self.draws.get(device, (None, False))[1]:
            return decision, None
        if its_own and (not decision or its_own.is_trial > decision.is_trial):
            self.drop(decision)
            decision = its_own
            self._give(decision, user)
        elif its_own is not decision:
            self.drop(its_own)
        if decision:
            self._link(decision, device)
        return decision, device

    def add(self, answer, user, device, context, defers):
        decision = Decision(answer, self._clock(), context, is_trial=not defers, had_user=bool(user))
        self.trials += [] if defers else [decision]
        if user:
            self._give(decision, user)
        if device:
            self._link(decision, device)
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
        if not (holders := self.drop(decision)) and decision.had_user:
            return "ignored"
        decision.is_trial = True
        self.trials.append(decision)
        for each, is_device in holders.items():
            (self._link if is_device else self._give)(decision, each)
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

    def pairs(self):
        """Returns each account with each device that is linked to it."""
        of_trials = {(trial.user_id, device) for device, trial in self.links.items()}
        return of_trials | {
            (user, device)
            for user, (draw, is_device) in self.draws.items()
            for device, held in self.draws.items()
            if not is_device and held == (draw, True)
        }

    def erase(self, user):
        self.trial_of.pop(user, None)
        self.links.pop(user, None)
        if user in self.draws:
            self.drop(self.draws[user][0])
        for trial in self.trials:
            if trial.user_id == user:
                trial.user_id = trial.context = None

    def _decision_of(self, user):
        if user in self.draws and self.has_expired(draw := self.draws[user][0]):
            self.drop(draw)
        return self.trial_of.get(user) or self.draws.get(user, (None,))[0]

    def _give(self, decision, user):
        if decision.is_trial:
            self.trial_of[user], decision.user_id = decision, user
        else:
            self.draws[user] = decision, False

    def _link(self, decision, device):
        if decision.is_trial:
            self.trial_of.setdefault(device, decision)
            self.links[device] = decision
        else:
            self.draws[device] = decision, True
