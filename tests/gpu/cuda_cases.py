"""What only a GPU can show, or the strict device. A case is as `sameness.py` describes it."""

import abreast
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

DEVICE = "sim" if hasattr(torch, "sim") else "cuda"


def train(wrap, model, make_input, steps=4):
    model = wrap.model(model.to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    losses = []
    for _ in range(steps):
        loss = model(make_input()).float().square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return {"losses": torch.stack(losses), "next draws": draws(), **model.state_dict()}


def draws():
    return torch.rand(4, device=DEVICE)


def within(tolerance):
    def mark(case):
        case.tolerance = tolerance
        return case

    return mark


def convnet():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(8, 4, 3)
    return nn.Sequential(*layers)


def images(rows=7, dtype=torch.float64):
    return torch.randn(rows, 3, 9, 9, dtype=dtype, device=DEVICE)


def case_fused_batch_norm_and_dropout(wrap):
    return train(wrap, convnet().double(), images)


def case_channels_last(wrap):
    model = convnet().double().to(memory_format=torch.channels_last)
    return train(wrap, model, lambda: images().contiguous(memory_format=torch.channels_last))


def case_fewer_rows_than_workers(wrap):
    return train(wrap, convnet().double(), lambda: images(2))


@within(1e-2)
def case_autocast(wrap):
    with torch.autocast("cuda", torch.float16, cache_enabled=False):
        return train(wrap, convnet(), lambda: images(dtype=torch.float32))


def case_a_side_stream(wrap):
    with torch.cuda.stream(torch.cuda.Stream()):
        result = train(wrap, convnet().double(), images)
        torch.cuda.synchronize()
    return result


def case_buckets_that_start_during_backward(wrap):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))).double()
    return train(wrap, model, lambda: torch.randn(6, 2048, dtype=torch.float64, device=DEVICE))


class Attention(nn.Module):
    def __init__(self, p, is_masked):
        super().__init__()
        self.project, self.p, self.is_masked = nn.Linear(64, 3 * 3 * 16), p, is_masked

    def forward(self, x, mask=None):
        heads = self.project(x).unflatten(2, (3, 3, 16)).permute(2, 0, 3, 1, 4)
        mask = (x[:, None, None, :, 0] > -1) if self.is_masked else mask
        return F.scaled_dot_product_attention(*heads, mask, self.p)


def attend(wrap, backend, dtype, p, is_masked=False):
    model, found = wrap.model(Attention(p, is_masked).to(DEVICE, dtype)), {}
    for rows, length in [(1, 13), (2, 13), (3, 13), (4, 16), (9, 16), (6, 200)]:
        model.zero_grad()
        with sdpa_kernel(backend):
            out = model(torch.randn(rows, length, 64, dtype=dtype, device=DEVICE))
        (out.float() * torch.randn(out.shape, device=DEVICE)).sum().backward()
        results = {"out": out, "grad": model.project.weight.grad, "next draws": draws()}
        found |= {f"{name} of {rows} by {length}": value for name, value in results.items()}
    return found


@within(2e-2)
def case_flash_attention_with_dropout(wrap):
    return attend(wrap, SDPBackend.FLASH_ATTENTION, torch.bfloat16, 0.3)


@within(1e-5)
def case_efficient_attention_with_dropout(wrap):
    return attend(wrap, SDPBackend.EFFICIENT_ATTENTION, torch.float32, 0.3, is_masked=True)


@within(2e-2)
def case_efficient_attention_in_half_precision(wrap):
    return attend(wrap, SDPBackend.EFFICIENT_ATTENTION, torch.bfloat16, 0, is_masked=True)


@within(2e-2)
def case_cudnn_attention(wrap):
    return attend(wrap, SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 0, is_masked=True)


def case_the_draws_after_cudnn_attention_with_dropout(wrap):
    found = attend(wrap, SDPBackend.CUDNN_ATTENTION, torch.bfloat16, 0.25)
    return {name: value for name, value in found.items() if "draws" in name}


def case_attention_step_by_step_with_dropout(wrap):
    return attend(wrap, SDPBackend.MATH, torch.float64, 0.3, is_masked=True)


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.LSTM(8, 8, 2, bidirectional=True), nn.RMSNorm(16)

    def forward(self, x):
        scores = self.norm(self.rnn(x.transpose(0, 1))[0]).log_softmax(2)
        labels = torch.randint(1, 16, (len(x), 3), device=DEVICE)
        return F.ctc_loss(scores, labels, [9] * len(x), [3] * len(x))


