"""A lean forward pass over a Llama's own weights, and over those of its close relatives.

It computes the same function as `transformers`, on a flat list of tokens in place of padded rows:
one for each distinct prefix. It also calls torch far less often, which in a small model costs more
than the arithmetic. Tests hold it to the logits and gradients of the model itself.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stapo_edu.models.base import PreTrainedModel
from stapo_edu.models.prefixes import PrefixTree, pick, prefix_tree

FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
FIXED_ROTATIONS = ("default", "linear", "llama3")  # other kinds change with the length
FUSE_BELOW = 2**16  # weights in a matrix: fusing copies them, which pays only while they are few
# A CPU's fused attention has a fixed cost for each head, so short rows are quicker without it.
UNFUSED_DEVICES, SHORT_ROW = ("cpu",), 64

# Heads come in teams: some queries, then the key and the value that they share.
# (layer, [tokens × teams, queries + 2, head size]) → what the queries found, in the same order
Attend = Callable[[int, Tensor], Tensor]


def is_llama(model: PreTrainedModel) -> bool:
    return (
        type(model).__name__ in FAMILY
        and type(model).__module__.startswith("transformers.")
        and model.config.hidden_act == "silu"
        and model.model.rotary_emb.rope_type in FIXED_ROTATIONS
        and not getattr(model.config, "sliding_window", None)
    )


def _as_one(
    *layers: Any, norm: Any = None, order: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Layers that read one input, after `norm`, as one. Their outputs are joined, in `order`."""

    def apart(x: Tensor) -> Tensor:
        x = norm(x) if norm else x
        y = torch.cat([layer(x) for layer in layers], dim=1) if layers[1:] else layers[0](x)
        return y if order is None else y.index_select(1, order)

    # Exactly this type: under LoRA, `weight` is only the frozen part of the layer.
    plain = all(type(layer) is nn.Linear and layer.bias is None for layer in layers)
    if not plain or layers[0].weight.numel() >= FUSE_BELOW:
        return apart
    weight = torch.cat([layer.weight for layer in layers])
    weight = (weight if order is None else pick(weight, order)).T.contiguous()
    if not norm:
        return lambda x: x.mm(weight)
    # RMS(x) = √(|x|² + ε·width) / √width. That constant, and the norm's gain, go into the matrix.
    weight = weight * (norm.weight[:, None] * len(weight) ** 0.5)
    floor = weight.new_tensor((norm.variance_epsilon * len(weight)) ** 0.5)
    return lambda x: x.div(torch.linalg.vector_norm(x, 2, 1, True).hypot(floor)).mm(weight)


def _projection(attention: Any, name: str) -> Any:
    """Qwen3 follows two of the three with a norm on each head."""
    linear, norm = getattr(attention, f"{name}_proj"), getattr(attention, f"{name}_norm", None)
    if norm is None:
        return linear
    return lambda x: norm(linear(x).view(len(x), -1, attention.head_dim)).flatten(1)


class LeanLlama:
    """The model's weights as they are now, for `length` positions. Make a new one after a step."""

    def __init__(self, model: PreTrainedModel, length: int) -> None:
        body = model.model
        self.teams, self.size = model.config.num_key_value_heads, body.layers[0].self_attn.head_dim
        self.queries = model.config.num_attention_heads // self.teams  # in each team
        order = self._column_order(model.device)
        # A position turns each pair of a query or a key by an angle, and leaves a value as it is.
        angles = torch.arange(length, device=model.device)[:, None] * body.rotary_emb.inv_freq
        key = torch.complex(angles.cos(), angles.sin())
        query = key / self.size**0.5  # attention's scale comes free with it
        self.turns = torch.cat(
            ([query] * self.queries + [key, key.new_ones(key.shape)]) * self.teams, 1
        )

        self.embed, self.layers = body.embed_tokens, []
        for layer in body.layers:
            attention, mlp = layer.self_attn, layer.mlp
            projections = (_projection(attention, name) for name in "qkv")
            qkv = _as_one(*projections, norm=layer.input_layernorm, order=order)
            gate_up = _as_one(mlp.gate_proj, mlp.up_proj, norm=layer.post_attention_layernorm)
            self.layers.append((qkv, _as_one(attention.o_proj), gate_up, _as_one(mlp.down_proj)))

    def _column_order(self, device: torch.device) -> Tensor:
        """From all queries, all keys and all values, to team after team.

        Numbers i and i + size/2 of a query or a key turn as a pair. Put side by side they are a
        complex number, and turning them is a single product.
        """
        heads = [self.teams * self.queries, self.teams, self.teams]
        columns = torch.arange(sum(heads) * self.size, device=device).view(-1, 2, self.size // 2)
        q, k, v = columns.split(heads)
        return torch.cat([part.reshape(self.teams, -1) for part in (q.mT, k.mT, v)], 1).flatten()

    def run(
        self, tokens: Tensor, positions: Tensor | int, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor:
        """The last layer's output at `wanted` tokens. Only `attend` lets them see each other."""
        x, turn, count = self.embed(tokens), self.turns[positions], len(tokens)
        for index, (qkv, out, gate_up, down) in enumerate(self.layers):
            turned = torch.view_as_complex(qkv(x).float().view(count, -1, 2)) * turn
            heads = torch.view_as_real(turned).view(-1, self.queries + 2, self.size)
            found = attend(index, heads).reshape(count, -1)
            if wanted is not None and index + 1 == len(self.layers):  # nothing reads the rest now
                x, found = pick(x, wanted), pick(found, wanted)
            x = x + out(found)
            gate, up = gate_up(x).chunk(2, 1)
            x = x + down(F.silu(gate) * up)
        return x

    def attend_in(self, tree: PrefixTree) -> Attend:
        """Attention, which alone needs whole rows: copy the nodes along their paths, and back."""
        queries, length, device = self.queries, tree.paths.shape[1], tree.paths.device
        every_head = torch.arange(self.teams * (queries + 2), device=device)
        every_query = every_head[: self.teams * queries]
        # [rows × teams, queries + 2, length] where each head of each row is among the nodes'
        there = tree.paths[:, None] * len(every_head) + every_head[:, None]
        there = there.reshape(-1, queries + 2, length)
        # [nodes, teams × queries] where each query of each node is among the rows'
        back = (tree.row[:, None] * len(every_query) + every_query) * length + tree.depth[:, None]
        short = length <= SHORT_ROW and device.type in UNFUSED_DEVICES
        if short:
            future = (
                torch.full((length, length), -torch.inf, device=device).triu(1).repeat(queries, 1)
            )

        def attend(_: int, heads: Tensor) -> Tensor:
            q, k, v = pick(heads.flatten(0, 1), there).split_with_sizes([queries, 1, 1], 1)
            if short:
                found = _attention(q.flatten(1, 2), k.squeeze(1), v.squeeze(1), future)
            else:
                k, v = k.expand_as(q), v.expand_as(q)
                found = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1)
            return pick(found.reshape(-1, self.size), back)

        return attend


def _attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None) -> Tensor:
    """All are [rows × teams, any, head size]. `bias` is −∞ where a query may not look."""
    if queries.device.type not in UNFUSED_DEVICES:
        q, k, v = queries[:, None], keys[:, None], values[:, None]
        mask = None if bias is None else bias[:, None]
        return F.scaled_dot_product_attention(q, k, v, mask, scale=1)[:, 0]
    scores = queries.bmm(keys.mT) if bias is None else bias.baddbmm(queries, keys.mT)
    return scores.softmax(-1).bmm(values)


