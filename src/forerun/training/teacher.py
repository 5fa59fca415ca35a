"""The target writes the training texts, in full batches, and its states are kept as it goes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun.backends.graph import concat
from forerun.checkpoint.types import Floats, WeightType, encode
from forerun.engine.builder import TokenizedPrompt
from forerun.engine.engine import MAX_RUNNING
from forerun.engine.generation import Generation
from forerun.loading.loader import load
from forerun.models.auxiliary import Auxiliary, Taps
from forerun.models.decoder import Activations, Decoder
from forerun.models.model_spec import ModelSpec
from forerun.options import CallOptions
from forerun.options.params import ModelParams
from forerun.runner.runner import Chunk
from forerun.speculation.chain import Chain
from forerun.speculation.protocol import Drafter, DraftRequest, Verification
from forerun.training.corpus import TrainingText
from forerun.training.prompts import Prompts

_SAMPLING: CallOptions = {"top_k": 40, "max_tokens": 192, "spec_type": "none"}
_TEMPERATURES = (0.0, 0.5, 0.8)
_LONGEST_PROMPT = 1024
_BEFORE_A_TOKEN = "Some words:"
_UNDER_WAY = 16  # tokens


class _StateTap(Auxiliary):
    """One more output: the states that enter some layers, and then what the output matrix multiplies."""

    name = "teacher"

    def __init__(self, network: Decoder, layers: Sequence[int]) -> None:
        self._network = network
        self._layers = layers

    def taps(self, backbone: Activations) -> Taps:
        tapped = [backbone.stream[index] for index in self._layers]
        return Taps({"states": concat(*tapped, self._network.readout(backbone.hidden))})


class _StateCollector(Drafter):
    reads = ("states",)

    def __init__(self) -> None:
        self.states: dict[Hashable, list[NDArray[np.int16]]] = {}

    def draft(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        return [[] for _ in requests]

    def observe(self, verification: Verification) -> None:
        if not verification.start:  # also after it was preempted
            self.states[verification.key] = []
        states = verification.rows["states"][: verification.kept]
        self.states[verification.key].append(encode(states, WeightType.BF16).view(np.int16).reshape(states.shape))


class Teacher:
    def __init__(self, target: ModelSpec, taps: Sequence[int], params: ModelParams, prompts: Sequence[str]) -> None:
        self._own_prompts = prompts
        watched = replace(target, auxiliaries=(_StateTap(target.network, taps),))
        uncached = replace(params, cache_ram=0)  # cached tokens would leave no states
        self._runtime = load(target.checkpoint.name, uncached, [watched])

    def close(self) -> None:
        self._runtime.close()
        del self._runtime  # training needs its memory

    def token_states(self, tokens: NDArray[np.int64]) -> Floats:
        """Of each token after one short text: as it enters the middle tap, and at the end."""
        return self._runtime.engine.call(lambda: self._token_states(tokens.tolist()))

    def _token_states(self, tokens: list[int]) -> Floats:
        model, lead = self._runtime.engine.model, self._runtime.tokenizer.encode(_BEFORE_A_TOKEN) or [0]
        runner, width = model.backbone, model.config.hidden_size
        caches = [cache for _ in range(2 * MAX_RUNNING) if (cache := runner.new_cache()).reserve(len(lead) + 1)]
        runner.forward([Chunk(cache, lead, {}) for cache in caches])
        states = []
        for start in range(0, len(tokens), len(caches)):
            for cache in caches:
                cache.keep(len(lead))
                cache.reserve(len(lead) + 1)
            chunks = [
                Chunk(cache, [token], {"states": 1}, 1) for cache, token in zip(caches, tokens[start:], strict=False)
            ]
            states += [rows["states"].reshape(-1, width)[[1, -1]].ravel() for rows in runner.forward(chunks)]
        for cache in caches:
            cache.keep(0)
        return np.stack(states)

    def write(self, seed: int, is_enough: Callable[[int], bool]) -> Iterator[TrainingText]:
        """`is_enough` is told how many replies are well under way. Those that are unfinished at the end come too."""
        runtime = self._runtime
        spellings = (runtime.tokenizer.token_bytes(id_).decode(errors="replace") for id_ in range(runtime.vocab_size))
        prompts, recorder, running = Prompts(spellings, seed, self._own_prompts), _StateCollector(), list[Generation]()

        def until() -> bool:
            return is_enough(sum(len(each.tokens) - each.prompt_length >= _UNDER_WAY for each in running))

        while not (ending := until()) or running:
            while len(running) < MAX_RUNNING and not ending:
                running.append(self._ask(prompts.next(), seed := seed + 1, recorder))
            while not until() and not any(request.done for request in running):
                runtime.engine.step(running)
            for request in [request for request in running if request.done or ending]:
                running.remove(request)
                request.cancelled = True
                prompts.remember(request.completion().text)
                if chunks := recorder.states.pop(request, None):
                    tokens = np.array(request.tokens[1:], np.int32)
                    states = np.concatenate(chunks)[: len(tokens)]
                    yield TrainingText(request.prompt_length, tokens[: len(states)], states)

    def _ask(self, prompt: str, seed: int, recorder: _StateCollector) -> Generation:
        tokenizer, builder = self._runtime.tokenizer, self._runtime.builder
        room = min(_LONGEST_PROMPT, self._runtime.ctx_size // 2)
        prompt = prompt[-4 * room :]
        if tokenizer.chat_template:
            ids = builder.template.encode([{"role": "user", "content": prompt}])
            tokenized = TokenizedPrompt(ids[-room:], "turn")
        else:
            tokenized = TokenizedPrompt(tokenizer.encode(prompt)[-room:])
        own: CallOptions = {"seed": seed, "temperature": _TEMPERATURES[seed % len(_TEMPERATURES)]}
        request = builder.generation(tokenized, builder.params(_SAMPLING | own))
        request.speculation = Chain(((recorder, 0),), 0, "recorder")
        request.cached = False  # nor may it take a prefix from another request
        return request
