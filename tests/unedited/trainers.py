"""Trainers and their tools, as their manuals use them. Prints the numbers of each as JSON."""

import json
import sqlite3
from pathlib import Path

import hydra
import lightning
import mlflow
import optuna
import peft
import torch
import transformers
import wandb
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

torch.set_default_dtype(torch.float64)


def mlp(width=8):
    layers = nn.Linear(4, width, bias=False), nn.BatchNorm1d(width), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(width, 1))


def batches():
    return DataLoader(torch.randn(24, 4), 8, shuffle=True)


def fit(model, lr=0.05):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    for x in batches():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
    return loss.item()


def case_hugging_face_with_lora_resumed_and_generating():
    def trainer_for(steps):
        transformers.set_seed(0)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, **sizes))
        lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_dropout=0.1)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 32, (24, 6))]
        arguments = transformers.TrainingArguments(
            "tuned", use_cpu=True, max_steps=steps, save_steps=2, save_total_limit=1,
            logging_steps=1, learning_rate=0.01, per_device_train_batch_size=6,
            report_to=["tensorboard"], disable_tqdm=True,
        )  # fmt: skip
        model = peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
        return transformers.Trainer(model, arguments, train_dataset=data)

    trainer_for(2).train()
    (trainer := trainer_for(6)).train(resume_from_checkpoint=True)
    prompt = torch.randint(1, 32, (6, 3))
    written = trainer.model.eval().generate(input_ids=prompt, max_new_tokens=4, do_sample=True)
    state = json.loads(Path("tuned/checkpoint-6/trainer_state.json").read_text())
    return [entry["loss"] for entry in state["log_history"]] + written.flatten().tolist()


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, x):
        self.log("loss", loss := self.net(x).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def case_lightning():
    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss", save_top_k=2, save_last=True)
    options = {"accelerator": "cpu", "precision": "64-true", "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=4, callbacks=[best], log_every_n_steps=1, **options)
    trainer.fit(Task(), batches())
    return Task.load_from_checkpoint(best.best_model_path).net[3].weight[0].tolist()


def case_accelerate():
    project = ProjectConfiguration("states", automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    model, losses = accelerator.prepare(mlp()), []
    for _ in range(3):
        losses.append(fit(model))
        accelerator.save_state()
    accelerator.load_state()
    return [*losses, fit(model), accelerator.num_processes]


def case_optuna():
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(storage="sqlite:///study.db", sampler=sampler)
    study.optimize(lambda trial: fit(mlp(trial.suggest_int("width", 4, 9))), n_trials=3)
    return [trial.value for trial in study.trials]


def case_mlflow_and_wandb():
    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    tracked = wandb.init(mode="offline", config={"lr": 0.1}, dir=Path.home())
    with mlflow.start_run() as run:
        mlflow.log_metric("loss", fit(mlp(), tracked.config.lr))
        tracked.log({"loss": 1})
        Path(f"{len(tracked.id)}.txt").write_text(tracked.id)
    tracked.finish()
    (runs,) = sqlite3.connect("mlflow.db").execute("select count(*) from runs").fetchone()
    offline = len([*Path.home().glob("wandb/offline-run-*")])
    return [mlflow.get_run(run.info.run_id).data.metrics["loss"], runs, offline]


@hydra.main(version_base=None)
def main(_config):
    found = {}
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            torch.manual_seed(0)
            found[name] = case()
    print(json.dumps(found))


main()
