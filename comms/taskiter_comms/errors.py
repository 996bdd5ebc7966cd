"""How a call fails once the supervisor cannot be reached."""


class ChannelClosed(EOFError):
    """The stream has ended, so this call and every later one has no reply."""


class LookupAborted(BaseException):
    """
    `ChannelClosed`, for a variable or a connection.

    The SDK takes any `Exception` in those lookups for "not found", and would go on with the caller's default.
    """
