import shutil

import numpy as np
import pytest

from forerun import LLM, ArgumentError
from forerun.jobs.convert import convert
from support.tiny import VARIANTS, random_ids

IDS = random_ids(80)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_converted_file_gives_the_folders_logits(tiny, tiny_gguf, variant):
    for quant in (None, "f16") if variant == "llama-odd" else (None, "bf16", "q4_0"):
        expected = LLM(tiny(variant), quant=quant).logits(IDS)
        np.testing.assert_array_equal(LLM(tiny_gguf(variant, quant)).logits(IDS), expected)


def test_a_gguf_file_can_be_quantised_again(tiny_gguf, tmp_path):
    convert(tiny_gguf("llama3"), tmp_path / "again.gguf", "q5_0")
    again, direct = LLM(tmp_path / "again.gguf"), LLM(tiny_gguf("llama3", "q5_0"))
    messages, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 20, "logprobs": 0}
    assert again.chat(messages, **options).logprobs == direct.chat(messages, **options).logprobs


def test_an_interrupted_conversion_leaves_things_as_they_were(tiny, tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    out = tmp_path / "model.gguf"
    out.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        convert(tiny(), out, overwrite=True, on_progress=interrupt)
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == b"earlier"


def test_no_file_is_replaced_unasked(tiny_gguf, tmp_path):
    model = shutil.copy(tiny_gguf(), tmp_path / "model.gguf")
    for out, overwrite, message in [
        (model, False, "already exists"),
        (model, True, "is the model being converted"),
        (tmp_path, True, "is a folder"),
        (tmp_path / "absent" / "out.gguf", False, "does not exist"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            convert(model, out, "q4_0", overwrite=overwrite)
    assert model.read_bytes() == tiny_gguf().read_bytes()
