"""Answers from documents with LangChain, through one server: python examples/rag.py [URL]

pip install langchain-openai
forerun serve HuggingFaceTB/SmolLM2-1.7B-Instruct sentence-transformers/all-MiniLM-L6-v2 \\
    cross-encoder/ms-marco-MiniLM-L6-v2 --quant q8_0
"""

import os
import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from openai import OpenAI

os.environ["LANGSMITH_TRACING"] = "false"
url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080/v1"
server = {"base_url": url, "api_key": os.environ.get("FORERUN_API_KEY", "none")}
client = OpenAI(**server)
models = {model.kind: model.id for model in client.models.list()}

question = "When does the ferry to Skarv leave?"
documents = [
    "The ferry to Skarv leaves at 7:40 each morning.",
    "Tickets for the ferry are sold at the harbour office.",
    "The bus to the airport leaves at 9:15.",
    "Skarv is an island with a lighthouse and forty sheep.",
    "The bakery is closed on Mondays.",
]

# By default LangChain would send the ids of OpenAI's own tokenizer.
embeddings = OpenAIEmbeddings(model=models["embedding"], check_embedding_ctx_length=False, **server)
store = InMemoryVectorStore.from_texts(documents, embeddings)
found = [document.page_content for document in store.similarity_search(question, k=4)]

request = {"model": models["reranking"], "query": question, "documents": found, "top_n": 2}
best = [found[result["index"]] for result in client.post("/rerank", body=request, cast_to=object)["results"]]
print("Sources:", *best, sep="\n- ")

chat = ChatOpenAI(model=models["chat"], temperature=0, max_completion_tokens=60, **server)
print("Answer:", chat.invoke("\n".join([*best, "", question])).content)
