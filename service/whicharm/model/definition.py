"""An experiment's definition: its fields, defaults and rules."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct, field

from whicharm.model import payloads, validation
from whicharm.model.audience import MAX_CONDITIONS, Condition, check_audience
from whicharm.model.metric import Aggregate, Direction
from whicharm.model.states import State
from whicharm.model.validation import means
from whicharm.policies import Goal, Policy, PolicyName
from whicharm.problems import Problem, invalid

DAY_SECONDS = 86_400
DEFAULT_WINDOW_SECONDS = 7 * DAY_SECONDS
MAX_WINDOW_SECONDS = 90 * DAY_SECONDS
MAX_VARIANTS = 1000
MAX_LISTED = 2 * MAX_VARIANTS  # with the retired ones, so that one change can replace them all
MAX_FEATURES, MAX_CONTEXT_VARIANTS, MAX_DUEL_VARIANTS = 32, 50, 20
MAX_ATTRIBUTES = 32
MAX_OVERRIDES = 1000
MAX_TAGS = 20
MAX_METRICS = 20  # beside the main one
TOLERATED_LOSS = 0.0025
LAYER_DECIMALS = 12
MIN_PSEUDOCOUNT, MAX_PSEUDOCOUNT = 0.01, 1e9
# The sequential tests keep sums for each pair of variants, in each segment and for each metric.
MAX_SEGMENT_PAIRS = 2_000_000
_NOT_IN_A_DUEL = (
    *("segments", "features", "metrics", "min_share", "half_life_seconds"),
    *("reward_range", "direction", "aggregate", "clip_rewards"),
)

LearnerName = Literal["rates", "context", "duel"]
Label = validation.Label
# The bound keeps sums and squares of rewards finite.
Amount = Annotated[float, Meta(ge=-1e15, le=1e15)]
Pseudocount = Annotated[float, Meta(ge=MIN_PSEUDOCOUNT, le=MAX_PSEUDOCOUNT)]
Moment = Annotated[datetime, Meta(tz=True)]
Name = Annotated[str, Meta(pattern=validation.NAME)]
_Tag = Annotated[str, Meta(min_length=1, max_length=100, pattern=validation.LABEL)]
_Weight = Annotated[float, Meta(ge=1e-6, le=1e6), means("Under `uniform`, shares are in proportion to it.")]
_Payload = Annotated[Raw, means("Up to 16 KiB, returned with each decision.")]
_Share = Annotated[float, Meta(ge=0, le=1)]
_Delivery = Annotated[int, Meta(ge=0, le=MAX_WINDOW_SECONDS)]
_Window = Annotated[int, Meta(ge=1, le=MAX_WINDOW_SECONDS)]


class Prior(Struct, frozen=True, forbid_unknown_fields=True):
    alpha: Pseudocount
    beta: Pseudocount


class Variant(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[Label, means("Unique in the experiment.")]
    payload: _Payload = field(default_factory=lambda: payloads.NULL)
    prior: Annotated[Prior | None, means("A Beta prior, for the Thompson policies.")] = None
    enabled: Annotated[bool, means("Whether it can be drawn.")] = True
    weight: _Weight = 1.0
    label: Annotated[Label | None, means("A name for people, which can be changed at any time.")] = None
    retired: Annotated[bool, means("Takes it out of the definition for good. Its trials are kept.")] = False


class Layer(Struct, frozen=True, forbid_unknown_fields=True):
    """A share of the users, which no other experiment in the layer enrols."""

    name: Name
    start: _Share = field(name="from")
    end: Annotated[_Share, means("The range leaves this end out.")] = field(name="to")

    def __post_init__(self) -> None:
        # Rounded, so that a range which ends at 0.1 + 0.2 does not overlap one which starts at 0.3.
        for end in ("start", "end"):
            msgspec.structs.force_setattr(self, end, round(getattr(self, end), LAYER_DECIMALS))


class Guardrail(Struct, frozen=True, forbid_unknown_fields=True):
    tolerance: Annotated[
        float, Meta(ge=0, le=100), means("How much worse a variant may be, as a share of the control's rate.")
    ] = 0.0


# Types and descriptions of the fields that several of the structs below have.
_Range = Annotated[tuple[Amount, Amount], means("The lowest and the highest reward.")]
_Clips = Annotated[bool, means("Accepts an out-of-range reward, capped for learning.")]
_Aggregate = Annotated[
    Aggregate,
    means(
        "`first` keeps a decision's first reward, and `sum` adds up its rewards. `mean` gives the mean for"
        " each event, to which a trial with none adds nothing."
    ),
]
_Direction = Annotated[Direction, means("Whether higher or lower rewards are better.")]
_WINDOW = means("How long after a trial its reward counts; the experiment's unless given.")
_FOLLOWS = means("Whether its window changes with the experiment's, as it does unless one was stated.")
_DELIVERY = means("How long after the window a reward may arrive, if its `occurred_at` is inside the window.")
_GUARDRAIL = means("Disables a variant that is shown to be worse than the control on this metric.")
_METRICS = means("Further metrics. They are compared, but the policy does not learn from them.")
_PUBLIC = means("Whether a public key may use it: false unless given.")
_VARIANTS = means("What a decision can serve.")
_CONTROL = means(
    "The variant that the others are compared with, and that is served when nothing is drawn. Unless given,"
    " the one named `control`, in any case, or else the first. While it is disabled, the first enabled one"
    " stands in."
)
_POLICY = means("How the allocation follows from the evidence.")
_MISSING = means(
    "The worth of a trial with no reward: 0 unless given. Required if 0 is out of range, and with `lower`,"
    " `first` and a range other than [0, 1]. Always 0 with `mean`."
)


class _MetricFields(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    name: Annotated[Name, means("Unique in the experiment.")]
    direction: _Direction = "higher"
    reward_range: _Range = (0.0, 1.0)
    clip_rewards: _Clips = False
    aggregate: _Aggregate = "first"
    delivery_seconds: Annotated[_Delivery, _DELIVERY] = 0
    public: Annotated[bool, means("Whether a public key may report it.")] = False


class MetricDefinition(_MetricFields, frozen=True, kw_only=True):
    window_seconds: Annotated[_Window, _WINDOW]
    follows_window: Annotated[bool, _FOLLOWS]
    missing_reward: Annotated[Amount, _MISSING]
    guardrail: Annotated[Guardrail | None, _GUARDRAIL]


class MetricDraft(_MetricFields, frozen=True, kw_only=True):
    window_seconds: Annotated[_Window | None, _WINDOW] = None
    follows_window: Annotated[bool | None, _FOLLOWS] = None
    missing_reward: Annotated[Amount | None, _MISSING] = None
    guardrail: Annotated[Guardrail | bool | None, _GUARDRAIL] = None


class _Fields(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    name: Annotated[Name, means("The experiment's name, for good.")]
    state: Annotated[
        State, means("`paused` serves the control, and `concluded` the winner. `archived` is final.")
    ] = "running"
    kind: Annotated[
        Literal["single", "duel"], means("Whether a decision serves one variant, or two to be compared.")
    ] = "single"
    winner: Annotated[Label | None, means("An enabled variant; goes with the state `concluded`.")] = None
    description: Annotated[
        str, Meta(max_length=10_000, pattern=validation.TEXT), means("Free text. It can change in any state.")
    ] = ""
    tags: Annotated[
        tuple[_Tag, ...],
        Meta(max_length=MAX_TAGS),
        means("Words to find it by. They can change in any state."),
    ] = ()
    metric: Annotated[Name, means("The name of the main metric, which the policy learns from.")] = "reward"
    direction: _Direction = "higher"
    window_seconds: Annotated[_Window, means("How long after a trial its reward counts.")] = (
        DEFAULT_WINDOW_SECONDS
    )
    reward_range: _Range = (0.0, 1.0)
    simulated: Annotated[bool, means("Marks made-up traffic, which is totalled apart.")] = False
    public: Annotated[bool, _PUBLIC] = False
    goal: Annotated[Goal, means("`decide` gives up some reward for a sooner verdict.")] = "earn"
    min_share: Annotated[
        _Share, means("The least probability of each enabled variant; at most 1 divided by their number.")
    ] = 0.0
    clip_rewards: _Clips = False
    aggregate: _Aggregate = "first"
    delivery_seconds: Annotated[_Delivery, _DELIVERY] = 0
    half_life_seconds: Annotated[
        Annotated[float, Meta(ge=1, le=3650 * DAY_SECONDS)] | None,
        means("Fades old evidence. Not with the goal `decide`, nor with `auto_conclude`."),
    ] = None
    segments: Annotated[tuple[Label, ...], Meta(max_length=100), means("Each has its own allocation.")] = ()
    features: Annotated[
        tuple[Label, ...],
        Meta(max_length=MAX_FEATURES),
        means("What to read of a `context`, and learn from."),
    ] = ()
    attributes: Annotated[
        tuple[Label, ...],
        Meta(max_length=MAX_ATTRIBUTES),
        means("What to store of a `context`, to break results down and take noise out of them."),
    ] = ()
    audience: Annotated[
        tuple[Condition, ...],
        Meta(max_length=MAX_CONDITIONS),
        means("Conditions on `context`, which must all hold. The rest get the control, even once concluded."),
    ] = ()
    overrides: Annotated[
        dict[validation.UserId, Label],
        Meta(max_length=MAX_OVERRIDES),
        means("The variant that each of these user ids gets, uncounted. Shown to admin keys only."),
    ] = {}
    traffic: Annotated[_Share, means("The share of visitors enrolled.")] = 1.0
    layer: Annotated[Layer | None, means("Enrols only the users whose hash falls in this range.")] = None
    planned_trials: Annotated[
        Annotated[int, Meta(ge=1, le=10**12)] | None,
        means("Under `uniform`, the verdict takes one fixed-horizon look at so many trials."),
    ] = None
    tolerated_loss: Annotated[
        _Share, means("The expected loss, as a share of the rate, that is safe to ship.")
    ] = TOLERATED_LOSS
    ends_at: Annotated[
        Moment | None, means("When to conclude: on the leader if it is likely to beat the control.")
    ] = None
    auto_conclude: Annotated[bool, means("Concludes once the verdict names a winner.")] = False
    archive_after_seconds: Annotated[
        Annotated[int, Meta(ge=0, le=3650 * DAY_SECONDS)] | None,
        means("How long after concluding to archive."),
    ] = None


class Definition(_Fields, frozen=True, kw_only=True):
    """The full form, with defaults filled in."""

    variants: Annotated[tuple[Variant, ...], _VARIANTS]
    control: Annotated[Label, _CONTROL]
    policy: Annotated[Policy, _POLICY]
    missing_reward: Annotated[Amount, _MISSING]
    metrics: Annotated[tuple[MetricDefinition, ...], _METRICS] = ()

    @property
    def learner(self) -> LearnerName:
        return "duel" if self.kind == "duel" else "context" if self.features else "rates"

    @property
    def all_attributes(self) -> tuple[str, ...]:
        """The names of `context` that are stored with each trial: `features`, then the other `attributes`."""
        return tuple(dict.fromkeys(self.features + self.attributes))

    @property
    def all_metrics(self) -> "tuple[MetricSource, ...]":
        """Each metric's settings, by position: this definition for the main metric, then `metrics`."""
        return self, *self.metrics

    @property
    def everyone(self) -> str:
        """Who gets the variant that is served when nothing is drawn, in words."""
        return "everyone in the audience" if self.audience and self.winner else "everyone"

    def control_among(self, enabled: Sequence[str]) -> str:
        """Returns the variant that acts as the control while those of these names are enabled."""
        return self.control if self.control in enabled else enabled[0]


