"""Scripts that use `abreast.loader`. Each returns all it saw, which must be the plain script's."""

import copy
import dataclasses
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import sys
import threading
import time
from collections import Counter, namedtuple
from pathlib import Path

import abreast
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info

multiprocessing.set_start_method("fork")  # This script has no guard against being imported.
FOLDER = Path(sys.argv[1])
RNG = np.random.default_rng(5)
Pair = namedtuple("Pair", "left right")


def draws():
    return torch.rand(1).item(), np.random.rand(), random.random()


def plain(value):
    """A value as data that `==` compares in full."""
    if isinstance(value, torch.Tensor):
        layout = value.stride() if value.layout == torch.strided else None
        return type(value).__name__, str(value.dtype), layout, value.to_dense().tolist()
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.strides, value.tolist()
    if isinstance(value, list | tuple):
        return type(value).__name__, [plain(item) for item in value]
    if isinstance(value, dict):
        return [(key, plain(item)) for key, item in value.items()]
    return (type(value).__name__, plain(vars(value))) if hasattr(value, "__dict__") else value


def seen(loader, epochs=2):
    return [(plain(batch), draws()) for _ in range(epochs) for batch in loader]


def mapped():
    return Path("/proc/self/maps").read_text().count("abreast-parcel")


class Augmented(Dataset):
    """Draws from all three global generators, and notes each load in a file."""

    def __init__(self, log=None, size=11):
        self.log, self.size = log, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.log:
            with (FOLDER / f"{self.log}.loads").open("a") as log:
                print(index, file=log)
        return torch.tensor(draws()), index


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(info.id if info else 0, 9, info.num_workers if info else 1):
            yield index + random.random()


def case_shuffled_and_augmented():
    return seen(abreast.loader(DataLoader(Augmented("once"), 4, shuffle=True)))


def case_a_generator_of_its_own():
    generator = torch.Generator().manual_seed(1)
    loader = abreast.loader(DataLoader(Augmented(), 4, shuffle=True, generator=generator))
    return seen(loader), torch.rand(2, generator=generator).tolist()


def case_loader_processes_and_pinning():
    options = {"shuffle": True, "num_workers": 2, "pin_memory": True}
    return seen(abreast.loader(DataLoader(Augmented("processes"), 4, **options)))


def case_persistent_processes_and_an_early_break():
    loader = DataLoader(Augmented(), 2, shuffle=True, num_workers=1, persistent_workers=True)
    loader = abreast.loader(loader)
    return [plain(next(iter(loader))) for _ in range(2)], seen(loader)


def case_a_break_ends_the_loader_processes():
    gc.disable()
    for spread, persistent in itertools.product([False, True], repeat=2):
        options = {"num_workers": 1, "persistent_workers": persistent}
        for batch in abreast.loader(DataLoader(range(99), 2, **options), spread=spread):
            first = plain(batch)
            break
    gc.enable()
    return first, multiprocessing.active_children()


def case_streams():
    return [seen(abreast.loader(DataLoader(Stream(), 2, num_workers=n))) for n in (0, 2)]


def case_nested_and_zipped_passes():
    a, b = (abreast.loader(DataLoader(Augmented(size=n), 3, shuffle=True)) for n in (7, 5))
    nested = [(plain(x), plain(y)) for x in a for y in a]
    return nested, seen(zip(a, itertools.cycle(b)), 1), seen(zip(b, b, strict=True), 1)


@dataclasses.dataclass
class Odd:
    names: list
    things: dict


def collate_oddly(rows):
    block = torch.arange(24.0).view(4, 6) + rows[0]
    things = {
        "pair": Pair(block[:, :-1], block[:, 1:]),
        "channels_last": torch.rand(2, 3, 2, 2).to(memory_format=torch.channels_last),
        "arrays": [np.arange(6.0).reshape(2, 3).T[::-1], np.array(["a", "bc"]), np.array([{}])],
        "rare": [torch.empty(0, 3), torch.tensor(1j).conj(), torch.eye(2).to_sparse()],
        "small": [torch.tensor(True), torch.ones(2, dtype=torch.bfloat16).expand(3, 2)],
        "packed": torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)]),
        "shared": block.numpy(),
    }
    return Odd([str(row) for row in rows], things)


def case_any_batch_keeps_its_types_strides_and_aliases():
    batches = list(abreast.loader(DataLoader(range(4), 2, collate_fn=collate_oddly)))
    batches[0].things["pair"].left.neg_()
    return plain(batches)


def case_large_batches_can_be_kept_and_edited():
    data = TensorDataset(torch.randn(8, 40_000), torch.arange(8))
    loader = abreast.loader(DataLoader(data, 2))
    kept = [x.mul_(abreast.rank() + 1) for x, _ in loader]
    assert mapped() == (4 if abreast.rank() else 0)
    for _ in range(3):
        labels = [y for _, y in loader]
    assert torch.equal(torch.cat(kept), data.tensors[0] * (abreast.rank() + 1))
    del kept, _
    return mapped(), plain(labels)


