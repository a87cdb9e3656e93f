"""Learns to detect new classes from a few examples each, after Meta R-CNN (Yan et al., 2019).

abreast run examples/few_shot.py

One backbone reads both the scenes and a support set of labelled crops. Each class's crops give a
vector of channel weights, and a region is scored for a class by its features under those weights.
Training starts on seven digits, and ends with three more, of which there are only `--shots` images.
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import nms

from glyphs import DIGITS, draw

SCENE, CROP, STRIDE, CHANNELS = 72, 48, 8, 96
BASE, CLASSES = 7, 10
SIZES = (22, 24, 26)
REGIONS = 8


class Scenes:
    """Pastes one to three drawn digits on noise. Boxes are (x1, y1, x2, y2) in pixels."""

    def __init__(self, shots: int | None, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)
        counts = [shots if shots and label >= BASE else 100 for label in range(CLASSES)]
        drawn = [draw(d * n, 32, self.generator) for d, n in zip(DIGITS, counts, strict=True)]
        self.sized = {size: [F.interpolate(d, size, mode="area") for d in drawn] for size in SIZES}

    def pick(self, count: int) -> int:
        return int(torch.randint(count, (), generator=self.generator))

    def batch(self, count: int, classes: int) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        images = 0.2 * torch.rand(count, 1, SCENE, SCENE, generator=self.generator)
        boxes, labels, half = [], [], SCENE // 2
        for image in images:
            objects = []
            for corner in torch.randperm(4, generator=self.generator)[: 1 + self.pick(3)].tolist():
                label, size = self.pick(classes), SIZES[self.pick(len(SIZES))]
                x, y = (half * side + self.pick(half - size) for side in divmod(corner, 2))
                crops = self.sized[size][label]
                image[:, y : y + size, x : x + size] += crops[self.pick(len(crops))]
                objects.append([x, y, x + size, y + size, label])
            boxes.append(torch.tensor(objects)[:, :4].float())
            labels.append(torch.tensor(objects)[:, 4])
        return images, boxes, labels

    def support(self, shots: int, classes: int) -> tuple[Tensor, list[Tensor]]:
        """`shots` crops of each class, with one label tensor a class."""
        known = self.sized[24][:classes]
        crops = [c[torch.randperm(len(c), generator=self.generator)[:shots]] for c in known]
        images = F.pad(torch.cat(crops), [(CROP - 24) // 2] * 4)
        images += 0.2 * torch.rand(images.shape, generator=self.generator)
        return images, [torch.full((shots,), label) for label in range(classes)]


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of (..., n, 4) and (..., m, 4), as (..., n, m)."""
    a, b = a.unsqueeze(-2), b.unsqueeze(-3)
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(0).prod(-1)
    areas = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1)
    return shared / (areas - shared).clamp(1e-6)


