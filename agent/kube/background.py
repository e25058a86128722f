"""A request in a thread of its own, for a caller that must not be held up for as long as it takes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def in_background(request: Callable[[], T]) -> Future[T]:
    """Unlike an executor's thread, this one does not keep the process from exiting."""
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
