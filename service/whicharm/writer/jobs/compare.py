"""The job `compare`: updates the sequential tests of the metrics that are no guardrails."""

from whicharm.history import jobs, progress, recaps, sequential_tests
from whicharm.writer.comparing import Comparer
from whicharm.writer.jobs import Turn
from whicharm.writer.notices import request_announcement

_LONGEST_PAUSE_MS = 60_000


def compare(turn: Turn) -> None:
    connection, experiment = turn.connection, turn.read_experiment()
    jobs.clear_request(connection, experiment, "compare")
    state = progress.read(connection, experiment)
    comparer = Comparer(turn, experiment, state)
    metrics = [metric for metric in experiment.metrics if not metric.is_guardrail]
    beats = sequential_tests.read_beats(connection, experiment)
    main, *further = [comparer.update(metric) for metric in metrics]
    state.compare_at_ms = comparer.next_due_ms(metrics, _LONGEST_PAUSE_MS)
    progress.write(connection, state)
    if comparer.is_behind:
        jobs.request(connection, experiment, "compare")
    if experiment.attributes:
        jobs.request(connection, experiment, "break_down")
    if main or any(further):
        recaps.outdate(connection, experiment.id)
    if main:
        request_announcement(connection, experiment)
        if experiment.definition.goal == "decide" and (main.beats != beats).any():
            jobs.request(connection, experiment, "weigh")
        if experiment.definition.auto_conclude:
            jobs.request(connection, experiment, "end")
