import time


class TimeoutException(Exception):
    pass


class Timeout:
    """A deadline. `message` may hold {activity} and {timeout}."""

    def __init__(self, timeout: float, message: str) -> None:
        self._timeout, self._message = timeout, message
        self._deadline = time.monotonic() + timeout

    def remaining(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def timed_out(self) -> bool:
        return not self.remaining()

    def check_time_out_for(self, activity: str) -> None:
        if self.timed_out():
            raise TimeoutException(self._message.format(activity=activity, timeout=self._timeout))
