"""Limits on requests, so that no one request can starve the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """Each is an option of `dts serve`, such as --max-body-bytes."""

    body_bytes: int = 2 << 20
    candidates: int = 10_000
    history: int = 5_000
    events: int = 5_000
    waiting: int = 256
    wait_seconds: float = 5.0
    header_bytes: int = 64 << 10
    idle_seconds: int = 75  # a load balancer, often at 60, must be the one to close

    def named(self, name: str) -> str:
        return f"the limit of {getattr(self, name):,} (--max-{name.replace('_', '-')})"

    def check(self, name: str, size: int, what: str) -> None:
        if size > getattr(self, name):
            raise RefusalError(413, f"{size:,} {what} are over {self.named(name)}. Send fewer.")


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
