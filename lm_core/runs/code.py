"""Which code made a run."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from lm_core.settings import OWN


@dataclass(frozen=True)
class Code:
    digests: dict[str, str]
    """Of each of Octavo's files that the model and the step use, and of each of the user's own classes."""
    commit: str | None = None
    """Of Octavo's checkout. It only helps to find the code again."""

    @property
    def fingerprint(self) -> str:
        return digest(self.digests)

    def differences(self, other: "Code") -> list[str]:
        names = sorted(self.digests.keys() | other.digests.keys())
        return [name.removeprefix(OWN) for name in names if self.digests.get(name) != other.digests.get(name)]

    def to_json(self) -> dict[str, Any]:
        return {"fingerprint": self.fingerprint, "commit": self.commit, "digests": self.digests}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Code":
        return cls(stored["digests"], stored["commit"])

    def __str__(self) -> str:
        return self.fingerprint + (f" (commit {self.commit})" if self.commit else "")


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
