from array import array

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from forerun.speculation.shortlist import TrimmedVocabulary, Vocabulary

SIZE = 20_003


def listed(trimmed, text):
    return np.repeat(np.frombuffer(trimmed.for_text(array("i", text)), np.uint8), 16)[:SIZE].astype(bool)


@given(st.lists(st.integers(0, SIZE - 1), min_size=1, max_size=50))
def test_it_starts_with_the_text_the_special_tokens_and_the_first(text):
    scored = listed(TrimmedVocabulary(Vocabulary(SIZE, [19_000], 1024)), text)
    assert scored[[*text, 19_000, *range(200)]].all()
    assert 1024 - 16 < scored.sum() <= 1024


def test_it_follows_the_targets_runners_up_to_another_language():
    trimmed, text = TrimmedVocabulary(Vocabulary(SIZE, [], 1024)), [1]
    for language, rows in ((slice(16_000, 16_800), 300), (slice(8000, 8800), 600)):
        logits = np.zeros(SIZE, np.float32)
        logits[language] = 6
        trimmed.learn([logits] * rows)
        text.append(1)
        assert listed(trimmed, text)[language].all()


def test_broken_logits_teach_nothing():
    trimmed = TrimmedVocabulary(Vocabulary(SIZE, [], 1024))
    trimmed.learn([np.full(SIZE, value, np.float32) for value in (np.nan, np.inf, -np.inf)])
    assert listed(trimmed, [1])[:1024].all()
