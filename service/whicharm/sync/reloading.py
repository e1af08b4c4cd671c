"""Reads from the history what Redis keeps of an experiment's trials."""

from collections.abc import Iterator

from sqlalchemy import Connection

from whicharm.history import records, rewards
from whicharm.live.loading import Page
from whicharm.model.experiment import Experiment
from whicharm.model.ids import Signer, event_hash


def pages(connection: Connection, experiment: Experiment, signer: Signer, now_ms: int) -> Iterator[Page]:
    since_ms, adding = now_ms - experiment.mark_ms, experiment.definition.aggregate == "sum"
    for page in records.pages(connection, experiment):
        marked = rewards.between(
            connection, experiment, max(page[0].decided_at_ms, since_ms), page[-1].decided_at_ms
        )
        yield Page(
            users={
                signer.user_hash(each.user_id): each.assignment for each in page if each.user_id is not None
            },
            marks={
                each.nonce.to_bytes(8) + event_hash(each.event_id): each.decided_at_ms + experiment.mark_ms
                for each in marked
                if each.rewarded_at_ms <= each.decided_at_ms + experiment.window_ms
            },
            sums={
                each.nonce.to_bytes(8): each.reward
                for each in page
                if adding and each.reward is not None and each.decided_at_ms >= since_ms
            },
        )
