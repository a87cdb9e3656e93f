"""The models of the trial. Each is left out where its library is not installed.

A *thin* one has its architecture's depth and next to no width. It issues the same operations, and
its time is the host's part of a step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]

_WORDS, _CLASSES = 64, 10


@dataclass(frozen=True)
class Size:
    is_thin: bool = True
    depth: int = 12
    """Of the transformers."""
    attention_dropout: float = 0.1

    def pick(self, thin: int, full: int) -> int:
        return thin if self.is_thin else full


@dataclass(frozen=True)
class Workload:
    library: str
    build: Callable[[Any, Size], nn.Module]
    side: Callable[[Size], int] | None = None
    """Of its images. None for text."""

    def model(self, size: Size) -> nn.Module:
        torch.manual_seed(0)
        return self.build(import_module(self.library), size)

    def batch(self, size: Size, rows: int, length: int) -> Batch:
        if self.side:
            side = self.side(size)
            return {"x": torch.randn(rows, 3, side, side), "y": torch.randint(_CLASSES, (rows,))}
        mask = torch.ones(rows, length, dtype=torch.long)
        mask[1::2, -2:] = 0
        return {"input_ids": torch.randint(1, _WORDS, (rows, length)), "attention_mask": mask}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.side:
            return F.cross_entropy(model(batch["x"]).float(), batch["y"])
        return model(**batch, labels=batch["input_ids"]).loss


class _Encoder(nn.Module):
    """Made of torch's own layers, with the time axis first."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.pick(16, 768)
        layer = nn.TransformerEncoderLayer(width, size.pick(2, 12), 4 * width, activation="gelu")
        layer.self_attn.dropout = size.attention_dropout
        self.embed, self.head = nn.Embedding(_WORDS, width), nn.Linear(width, _WORDS)
        self.layers = nn.TransformerEncoder(layer, size.depth, enable_nested_tensor=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Any:
        steps = self.embed(input_ids).transpose(0, 1)
        scores = self.head(self.layers(steps, src_key_padding_mask=attention_mask == 0))
        return _Output(F.cross_entropy(scores.permute(1, 2, 0).float(), labels))


@dataclass
class _Output:
    loss: Tensor


def _resnet50(torchvision: Any, size: Size) -> nn.Module:
    model: nn.Module = torchvision.models.resnet50(num_classes=_CLASSES)

    def narrow(channels: int) -> int:
        return max(channels // 64, min(channels, 3))

    for name, old in list(model.named_modules()) if size.is_thin else ():
        if isinstance(old, nn.Conv2d):
            shape: Any = old.kernel_size, old.stride, old.padding
            ends = narrow(old.in_channels), narrow(old.out_channels)
            model.set_submodule(name, nn.Conv2d(*ends, *shape, bias=False))  # type: ignore[misc]
        elif isinstance(old, nn.BatchNorm2d):
            model.set_submodule(name, nn.BatchNorm2d(narrow(old.num_features)))
        elif isinstance(old, nn.Linear):
            model.set_submodule(name, nn.Linear(narrow(old.in_features), _CLASSES))
    return model


def _vit(torchvision: Any, size: Size) -> nn.Module:
    patches, width = (size.pick(16, 224), size.pick(8, 16)), size.pick(16, 768)
    sizes = *patches, size.depth, size.pick(2, 12), width, size.pick(32, 3072)
    model = torchvision.models.VisionTransformer(*sizes, num_classes=_CLASSES)
    model.heads.head.reset_parameters()  # Its zeros would leave every other gradient zero.
    return model


def _widths(size: Size) -> dict[str, int]:
    return {
        "vocab_size": size.pick(_WORDS, 32_000),
        "hidden_size": size.pick(16, 768),
        "num_attention_heads": size.pick(2, 12),
        "num_hidden_layers": size.depth,
    }


def _gpt2(transformers: Any, size: Size) -> nn.Module:
    ends = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.GPT2Config(**_widths(size), **ends, attn_pdrop=size.attention_dropout)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # It would warn that it takes this one.
    return model


def _bert(transformers: Any, size: Size) -> nn.Module:
    config = transformers.BertConfig(
        **_widths(size),
        intermediate_size=size.pick(32, 3072),
        attention_probs_dropout_prob=size.attention_dropout,
    )
    return transformers.BertForMaskedLM(config)


def _llama(transformers: Any, size: Size) -> nn.Module:
    config = transformers.LlamaConfig(
        **_widths(size),
        intermediate_size=size.pick(32, 2048),
        num_key_value_heads=size.pick(1, 4),
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


_ALL = {
    "encoder": Workload("torch", lambda _, size: _Encoder(size)),
    "resnet50": Workload("torchvision", _resnet50, lambda size: size.pick(64, 224)),
    "vit": Workload("torchvision", _vit, lambda size: size.pick(16, 224)),
    "gpt2": Workload("transformers", _gpt2),
    "bert": Workload("transformers", _bert),
    "llama": Workload("transformers", _llama),
}
WORKLOADS = {name: workload for name, workload in _ALL.items() if find_spec(workload.library)}