# Both types have the fields that define a metric.
MetricSource = Definition | MetricDefinition


class Draft(_Fields, frozen=True, kw_only=True):
    """The form that callers write, with its short cuts."""

    variants: Annotated[list[Label | Variant], Meta(min_length=2, max_length=MAX_LISTED), _VARIANTS]
    control: Annotated[Label | None, _CONTROL] = None
    policy: Annotated[PolicyName | Policy, _POLICY] = "tuned_thompson"
    missing_reward: Annotated[Amount | None, _MISSING] = None
    public: Annotated[bool | None, _PUBLIC] = None  # type: ignore[assignment]
    metrics: Annotated[list[Name | MetricDraft], Meta(max_length=MAX_METRICS), _METRICS] = []


def define(body: Any) -> Definition:
    """Validates a request body and returns its definition, with the defaults filled in."""
    if isinstance(body, dict):  # an item of the list of experiments can be sent back as it is
        body = {field: value for field, value in body.items() if field != "recommendation"}
    draft = validation.convert(body, Draft)
    listed = [Variant(item) if isinstance(item, str) else item for item in draft.variants]
    variants, retired = _without_retired(listed), {each.name for each in listed if each.retired}
    filled = {
        "variants": variants,
        "overrides": {user_id: name for user_id, name in draft.overrides.items() if name not in retired},
        "control": _control(draft.control, listed, variants),
        "policy": _policy(draft.policy),
        "ends_at": draft.ends_at and _in_utc(draft.ends_at),
        "public": bool(draft.public),
        "missing_reward": _missing_reward(draft),
        "metrics": tuple(_metric(draft, place) for place in range(len(draft.metrics))),
    }
    definition = Definition(**{**msgspec.structs.asdict(draft), **filled})
    _check_variants(definition)
    _check_half_life(definition)
    _check_segments_and_metrics(definition)
    _check_fixed_split(definition)
    check_audience(definition.audience)
    if _repeated(definition.attributes):
        raise invalid("attributes", "names an attribute more than once.")
    if tag := _repeated(definition.tags):
        raise invalid("tags", f"has {tag!r} more than once.")
    if definition.features:
        _check_features(definition)
    if definition.kind == "duel":
        _check_duel(definition)
    if definition.layer and definition.layer.start >= definition.layer.end:
        raise invalid("layer", "must have `from` below `to`.")
    return definition


