"""One line of a verdict."""

from __future__ import annotations

from dataclasses import dataclass

FAILED = "failed"


@dataclass(frozen=True)
class Check:
    name: str
    side: str | None
    status: str
    detail: str

    @classmethod
    def passed(cls, name: str, side: str | None, detail: str) -> Check:
        return cls(name, side, "passed", detail)

    @classmethod
    def skipped(cls, name: str, side: str | None, reason: str) -> Check:
        return cls(name, side, "skipped", reason)

    @classmethod
    def failed(cls, name: str, side: str | None, reason: str) -> Check:
        return cls(name, side, FAILED, f"{side}: {reason}" if side else reason)
