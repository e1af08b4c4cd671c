"""The rules for retiring variants, and for a change that names one which is retired already."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from whicharm.model import payloads
from whicharm.model.definition import Definition, Variant
from whicharm.model.experiment import Experiment
from whicharm.model.roster import MAX_DUEL_IDS, MAX_IDS
from whicharm.problems import Problem, invalid

Fields = dict[str, Any]


def check_names(experiment: Experiment, patches: Sequence[Fields]) -> None:
    """Refuses patches to variants that would use a retired name again, or retire an unknown one."""
    for patch in patches:
        name, retires = patch["name"], patch.get("retired")
        if name in experiment.variant_ids:
            continue
        if name in experiment.retired_names and not retires:
            detail = f"The variant {name!r} is retired for good. Give the new one another name."
            raise Problem(409, "retired", detail, "variants")
        if retires and name not in experiment.retired_names:
            raise invalid("variants", f"cannot retire {name!r}, which is no variant of this experiment.")


def check_change(experiment: Experiment, amended: Definition) -> None:
    """Refuses a retirement beside a planned look, and a variant for which there is no id left."""
    if experiment.leaving(amended) and (experiment.definition.planned_trials or amended.planned_trials):
        complaint = "cannot be retired with `planned_trials`, whose look counts every trial. Disable them."
        raise invalid("variants", complaint)
    added = sum(variant.name not in experiment.variant_ids for variant in amended.variants)
    if experiment.id_count + added > (most := MAX_DUEL_IDS if experiment.is_duel else MAX_IDS):
        whose = "a duel's" if experiment.is_duel else "an experiment's"
        complaint = f"can be at most {most:,} in {whose} life, retired ones included. Create a new one."
        raise invalid("variants", complaint)


def is_settled(experiment: Experiment, wanted: Fields, retired: Mapping[str, Variant]) -> bool:
    """Returns whether `/admin/apply` should skip this entry of `variants`, since its variant is gone.

    That lets a file go on listing a variant that was retired by other means. `retired` has those, by name.
    """
    if wanted.get("retired"):
        return wanted["name"] not in experiment.variant_ids
    if (variant := retired.get(wanted["name"])) is None or "retired" in wanted:
        return False
    # Another payload means another item under the same name, which must not be dropped unseen.
    return "payload" not in wanted or payloads.same(msgspec.Raw(wanted["payload"]), variant.payload)