def case_cudnn_lstm_with_rms_norm_and_ctc(wrap):
    return train(wrap, Speech().double(), lambda: images()[:, 0, :, :8])


def case_a_copy_to_the_host_that_does_not_block(wrap):
    size = 8192 if DEVICE == "cuda" else 8  # The copy must have to wait.
    model, kept = nn.Sequential(nn.Linear(size, 4096), nn.ReLU()).double().to(DEVICE), []
    model[0].register_forward_hook(
        lambda _, __, out: kept.append(out.detach()[:, :8].to("cpu", non_blocking=True))
    )
    wrap.model(model)(torch.randn(size + 64, size, dtype=torch.float64, device=DEVICE))
    torch.get_device_module(DEVICE).synchronize()
    return {"kept": kept[0]}


@within(1e-2)
def case_a_gradient_scaler(wrap):
    model, scaler = wrap.model(convnet().to(DEVICE)), torch.GradScaler(init_scale=2.0**22)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(10):
        with torch.autocast("cuda", torch.float16):
            loss = model(images(dtype=torch.float32)).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return {"scale": scaler.get_scale(), **model.state_dict()}


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Sequential(nn.Embedding(100, 16), nn.Linear(16, 16), nn.Tanh()).double()
        self.tower = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).double().to(DEVICE)

    def forward(self, ids, x):
        return self.tower(x) * self.table(ids).to(DEVICE)


def case_a_branch_on_the_host_and_one_on_the_gpu(wrap):
    model = wrap.model(Recommender())
    for _ in range(20):
        x = torch.randn(8, 16, dtype=torch.float64, device=DEVICE)
        model(torch.randint(100, (8,)), x).square().mean().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@within(2e-2)
def case_cudnn_attention_with_a_mask_that_is_whole(wrap):
    model = Attention(0, is_masked=False).to(DEVICE, torch.bfloat16)
    x, mask = (torch.randn(5, *s, device=DEVICE).bfloat16() for s in ((13, 64), (1, 13, 13)))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return {"out": wrap.model(model)(x, mask)}


def case_a_table_outside_the_model_has_the_leads_bits(wrap):
    table, model = nn.Embedding(5, 64).double().to(DEVICE), nn.Linear(64, 4).double().to(DEVICE)
    wrap.model(model)(table(torch.randint(5, (4096,), device=DEVICE))).sin().sum().backward()
    grad = table.weight.grad.cpu()
    is_plain = model._compiled_call_impl is None
    is_the_leads = is_plain or torch.equal(grad, abreast.once(lambda: grad))
    return {"grad": grad, "is the lead's": is_the_leads}


@within(0 if DEVICE == "cuda" else 1e-2)  # The simulated device rounds its scalars.
def case_dropout_in_half_precision_before_a_change_in_place(wrap):
    class Residual(nn.Linear):
        def forward(self, x):
            x = x * self.bias
            x += F.dropout(x, 0.1)
            return x

    x = torch.ones(6, 64, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    out = wrap.model(Residual(64, 64).to(DEVICE, torch.bfloat16))(x)
    (out * torch.randn_like(out)).sum().backward()
    return {"out": out, "grad": x.grad}


@within(1e-5)
def case_keys_that_all_rows_share(wrap):
    class Lookup(Attention):
        def forward(self, x):
            query = self.project(x)[..., :16].unsqueeze(1)
            memory = self.project.weight[None, None, :8, :16]
            return F.scaled_dot_product_attention(query, memory, memory, dropout_p=0.25)

    model = wrap.model(Lookup(0, is_masked=False).to(DEVICE))
    return {"out": model(torch.randn(4, 8, 64, device=DEVICE)), "next draws": draws()}


def case_weights_on_two_streams(wrap):
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(512, 512), nn.Linear(512, 512)

        def forward(self, x):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                right = self.right(x).tanh()
            left = self.left(x).tanh()
            torch.cuda.current_stream().wait_stream(side)
            return left * right

    side = torch.cuda.Stream()
    make_input = lambda: torch.randn(4096, 512, dtype=torch.float64, device=DEVICE)  # noqa: E731
    return train(wrap, Branches().double(), make_input)


@within(2e-2)
def case_batch_norm_of_a_transposed_input_without_cudnn(wrap):
    class Turned(nn.Linear):
        def forward(self, x):
            out = F.batch_norm(super().forward(x).mT, None, None, training=True).mT
            return F.dropout(out.view(len(x), -1))

    return train(wrap, Turned(9, 8), lambda: images(dtype=torch.float32)[:, 0], steps=1)
