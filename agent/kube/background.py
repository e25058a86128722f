"""Runs a request in its own thread, for a caller that must not block on it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def in_background(request: Callable[[], T]) -> Future[T]:
    """Run the request in a daemon thread.

    Unlike an executor's thread, it does not keep the process from exiting.
    """
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(request())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="request", daemon=True).start()
    return answer


def ends_within(answer: Future[T], seconds: float) -> bool:
    return bool(wait([answer], seconds).done)
