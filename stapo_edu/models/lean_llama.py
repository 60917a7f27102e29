"""A lean forward pass over a Llama's own weights, and over those of its close relatives.

It computes the same function as `transformers`, on a flat list of tokens in place of padded rows:
one for each distinct prefix. Tests hold it to the logits and gradients of the model itself.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from stapo_edu.models.prefixes import PrefixTree, pick, prefix_tree

FAMILY = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
FIXED_ROTATIONS = ("default", "linear", "llama3")  # other kinds change with the length
FUSE_BELOW = 2**18  # weights in a matrix: fusing copies them, which pays only while they are few
SHORT_ROW = 64  # tokens

# (layer, queries, keys and values side by side) → attended; each is [N, heads, head size]
Attend = Callable[[int, Tensor, Tensor], Tensor]


def is_llama(model: PreTrainedModel) -> bool:
    kind = type(model)
    return (
        kind.__name__ in FAMILY
        and kind.__module__.startswith("transformers.")
        and model.config.hidden_act == "silu"
        and model.model.rotary_emb.rope_type in FIXED_ROTATIONS
        and not getattr(model.config, "sliding_window", None)
    )


def _as_one(norm: nn.Module, *linears: nn.Module) -> Callable[[Tensor], Tensor]:
    """A norm and the layers that read it, as one function with their outputs side by side."""
    # Exactly this type: under LoRA, `weight` is only the frozen part of the layer.
    if all(
        type(m) is nn.Linear and m.bias is None and m.weight.numel() < FUSE_BELOW for m in linears
    ):
        # RMS(x) = √(|x|² + ε·width) / √width. That constant, and the norm's gain, go in the matrix.
        width = len(norm.weight)
        weight = torch.cat([m.weight for m in linears]) * (norm.weight * width**0.5)
        weight, floor = (
            weight.T.contiguous(),
            weight.new_tensor(norm.variance_epsilon * width).sqrt(),
        )
        return lambda x: (
            (x / torch.linalg.vector_norm(x, dim=1, keepdim=True).hypot(floor)) @ weight
        )

    def apart(x: Tensor) -> Tensor:
        normed = norm(x)
        return torch.cat([linear(normed) for linear in linears], dim=1)

    return apart


class LeanLlama:
    """The model's weights as they are now, for `length` positions. Make a new one after a step."""

    def __init__(self, model: PreTrainedModel, length: int) -> None:
        body = model.model
        self.embed, self.norm, self.layers = body.embed_tokens, body.norm, []
        for layer in body.layers:
            a, mlp = layer.self_attn, layer.mlp
            qkv = _as_one(layer.input_layernorm, a.q_proj, a.k_proj, a.v_proj)
            gate_up = _as_one(layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
            norms = (a.q_norm, a.k_norm) if hasattr(a, "q_norm") else ()  # Qwen3 has them
            self.layers.append((qkv, norms, a.o_proj, gate_up, mlp.down_proj))
        self.heads, self.kv_heads = (
            model.config.num_attention_heads,
            model.config.num_key_value_heads,
        )
        self.size = a.head_dim
        # Queries and keys turn with their position. Values get angle 0, so one product does all.
        angles = torch.arange(length, device=model.device)[:, None, None] * body.rotary_emb.inv_freq
        angles = F.pad(angles.expand(-1, self.heads + self.kv_heads, -1), (0, 0, 0, self.kv_heads))
        self.cos, self.sin = angles.cos().repeat(1, 1, 2), torch.cat([-angles, angles], -1).sin()

    def hidden(
        self, tokens: Tensor, positions: Tensor | int, attend: Attend, wanted: Tensor | None = None
    ) -> Tensor:
        """The last hidden layer of the `wanted` tokens. Only `attend` lets them see each other."""
        x, cos, sin = self.embed(tokens), self.cos[positions], self.sin[positions]
        heads, kv_heads, size = self.heads, self.kv_heads, self.size
        for index, (qkv, norms, out, gate_up, down) in enumerate(self.layers):
            y = qkv(x).view(x.shape[0], -1, size)
            if norms:
                q, k, v = y.split([heads, kv_heads, kv_heads], dim=1)
                y = torch.cat([norms[0](q), norms[1](k), v], dim=1)
            y = torch.addcmul(y * cos, y.roll(size // 2, dims=-1), sin)
            attended = attend(index, *y.split_with_sizes([heads, 2 * kv_heads], 1)).flatten(1)
            if wanted is not None and index + 1 == len(self.layers):  # nothing reads the rest now
                x, attended = pick(x, wanted), pick(attended, wanted)
            x = x + out(attended)
            gate, up = gate_up(x).chunk(2, dim=-1)
            x = x + down(F.silu(gate) * up)
        return self.norm(x)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """All are [rows, heads, tokens, size]. `bias` is −∞ where a query may not look."""
    if queries.device.type != "cpu":
        return F.scaled_dot_product_attention(queries, keys, values, bias)
    # The CPU's fused kernel has a fixed cost for each head of each row, and these are short.
    scores = torch.add(bias, queries @ keys.mT, alpha=queries.shape[-1] ** -0.5)
    return scores.softmax(dim=-1) @ values


def _attend_in_tree(tree: PrefixTree, queries: Tensor, keys_values: Tensor) -> Tensor:
    """Only attention ever sees whole rows."""
    length, (_, heads, size) = tree.paths.shape[1], queries.shape

    def along_paths(x: Tensor) -> Tensor:  # [nodes, heads, size] to [rows, heads, length, size]
        head = torch.arange(x.shape[1], device=x.device)[:, None]
        return pick(x.flatten(0, 1), tree.paths[:, None] * x.shape[1] + head)

    q, k, v = map(along_paths, (queries, *keys_values.chunk(2, dim=1)))
    if length <= SHORT_ROW and q.shape == k.shape and q.device.type == "cpu":
        attended = _attention(q, k, v, q.new_full((length, length), -torch.inf).triu(1))
    else:
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    row, head = tree.row[:, None], torch.arange(heads, device=q.device)
    return pick(attended.reshape(-1, size), (row * heads + head) * length + tree.depth[:, None])


def tree_hidden(model: PreTrainedModel, tree: PrefixTree, wanted: Tensor) -> Tensor:
    """[wanted, width] the last hidden layer after some of the tree's prefixes."""
    llama = LeanLlama(model, tree.paths.shape[1])
    return llama.hidden(
        tree.tokens, tree.depth, lambda _, *qkv: _attend_in_tree(tree, *qkv), wanted
    )


class LeanDecoder:
    """A `Decoder` that writes each key and value into a cache allocated up front."""

    def __init__(self, model: PreTrainedModel, max_new_tokens: int, max_rows: int = 0) -> None:
        self.model, self.max_new_tokens, self.max_rows = model, max_new_tokens, max_rows

    def start(self, prompts: Tensor, mask: Tensor) -> Tensor:
        (rows, self.length), tree = prompts.shape, prefix_tree(prompts, mask)
        self.llama = LeanLlama(self.model, self.length + self.max_new_tokens)
        self.caches = self._new_caches(max(rows, self.max_rows))
        self.bias = F.pad(mask.to(self.caches[0].dtype).log(), (0, self.max_new_tokens))[
            :, None, None
        ]
        self.padding = None if mask.all() else (~mask).sum(dim=1)

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            for cache, new in zip(self.caches, keys_values.chunk(2, dim=1), strict=True):
                cache[layer, :rows, :, : self.length] = pick(new, tree.node).transpose(1, 2)
            return _attend_in_tree(tree, queries, keys_values)

        return self.model.lm_head(
            self.llama.hidden(tree.tokens, tree.depth, attend, tree.node[:, -1])
        )

    def extend(self, parents: Tensor | None, tokens: Tensor) -> Tensor:
        if parents is not None:
            self._inherit(parents)
        rows, column, self.length = len(tokens), self.length, self.length + 1
        keys, values = (cache[:, :rows, :, : self.length].unbind() for cache in self.caches)
        bias, kv_heads = self.bias[..., : self.length], self.llama.kv_heads

        def attend(layer: int, queries: Tensor, keys_values: Tensor) -> Tensor:
            keys[layer][:, :, column], values[layer][:, :, column] = keys_values.chunk(2, dim=1)
            # The heads that share a key are asked together, as if they were several tokens.
            queries = queries.view(rows, kv_heads, -1, self.llama.size)
            return _attention(queries, keys[layer], values[layer], bias)

        positions = column if self.padding is None else column - self.padding
        return self.model.lm_head(self.llama.hidden(tokens, positions, attend))

    def _inherit(self, parents: Tensor) -> None:
        """A prefix that has its parent's place already has its keys and values."""
        moved = (parents != torch.arange(len(parents), device=parents.device)).nonzero()[:, 0]
        old = [cache[..., : self.length, :] for cache in self.caches]
        if len(parents) > old[0].shape[1]:
            self.caches, moved = (
                self._new_caches(len(parents)),
                torch.arange(len(parents), device=parents.device),
            )
        for cache, written in zip(self.caches, old, strict=True):
            cache[:, moved, :, : self.length] = written[:, parents[moved]]
        self.bias, self.padding = (
            self.bias[parents],
            None if self.padding is None else self.padding[parents],
        )

    def _new_caches(self, rows: int) -> tuple[Tensor, Tensor]:
        """Keys and values, [layers, rows, heads, tokens, size]. The keys lie as they are read."""
        llama, kind = self.llama, self.model.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
        shape, room = (len(llama.layers), rows, llama.kv_heads), len(llama.cos)
        keys = llama.cos.new_empty((*shape, llama.size, room), dtype=dtype).mT
        return keys, keys.new_empty((*shape, room, llama.size))