def case_memory_is_flat():
    def usage():
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE"), len(list(Path("/proc/self/fd").iterdir()))

    batches = [torch.ones(17_000)] * 1500
    for step, batch in enumerate(abreast.loader(DataLoader(batches, None))):
        assert batch[-1] == 1
        if step == 200:
            memory, descriptors = usage()
    assert usage()[0] - memory < 4 << 20 and usage()[1] <= descriptors and mapped() <= 1


class Unreadable(Exception):
    def __init__(self, index, why):
        super().__init__(f"sample {index} is {why}")
        self.index = index


class Faulty(Augmented):
    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index in (2, 7):
            raise Unreadable(index, "damaged") if index == 2 else KeyError(index)
        return sample


def outcomes(loader):
    iterator, found = iter(loader), []
    while True:
        try:
            found.append(plain(next(iterator)))
        except StopIteration:
            return found, draws()
        except Exception as error:
            found.append((type(error).__name__, getattr(error, "index", None)))


def case_a_dataset_that_raises():
    return [outcomes(abreast.loader(DataLoader(Faulty(), 2, num_workers=n))) for n in (0, 1)]


class Subclassed(DataLoader):
    def __iter__(self):
        self.passes = getattr(self, "passes", 0) + 1
        return ((batch, random.random()) for batch in super().__iter__())


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return (index * 2 for _, index in self.loader)


def case_it_is_still_the_scripts_loader():
    original = Subclassed(Augmented(), 4)
    loader = abreast.loader(original)
    loader.collate_fn = len
    assert isinstance(loader, Subclassed) and loader.dataset is original.dataset
    assert abreast.loader(loader) is loader and original.collate_fn is len
    copies = [copy.copy(loader), copy.deepcopy(loader), type(loader)(range(3))]
    lengths = len(loader), len(iter(abreast.loader(DataLoader(range(5), 2))))
    wrapper = abreast.loader(Wrapper(abreast.loader(DataLoader(Augmented(), 4))))
    everything = [seen(each) for each in (loader, *copies, wrapper)]
    return everything, lengths, loader.passes, wrapper.loader.batch_size


