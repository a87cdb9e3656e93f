"""A model whose state, and not its batch, fills the device. Usage: state.py plain|ddp|abreast

A Llama of 105M parameters under AdamW, with clipping. Prints the bytes a parameter by which the lead has
grown at the peak of the last step, and the median of the steps' ms.
"""
import json, os, re, statistics, sys, time
from pathlib import Path
import torch
import transformers

mode = sys.argv[1]
torch.set_num_threads(1)
if mode == "ddp":
    torch.distributed.init_process_group("gloo")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def train(width, depth):
    torch.manual_seed(0)
    sizes = dict(hidden_size=width, intermediate_size=3 * width, num_hidden_layers=depth, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8000, use_cache=False, **sizes))
    ids, count, times = torch.randint(8000, (12, 4)), model.num_parameters(), []
    if mode == "abreast":
        import abreast
        model = abreast.parallel(model)
    elif mode == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        ids = ids.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for _ in range(7):
        Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak.
        start = time.perf_counter()
        optimizer.zero_grad()
        model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        times.append(1e3 * (time.perf_counter() - start))
    return count, resident("VmHWM"), statistics.median(times[2:])


train(16, 1)  # Loads the code that a step needs.
before = resident("VmRSS")
count, peak, ms = train(768, 12)
if os.environ.get("RANK", "0") == "0":
    print(json.dumps({"bytes": (peak - before) / count, "ms": ms}), flush=True)
if mode == "ddp":
    torch.distributed.destroy_process_group()
