"""What an iterated task tells about itself: its log lines, its stored report and its metrics."""

KEY = "taskiter.report"
"""The report's XCom key."""
ABSENCE_KEY = f"{KEY}.absence"
