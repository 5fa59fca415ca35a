"""Which layers see only a window, in the families where others see everything."""

from dataclasses import dataclass
from typing import Self

from forerun.models.settings import Settings

SLIDING, FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class SlidingLayers:
    """Their indices. A draft head's layers, which follow the last, see everything."""

    flags: list[bool]

    @classmethod
    def listed(cls, settings: Settings) -> Self | None:
        kinds = settings.for_each_layer("layer_types", SLIDING, FULL)
        return cls([kind == SLIDING for kind in kinds]) if kinds else None

    @classmethod
    def periodic(cls, layers: int, period: int) -> Self:
        """The last layer of each period sees everything."""
        return cls([(index + 1) % period > 0 for index in range(layers)])

    def __contains__(self, index: int) -> bool:
        return index < len(self.flags) and self.flags[index]