def same_definition(submitted: Definition, stored: Definition, *, names_control: bool) -> bool:
    """Returns whether a submitted definition equals a stored one, ignoring state and winner.

    It need not name a control that is the first variant, nor agree on which equal windows follow.
    """
    alike = with_payloads_of(submitted, stored)
    if not names_control and stored.control == stored.variants[0].name:
        alike = msgspec.structs.replace(alike, control=stored.control)
    following = {metric.name for metric in stored.metrics if metric.follows_window}
    metrics = tuple(
        msgspec.structs.replace(metric, follows_window=metric.name in following) for metric in alike.metrics
    )
    return msgspec.structs.replace(alike, metrics=metrics, state=stored.state, winner=stored.winner) == stored


def check_missing_rewards(definition: Definition, body: dict[str, Any], before: Definition | None) -> None:
    """Refuses a new metric of amounts, of which less is better, unless `body` states its `missing_reward`.

    `before` is the definition that `body` patches. A metric is new if its direction or aggregate is.
    """
    further = {item["name"]: item for item in body.get("metrics", ()) if isinstance(item, dict)}
    stated = [body, *(further.get(metric.name, {}) for metric in definition.metrics)]
    known = {
        at: (old.direction, old.aggregate) for at, old in enumerate(before.all_metrics if before else ())
    }
    for position, (metric, given) in enumerate(zip(definition.all_metrics, stated, strict=True)):
        is_new = known.get(position) != (metric.direction, metric.aggregate)
        is_stated = metric.missing_reward != 0 or given.get("missing_reward") is not None
        if is_new and _is_lower_amount(metric) and not is_stated:
            raise _unstated_missing_reward(metric, metric_path(position))


