"""Trains an image classifier and saves it for `predict.py`.

abreast run examples/classify.py --model googlenet
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from classifiers import MODELS, SIDE
from glyphs import labelled_images


@torch.no_grad()
def accuracy(model: nn.Module, batches: DataLoader, device: torch.device) -> float:
    model.eval()
    hits = [model(images.to(device)).argmax(1).cpu() == labels for images, labels in batches]
    return torch.cat(hits).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="lenet")
    parser.add_argument("--data", type=Path, help="MNIST-format files; by default, drawn digits")
    parser.add_argument("--samples", type=int, default=6000, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--out", type=Path, default="classifier.pt")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = labelled_images(args.data, "train", SIDE)
    classes = int(labels.max()) + 1
    training = TensorDataset(images[: args.samples], labels[: args.samples])
    loader = DataLoader(training, args.batch_size, shuffle=True)
    testing = DataLoader(TensorDataset(*labelled_images(args.data, "t10k", SIDE)), 100)

    model = MODELS[args.model](classes).to(device)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    for epoch in range(1, args.epochs + 1):
        model.train()
        total = 0.0
        for images, labels in loader:
            scores, labels = model(images.to(device)), labels.to(device)
            if isinstance(scores, tuple):
                loss = F.cross_entropy(scores[0], labels) + 0.3 * F.cross_entropy(scores[1], labels)
            else:
                loss = F.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        score = accuracy(model, testing, device)
        print(f"epoch {epoch}  loss {total / len(loader):.4f}  accuracy {score:.1%}")

    torch.save({"model": args.model, "classes": classes, "weights": model.state_dict()}, args.out)
    print(f"saved {args.out}")


if __name__ == "__main__":
    main()
