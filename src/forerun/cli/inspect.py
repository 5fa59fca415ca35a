"""forerun inspect"""

import json
from typing import Any

import click

from forerun.cli.flags import json_flag, model_argument, with_options
from forerun.cli.models import params_of
from forerun.cli.output import printable
from forerun.jobs.describe import describe
from forerun.options.params import LoadParams
from forerun.system import format_bytes


@click.command
@model_argument
@click.option("--tensors", is_flag=True, help="List every tensor.")
@json_flag
@with_options(LoadParams, only=["quant", "lora", "ctx_size", "kv_type"])
def inspect(model: str, tensors: bool, as_json: bool, **options: Any) -> None:
    """Show a model's family, tensors, memory needs and kernels.

    Example: forerun inspect HuggingFaceTB/SmolLM2-360M-Instruct --quant q4_0
    """
    params = params_of(model, options)
    facts = describe(model, params)
    if as_json:
        print(json.dumps(facts))
        return
    types, stored = (
        ", ".join(f"{n} {name}" for name, n in facts[key].items()) for key in ("tensor_types", "stored_types")
    )
    enough = facts["weight_bytes"] + facts["kv_bytes"] + facts["state_bytes"] <= facts["available_bytes"]
    state = f", plus {format_bytes(facts['state_bytes'])} of state for each sequence" if facts["state_bytes"] else ""
    lines = {
        "Path": facts["path"],
        "Family": f"{facts['family']}, {facts['parameters']:,} parameters",
        "Layers": f"{facts['layers']} of width {facts['hidden_size']}",
        "Heads": f"{facts['attention_heads']} query and {facts['kv_heads']} KV, of size {facts['head_dim']}",
        "Vocabulary": f"{facts['vocab_size']:,} tokens; replies end on {facts['end_token_ids']}",
        "MTP head": f"{layers} layer{'s' * (layers > 1)}, under {facts['mtp_detection']}"
        if (layers := facts["mtp_layers"])
        else f"none: {facts['mtp_detection']}",
        "Draft head": f"{head['path']} ({head['type']})" if (head := facts["draft_head"]) else "none found",
        "Decisions": "by its Clef head" if facts["has_joint_head"] else "by label logits",
        "Chat template": "yes" if facts["has_chat_template"] else "none",
        "Tensors": types if types == stored else f"{types} (stored as {stored})",
        "Memory": f"{format_bytes(facts['weight_bytes'])} of weights, and up to {format_bytes(facts['kv_bytes'])} "
        f"of KV cache for {facts['ctx_size']:,} tokens{state}; {format_bytes(facts['available_bytes'])} is available"
        + ("" if enough else ", too little to hold it all"),
        "Kernels": f"{facts['kernels']}, threads: {facts['threads']}",
    }
    for label, value in lines.items():
        print(printable(f"{label:<15}{value}"))
    for tensor in facts["tensors"] if tensors else ():
        shape = " x ".join(map(str, tensor["shape"]))
        print(printable(f"{tensor['name']:<60}{tensor['type']:<9}{shape}"))
