"""Errors that are meant for an operator's eyes."""


class AgentError(Exception):
    """A failure with its cause and, where there is one, its remedy. A retry may help."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause


class BadInput(AgentError):
    """What was asked for is wrong, so no retry can help: a malformed file, a wrong checksum, a 404."""
