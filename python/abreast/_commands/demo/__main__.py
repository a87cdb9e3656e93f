"""An ordinary training script, but for one line. Its arguments are a folder and a number of steps.

The command leaves the images in the folder, and reads the report from it.
"""

import json
import struct
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import abreast

SIDE = 28
BATCH = 96
BAR_WIDTH = 30


def convnet(classes: int) -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(
        *(*block(1, 16), nn.MaxPool2d(2)),
        *(*block(16, 48), *block(48, 64), nn.MaxPool2d(2)),
        *(*block(64, 64), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 3 * 3, classes)),
    )


def load(path: Path) -> tuple[Tensor, Tensor]:
    """Height and width come first, then each image's pixels, then the labels."""
    data = bytearray(path.read_bytes())
    height, width = struct.unpack_from("<II", data)
    values = torch.frombuffer(data, dtype=torch.uint8, offset=8)
    count = len(values) // (height * width + 1)
    return values[:-count].view(count, 1, height, width), values[-count:].long()


def prepare(images: Tensor) -> Tensor:
    return F.interpolate(images / 255, (SIDE, SIDE), mode="bilinear")


def show_progress(step: int, steps: int, loss: float) -> None:
    """Redraws a bar on a terminal, and prints it four times anywhere else."""
    filled, workers = BAR_WIDTH * step // steps, abreast.workers()
    who = f"{workers} worker{'s' * (workers > 1)}"
    bar = f"{who:<10} [{'#' * filled:-<{BAR_WIDTH}}] step {step}/{steps}  loss {loss:.4f}"
    if sys.stderr.isatty():
        print(f"\r{bar}", end="\n" * (step == steps), file=sys.stderr, flush=True)
    elif 4 * step // steps > 4 * (step - 1) // steps:
        print(bar, file=sys.stderr)


def main(folder: Path, steps: int) -> None:
    torch.manual_seed(0)
    images, labels = load(folder / "train")
    model = abreast.parallel(convnet(classes=int(labels.max()) + 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1.5 * (1 - step / steps), 1)
    )

    losses, seconds = [], []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        batch = torch.randint(len(images), (BATCH,))
        loss = F.cross_entropy(model(prepare(images[batch])), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        show_progress(step, steps, losses[-1])

    images, labels = load(folder / "test")
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(prepare(batch)).argmax(1) for batch in images.split(BATCH)])
    accuracy = (guesses == labels).float().mean().item()
    report = json.dumps({"accuracy": accuracy, "losses": losses, "seconds": seconds})
    abreast.once((folder / "report.json").write_text, report)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
