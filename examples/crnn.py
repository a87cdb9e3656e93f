"""Reads numbers of varying length with a CRNN (Shi, Bai and Yao, 2015), trained with CTC.

abreast run examples/crnn.py
"""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from glyphs import DIGITS, draw

HEIGHT = 16
BLANK = len(DIGITS)


class Numbers(Dataset):
    """Lines of 2 to 7 digits, cut and pasted from a sheet of drawn ones."""

    def __init__(self, length: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.sheet = draw(DIGITS * 200, HEIGHT, generator)[..., 2:-2]
        self.picks = torch.randint(len(self.sheet), (length, 7), generator=generator)
        self.lengths = torch.randint(2, 8, (length,), generator=generator)

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        picks = self.picks[index, : self.lengths[index]]
        text = "".join(DIGITS[pick % len(DIGITS)] for pick in picks.tolist())
        return torch.cat(list(self.sheet[picks]), dim=-1), text


def collate(samples: list[tuple[Tensor, str]]) -> tuple[Tensor, Tensor, list[str]]:
    """Pads each image to the widest of its batch."""
    widths = [image.shape[-1] for image, _ in samples]
    images = [F.pad(image, (0, max(widths) - image.shape[-1])) for image, _ in samples]
    return torch.stack(images), torch.tensor(widths), [text for _, text in samples]


class CRNN(nn.Module):
    STRIDE = 4

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, pool in (1, 32, 2), (32, 64, 2), (64, 96, (2, 1)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)]
            layers += [nn.ReLU(inplace=True), nn.MaxPool2d(pool)]
        self.cnn = nn.Sequential(*layers)
        self.rnn = nn.LSTM(96 * HEIGHT // 8, 64, bidirectional=True)
        self.classifier = nn.Linear(2 * 64, len(DIGITS) + 1)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 1, height, width) to log-probabilities as (time, batch, class)."""
        columns = self.cnn(images).flatten(1, 2).permute(2, 0, 1)
        return self.classifier(self.rnn(columns)[0]).log_softmax(2)


def decode(log_probs: Tensor, frames: Tensor) -> list[str]:
    """The likeliest class of each frame, without repeats and blanks."""
    paths = log_probs.argmax(2).T.cpu()
    merged = (p[:n].unique_consecutive().tolist() for p, n in zip(paths, frames, strict=True))
    return ["".join(DIGITS[c] for c in path if c != BLANK) for path in merged]


@torch.no_grad()
def validate(model: CRNN, batches: DataLoader, device: torch.device) -> float:
    model.eval()
    hits = []
    for images, widths, texts in batches:
        readings = decode(model(images.to(device)), widths // CRNN.STRIDE)
        hits += [reading == text for reading, text in zip(readings, texts, strict=True)]
    model.train()
    return sum(hits) / len(hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch-size", type=int, default=48)
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = Numbers(args.steps * args.batch_size, seed=0)
    loader = DataLoader(training, args.batch_size, collate_fn=collate)
    validation = DataLoader(Numbers(250, seed=1), 100, collate_fn=collate)

    model = CRNN().to(device)
    optimizer = torch.optim.Adadelta(model.parameters())
    for step, (images, widths, texts) in enumerate(loader, 1):
        targets = torch.tensor([DIGITS.index(c) for c in "".join(texts)], device=device)
        lengths = torch.tensor([len(text) for text in texts])
        loss = F.ctc_loss(model(images.to(device)), targets, widths // CRNN.STRIDE, lengths, BLANK)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == args.steps:
            score = validate(model, validation, device)
            print(f"step {step}  loss {loss.item():.4f}  lines read right {score:.1%}")


if __name__ == "__main__":
    main()
