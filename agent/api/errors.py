"""Errors whose messages are written for operators."""


class AgentError(Exception):
    """A failure with its cause and, where there is one, its remedy. A retry may help."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause.rstrip('.')}. {self.remedy}" if self.remedy else self.cause


class BadInput(AgentError):
    """The request itself is wrong, so a retry cannot help. Examples are a malformed file, a wrong checksum or
    a 404.
    """