def metric_path(position: int) -> str:
    """Returns what precedes the name of a metric's field in an error: nothing for the main metric."""
    return f"metrics[{position - 1}]." if position else ""


def with_payloads_of(definition: Definition, other: Definition) -> Definition:
    """Returns `definition`, with `other`'s copy of each payload that differs only in key order."""
    known = {variant.name: variant.payload for variant in other.variants}
    variants = (
        msgspec.structs.replace(variant, payload=known[variant.name])
        if variant.name in known and payloads.same(variant.payload, known[variant.name])
        else variant
        for variant in definition.variants
    )
    return msgspec.structs.replace(definition, variants=tuple(variants))


def _without_retired(listed: Sequence[Variant]) -> tuple[Variant, ...]:
    if name := _repeated(variant.name for variant in listed):
        raise invalid("variants", f"names {name!r} more than once. Give each variant its own name.")
    variants = tuple(variant for variant in listed if not variant.retired)
    if len(variants) < 2:
        raise invalid("variants", "needs two that are not retired. Add another, or disable one instead.")
    if len(variants) > MAX_VARIANTS:
        raise invalid("variants", f"can be at most {MAX_VARIANTS:,}. Retire those that you are done with.")
    return variants


def _control(named: str | None, listed: Sequence[Variant], variants: Sequence[Variant]) -> str:
    """Returns the control's name. If the one `named` is retired, its stand-in takes over."""
    if any(each.retired and each.name == named for each in listed):
        return next((each for each in variants if each.enabled), variants[0]).name
    return named or _default_control(variants)


