"""The handlers, by the paths at which clients and batch files name them."""

from collections.abc import Callable

from forerun.service.anthropic import errors as anthropic_errors
from forerun.service.anthropic.handlers import count_tokens, messages
from forerun.service.errors import ApiError
from forerun.service.llama_server import handlers as llama_server
from forerun.service.ollama import PREFIX as OLLAMA_PREFIX
from forerun.service.ollama import handlers as ollama
from forerun.service.ollama import reply as ollama_reply
from forerun.service.openai import errors as openai_errors
from forerun.service.openai.handlers import chat, completions
from forerun.service.reply import Handled, Json
from forerun.service.responses.handlers import responses
from forerun.service.retrieval.handlers import embeddings, rerank
from forerun.service.served import Client, ServedModel
from forerun.service.system_one.handlers import decide

# A handler checks a body and makes its requests. It may block, and never waits for the engine.
HANDLERS: dict[str, Callable[[ServedModel, bytes, Client], Handled]] = {
    "/v1/chat/completions": chat,
    "/v1/completions": completions,
    "/v1/responses": responses,
    "/v1/messages": messages,
    "/v1/messages/count_tokens": count_tokens,
    "/v1/systemone": decide,
    "/v1/embeddings": embeddings,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), rerank),
    "/api/chat": ollama.chat,
    "/api/generate": ollama.generate,
    "/api/embed": ollama.embed,
    "/api/embeddings": ollama.embeddings,
    "/completion": llama_server.completion,
    "/infill": llama_server.infill,
    "/tokenize": llama_server.tokenize,
    "/detokenize": llama_server.detokenize,
    "/apply-template": llama_server.apply_template,
}


def error_body(path: str, error: ApiError) -> Json:
    """In the dialect of any path, known or not."""
    if path.startswith(OLLAMA_PREFIX):
        return ollama_reply.error_body(error)
    dialect = anthropic_errors.error_body if path.startswith("/v1/messages") else openai_errors.error_body
    return dialect(error)
