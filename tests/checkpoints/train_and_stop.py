"""An ordinary script, which can send one of its workers a signal at a given step."""

import argparse
import multiprocessing
import os
import signal

import abreast
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

multiprocessing.set_start_method("fork")  # This script has no guard against being imported.
parser = argparse.ArgumentParser()
parser.add_argument("output")
parser.add_argument("--folder", help="without one, this is a plain PyTorch script")
parser.add_argument("--signal", nargs=3, metavar=("NAME", "RANK", "STEP"))
args = parser.parse_args()

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)


class Noisy(Dataset):
    inputs, labels = torch.randn(46, 5), torch.randint(3, (46,))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + 0.1 * torch.randn(5), self.labels[index]


layers = nn.Linear(5, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.3), nn.Linear(8, 3)
model = nn.Sequential(*layers)
loader = DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=3 * len(loader))
log = {"losses": [], "scores": []}

epochs = range(3)
if args.folder:
    model, loader = abreast.parallel(model), abreast.loader(loader)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "log": log}
    epochs = abreast.resume(args.folder, loader=loader, every=1000, **objects).epochs(3)

for _ in epochs:
    model.train()
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs), labels)
        log["losses"].append(loss.item())
        if args.signal and args.signal[1:] == [str(abreast.rank()), str(len(log["losses"]))]:
            os.kill(os.getpid(), signal.Signals[args.signal[0]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    model.eval()
    with torch.no_grad():
        log["scores"].append(model(Noisy.inputs).sum().item())

torch.save({**model.state_dict(), **{key: torch.tensor(log[key]) for key in log}}, args.output)
