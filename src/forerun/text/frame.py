"""The tokens that a model expects around a text, or around a pair of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from forerun.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Frame:
    before: Sequence[int]
    between: Sequence[int]
    after: Sequence[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """A folder's tokenizer shows it. GGUF names only a first and a last token."""
        core = tokenizer.core
        if core.post_processor is None:
            bos, eos = tokenizer.named_id("bos_token"), tokenizer.named_id("eos_token")
            before = [bos] if tokenizer.add_bos and bos is not None else []
            after = [eos] if tokenizer.add_eos and eos is not None else []
            is_word_piece = type(core.model).__name__ == "WordPiece"
            return cls(before, after if is_word_piece else 2 * after, after)
        single, pair = core.encode("a"), core.encode("a", "a")
        start = single.special_tokens_mask.index(0)
        end = start + single.special_tokens_mask.count(0)
        before, after = single.ids[:start], single.ids[end:]
        return cls(before, pair.ids[end : len(pair) - len(after) - (end - start)], after)

    def surrounds(self, ids: Sequence[int]) -> bool:
        first, last = ids[: len(self.before)], ids[len(ids) - len(self.after) :]
        return [*first, *last] == [*self.before, *self.after]
