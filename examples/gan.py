"""Draws digits of a chosen class with a conditional Wasserstein GAN and a gradient penalty.

abreast run examples/gan.py --out digits.png
"""

import argparse
from itertools import chain, islice, repeat
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from glyphs import labelled_images

SIDE, NOISE, CLASSES = 16, 32, 10


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(CLASSES, NOISE)
        self.layers = nn.Sequential(
            nn.Linear(2 * NOISE, 64 * 4 * 4),
            nn.Unflatten(1, (64, 4, 4)),
            *(nn.BatchNorm2d(64), nn.ReLU(), nn.ConvTranspose2d(64, 32, 4, 2, 1)),
            *(nn.BatchNorm2d(32), nn.ReLU(), nn.ConvTranspose2d(32, 1, 4, 2, 1)),
            nn.Sigmoid(),
        )

    def forward(self, labels: Tensor) -> Tensor:
        noise = torch.randn(len(labels), NOISE, device=labels.device)
        return self.layers(torch.cat([noise, self.embedding(labels)], dim=1))


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(32, 64, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.LeakyReLU(0.2)),
        )
        self.score = nn.Linear(128, 1)
        self.projection = nn.Embedding(CLASSES, 128)
        nn.init.normal_(self.projection.weight, std=0.1)
        # Gets no gradient without `--auxiliary`, so AdamW must not even decay it.
        self.classifier = nn.Linear(128, CLASSES)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.features(images)
        return self.score(features)[:, 0] + (features * self.projection(labels)).sum(1)


def gradient_penalty(critic: Critic, real: Tensor, fake: Tensor, labels: Tensor) -> Tensor:
    between = real.lerp(fake, torch.rand(len(real), 1, 1, 1, device=real.device)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(between, labels).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def update(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), max_norm=10.0)
    optimizer.step()


@torch.no_grad()
def sample(generator: Generator, labels: Tensor) -> Tensor:
    images = generator.eval()(labels).cpu()
    generator.train()
    return images


def save_sheet(images: Tensor, path: Path) -> None:
    sheet = images.view(-1, CLASSES, SIDE, SIDE).transpose(1, 2).reshape(-1, CLASSES * SIDE)
    Image.fromarray(sheet.mul(255).byte().numpy()).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, drawn digits")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=96)
    parser.add_argument("--auxiliary", type=float, default=0.0, help="weight of a class loss")
    parser.add_argument("--out", type=Path, help="an image file for a sheet of samples")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    known, known_labels = labelled_images(args.data, "train", SIDE)
    loader = DataLoader(TensorDataset(known, known_labels), args.batch_size, shuffle=True)
    batches = chain.from_iterable(repeat(loader))
    wanted = torch.arange(CLASSES).repeat(20)

    generator = Generator().to(device)
    critic = Critic().to(device)
    for_generator = torch.optim.AdamW(generator.parameters(), 1e-3, betas=(0.5, 0.9))
    for_critic = torch.optim.AdamW(critic.parameters(), 1e-3, betas=(0.5, 0.9))
    for step, (real, labels) in enumerate(islice(batches, args.steps), 1):
        real, labels = real.to(device), labels.to(device)
        fake = generator(labels)

        critic.requires_grad_(True)
        distance = critic(real, labels).mean() - critic(fake.detach(), labels).mean()
        loss = 10 * gradient_penalty(critic, real, fake.detach(), labels) - distance
        if args.auxiliary:
            scores = critic.classifier(critic.features(real))
            loss += args.auxiliary * F.cross_entropy(scores, labels)
        update(critic, for_critic, loss)

        critic.requires_grad_(False)
        update(generator, for_generator, -critic(fake, labels).mean())

        if step % 100 == 0 or step == args.steps:
            # A sample counts if the training image nearest to it has the class that was asked for.
            drawn = sample(generator, wanted.to(device))
            nearest = torch.cdist(drawn.flatten(1), known.flatten(1)).argmin(1)
            score = (known_labels[nearest] == wanted).float().mean()
            print(f"step {step}  loss {loss.item():.4f}  samples of the right class {score:.1%}")
    if args.out:
        save_sheet(sample(generator, wanted.to(device)), args.out)


if __name__ == "__main__":
    main()
