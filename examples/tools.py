"""Lets the model call a typed function, and answer from its result: python examples/tools.py [MODEL]"""

import json
import sys
from typing import Literal

from forerun import LLM


def stock(product: Literal["kettle", "candle"]) -> str:
    """Look up how many of a product are in stock."""
    counts = {"kettle": 3, "candle": 120}
    return f"There are {counts[product]} {product}s in stock."


model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
messages = [{"role": "user", "content": "How many kettles do we have?"}]

with LLM(model, quant="q8_0") as llm:
    reply = llm.chat(messages, tools=[stock], tool_choice=stock)
    messages.append(reply.message)
    for call in reply.tool_calls:
        result = stock(**json.loads(call["function"]["arguments"]))
        print("Tool:", result)
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    print("Answer:", llm.chat(messages, tools=[stock], tool_choice="none", max_tokens=40))
