"""Why a batch can't go on. A line that fails is no such error: it gets a row."""


class BatchError(RuntimeError):
    """The run can't start or go on. What was written stays, and can be resumed."""


class UnavailableError(BatchError):
    """Nothing has answered for about a minute."""


class DiskFullError(BatchError):
    """The same run can go on once there is room."""
