"""An EAGLE-3 head drafts, from three of the target's layers (Li et al., arXiv:2503.01840)."""

from forerun.speculation.head_drafter import HeadDrafter


class DraftEagle3(HeadDrafter):
    reads = ("fused_taps",)