class Stateful(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng(3)
        self.count, self.order, self.labels = 0, [], Counter()
        self.visits, self.total, self.recent = np.zeros(6), torch.zeros(1), set()

    def __len__(self):
        return 6

    def __getitem__(self, index):
        self.count += 1
        self.order.append(index)
        self.labels[index % 2] += 1
        self.visits[index] += 1
        self.total += index
        self.recent ^= {index}
        self.last = self.order
        return self.rng.random() + RNG.random()


class Reshuffling:
    def __init__(self, size):
        self.epoch, self.indices = 0, list(range(size))

    def __iter__(self):
        self.epoch += 1
        self.rng = random.Random(self.epoch)
        self.rng.shuffle(self.indices)
        return (index % 6 for index in self.indices[:5] if self.rng.random() < 0.9)


def case_state_that_changes_while_loading_can_be_read():
    data, sampler, log = Stateful(), Reshuffling(5000), []
    loader = abreast.loader(DataLoader(data, 2, sampler=sampler))
    for batch in itertools.chain(loader, loader):
        state = {key: value for key, value in vars(data).items() if key != "rng"}
        log.append((plain(batch), copy.deepcopy(plain(state)), data[0], RNG.random()))
        log.append((sampler.epoch, sampler.indices[-3:], sampler.rng.random()))
    return log, data.last is data.order


class OpensLate(Augmented):
    opened = False

    def __getitem__(self, index):
        if not self.opened:
            self.opened, self.file = True, Path(__file__).open()  # noqa: SIM115
        self.file.seek(index)
        return self.file.read(1)


def case_state_that_cannot_be_sent_is_not_sent_in_part():
    data = OpensLate()
    return seen(abreast.loader(DataLoader(data, 4))), data[3]


def case_batches_that_cannot_be_sent_are_loaded_by_all():
    class Local(list):
        pass

    iterator = iter(abreast.loader(DataLoader(Augmented(), 4, shuffle=True, collate_fn=Local)))
    between, first = draws(), seen(iterator)
    weights = torch.ones(5, requires_grad=True)
    sum(batch.sum() for batch in abreast.loader(DataLoader(weights, 2))).backward()
    return between, first, plain(weights.grad)


def case_a_late_batch_that_cannot_be_sent_is_an_error():
    try:
        list(abreast.loader(DataLoader([1, 2, lambda: 3], None)))
    except abreast.AbreastError as error:
        assert "cannot be pickled" in str(error) and "leave this loader unwrapped" in str(error)
    else:
        assert abreast.workers() == 1


def case_other_threads_and_once_may_iterate():
    loader, found = abreast.loader(DataLoader(Augmented(), 4, shuffle=True)), []
    for source in (loader, iter(loader)):
        thread = threading.Thread(target=lambda source=source: found.append(seen(source, 1)))
        thread.start()
        thread.join()
    return found, abreast.once(seen, loader), seen(loader)


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence([torch.rand(1 + i) for _, i in samples]), samples[-1]


def case_spread_is_the_same_for_any_count():
    return [
        seen(abreast.loader(DataLoader(data, 5, shuffle=True, **options), spread=True))
        for data, options in [
            (Augmented("spread"), {}),
            (Augmented(), {"collate_fn": pad}),
            (Augmented(), {"num_workers": 1, "persistent_workers": True}),
            (Stateful(), {}),
        ]
    ]


def case_spread_keeps_the_order_and_draws_afresh_for_each_sample():
    def epochs(wrap, **options):
        torch.manual_seed(4)
        loader = wrap(DataLoader(Augmented(), 4, **options))
        return [torch.cat(column) for column in zip(*loader, *loader, strict=True)]

    def spread(loader):
        return abreast.loader(loader, spread=True)

    values, order = epochs(spread, shuffle=True)
    assert torch.equal(order, epochs(lambda loader: loader, shuffle=True, num_workers=1)[1])
    assert torch.equal(values, epochs(spread, shuffle=True, num_workers=1)[0])
    assert len(values.unique()) == values.numel()


def case_spread_raises_on_all_and_leaves_streams_alone():
    faulty = abreast.loader(DataLoader(Faulty(), 3), spread=True)
    return outcomes(faulty), seen(abreast.loader(DataLoader(Stream(), 2), spread=True))


def case_workers_on_two_machines():
    from abreast._loader import lead, spread

    real = lead.leads
    lead.leads = spread.leads = lambda link: [0, 1, 1][: link.workers]
    data = TensorDataset(torch.randn(4, 40_000))
    large = [plain(x[:, ::9999]) for (x,) in abreast.loader(DataLoader(data, 2), spread=True)]
    found = seen(abreast.loader(DataLoader(Augmented("machines"), 4, shuffle=True)))
    lead.leads = spread.leads = real
    return large, found


def case_a_resumed_run_goes_on_with_the_same_batches():
    def train(name, make, stop_at=None, wraps_late=False):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        loader, log = make(), []
        run = abreast.resume(FOLDER / name, loader=loader, log=log, every=4)
        loader = abreast.loader(loader) if wraps_late else loader
        assert (run.resumed_from is not None) == (stop_at is None and "stopped" in name)
        for _ in run.epochs(3):
            for batch in loader:
                if len(log) == stop_at:
                    return None
                log.append(repr((plain(batch), draws())))
        return log

    def shuffled(spread=False, **options):
        return abreast.loader(DataLoader(Augmented(), 4, shuffle=True, **options), spread=spread)

    logs = {}
    for name, make in {
        "shuffled": shuffled,
        "processes": lambda: shuffled(num_workers=1),
        "stream": lambda: abreast.loader(DataLoader(Stream(), 4)),
        "spread": lambda: shuffled(spread=True),
        "spread_processes": lambda: shuffled(spread=True, num_workers=1),
        "late": lambda: DataLoader(Augmented(), 4, shuffle=True),
    }.items():
        logs[name] = train(name, make, wraps_late=name == "late")
        train(f"{name}_stopped", make, stop_at=4, wraps_late=name == "late")
        assert train(f"{name}_stopped", make, wraps_late=name == "late") == logs[name], name
    return logs


class AsOnCuda(torch.Generator):
    """A GPU's generator, which a forked process can't use."""

    def get_state(self):
        if get_worker_info():
            raise RuntimeError("CUDA error: initialization error")
        return super().get_state()


def case_a_gpus_generator_is_left_alone_in_loader_processes():
    global NOISE
    data, logs = Augmented(size=4), []
    NOISE, data.noise = AsOnCuda(), AsOnCuda()
    for spread in (False, True):
        loader = abreast.loader(DataLoader(data, 2, num_workers=1), spread=spread)
        run = abreast.resume(FOLDER / f"noise-{spread}", loader=loader)
        logs += [seen(loader, 1) for _ in run.epochs(1)]
    abreast._resume.finish()
    del NOISE
    return logs


def case_a_slow_loader_is_reported():
    for _ in abreast.loader(DataLoader(range(8), collate_fn=lambda _: time.sleep(0.1))):
        pass


results = {}
for name, case in list(globals().items()):
    if name.startswith("case_"):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        results[name] = case()
        (FOLDER / f"{abreast.rank()}.results").write_bytes(pickle.dumps(results))
