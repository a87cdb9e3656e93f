"""`abreast checkpoint`, with torch's own loads as the reference."""

import argparse
import copy
import json
import os
import pickle
import zipfile

import abreast
import pytest
import safetensors.torch
import torch
from launch import ABREAST, run
from torch import nn


def checkpoint(*words, check=True):
    return run(ABREAST, "checkpoint", *words, check=check)


def refused(*words):
    done = checkpoint(*words, check=False)
    assert done.returncode in (1, 2) and done.stderr.count("error: ") == 1, done.stderr
    assert "hint: " in done.stderr
    return done.stderr


def assert_equal(found, expected):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].to(torch.complex128), tensor.to(torch.complex128)), name


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("cache", torch.ones(2), persistent=False)
    return model


@pytest.fixture
def trained(tmp_path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    folder, counters = tmp_path / "run", {"note": "\x1b[31m"}
    run = abreast.resume(folder, model=model, optimizer=optimizer, counters=counters, every=1)
    for _ in run.epochs(3):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().sum().backward()
        optimizer.step()
    return folder, model, optimizer


def test_list_and_show_describe_a_folder_that_is_in_use(trained):
    folder, *_ = trained
    rows = [line.split() for line in checkpoint("list", folder).stdout.splitlines()[1:]]
    assert [(*row[:3], row[-1]) for row in rows] == [
        (f"step-0000000{n}", str(n), str(n), "ok") for n in (1, 2, 3)
    ]
    shown = checkpoint("show", folder).stdout
    rows = [line.split(maxsplit=1) for line in shown.splitlines()]
    assert ["0.weight", "f32[3, 3]"] in rows and ["param_groups.0.betas", "(0.9, 0.999)"] in rows
    assert "step 3, epoch 3" in shown and "\x1b" not in shown


def test_verify_names_a_flipped_bit_and_other_commands_use_the_checkpoint_before(trained):
    folder, *_ = trained
    checkpoint("verify", folder)
    file = folder / "step-00000003/optimizer.safetensors"
    file.write_bytes((data := file.read_bytes())[:-1] + bytes([data[-1] ^ 1]))

    assert "step-00000003` is damaged: `optimizer.safetensors` does" in refused("verify", folder)
    listed = json.loads(checkpoint("list", "--json", folder).stdout)
    assert [entry["status"] for entry in listed] == ["ok", "ok", "damaged"]
    shown = checkpoint("show", folder)
    assert "step 2," in shown.stdout and "step-00000003` is damaged" in shown.stderr
    assert "is damaged" in refused("export", file.parent, folder / "out.pt")


def test_diff_names_what_differs_and_by_how_much(trained, tmp_path):
    folder, model, _ = trained
    assert checkpoint("diff", folder, folder / "step-00000003").stdout == "no differences\n"
    earlier = checkpoint("diff", folder / "step-00000001", folder, check=False)
    assert earlier.returncode == 1 and "optimizer.state.0.exp_avg " in earlier.stdout

    changed = copy.deepcopy(model.state_dict())
    changed["0.bias"][1] += 0.25
    torch.save(changed, file := tmp_path / "changed.pt")
    lines = checkpoint("diff", folder, file, check=False).stdout.splitlines()
    assert lines == ["model.0.bias  1 of 3 values differ, by up to 2.50e-1", "1 difference"]
    checkpoint("diff", folder, file, "--tolerance", "0.3")


def test_export_gives_what_torch_and_safetensors_load(trained, tmp_path):
    folder, model, optimizer = trained
    checkpoint("export", folder, tmp_path / "model.safetensors")
    checkpoint("export", folder, "-o", tmp_path / "model.pt")
    checkpoint("export", folder, tmp_path / "adam.pt", "--object", "optimizer")

    assert_equal(safetensors.torch.load_file(tmp_path / "model.safetensors"), model.state_dict())
    for mmap in (False, True):
        loaded = torch.load(tmp_path / "model.pt", weights_only=True, mmap=mmap)
        assert list(loaded) == list(model.state_dict())
        assert_equal(loaded, model.state_dict())
    adam, expected = torch.load(tmp_path / "adam.pt", weights_only=True), optimizer.state_dict()
    assert adam["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(adam["state"], expected["state"], rtol=0, atol=0)


def test_nothing_is_overwritten_unasked(trained, tmp_path):
    folder, *_ = trained
    (mine := tmp_path / "mine.pt").write_text("mine")
    assert "--force" in refused("export", folder, mine)
    assert mine.read_text() == "mine"
    checkpoint("export", folder, mine, "--force")
    assert "being read" in refused("import", mine, mine, "--force")
    assert "already holds 3 checkpoints" in refused("import", mine, folder)


def test_mistakes_in_the_command_are_explained(trained, tmp_path):
    folder, *_ = trained
    assert "`.safetensors` or `.pt`" in refused("export", folder, tmp_path / "model.onnx")
    assert "`model`, `optimizer`" in refused("show", folder, "--object", "net")
    assert "no checkpoint in" in refused("verify", tmp_path)
    assert "absent" in refused("list", tmp_path / "absent")


def imported(file, *flags):
    checkpoint("import", file, output := file.with_name("imported.pt"), "--force", *flags)
    return torch.load(output, weights_only=True)


@pytest.fixture(params=["zip", "legacy", "zip, protocol 5"])
def saved(request, tmp_path):
    def save(value):
        options = {"_use_new_zipfile_serialization": request.param != "legacy"}
        protocol = 5 if "protocol" in request.param else 2
        torch.save(value, tmp_path / "old.pth", pickle_protocol=protocol, **options)
        return tmp_path / "old.pth"

    return save


def test_import_reads_every_type_and_shared_and_strided_storage(saved):
    base = torch.arange(60.0).reshape(3, 4, 5)
    types = "bool uint8 int8 int16 int32 int64 uint16 float8_e5m2 half bfloat16 double complex64"
    tensors = {name: base.to(getattr(torch, name))[1:, 1:] for name in types.split()} | {
        "whole": base,
        "again": base,
        "permuted": base.permute(2, 0, 1),
        "stepped": base[::2, 1:, ::3],
        "expanded": base[1, :, :1].expand(2, 4, 7),
        "windows": base.flatten().unfold(0, 4, 2),
        "scalar": base[2, 3, 4],
        "empty": base[:, :0],
        "parameter": nn.Parameter(base[1]),
    }
    assert_equal(imported(saved(tensors)), tensors)


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod.module."])
def test_import_removes_the_prefixes_of_wrappers(prefix, saved):
    weights = network().state_dict()
    assert_equal(imported(saved({prefix + key: w for key, w in weights.items()})), weights)


def test_import_leaves_a_layer_that_is_really_named_module(saved):
    weights = {"module.weight": torch.ones(2), "head.module.weight": torch.zeros(2)}
    assert_equal(imported(saved(weights)), weights)
    model = nn.ModuleDict({"module": nn.Linear(2, 2)})
    assert_equal(imported(saved(model)), model.state_dict())


def test_import_unwraps_pickled_models(saved, tmp_path):
    model = network()
    assert_equal(imported(saved(nn.DataParallel(model))), model.state_dict())
    outer = nn.ModuleDict({"encoder": nn.DataParallel(model)})
    expected = nn.ModuleDict({"encoder": model}).state_dict()
    assert_equal(imported(saved({"net": outer, "epoch": 3})), expected)

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        file = saved(nn.parallel.DistributedDataParallel(model))
    finally:
        torch.distributed.destroy_process_group()
    assert_equal(imported(file), model.state_dict())


def test_import_needs_no_gpu_for_tensors_saved_on_one(saved, monkeypatch):
    weights = network().state_dict()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    file = saved(weights)
    assert b"cuda:3" in file.read_bytes()
    assert_equal(imported(file), weights)


def test_import_finds_weights_under_a_key_and_asks_where_it_cannot_know(saved, trained, tmp_path):
    _, model, optimizer = trained
    weights, other = model.state_dict(), network().state_dict()
    clutter = {
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(rate=0.1),
        "loss": torch.tensor(0.5),
        "rng": {"torch": torch.get_rng_state()},
    }
    assert_equal(imported(saved({"whatever": [weights], **clutter})), weights)
    file = saved({"ema": other, "state_dict": weights, **clutter})
    assert_equal(imported(file), weights)
    assert_equal(imported(file, "--key", "ema"), other)

    file = saved({"nets": {"G": weights, "D": other}})
    assert "`nets.G`, `nets.D`" in refused("import", file, tmp_path / "out")
    assert_equal(imported(file, "--key", "nets.D"), other)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_import_runs_no_code(saved, tmp_path):
    weights = network().state_dict()
    file = saved({"model": weights, "extra": MakesAFolder(tmp_path / "ran")})
    assert_equal(imported(file), weights)
    assert not (tmp_path / "ran").exists()
    torch.load(file, weights_only=False)
    assert (tmp_path / "ran").exists()


def test_a_run_starts_from_imported_weights(trained, tmp_path):
    _, source, _ = trained
    safetensors.torch.save_file(
        {f"module.{key}": value.clone() for key, value in source.state_dict().items()},
        file := tmp_path / "old.safetensors",
    )
    checkpoint("import", file, tmp_path / "new")
    model = network()
    run = abreast.resume(
        tmp_path / "new", model=model, optimizer=torch.optim.SGD(model.parameters())
    )
    assert_equal(model.state_dict(), source.state_dict())
    assert list(run.epochs(2)) == [0, 1]


def test_import_refuses_what_is_past_its_limits_or_cannot_be_held(saved, tmp_path):
    deep = {"weight": torch.ones(2)}
    for _ in range(70):
        deep = [deep]
    doubling = nn.Linear(1, 1)
    for _ in range(40):
        doubling = nn.Sequential(doubling, doubling)
    for value, cause in [
        (deep, "limit of 64 levels of nesting"),
        (doubling, "past the limit"),
        ({"weight": torch.ones(1).expand(1 << 20, 1 << 20)}, "bytes of tensors"),
        ({"w" * 600: torch.ones(2)}, "limit of 512 bytes in a name"),
        ({"weight": torch.eye(2).to_sparse()}, "`weight` cannot be read: it is no dense tensor"),
        ({"weight": torch.ones(2, dtype=torch.cfloat).conj()}, "conjugated"),
        ({"epoch": 3}, "holds no weights"),
    ]:
        assert cause in refused("import", saved(value), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_import_says_what_a_file_is_instead(tmp_path):
    torch.save({"weight": torch.full((64,), 1.5)}, file := tmp_path / "file.pt")
    good = file.read_bytes()
    with zipfile.ZipFile(other := tmp_path / "other.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    for content, cause in [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        (pickle.dumps({"a": 1}), "a bare pickle"),
        (other.read_bytes(), "a zip archive of something else"),
        (good[: len(good) // 2], "zip archive is unreadable"),
        (good.replace(b"\0\0\xc0\x3f", b"\0\0\xc0\x3e", 1), "does not match its checksum"),
    ]:
        file.write_bytes(content)
        assert cause in refused("import", file, tmp_path / "out")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_shards_are_read_by_their_index_or_their_folder(name, tmp_path):
    weights = {key: value.clone() for key, value in network().state_dict().items()}
    del weights["2.weight"]  # Hugging Face stores tied weights once.
    (folder := tmp_path / "output/checkpoint-10").mkdir(parents=True)
    (tmp_path / "output/checkpoint-9").mkdir()
    files = {key: name.replace(".", f"-0000{int(key[0]) + 1}-of-00002.") for key in weights}
    for file in set(files.values()):
        shard = {key: weights[key] for key in weights if files[key] == file}
        (torch.save if "bin" in name else safetensors.torch.save_file)(shard, folder / file)
    text = json.dumps({"metadata": {}, "weight_map": files}, indent=2)
    (index := folder / f"{name}.index.json").write_text(text, "utf-8-sig", newline="\r\n")
    torch.save({"param_groups": [{"lr": 0.1}], "state": {}}, folder / "optimizer.pt")
    torch.save({"optimizer": {"param_groups": [{"lr": 0.2}], "state": {}}}, tmp_path / "other.pt")

    for path in (index, folder, folder.parent):
        assert_equal(imported(path), weights)
    checkpoint("import", folder, tmp_path / "run")
    checkpoint("diff", tmp_path / "run", folder)
    abreast.resume(tmp_path / "run", model=network())
    words = "diff", folder, tmp_path / "other.pt", "--object", "optimizer"
    assert "0.1 against 0.2" in checkpoint(*words, check=False).stdout
    assert "one shard" in checkpoint("import", folder / file, tmp_path / "part.pt").stderr
    (folder / file).unlink()
    assert f"`{file}` is missing" in refused("import", index, tmp_path / "out")


def test_diff_picks_an_object_from_a_pt_file_as_people_and_lightning_save_it(trained, tmp_path):
    folder, model, optimizer = trained
    weights, adam = model.state_dict(), optimizer.state_dict()
    ema = {key: value + 1 for key, value in weights.items()}
    torch.save({"model": weights, "ema": weights, "optimizer": adam}, a := tmp_path / "a.pt")
    adam["param_groups"][0]["lr"] = 0.5
    torch.save({"model": weights, "ema": ema, "optimizer_state_dict": adam}, b := tmp_path / "b.pt")
    prefixed = {f"net.{key}": value for key, value in weights.items()}
    lightning = {"epoch": 2, "state_dict": prefixed, "optimizer_states": [optimizer.state_dict()]}
    lightning["callbacks"] = {"ModelCheckpoint{}": {"best_model_score": torch.tensor(0.5)}}
    torch.save(lightning, c := tmp_path / "epoch=2-step=3.ckpt")

    assert "comparing only `model`" in checkpoint("diff", a, b).stderr
    assert "ema.0.bias " in checkpoint("diff", a, b, "--object", "ema", check=False).stdout
    lines = checkpoint("diff", a, b, "--object", "optimizer", check=False).stdout.splitlines()
    assert lines == ["optimizer.param_groups.0.lr  0.001 against 0.5", "1 difference"]
    for file in (a, c):
        checkpoint("diff", folder, file, "--object", "optimizer")
    assert "no object `teacher`" in refused("diff", a, b, "--object", "teacher")
    assert_equal(imported(c), prefixed)
    assert_equal(imported(c, "--key", "state_dict.net"), weights)
