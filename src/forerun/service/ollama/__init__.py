"""Ollama's API. Its chats are translated into OpenAI's."""

PREFIX = "/api/"
