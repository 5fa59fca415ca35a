"""Tiny random embedding and reranking models, made by transformers and saved by sentence-transformers."""

import json

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from support.vocabularies import AWKWARD_TEXTS, SPECIAL, byte_level_json

LONGEST = 300  # beyond one chunk of attention
TEXTS = [*AWKWARD_TEXTS, "", "A [SEP] inside </s> a text.", "the lazy dog " * 22]
_SIZES = {
    "vocab_size": 416,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def _word_piece():
    core = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    core.train_from_iterator(
        AWKWARD_TEXTS, trainers.WordPieceTrainer(vocab_size=200, special_tokens=markers, show_progress=False)
    )
    core.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    named = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token", "mask_token"), markers, strict=True))
    return core, named | {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}


def _unigram():
    core = Tokenizer(models.Unigram())
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    markers = ["<s>", "<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(vocab_size=200, special_tokens=markers, unk_token="<unk>", show_progress=False)
    core.train_from_iterator(AWKWARD_TEXTS, trainer)
    core.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return core, dict(zip(("bos_token", "pad_token", "eos_token", "unk_token"), markers, strict=True))


def _qwen():
    """As Qwen3-Embedding's, it ends a text with a token that is not its eos_token."""
    core = Tokenizer.from_str(byte_level_json("qwen"))
    core.add_tokens(["yes", "no"])
    end = (SPECIAL[0], core.token_to_id(SPECIAL[0]))
    core.post_processor = processors.TemplateProcessing(single=f"$A {SPECIAL[0]}", special_tokens=[end])
    return core, {"eos_token": SPECIAL[2], "pad_token": SPECIAL[0]}


FAMILIES = {
    "bert": (_word_piece, {"max_position_embeddings": LONGEST}),
    "xlm-roberta": (_unigram, {"max_position_embeddings": LONGEST + 2, "type_vocab_size": 1}),
    "nomic_bert": (_word_piece, {"max_position_embeddings": LONGEST}),
    "qwen3": (_qwen, {"max_position_embeddings": LONGEST, "head_dim": 16, "num_key_value_heads": 2}),
}


def make_network(folder, family, kind=transformers.AutoModel, **changes):
    new_tokenizer, settings = FAMILIES[family]
    core, named = new_tokenizer()
    model = kind.from_config(transformers.AutoConfig.for_model(family, **_SIZES | settings | changes))
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name.lower() and name.endswith("weight"):
                weight.uniform_(0.4, 1.6, generator=generator)
            else:
                weight.normal_(0, 1.5 * weight.shape[-1] ** -0.5, generator=generator)
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=LONGEST, **named).save_pretrained(
        folder
    )
    return folder


def make_embedder(folder, family, pooling="mean", *, normalize=True, dense=False, include_prompt=True, **settings):
    steps = [
        modules.Transformer(str(make_network(folder / "network", family))),
        modules.Pooling(64, pooling, include_prompt=include_prompt),
    ]
    torch.manual_seed(0)
    steps += [modules.Dense(64, 24)] * dense + [modules.Normalize()] * normalize
    SentenceTransformer(modules=steps, device="cpu", **settings).save(str(folder / family), create_model_card=False)
    return folder / family


def make_reranker(folder, family, **config):
    make_network(folder, family, transformers.AutoModelForSequenceClassification, num_labels=1)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder
