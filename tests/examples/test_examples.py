import json
import re
from pathlib import Path

import pytest
from launch import ABREAST, ROOT, cases_on_workers, on_workers, plain, run

SEVERAL = Path(__file__).with_name("several.py")
EXAMPLES = ROOT / "examples"
MODELS = ["lenet", "alexnet", "googlenet", "convnet", "bn-convnet"]
BRIEFLY = [
    "crnn.py --steps 2 --batch-size 8",
    "few_shot.py --steps 2 --batch-size 4 --shots 2",
    "gan.py --steps 2 --batch-size 8 --out sheet.png",
    "finetune.py --steps 2 --model ../tiny --out tuned",
    *(
        f"classify.py --model {model} --data ../data --epochs 1 --batch-size 8 --out {model}.pt"
        for model in MODELS
    ),
]
# Each example at full length, and the least that its last percentage must reach.
FULLY = {
    "crnn.py": 90,
    "few_shot.py": 40,
    "gan.py": 50,
    "finetune.py": 50,
    **{f"classify.py --model {model}": 90 for model in MODELS},
}


def make_tiny_language_model(folder):
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    vocabulary = {chr(code): code for code in range(128)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="\0").save_pretrained(folder)
    config = GPT2Config(
        vocab_size=128, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    GPT2LMHeadModel(config).save_pretrained(folder)


def make_tiny_data(folder):
    folder.mkdir()
    for part in "train", "t10k":
        pixels = bytes(number**2 % 251 for number in range(14 * 8 * 8))
        head = b"\0\0\x08\x03\0\0\0\x0e\0\0\0\x08\0\0\0\x08"
        (folder / f"{part}-images-idx3-ubyte").write_bytes(head + pixels)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x0e" + b"\0\1" * 7)


def by_command(stdout):
    return dict(section.split("\n", 1) for section in stdout.split("$ ")[1:])


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    make_tiny_language_model(folder / "tiny")
    make_tiny_data(folder / "data")
    (folder / "alone").mkdir()
    (folder / "shared").mkdir()
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    return by_command(cases_on_workers(3, SEVERAL, *BRIEFLY, cwd=folder / "shared").stdout)


@pytest.fixture(scope="module")
def alone(folder, shared):
    predictions = [f"predict.py ../shared/{model}.pt --data ../data" for model in MODELS]
    predictions.append("predict.py ../shared/lenet.pt ../shared/sheet.png")
    return by_command(plain(SEVERAL, *BRIEFLY, *predictions, cwd=folder / "alone").stdout)


@pytest.mark.parametrize("command", BRIEFLY)
def test_an_example_prints_the_same_losses_on_three_workers(alone, shared, command):
    expected, found = (numbers(r"loss (\S+)", outputs[command]) for outputs in (alone, shared))
    assert expected and found == pytest.approx(expected, rel=2e-3, abs=2e-3)


def test_one_device_predicts_what_three_trained(alone, shared):
    for model, training in zip(MODELS, BRIEFLY[-len(MODELS) :], strict=True):
        predicted = alone[f"predict.py ../shared/{model}.pt --data ../data"]
        assert numbers(r"(\S+)%", predicted) == numbers(r"(\S+)%", shared[training]) != []
    assert re.search(
        r"sheet.png: [01] ", alone["predict.py ../shared/lenet.pt ../shared/sheet.png"]
    )


def test_they_leave_the_same_files_and_know_nothing_of_abreast(folder, alone):
    left = [
        sorted(p.relative_to(f) for p in f.rglob("*"))
        for f in (folder / "alone", folder / "shared")
    ]
    assert left[0] == left[1]
    assert not any("import abreast" in file.read_text() for file in EXAMPLES.glob("*.py"))
    assert (folder / "shared/tuned/model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("command", "least"), FULLY.items())
def test_an_example_learns(tmp_path, command, least):
    name, *args = command.split()
    done = on_workers(2, EXAMPLES / name, *args, cwd=tmp_path)
    assert numbers(r"(\S+)%", done.stdout)[-1] >= least, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("command", FULLY)
def test_an_example_passes_the_check(tmp_path, command):
    name, *args = command.split()
    done = run(ABREAST, "check", "--devices", "cpu", "--json", EXAMPLES / name, *args, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["split"], result["warnings"]) == ("same", True, [])
