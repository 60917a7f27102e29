"""Growing prefixes a token at a time, on any `transformers` causal model."""

import functools
import inspect
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from stapo_edu.models.base import PreTrainedModel


class Decoder(Protocol):
    """Holds some prefixes, and gives the logits [N, V] of the token after each."""

    def start(self, prompts: Tensor, mask: Tensor) -> Tensor: ...

    def extend(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        """New prefix i is old prefix `parents[i]` followed by `tokens[i]`. The rest are dropped.

        With no `parents`, every prefix goes on where it is.
        """


def decoder_for(
    model: PreTrainedModel, features: bool = False
) -> "CachedDecoder | RereadingDecoder":
    return (CachedDecoder if has_attention_cache(model) else RereadingDecoder)(model, features)


def has_attention_cache(model: PreTrainedModel) -> bool:
    """False for recurrent models such as Mamba, whose state is overwritten in place."""
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    if _cache_argument(model) is None or getattr(model, "_is_stateful", False):
        return False
    layers = _new_cache(model).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)


def last_logits(
    model: PreTrainedModel,
    tokens: Tensor,
    mask: Tensor,
    count: int,
    cache: Any = None,
    *,
    features: bool = False,
) -> Tensor:
    """[R, count, V] logits at the last positions. `mask` covers `cache` and then `tokens`.

    With `features`, the last hidden layer follows the logits along the last axis.
    """
    # Count positions from the first real token, or left padding would shift GPT-2's.
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    offered = {"position_ids": positions, "logits_to_keep": count, "use_cache": cache is not None}
    arguments = {name: value for name, value in offered.items() if name in _arguments(model)}
    if cache is not None:
        arguments[str(_cache_argument(model))] = cache
    hidden: list[Tensor] = []
    # Models name their layers in many ways, but all of them end by calling the output layer.
    with model.get_output_embeddings().register_forward_pre_hook(
        lambda _, given: hidden.append(given[0])
    ):
        logits = model(input_ids=tokens, attention_mask=mask.long(), **arguments).logits[:, -count:]
    return torch.cat([logits, hidden[-1][:, -count:]], dim=-1) if features else logits


class CachedDecoder:
    """Keeps each prefix's keys and values, and hands them down from parent to child."""

    def __init__(self, model: PreTrainedModel, features: bool = False) -> None:
        self.model, self.read = model, functools.partial(last_logits, model, features=features)

    def start(self, prompts: Tensor, mask: Tensor) -> Tensor:
        self.cache, self.mask = _new_cache(self.model), mask
        return self.read(prompts, mask, 1, self.cache)[:, 0]

    def extend(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        return self.extend_by_many(parents, tokens[:, None])[:, 0]

    def extend_by_many(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        """[N, T, V] logits after each of several tokens."""
        if parents is not None:
            self.cache.reorder_cache(parents)
            self.mask = self.mask[parents]
        self.mask = F.pad(self.mask, (0, tokens.shape[1]), value=True)
        return self.read(tokens, self.mask, tokens.shape[1], self.cache)


class RereadingDecoder:
    """Reads each prefix again from its start, for a model with no cache to hand down."""

    def __init__(self, model: PreTrainedModel, features: bool = False) -> None:
        self.model, self.read = model, functools.partial(last_logits, model, features=features)

    def start(self, prompts: Tensor, mask: Tensor) -> Tensor:
        self.tokens, self.mask = prompts, mask
        return self.read(prompts, mask, 1)[:, 0]

    def extend(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        return self.extend_by_many(parents, tokens[:, None])[:, 0]

    def extend_by_many(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        if parents is not None:
            self.tokens, self.mask = self.tokens[parents], self.mask[parents]
        self.tokens = torch.cat([self.tokens, tokens], dim=1)
        self.mask = F.pad(self.mask, (0, tokens.shape[1]), value=True)
        return self.read(self.tokens, self.mask, tokens.shape[1])


def _new_cache(model: PreTrainedModel) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


def _cache_argument(model: PreTrainedModel) -> str | None:
    # Newer releases of transformers call it `cache`, and older ones `past_key_values`.
    return next((name for name in ("cache", "past_key_values") if name in _arguments(model)), None)


def _arguments(model: PreTrainedModel) -> frozenset[str]:
    return _parameter_names(model.__class__.forward)


@functools.cache
def _parameter_names(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