def pool(features: Tensor, regions: Tensor, bins: int = 3) -> Tensor:
    """Samples each image's own regions on a small grid, as (batch, region, bin, channel)."""
    steps = (torch.arange(bins, device=regions.device) + 0.5) / bins
    inside = torch.cartesian_prod(steps, steps)
    points = regions[:, :, None, :2] + inside * (regions[..., 2:] - regions[..., :2])[:, :, None]
    grid = 2 * points / (STRIDE * features.shape[-1]) - 1
    return F.grid_sample(features, grid, align_corners=False).permute(0, 2, 3, 1)


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        widths = [1, 32, 64, 64, CHANNELS, CHANNELS]
        for inputs, outputs, stride in zip(widths, widths[1:], [2, 1, 2, 1, 2], strict=False):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)]
            layers += [nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        self.backbone = nn.Sequential(*layers)
        self.proposer = nn.Conv2d(CHANNELS, 5, 1)
        self.embed = nn.Linear(9 * CHANNELS, CHANNELS)
        self.background = nn.Linear(CHANNELS, 1)
        self.meta = nn.Linear(CHANNELS, CLASSES)
        centres = (torch.arange(SCENE // STRIDE) + 0.5) * STRIDE
        centres = torch.cartesian_prod(centres, centres).flip(1)
        self.register_buffer("anchors", torch.cat([centres - 12, centres + 12], 1))

    def forward(
        self,
        images: Tensor,
        support: Tensor,
        support_labels: list[Tensor],
        boxes: list[Tensor] | None = None,
        labels: list[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """The losses if `boxes` and `labels` are given, and else the scored regions."""
        features = self.backbone(images)
        middle = support.new_tensor([-12, -12, 12, 12]).expand(len(support), 1, 4) + CROP / 2
        attention = self.describe(self.backbone(support), middle)[:, 0]
        members = F.one_hot(torch.cat(support_labels), len(support_labels)).to(attention)
        by_class = (members / members.sum(0)).T @ attention
        proposed = self.proposer(features).flatten(2).transpose(1, 2)
        objectness, offsets = proposed[..., 0], proposed[..., 1:]
        if boxes is None or labels is None:
            sureness, best = objectness[..., None].sigmoid().topk(2 * REGIONS, dim=1)
            regions = (self.anchors + STRIDE * offsets).gather(1, best.expand(-1, -1, 4))
            chances = self.score(features, regions, by_class).softmax(-1)
            return {"boxes": regions, "scores": sureness * chances}

        truth = pad_sequence(boxes, batch_first=True)
        overlap, nearest = overlaps(self.anchors, truth).max(-1)
        positive = overlap > 0.4
        wanted = (truth.gather(1, nearest[..., None].expand(-1, -1, 4)) - self.anchors) / STRIDE

        # The head learns from true boxes, shifted a little or, for background, a lot.
        regions = torch.stack([b[torch.arange(REGIONS) % len(b)] for b in boxes])
        spread = torch.linspace(0.5, 6, REGIONS, device=images.device)[:, None]
        regions += (spread * torch.randn_like(regions[..., :2])).repeat(1, 1, 2)
        overlap, nearest = overlaps(regions, truth).max(-1)
        classes = pad_sequence(labels, batch_first=True).gather(1, nearest)
        classes = classes.masked_fill(overlap < 0.5, len(by_class))
        scores = self.score(features, regions, by_class)
        box_errors = F.smooth_l1_loss(offsets, wanted, reduction="none", beta=0.2).mean(-1)
        return {
            "objectness": F.binary_cross_entropy_with_logits(objectness, positive.float()),
            "box": (box_errors * positive).sum() / positive.sum(),
            "class": F.cross_entropy(scores.flatten(0, 1), classes.flatten()),
            "meta": F.cross_entropy(self.meta(attention), torch.cat(support_labels)),
        }

    def describe(self, features: Tensor, regions: Tensor) -> Tensor:
        return 3 * F.normalize(self.embed(pool(features, regions).flatten(2)), dim=-1)

    def score(self, features: Tensor, regions: Tensor, by_class: Tensor) -> Tensor:
        """For each region, a score for each class and then one for the background."""
        described = self.describe(features, regions)
        matches = (described[:, :, None] * by_class).sum(-1)
        return torch.cat([matches, 3 * self.background(described)], dim=-1)


def to(device: torch.device, *values: Tensor | list[Tensor]) -> list:
    return [v.to(device) if isinstance(v, Tensor) else to(device, *v) for v in values]


@torch.no_grad()
def evaluate(model: Detector, support: tuple[Tensor, list[Tensor]], device: torch.device) -> str:
    """The share of objects whose surest detection has the right class and overlaps by half."""
    images, boxes, labels = Scenes(shots=None, seed=1).batch(64, CLASSES)
    found = model.eval()(*to(device, images, *support))
    model.train()
    hits = []
    for regions, scores, truth, classes in zip(
        found["boxes"].cpu(), found["scores"].cpu(), boxes, labels, strict=True
    ):
        sureness, guesses = scores[:, :-1].max(1)
        kept = nms(regions, sureness, 0.2)
        hits += [
            ((overlaps(truth, regions[kept]) > 0.5) & (classes[:, None] == guesses[kept])).any(1)
        ]
    hit, base = torch.cat(hits).float(), torch.cat(labels) < BASE
    return f"found {hit[base].mean():.1%} of base and {hit[~base].mean():.1%} of new objects"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150, help="the last third has all classes")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--shots", type=int, default=4)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scenes = Scenes(args.shots, seed=0)
    model = Detector().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    base_steps, seconds = 2 * args.steps // 3, []
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        classes = BASE if step <= base_steps else CLASSES
        images, boxes, labels = scenes.batch(args.batch_size, classes)
        losses = model(*to(device, images, *scenes.support(args.shots, classes), boxes, labels))
        loss = sum(losses.values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        if step in (base_steps, args.steps):
            score = evaluate(model, scenes.support(args.shots, CLASSES), device)
            print(f"step {step}  loss {loss.item():.4f}  {score}")
    print(f"median step {1000 * torch.tensor(seconds).median():.0f} ms")


if __name__ == "__main__":
    main()
