"""What every handler is given: the model with the command's settings for it, and who is asking."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.cache.scope import Scope
from forerun.decisions.calibration import Calibration
from forerun.loading.runtime import Runtime
from forerun.service.fields import user_names
from forerun.service.presets import Presets


@dataclass(frozen=True)
class ServedModel:
    runtime: Runtime
    presets: Presets
    calibration: Calibration


@dataclass(frozen=True)
class Client:
    api_key: str | None = None
    is_owner: bool = False  # whether it is the user who runs Forerun, as in a batch
    asked_at: float = field(default_factory=time.monotonic)

    def scope(self, fields: Mapping[str, Any]) -> Scope:
        """With whom a request that has these fields shares the prompt cache."""
        names = user_names(fields)
        if self.is_owner and not names:
            return Scope()
        return Scope.of_client(self.api_key, names)
