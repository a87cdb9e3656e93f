"""Fine-tunes a pretrained language model to rewrite dates in ISO form.

abreast run examples/finetune.py --model distilbert/distilgpt2
"""

import argparse
import random
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

IGNORED = -100
STYLES = ["%B %-d, %Y", "%-d %B %Y", "%A, %-d %b %Y", "day %-d of %B in the year %Y"]


def dates(count: int, seed: int) -> list[tuple[str, str]]:
    draws = random.Random(seed)
    days = [date(1980, 1, 1) + timedelta(draws.randrange(14600)) for _ in range(count)]
    return [(f"{day:{draws.choice(STYLES)}} =", f" {day.isoformat()}") for day in days]


@torch.no_grad()
def evaluate(model: PreTrainedModel, batch: dict[str, Tensor]) -> str:
    """An answer is right if each of its tokens is the likeliest, as greedy decoding would find."""
    output = model.eval()(**batch)
    model.train()
    wanted = batch["labels"][:, 1:]
    right = (output.logits.argmax(-1)[:, :-1] == wanted) | (wanted == IGNORED)
    return f"validation loss {output.loss.item():.4f}  right {right.all(1).float().mean():.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--accumulate", type=int, default=2, help="batches to a step")
    parser.add_argument("--lr", type=float, default=2e-4)
    parser.add_argument("--out", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"

    def collate(pairs: list[tuple[str, str]]) -> dict[str, Tensor]:
        """Pads to the longest text. Only the answers count in the loss."""
        batch = tokenizer([q + a for q, a in pairs], padding=True, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, IGNORED)
        for row, (question, _) in zip(labels, pairs, strict=True):
            row[: len(tokenizer(question)["input_ids"])] = IGNORED
        return {**batch, "labels": labels}

    def on_device(batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor.to(device) for name, tensor in batch.items()}

    training = dates(args.steps * args.accumulate * args.batch_size, seed=0)
    batches = iter(DataLoader(training, args.batch_size, collate_fn=collate))
    validation = on_device(collate(dates(40, seed=1)))

    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, args.steps)
    print(f"step 0  {evaluate(model, validation)}")
    for step in range(1, args.steps + 1):
        group = [on_device(batch) for batch in islice(batches, args.accumulate)]
        # The mean is over the tokens of the whole step, however they fall into batches.
        tokens = sum((batch["labels"] != IGNORED).sum() for batch in group)
        for batch in group:
            model(**batch, num_items_in_batch=tokens).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 8 == 0 or step == args.steps:
            print(f"step {step}  {evaluate(model, validation)}")
    if args.out:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
