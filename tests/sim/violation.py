"""A promise that was broken."""


class Violation(AssertionError):
    pass


def require(holds, promise, message):
    if not holds:
        raise Violation(f"{promise}: {message}")
