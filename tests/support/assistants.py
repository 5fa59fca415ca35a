"""A random Gemma 4 assistant, made and run by transformers."""

import torch
import transformers

from support.head_files import size_keys, write_head
from support.tiny import reference_model


class Assistant:
    def __init__(self, target_config, clusters=0, kept=3, **changes):
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 96,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
            "num_attention_heads": 4,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        shared = ("vocab_size", "sliding_window", "rope_parameters", "max_position_embeddings", "attention_k_eq_v")
        local, whole = (target_config.per_layer_config[index] for index in (0, -1))
        self.sizes = {name: getattr(target_config, name) for name in shared} | sizes | changes
        self.sizes |= {
            "head_dim": local.head_dim,
            "num_key_value_heads": local.num_key_value_heads,
            "rms_norm_eps": 1e-6,
        }
        self.sizes |= {"global_head_dim": whole.head_dim, "num_global_key_value_heads": whole.num_key_value_heads}
        config = transformers.Gemma4AssistantConfig(
            text_config={"model_type": "gemma4_text", **self.sizes},
            backbone_hidden_size=target_config.hidden_size,
            use_ordered_embeddings=bool(clusters),
            num_centroids=clusters or 1,
            centroid_intermediate_top_k=kept,
        )
        torch.manual_seed(3)
        self.model = transformers.Gemma4AssistantForCausalLM(config).eval().requires_grad_(False)
        for name, weight in self.model.state_dict().items():
            if name.endswith("token_ordering"):
                weight.copy_(torch.randperm(len(weight)))
            elif weight.dim() == 1:
                weight.uniform_(0.5, 1.5).mul_(len(weight) ** -0.5 if "q_norm" in name else 1)
            else:
                weight.normal_(0, weight.shape[1] ** -0.5)

    @classmethod
    def of(cls, target_folder, *arguments, **changes):
        return cls(transformers.AutoConfig.from_pretrained(target_folder), *arguments, **changes)

    def save(self, path, tokenizer_from=None):
        if path.suffix != ".gguf":
            self.model.save_pretrained(path)
            return path
        sizes, layers = self.sizes, self.sizes["num_hidden_layers"]
        slides, ropes = [kind == "sliding_attention" for kind in sizes["layer_types"]], sizes["rope_parameters"]
        keys = size_keys(sizes) | {
            "embedding_length_out": self.model.config.backbone_hidden_size,
            "nextn_predict_layers": layers,
            "attention.shared_kv_layers": layers,
            "attention.head_count_kv": [sizes[f"num_{'' if own else 'global_'}key_value_heads"] for own in slides],
            "attention.sliding_window": sizes["sliding_window"],
            "attention.sliding_window_pattern": slides,
            "rope.freq_base": float(ropes["full_attention"]["rope_theta"]),
            "rope.freq_base_swa": float(ropes["sliding_attention"]["rope_theta"]),
        }
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            keys |= {key: sizes["global_head_dim"], f"{key}_swa": sizes["head_dim"]}
        tensors = {name: each for name, each in self.model.state_dict().items() if name != "lm_head.weight"}
        pairs = sizes["global_head_dim"] // 2
        turning = torch.arange(pairs) < ropes["full_attention"]["partial_rotary_factor"] * pairs
        tensors["rope_freqs.weight"] = torch.where(turning, 1, 1e30)
        return write_head(path, "gemma4-assistant", keys, tensors, tokenizer_from)

    def reference(self, target_folder):
        """Gives draft_logits(text, draft). Tokens outside the best clusters have minus infinity."""
        target = reference_model(target_folder).model

        @torch.no_grad()
        def draft_logits(text, draft):
            past = target(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
            # The pending token's own place counts towards the window, as it does in llama.cpp.
            seen = {"sliding_attention": self.sizes["sliding_window"] - 1, "full_attention": len(text)}
            caches = {kind: [part[:, :, -seen[kind] :] for part in past.shared_kv_states[kind]] for kind in seen}
            state, rows = past.last_hidden_state[:, -1:], []
            for token in (text[-1], *draft[:-1]):
                joined = torch.cat([target.embed_tokens(torch.tensor([[token]])), state], 2)
                step = self.model(
                    inputs_embeds=joined, position_ids=torch.tensor([[len(text) - 1]]), shared_kv_states=caches
                )
                state, row = step.last_hidden_state, step.logits[0, 0]
                rows.append(row.masked_fill(row == row.min(), -torch.inf) if self.model.masked_embedding else row)
            return torch.stack(rows).numpy()

        return draft_logits
