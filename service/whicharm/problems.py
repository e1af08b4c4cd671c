"""Failures that a caller can act on, each with a stable code."""

from http import HTTPStatus
from typing import Annotated

from msgspec import Meta, Struct

# The client's own distribution needs these too, so they live there.
from whicharm.client.problems import Problem as Problem
from whicharm.client.problems import invalid as invalid
from whicharm.client.problems import unknown_experiment as unknown_experiment


class ProblemBody(Struct, omit_defaults=True):
    type: str
    title: str
    status: int
    code: Annotated[str, Meta(description="Stable: branch on this.")]
    detail: Annotated[str, Meta(description="For people: the cause, and how to mend it.")]
    field: Annotated[str | None, Meta(description="The field at fault.")] = None


def describe(problem: Problem) -> ProblemBody:
    title = HTTPStatus(problem.status).phrase
    return ProblemBody("about:blank", title, problem.status, problem.code, problem.detail, problem.field)


def bad_file(path: object, complaint: str) -> Problem:
    return Problem(422, "invalid_file", f"{path}: {complaint}")


def unknown_decision() -> Problem:
    cause = (
        "`decision_id` was not issued by this service, or its experiment is deleted or closed to this key."
    )
    return Problem(404, "unknown_decision", f"{cause} Send it exactly as /choose gave it.", "decision_id")


def changed() -> Problem:
    detail = "The experiment has changed since you saw it, so nothing was done. Look at it again."
    return Problem(412, "changed", detail)


def unavailable(detail: str) -> Problem:
    return Problem(503, "unavailable", detail)


def internal_error() -> Problem:
    return Problem(500, "internal_error", "The service failed; its log has the cause.")


def overloaded() -> Problem:
    return Problem(503, "overloaded", "The service is overloaded. Try again shortly.")
