"""Embeddings as OpenAI's API has them, and reranking as Jina's and Cohere's do."""
