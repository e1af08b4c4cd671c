"""Failures that a caller can act on, each with a stable code."""

from http import HTTPStatus
from typing import Annotated

from msgspec import Meta, Struct


class Problem(Exception):
    """Becomes an RFC 9457 reply over HTTP, and one line on the command line."""

    def __init__(self, status: int, code: str, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.field = field

    def __reduce__(self) -> tuple[object, ...]:
        """Makes it picklable, so that it can come back from a process pool or a job queue."""
        return type(self), (self.status, self.code, self.detail), vars(self)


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


def invalid(field: str, complaint: str) -> Problem:
    return Problem(422, "invalid_field", f"`{field}` {complaint}", field)


def bad_file(path: object, complaint: str) -> Problem:
    return Problem(422, "invalid_file", f"{path}: {complaint}")


def unknown_experiment(name: str) -> Problem:
    detail = f"No experiment is named {name!r}. Check the name, or create the experiment first."
    return Problem(404, "unknown_experiment", detail, "experiment")


def unknown_decision() -> Problem:
    cause = "`decision_id` was not issued by this service, or its experiment has been deleted."
    return Problem(404, "unknown_decision", f"{cause} Send it exactly as /choose gave it.", "decision_id")


def unavailable(detail: str) -> Problem:
    return Problem(503, "unavailable", detail)


def internal_error() -> Problem:
    return Problem(500, "internal_error", "The service failed; its log has the cause.")


def overloaded() -> Problem:
    return Problem(503, "overloaded", "The service is overloaded. Try again shortly.")
