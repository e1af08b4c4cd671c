"""Keeps a linked person to one experiment of a layer.

A layer's ranges do so for one id. A link can change the id that is hashed, so linked people are looked up.
"""

import math
from dataclasses import dataclass

from whicharm.live.assignments import AssignmentLookup
from whicharm.live.calls import Steps
from whicharm.live.links import Identity
from whicharm.live.store import Unavailable
from whicharm.model.clock import Clock
from whicharm.model.experiment import Experiment
from whicharm.model.trial import Assignment


@dataclass
class Layers:
    assignments: AssignmentLookup
    clock: Clock

    def find_elsewhere(
        self, experiment: Experiment, people: list[Identity], resolved_at: bytes = b""
    ) -> Steps[list[bool]]:
        """Returns whether each person belongs to another experiment of this one's layer.

        That is where they have a trial, or else their earliest deferred decision. Going by the earliest
        means that two exposures at the same time cannot both count.

        A caller that may go on to draw gives `resolved_at`, so that no call which a link has overtaken can
        still draw elsewhere.
        """
        places = [place for place, each in enumerate(people) if each.has_met_links]
        is_elsewhere = [False] * len(people)
        if not (places and (layer := experiment.definition.layer)):
            return is_elsewhere
        found = yield self.assignments.in_layer(layer.name, [people[place] for place in places], resolved_at)
        if found is None:
            raise Unavailable("another experiment of the layer cannot be read")
        now_ms, ranked = self.clock(), []
        for person, held_in, assignment, is_trial in found:
            decided_at_ms = -math.inf if is_trial else Assignment.decode(assignment).decided_at_ms
            if is_trial or decided_at_ms >= now_ms - held_in.metric.window_ms:
                ranked.append((decided_at_ms, held_in.name, person))
        for _, name, person in sorted(ranked, reverse=True):  # so that the earliest has the last word
            is_elsewhere[places[person]] = name != experiment.name
        return is_elsewhere
