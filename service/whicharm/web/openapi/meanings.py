"""What fields mean, by Struct. Their types, limits and defaults come from the Structs themselves."""

_EXPERIMENT = {
    "name": "The experiment's name, for good.",
    "state": "Everyone gets the control while `paused`, and the winner once `concluded`."
    " `archived` is final.",
    "winner": "An enabled variant; goes with the state `concluded`.",
    "description": "Free text.",
    "window_seconds": "How long after a trial its reward counts.",
    "reward_range": "The lowest and the highest reward.",
    "simulated": "Marks made-up traffic, which is totalled apart.",
    "public": "Whether a public key may use it: false unless given. Null in one that version 0.1.0 stored,"
    " which public keys reach until you set it.",
    "goal": "`decide` gives up some reward for a sooner verdict.",
    "min_share": "The least probability of each enabled variant; at most 1 divided by their number.",
    "clip_rewards": "Caps a reward outside the range for learning, instead of refusing it.",
    "aggregate": "Whether a decision's first reward stands, or its rewards add up.",
    "half_life_seconds": "Fades old evidence. Not with the goal `decide`, nor with `auto_conclude`.",
    "segments": "Each learns its own allocation.",
    "traffic": "The share of visitors enrolled.",
    "ends_at": "When to conclude on the leader.",
    "auto_conclude": "Concludes once the verdict names a winner.",
    "archive_after_seconds": "How long after concluding to archive.",
    "variants": "The first enabled one is the control.",
    "policy": "How the allocation follows from the evidence.",
    "missing_reward": "The worth of a trial with no reward: 0 unless given; required if 0 is out of range.",
}
_VARIANT = {
    "name": "Unique in the experiment.",
    "payload": "Up to 16 KiB, returned with each decision.",
    "prior": "A Beta prior, for the Thompson policies.",
    "enabled": "Whether it can be drawn.",
}
_USER_ID = "An integer stands for its digits."

MEANINGS = {
    "Draft": _EXPERIMENT,
    "Definition": _EXPERIMENT,
    "Patch": _EXPERIMENT | {"variants": "Matched by name: new ones are added, and those left out stay."},
    "Variant": _VARIANT,
    "VariantPatch": _VARIANT,
    "Policy": {
        "delta": "For `ucb`, which needs this or `horizon`.",
        "horizon": "For `ucb`: the trials expected, for δ = 1/horizon².",
    },
    "ChooseRequest": {
        "experiment": "The experiment's name.",
        "user_id": f"A user gets one trial, and the same variant ever after. {_USER_ID}",
        "force": "A variant to preview. It adds no trial.",
        "segment": "One of the experiment's `segments`; required if it has any.",
        "eligible": "The variants allowed this time.",
    },
    "Decision": {
        "decision_id": "Send it to /reward.",
        "payload": "The variant's payload.",
        "probability": "The chance that the draw gave this variant; null if nothing was drawn.",
        "reason": "Rewards count after `policy` and `sticky`, and are ignored after the others.",
        "counted": "Whether this call added a trial.",
    },
    "RewardRequest": {
        "decision_id": "As /choose gave it. Send this, or `experiment` and `user_id`.",
        "experiment": "The experiment's name; goes with `user_id`.",
        "user_id": f"The reward goes to this user's trial. {_USER_ID}",
        "reward": "Within `reward_range`. With the range [0, 1] it may be left out, for 1.",
        "event_id": "Names this reward among its decision's; required where `aggregate` is `sum`.",
        "occurred_at": "A reward from before its decision is ignored.",
    },
    "Outcome": {"message": "Why it did not count."},
    "Erasure": {"user_id": _USER_ID},
    "Search": {
        "state": "Only experiments in this state; empty for all.",
        "q": "Part of the name.",
        "limit": "The most experiments on a page.",
        "cursor": "The `next` of the page before.",
    },
    "ExportQuery": {"format": "`jsonl` is verbatim; `csv` guards text against being run as a formula."},
    "Listing": {"next": "The `cursor` for the next page; null on the last."},
    "Change": {
        "fields": "What was set.",
        "key_fingerprint": "The key that made the change.",
        "reason": "Why the service made the change itself.",
    },
    "Report": {"late_rewards": "Trials whose only reward came after the window."},
    "VariantReport": {
        "successes": "The sum of rewards, rescaled to [0, 1].",
        "pending": "Trials still waiting for a reward.",
        "effective_trials": "The trials that the policy sees, after weighing by delay and age.",
        "rate": "The mean reward, in your units. Segments count by their size.",
        "interval": "At 95%, for `rate`.",
        "probability_best": "The posterior chance of the highest rate. No stopping rule: act on the verdict.",
        "allocation": "Its share of the next draws.",
        "index": "Its upper confidence bound, under the UCB policies.",
    },
    "Verdict": {
        "winner": "The variant that has beaten every other enabled one.",
        "leader": "The contender that looks best so far.",
        "contenders": "The enabled variants that none has beaten.",
        "matured_trials": "Trials whose outcome is final.",
        "judged_trials": "The matured trials that the last checkpoint took in.",
    },
    "Gain": {
        "estimate": "The reward earned over an even split.",
        "interval": "At 95%.",
        "reason": "Why there is no estimate.",
    },
    "Regret": {
        "estimate": "The posterior mean, which runs high when variants are alike.",
        "at_most": "The 97.5% quantile; the figure to quote.",
        "even_split": "The regret had the same trials been split evenly.",
        "reason": "Why there are no figures.",
    },
    "Row": {
        "user_id": "Shown to admin keys only.",
        "reward": "Null unless it counted.",
        "matured": "Whether the outcome is final.",
        "allocation": "Each variant's probability at that draw; in `jsonl` only.",
    },
    "Context": {"targetingKey": "The user."},
    "Evaluation": {
        "key": "The experiment's name.",
        "value": "The variant's payload, or its name if it has none.",
    },
    "FlagMetadata": {"decision_id": "Send it to /reward."},
    "ProblemBody": {
        "code": "Stable: branch on this.",
        "detail": "For people: the cause, and how to mend it.",
        "field": "The field at fault.",
    },
}
