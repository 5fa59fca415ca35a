"""Asks several questions at once, and prints each reply as it ends: python examples/async_chat.py [MODEL]"""

import asyncio
import sys

from forerun import AsyncLLM


async def main(model: str) -> None:
    countries = ["Norway", "Peru", "Japan", "Kenya"]
    async with AsyncLLM(model, quant="q8_0") as llm:
        calls = [llm.chat(f"What is the capital of {country}?", max_tokens=20) for country in countries]
        for call in asyncio.as_completed(calls):
            print(await call)


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"))