def _default_control(variants: Sequence[Variant]) -> str:
    return next((each.name for each in variants if each.name.casefold() == "control"), variants[0].name)


def _policy(policy: PolicyName | Policy) -> Policy:
    try:
        return policy if isinstance(policy, Policy) else Policy(policy)
    except ValueError as error:
        raise invalid("policy", f"is wrong: {error}") from None


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC)
    except OverflowError:
        raise invalid("ends_at", "is outside the years 1 to 9999.") from None


def _metric(experiment: Draft, place: int) -> MetricDefinition:
    item = experiment.metrics[place]
    draft = MetricDraft(name=item) if isinstance(item, str) else item
    window = draft.window_seconds or experiment.window_seconds
    follows = draft.window_seconds is None if draft.follows_window is None else draft.follows_window
    filled = {
        "window_seconds": window,
        # A definition that is sent back with another window in it means that window.
        "follows_window": follows and window == experiment.window_seconds,
        "missing_reward": _missing_reward(draft, f"metrics[{place}]."),
        "guardrail": Guardrail() if draft.guardrail is True else draft.guardrail or None,
    }
    return MetricDefinition(**{**msgspec.structs.asdict(draft), **filled})


def _missing_reward(draft: Draft | MetricDraft, path: str = "") -> float:
    low, high = draft.reward_range
    if high - low < 1e-9:
        raise invalid(f"{path}reward_range", "must be [low, high], with low below high by 1e-9 at least.")
    missing = draft.missing_reward or 0.0
    if draft.aggregate == "mean" and missing:
        complaint = "does not apply to a `mean`: a visitor with no event adds nothing. Leave it out."
        raise invalid(f"{path}missing_reward", complaint)
    if draft.aggregate == "mean" or low <= missing <= high:
        return missing
    if draft.missing_reward is None and _is_lower_amount(draft):
        raise _unstated_missing_reward(draft, path)
    if draft.missing_reward is None:
        raise invalid(f"{path}missing_reward", "is required, since `reward_range` leaves 0 out.")
    raise invalid(f"{path}missing_reward", f"must lie in `reward_range`, from {low:g} to {high:g}.")


def _is_lower_amount(metric: MetricSource | Draft | MetricDraft) -> bool:
    return metric.direction == "lower" and metric.aggregate == "first" and metric.reward_range != (0, 1)


def _unstated_missing_reward(metric: MetricSource | Draft | MetricDraft, path: str) -> Problem:
    score = "the best score" if metric.reward_range[0] >= 0 else "0"
    return invalid(
        f"{path}missing_reward",
        f"is required when lower amounts are better, or a visitor with no report counts as {score}. State"
        ' what such a visitor is worth, or set `"aggregate": "mean"` to leave it out.',
    )


def _repeated(names: Iterable[str]) -> str | None:
    """Returns the most frequent name, if any comes more than once."""
    return next((name for name, uses in Counter(names).most_common(1) if uses > 1), None)


