"""Small tokenizers, built the way the real ones are, independently of the code under test."""

import functools
import io

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

AWKWARD_TEXTS = [
    "def f(x_1, y=2.5e-3):\n\treturn {'k': [x_1 ** 1234567]}  # don't\r\n\r\n",
    "你好，世界。日本語のテキスト、한국어 문장.",
    "🙂👩‍👩‍👧‍👦 🇫🇷 ok🙂🙂",
    "  leading,   inner\u00a0and\u2003odd \t\n \n\n   trailing   ",
    "I'M sure it's they'LL naïve cafe\u0301 Ünïcödé ½ ٣٤٥٦ नमस्ते",
    "The quick brown fox jumps over the lazy dog 0 12 345 6789.",
    " ",
    "\n",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>"]
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@functools.cache
def byte_level_json(style):
    tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
    if style == "smollm":
        split = pre_tokenizers.Digits(individual_digits=True)
    else:
        number = r"\p{N}{1,3}" if style == "llama3" else r"\p{N}"
        split = pre_tokenizers.Split(Regex(_WORDS.replace("NUMBER", number)), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style == "smollm")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if style == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    trainer = trainers.BpeTrainer(
        vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(AWKWARD_TEXTS, trainer)
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(marker, normalized=False) for marker in ("<think>", "</think>")])
    if style == "llama3":
        bos = (SPECIAL[3], tokenizer.token_to_id(SPECIAL[3]))
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{SPECIAL[3]} $A", special_tokens=[bos])
    return tokenizer.to_str()


@functools.cache
def sentencepiece_model(add_dummy_prefix=True):
    out = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(AWKWARD_TEXTS * 4),
        model_writer=out,
        model_type="bpe",
        vocab_size=416,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=add_dummy_prefix,
        minloglevel=2,
    )
    return out.getvalue()
