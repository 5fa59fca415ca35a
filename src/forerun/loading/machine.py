"""What several models in one process share."""

import psutil

from forerun.backends.devices import open_backend
from forerun.engine.turns import Turns
from forerun.options.params import LoadParams
from forerun.system import available_memory, room_to_reserve


class Machine:
    """Its memory is counted once, so a model's plan does not depend on which others are loaded."""

    def __init__(self, params: LoadParams, most_bytes: int | None = None) -> None:
        self.backend = open_backend(params.device, params.threads)
        self.turns = Turns()
        self._on_device = self.backend.free_memory()
        if self._on_device is None:
            limits = [available_memory(), room_to_reserve()]
            own = psutil.Process().memory_info().rss
        else:
            limits, own = [self._on_device], 0
        self.memory = max(0, int(min([*limits, most_bytes - own] if most_bytes else limits)))

    def lacks(self, nbytes: int) -> bool:
        """Whether other programs have taken so much since."""
        return self._on_device is None and available_memory() < nbytes
