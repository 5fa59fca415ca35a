"""The model's own multi-token-prediction head drafts (DeepSeek-V3, arXiv:2412.19437)."""

from forerun.speculation.head_drafter import HeadDrafter


class DraftMtp(HeadDrafter):
    reads = ("hidden",)

    @property
    def default_length(self) -> int:  # type: ignore[override]
        return len(self._layers)