def _check_variants(definition: Definition) -> None:
    """Checks the variants, and the fields that depend on which of them are enabled."""
    if all(variant.name != definition.control for variant in definition.variants):
        raise invalid("control", f"must be one of the `variants`; {definition.control!r} is not.")
    enabled = [variant.name for variant in definition.variants if variant.enabled]
    if not enabled:
        raise invalid("variants", "needs one enabled variant at least. To stop the experiment, pause it.")
    if definition.winner is None:
        if definition.state == "concluded":
            raise invalid("winner", "is required to conclude an experiment.")
    elif definition.state in ("running", "paused"):
        raise invalid("winner", 'goes with `"state": "concluded"`.')
    elif definition.winner not in enabled:
        raise invalid("winner", f"must be an enabled variant; {definition.winner!r} is not.")
    if definition.min_share * len(enabled) > 1:
        raise invalid("min_share", f"can be at most 1/{len(enabled)} with {len(enabled)} enabled variants.")


def _check_half_life(definition: Definition) -> None:
    if definition.half_life_seconds is not None and (definition.goal == "decide" or definition.auto_conclude):
        setting = "auto_conclude" if definition.auto_conclude else "goal"
        raise invalid(setting, "waits for a lasting winner, and `half_life_seconds` says that there is none.")


def _check_segments_and_metrics(definition: Definition) -> None:
    segments, variants = definition.segments, len(definition.variants)
    if _repeated(segments):
        raise invalid("segments", "names a segment more than once.")
    if len(segments) > (most := MAX_SEGMENT_PAIRS // variants**2):
        raise invalid("segments", f"can have at most {most} names with {variants:,} variants.")
    if name := _repeated([definition.metric, *(metric.name for metric in definition.metrics)]):
        among = ", counting the main `metric`" if name == definition.metric else ""
        raise invalid("metrics", f"names {name!r} more than once{among}. Give each metric its own name.")
    pairs = max(len(segments), 1) * variants**2
    if len(definition.metrics) > (most := MAX_SEGMENT_PAIRS // pairs - 1):
        raise invalid("metrics", f"can have at most {most} with so many variants and segments.")


def _check_fixed_split(definition: Definition) -> None:
    if definition.planned_trials and definition.policy.kind.learns:
        raise invalid("planned_trials", 'is for a fixed split. Set `"policy": "uniform"` too.')
    if definition.planned_trials and definition.half_life_seconds is not None:
        complaint = "looks for a lasting winner, and `half_life_seconds` says there is none."
        raise invalid("planned_trials", complaint)
    weighted = [place for place, variant in enumerate(definition.variants) if variant.weight != 1]
    if weighted and definition.policy.kind.learns:
        complaint = 'is for a fixed split. Set `"policy": "uniform"`, or make every weight 1.'
        raise invalid(f"variants[{weighted[0]}].weight", complaint)


def _check_features(definition: Definition) -> None:
    if _repeated(definition.features):
        raise invalid("features", "names a feature more than once.")
    if definition.segments:
        raise invalid("features", "cannot go with `segments`. Send the segment as a feature instead.")
    if len(definition.variants) > MAX_CONTEXT_VARIANTS:
        raise invalid("features", f"can go with at most {MAX_CONTEXT_VARIANTS} variants.")
    _check_default_policy(definition, "`features`")


def _check_duel(definition: Definition) -> None:
    if len(definition.variants) > MAX_DUEL_VARIANTS:
        raise invalid("variants", f"can be at most {MAX_DUEL_VARIANTS} in a duel.")
    for each in msgspec.structs.fields(Definition):
        if each.name in _NOT_IN_A_DUEL and getattr(definition, each.name) != each.default:
            raise invalid(each.name, "does not apply to a duel, whose only outcome is a preference.")
    if definition.missing_reward:
        raise invalid("missing_reward", "does not apply to a duel: an unanswered one is no evidence.")
    if any(variant.weight != 1 for variant in definition.variants):
        raise invalid("variants", "have no `weight` in a duel.")
    _check_default_policy(definition, "a duel")


def _check_default_policy(definition: Definition, what: str) -> None:
    """Refuses priors, and any policy that learns except the default. `what` names the cause in the error."""
    if definition.policy.kind.learns and definition.policy.name != "tuned_thompson":
        raise invalid("policy", f"must be the default or `uniform` with {what}.")
    if any(variant.prior for variant in definition.variants):
        raise invalid("variants", f"have no `prior` with {what}.")