def tree_hidden(model: PreTrainedModel, tree: PrefixTree, wanted: Tensor) -> Tensor:
    """[wanted, width] the last hidden layer after some of the tree's prefixes."""
    llama = LeanLlama(model, tree.paths.shape[1])
    return model.model.norm(llama.run(tree.tokens, tree.depth, llama.attend_in(tree), wanted))


class LeanDecoder:
    """A `Decoder` that writes each key and value into a cache allocated up front."""

    def __init__(self, model: PreTrainedModel, max_new_tokens: int, max_rows: int = 0) -> None:
        self.model, self.max_new_tokens, self.max_rows = model, max_new_tokens, max_rows

    def start(self, prompts: Tensor, mask: Tensor) -> Tensor:
        (rows, self.length), tree = prompts.shape, prefix_tree(prompts, mask)
        room, kind = self.length + self.max_new_tokens, prompts.device.type
        self.llama = llama = LeanLlama(self.model, room)
        self.head = _as_one(self.model.lm_head, norm=self.model.model.norm)
        self.padding = None if mask.all() else (~mask).sum(dim=1)
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        shape = (len(llama.layers), max(rows, self.max_rows), llama.teams, 2, room, llama.size)
        self.cache, in_tree = prompts.new_empty(shape, dtype=dtype), llama.attend_in(tree)

        def attend(layer: int, heads: Tensor) -> Tensor:
            pairs = pick(heads[:, -2:].unflatten(0, (-1, llama.teams)), tree.node)
            self.cache[layer, :rows, :, :, : self.length] = pairs.movedim(1, 3)
            return in_tree(layer, heads)

        return self.head(llama.run(tree.tokens, tree.depth, attend, tree.node[:, -1]))

    def extend(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        if parents is not None:
            self._inherit(parents)
        positions: Tensor | int = self.length
        self.length, bias = self.length + 1, None
        cache = self.cache[:, : len(tokens), :, :, : self.length].flatten(1, 2)
        keys, values = (half.unbind() for half in cache.unbind(2))  # each a list, by layer
        newest = cache[:, :, :, -1].unbind()
        if self.padding is not None:
            padding = self.padding[:, None].expand(-1, self.llama.teams).reshape(-1, 1, 1)
            is_padding = torch.arange(self.length, device=tokens.device) < padding
            bias = torch.where(is_padding, -torch.inf, 0.0).to(cache.dtype)
            positions = positions - self.padding

        def attend(layer: int, heads: Tensor) -> Tensor:
            queries, pair = heads.split_with_sizes([self.llama.queries, 2], 1)
            newest[layer].copy_(pair)
            return _attention(queries, keys[layer], values[layer], bias)

        return self.head(self.llama.run(tokens, positions, attend))

    def _inherit(self, parents: Tensor) -> None:
        """A prefix that has its parent's place already has its keys and values."""
        if len(parents) > self.cache.shape[1]:
            self.cache = self.cache.index_select(1, parents)
        else:
            moved = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
            self.cache.index_copy_(1, moved, self.cache.index_select(1, parents[moved]))
        self.padding = None if self.padding is None else self.padding[parents]
