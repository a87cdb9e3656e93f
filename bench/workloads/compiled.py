"""Compiled models with dropout, batch norm or the loss inside. Usage: compiled.py plain|ddp|abreast MODEL

Prints the seconds to the end of the first step, and the first four losses.
"""
import json, os, sys, time
import torch
import torch.nn.functional as F
from torch import nn


class Gpt(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        block = nn.TransformerEncoderLayer(192, 4, 768, dropout, "gelu", batch_first=True, norm_first=True)
        self.embed, self.head = nn.Embedding(1000, 192), nn.Linear(192, 1000)
        self.blocks = nn.TransformerEncoder(block, 2, enable_nested_tensor=False)

    def forward(self, ids, targets):
        return F.cross_entropy(self.head(self.blocks(self.embed(ids))).flatten(0, 1), targets.flatten())


class Convnet(nn.Sequential):
    def __init__(self):
        stages = [(nn.Conv2d(c, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.SiLU()) for c in (3, 32, 32)]
        super().__init__(*sum(stages, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, images, targets):
        return F.cross_entropy(super().forward(images), targets)


WORKLOADS = {
    "gpt": lambda: (Gpt(0.0), torch.randint(1000, (2, 16, 128)).unbind()),
    "gpt_dropout": lambda: (Gpt(0.1), torch.randint(1000, (2, 16, 128)).unbind()),
    "convnet": lambda: (Convnet(), (torch.randn(64, 3, 32, 32), torch.randint(10, (64,)))),
}


def trainer(name, mode):
    """A function that takes a step, and returns its seconds and its loss."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, batch = WORKLOADS[name]()
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
        batch = [part.chunk(2)[torch.distributed.get_rank()] for part in batch]
    elif mode == "abreast":
        import abreast
        model = abreast.parallel(model)
    compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), 0.1)

    def step():
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = compiled(*batch)
        loss.backward()
        optimizer.step()
        return time.perf_counter() - start, loss.item()

    return step


if __name__ == "__main__":
    mode, name = sys.argv[1:]
    if mode == "ddp":
        torch.distributed.init_process_group("gloo")
    step = trainer(name, mode)
    seconds, losses = zip(*(step() for _ in range(4)))
    if mode != "ddp" or os.environ["RANK"] == "0":
        print(json.dumps({"first": seconds[0], **dict(enumerate(losses))}), flush=True)
    if mode == "ddp":
        torch.distributed.destroy_process_group()
