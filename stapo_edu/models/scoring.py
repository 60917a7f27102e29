"""Scoring that reads nothing twice, and makes logits only where a token was chosen from them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stapo_edu.core.rollouts import Rollouts
from stapo_edu.models import plain
from stapo_edu.models.base import PreTrainedModel
from stapo_edu.models.decoders import decoder_for
from stapo_edu.models.lean_llama import is_llama, tree_hidden
from stapo_edu.models.prefixes import distinct_prompts, distinct_rows, pick, prefix_tree

# A batch of long answers has gigabytes of logits. These are 32 MB, and 512 MB on a GPU.
LOGITS_AT_ONCE, ON_A_GPU = 2**23, 2**27


@dataclass(frozen=True)
class States:
    """What a model made of a batch: a line for each distinct prefix that a decision followed."""

    lines: Tensor  # [N, ...] ending in the last hidden layer, if that was asked for
    line: Tensor  # [R, T] the one before each decision
    head: Callable[[Tensor], Tensor]  # from some of the lines to their logits
    model: PreTrainedModel

    def logits(self) -> Tensor:
        return pick(self.head(self.lines), self.line)

    def features(self) -> Tensor:
        width = self.model.get_output_embeddings().in_features
        return pick(self.lines[:, -width:].float(), self.line)

    def score(self, rollouts: Rollouts, temperature: float, *, entropies: bool = False) -> Tensor:
        """[1, R, T] log π of each token; or [2, R, T], with the entropy that it was drawn from."""

        def of_chunk(lines: Tensor, line: Tensor, token: Tensor) -> Tensor:
            log_pi = plain.log_distribution(self.head(lines), temperature)
            chosen = pick(log_pi.flatten(), line * log_pi.shape[1] + token)
            return torch.stack(
                [chosen, pick(plain.entropy(log_pi), line)] if entropies else [chosen]
            )

        budget = LOGITS_AT_ONCE if self.lines.is_cpu else ON_A_GPU
        size = max(budget // self.model.get_output_embeddings().out_features, 1)
        if len(self.lines) <= size:
            scores = of_chunk(self.lines, self.line, rollouts.actions * rollouts.mask)
            return torch.where(rollouts.mask, scores, 0.0)
        scores = self.lines.new_zeros(1 + entropies, *self.line.shape, dtype=torch.float32)
        for number, lines in enumerate(self.lines.split(size)):
            here = rollouts.mask & (self.line // size == number)
            given = (lines, self.line[here] % size, rollouts.actions[here])
            # A chunk's logits are forgotten at once, and made again for the backward pass.
            scores[:, here] = checkpoint(of_chunk, *given, use_reentrant=False)
        return scores


def plain_states(
    model: PreTrainedModel,
    prompts: Tensor,
    prompt_mask: Tensor,
    answers: Tensor,
    mask: Tensor,
    features: bool,
) -> States:
    """A line for every position of every answer."""
    outputs = plain.answer_logits(model, prompts, prompt_mask, answers, mask, features)
    return _from_outputs(model, outputs, torch.arange(len(outputs), device=mask.device), features)


def shared_states(
    model: PreTrainedModel,
    prompts: Tensor,
    prompt_mask: Tensor,
    answers: Tensor,
    mask: Tensor,
    features: bool,
) -> States:
    if is_llama(model):
        # A token is read only if another follows it.
        tokens = torch.cat([prompts, answers[:, :-1]], dim=1)
        tree = prefix_tree(tokens, torch.cat([prompt_mask, mask[:, 1:]], dim=1))
        wanted, line = tree.node[:, prompts.shape[1] - 1 :].unique(return_inverse=True)
        return States(tree_hidden(model, tree, wanted), line, model.lm_head, model)

    # Any other model reads each distinct prompt once, then each distinct answer to it once.
    decoder = decoder_for(model, features)
    distinct, distinct_mask, prompt_of = distinct_prompts(prompts, prompt_mask)
    first = decoder.start(distinct, distinct_mask)[:, None]
    if answers.shape[1] == 1:
        return _from_outputs(model, first, prompt_of, features)
    merged, row_of = distinct_rows(torch.cat([prompt_of[:, None], answers[:, :-1]], dim=1))
    later = decoder.extend_by_many(merged[:, 0], merged[:, 1:])
    outputs = torch.cat([pick(first, merged[:, 0]), later], dim=1)
    return _from_outputs(model, outputs, row_of, features)


def _from_outputs(model: PreTrainedModel, outputs: Tensor, row: Tensor, features: bool) -> States:
    """Such a model has made its own logits, [rows, T, V], since some scale or cap them."""
    rows, length, columns = outputs.shape
    vocabulary = columns - features * model.get_output_embeddings().in_features
    line = torch.arange(rows * length, device=row.device).view(rows, length)[row]
    return States(outputs.flatten(0, 1), line, lambda lines: lines[:, :vocabulary], model)
