"""What an iterated task tells about itself: its log lines, its stored report and its metrics."""

from taskiter_runner.storage.keys import ABSENCE_KEY
from taskiter_runner.storage.keys import REPORT_KEY as KEY

__all__ = ["ABSENCE_KEY", "KEY"]
