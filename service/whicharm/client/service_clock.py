"""The service's time, as its replies tell it."""

import time
from datetime import datetime, timezone
from email.utils import mktime_tz, parsedate_tz


class ServiceClock:
    """It may run up to a second fast, but never slow: a reward from before its decision would be ignored."""

    def __init__(self) -> None:
        self._offset_seconds = 1.0

    def now(self) -> datetime:
        return datetime.fromtimestamp(time.time() + self._offset_seconds, timezone.utc)

    def note(self, date_header: str, asked_at: float) -> None:
        """Takes in the `Date` of a reply that has just come, to a call made at `asked_at` by our clock."""
        if parsed := parsedate_tz(date_header):
            # The header was written between the call and now, and is cut to whole seconds.
            second = mktime_tz(parsed)
            least, most = second - time.time(), second + 1 - asked_at
            self._offset_seconds = min(self._offset_seconds, most) if self._offset_seconds > least else most
