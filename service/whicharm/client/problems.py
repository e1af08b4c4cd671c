"""The errors that the client raises. The service raises the same `Problem`."""


class Problem(Exception):
    """An error that the user can act on. The API sends it as RFC 9457 JSON; the CLI prints it as one line."""

    def __init__(self, status: int, code: str, detail: str, field: str | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.field = field

    def __reduce__(self) -> tuple[object, ...]:
        """Makes a Problem picklable, so that it can come back from a process pool or a job queue."""
        return type(self), (self.status, self.code, self.detail), vars(self)


class NoAnswer(Problem):
    """The service was unreachable, too slow or failing, so the same call may succeed later."""

    retry_after_seconds = 0.0


class NotAsked(NoAnswer):
    """The call was not made, since the last few went unanswered. It has their `status` and `code`."""


def is_silence(problem: Problem) -> bool:
    """Returns whether no answer came from the service. Its own refusals, a 503 too, show that it is up."""
    codes = ("unreachable", "timeout", "connection_failed", "not_whicharm")
    return isinstance(problem, NoAnswer) and problem.code in codes


def invalid(field: str, complaint: str) -> Problem:
    return Problem(422, "invalid_field", f"`{field}` {complaint}", field)


def unknown_experiment(name: str) -> Problem:
    detail = f"No experiment is named {name!r}. Check the name, or create the experiment first."
    return Problem(404, "unknown_experiment", detail, "experiment")
