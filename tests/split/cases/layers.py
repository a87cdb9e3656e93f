"""Layers and losses whose batch is not simply the first dimension."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from training import Custom, fit, results, rows, train, unsplit, within


def case_time_major_transformer(wrap):
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.2)
    model = wrap.model(model.double())
    mask = nn.Transformer.generate_square_subsequent_mask(4, dtype=torch.float64)
    padding = torch.arange(6) > torch.arange(5)[:, None]

    def loss(step):
        out = model(rows(6, 5, 8), rows(4, 5, 8), tgt_mask=mask, src_key_padding_mask=padding)
        return out.sin().mean()

    return train(model, loss)


def case_whole_layer_norm_gets_a_cut_gradient(wrap):
    """The residual brings a gradient that is cut along dim 1 to statistics saved whole."""

    def forward(self, x):
        x = F.layer_norm(x, [4], self.scale)
        return x + self.gru(x)[0]

    model = Custom(forward, gru=nn.GRU(4, 4), scale=nn.Parameter(rows(4)))
    model = wrap.model(model.double())
    x = rows(5, 6, 4).requires_grad_()
    return train(model, lambda step: model(x).sin().mean()) | {"input's gradient": x.grad}


def case_encoder_inference_kernels(wrap):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = wrap.model(nn.TransformerEncoder(layer, 2).double().eval())
    padding = torch.arange(6) > torch.arange(5)[:, None]
    causal = torch.ones(6, 6, dtype=torch.bool).triu(1)
    with torch.no_grad():
        return {
            "plain": model(rows(6, 6, 8)),
            "causal": model(rows(6, 6, 8), mask=causal),
            "padded": model(rows(5, 6, 8), src_key_padding_mask=padding),
            "one layer": model.layers[0](rows(5, 6, 8), src_key_padding_mask=padding),
        }


def case_recurrent_with_dropout_and_state(wrap):
    def forward(self, x):
        out, (h, c) = self.lstm(x, (self.h0.expand(3 * 2, len(x), 3), rows(6, len(x), 4)))
        out, last = self.gru(self.drop(out).transpose(0, 1))
        return out.mean(0) + last[0] + h[-1].sum(1, keepdim=True) + c.mean()

    model = Custom(
        forward,
        lstm=nn.LSTM(5, 4, 3, dropout=0.3, bidirectional=True, batch_first=True, proj_size=3),
        gru=nn.GRU(6, 4, 2, dropout=0.3),
        drop=nn.Dropout(0.3),
        h0=nn.Parameter(rows(6, 1, 3)),
    )
    return fit(wrap, model, 7, 4, 5)


@within(2e-5)
def case_fused_float32_lstm(wrap):
    model = wrap.model(Custom(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(5, 8, 2, dropout=0.4)))
    return train(model, lambda step: model(torch.randn(4, 7, 5)).square().mean())


def case_packed_input(wrap):
    model = wrap.model(nn.LSTM(3, 4, 2, dropout=0.3, bidirectional=True).double())

    def loss(step):
        packed = pack_sequence([rows(n, 3) for n in (2, 5, 1, 4, 4, 3, 2)], enforce_sorted=False)
        out, (h, c) = model(packed, (rows(4, 7, 4), rows(4, 7, 4)))
        padded = pad_packed_sequence(out)[0]
        return (padded * rows(5, 7, 8)).sum() + (h * rows(4, 7, 4)).sum() + c.square().mean()

    return train(model, loss)


def case_unrolled_cell(wrap):
    def forward(self, x):
        state, outputs = None, []
        for step in x.unbind(1):
            state = self.cell(step, state)
            outputs.append(self.out(state[0]))
        return torch.stack(outputs)

    return fit(wrap, Custom(forward, cell=nn.LSTMCell(3, 4), out=nn.Linear(4, 2)), 5, 6, 3)


def case_norms_pools_and_upsampling(wrap):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm2d(4, affine=True),
        nn.PReLU(4),
        nn.AvgPool2d(2),
        nn.ConvTranspose2d(4, 8, 2, 2, groups=2),
        nn.GroupNorm(2, 8),
        nn.PixelShuffle(2),
        nn.InstanceNorm2d(2, track_running_stats=True),
        nn.Conv2d(2, 4, 1),
        nn.Upsample(scale_factor=0.5, mode="bilinear"),
        nn.BatchNorm2d(4, affine=False, track_running_stats=False),
        nn.AlphaDropout(0.2),
        nn.RMSNorm(6),
    )
    return fit(wrap, model, 5, 2, 6, 6)


def case_channels_last_with_single_row_shares(wrap):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.4), nn.Conv2d(4, 5, 1), nn.Dropout(0.4)
    )
    model = wrap.model(model.double().to(memory_format=torch.channels_last))
    sizes = [2, 3, 4, 5, 7]
    return train(model, lambda step: model(rows(sizes[step], 3, 5, 5)).square().mean(), steps=5)


def case_dropout_on_permuted_memory(wrap):
    def forward(self, x):
        return F.dropout(self.layer(x).permute(2, 0, 1).tanh(), 0.5).transpose(0, 2) * 2

    model = wrap.model(Custom(forward, layer=nn.Linear(3, 4)).double())
    return train(model, lambda step: model(rows(step + 2, 5, 3)).square().mean(), steps=5)


def case_batch_norm_far_from_zero(wrap):
    """A variance taken as the mean square less the squared mean would lose ten digits here."""
    model = wrap.model(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).double())
    return results(model, out=model(rows(7, 4) + 1e5))


def _batch_norms(wrap, dtype):
    """Each order in memory and each option, whether Rust or torch does the arithmetic."""
    found = {}
    for name, norm, shape, arrange in [
        ("rows", nn.BatchNorm1d(5, momentum=None), (70, 5), lambda x: x),
        ("wide", nn.BatchNorm2d(5), (7, 5, 15, 17), lambda x: x),
        ("bare", nn.BatchNorm2d(5, affine=False), (2, 5, 3, 3), lambda x: x),
        ("volume", nn.BatchNorm3d(5), (4, 5, 2, 3, 2), _channels_last),
        ("transposed", nn.BatchNorm2d(5), (7, 5, 3, 3), lambda x: x.transpose(2, 3)),
        ("sliced", nn.BatchNorm2d(5), (7, 5, 3, 6), lambda x: x[..., ::2]),
        ("along time", nn.BatchNorm1d(5), (7, 5, 4), lambda x: x.transpose(0, 2).contiguous()),
    ]:

        def forward(self, x, arrange=arrange):
            return F.dropout(self.norm(arrange(self.first(x))), 0.25)

        model = Custom(forward, first=nn.Linear(shape[-1], shape[-1], bias=False), norm=norm)
        model = wrap.model(model.to(dtype))
        x = torch.randn(shape, dtype=dtype)
        trained = train(model, lambda step, m=model, x=x: m(x + step).mT.sin().mean(), steps=2)
        found |= {f"{name}/{key}": value for key, value in trained.items()}
    return found


def _channels_last(x):
    return x.contiguous(memory_format=torch.channels_last_3d)


def case_batch_norms_in_float64(wrap):
    return _batch_norms(wrap, torch.float64)


@within(2e-6)
def case_batch_norms_in_float32(wrap):
    return _batch_norms(wrap, torch.float32)


@unsplit
def case_max_pooling_picks_the_same_among_ties(wrap):
    def forward(self, x, pool):
        values, places = pool(self.through(x).mul(2).round().log())  # NaN, -inf and many ties.
        return F.dropout(values, 0.5), places

    found = {}
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        model = Custom(forward, through=nn.Conv2d(19, 19, 1, groups=19, bias=False))
        nn.init.ones_(model.through.weight)
        model = wrap.model(model.to(dtype))
        for settings in [(2, 2), (3, 1, 1), (3, 2, 1, 2), (7, 7)]:
            pool = nn.MaxPool2d(*settings, return_indices=True, ceil_mode=True)
            values, places = model(torch.randn(7, 19, 7, 7).add(1).to(dtype), pool)
            found |= {f"{dtype}{settings}": values, f"{dtype}{settings} places": places}
            found[f"{dtype}{settings} strides"] = torch.tensor(values.stride())
    return found


def case_losses_of_whole_rows(wrap):
    """Inside the model, where a join would be told however small it is."""

    def forward(self, x):
        out, count, losses = self.layer(x), len(x), []
        scores = out.view(count, 6, 5).transpose(0, 1).log_softmax(2)
        labels = torch.randint(1, 5, (count, 4))
        # The last sequence has the most labels, and too few steps for them.
        lengths = torch.tensor([[6, 5, 6, 4, 6, 6, 2], [1, 0, 2, 1, 1, 2, 4]])[:, -count:]
        run = torch.cat([row[:n] for row, n in zip(labels, lengths[1], strict=True)])
        for reduction in ("mean", "sum", "none"):
            losses += [
                F.ctc_loss(scores, labels, *lengths, reduction=reduction, zero_infinity=True),
                F.ctc_loss(scores, run, *lengths.tolist(), reduction=reduction, zero_infinity=True),
                F.multi_margin_loss(out, labels[:, 0], 2, 0.5, rows(30).abs(), reduction=reduction),
                F.multilabel_margin_loss(
                    out, F.pad(labels, (0, 26), value=-1), reduction=reduction
                ),
            ]
        return sum(loss.add(1).log().sum() for loss in losses)

    model = wrap.model(Custom(forward, layer=nn.Linear(3, 30)).double())
    return train(model, lambda step: model(rows([7, 2, 4][step], 3)))


def case_frozen_batch_norm(wrap):
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3).eval())
    return fit(wrap, model, 5, 2, 6)


def case_gradient_penalty_through_convolutions(wrap):
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 4)
    model = wrap.model(nn.Sequential(*layers, nn.LayerNorm(4)).double())

    def loss(step):
        x = rows(5, 2, 5, 5).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        assert type(slope) is torch.Tensor
        return slope.square().mean()

    return train(model, loss)


def case_second_derivative_of_a_recurrent_layer(wrap):
    model = wrap.model(nn.GRU(3, 4).double())

    def loss(step):
        inner = model(rows(4, 5, 3))[0].sin().sum()
        grads = torch.autograd.grad(inner, list(model.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads) * 1e-3

    return train(model, loss)


def _checkpointed(wrap, **options):
    def block(self, x):
        return self.rnn(F.dropout(self.norm(self.first(x).mT).mT, 0.3))[0]

    def forward(self, x):
        x = checkpoint(block, self, self.stem(x), **options)
        x = checkpoint(block, self, x, **options)
        return checkpoint_sequential(self.tail, 2, x, **options)

    tail = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Linear(4, 4), nn.Tanh())
    parts = {"stem": nn.Linear(3, 4), "first": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    model = Custom(forward, **parts, rnn=nn.GRU(4, 4, batch_first=True), tail=tail)
    return fit(wrap, model, 7, 5, 3)


def case_reentrant_checkpoint(wrap):
    return _checkpointed(wrap, use_reentrant=True)


def case_hooked_checkpoint(wrap):
    return _checkpointed(wrap, use_reentrant=False)


def case_checkpoint_around_the_model(wrap):
    model = wrap.model(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh()).double())

    def loss(step):
        x = rows(7, 4).requires_grad_()
        twice = checkpoint(lambda x: model(model(x).cumsum(0)).sin(), x, use_reentrant=step == 1)
        return twice.square().mean()

    return train(model, loss)


def case_losses_inside_the_model(wrap):
    def forward(self, x, labels):
        scores = self.layer(x)
        weight = torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64)
        targets = x[:, :3].sigmoid()
        return (
            F.cross_entropy(scores, labels, weight, ignore_index=2, label_smoothing=0.1)
            + F.binary_cross_entropy_with_logits(scores, targets, pos_weight=weight[:, None, None])
            + F.binary_cross_entropy(scores.sigmoid(), targets)
            + F.smooth_l1_loss(scores, targets, reduction="sum") / len(x)
            + F.kl_div(scores.log_softmax(1), targets, reduction="batchmean")
            + scores.std()
            + scores.logsumexp(0).mean()
            + scores.amax((0, 2)).sum()
            + scores.norm()
        )

    model = wrap.model(Custom(forward, layer=nn.Conv2d(4, 3, 1)).double())
    return train(model, lambda n: model(rows(n + 2, 4, 2, 2), torch.randint(3, (n + 2, 2, 2))), 5)


def case_rotary_embedding_in_complex_numbers(wrap):
    def forward(self, x):
        pairs = torch.view_as_complex(self.layer(x).reshape(len(x), 5, 2, 2))
        turned = pairs * torch.polar(
            torch.ones(5, 2).double(), torch.arange(10.0).double().view(5, 2)
        )
        return self.layer(torch.view_as_real(turned).flatten(2))

    return fit(wrap, Custom(forward, layer=nn.Linear(4, 4)), 7, 5, 4)


def case_weights_used_without_a_layer(wrap):
    def forward(self, x):
        hidden = torch.einsum("btc,cd->btd", x, self.weight).tanh()
        return F.linear(hidden, self.weight).roll(1, 0) @ self.weight

    return fit(wrap, Custom(forward, weight=nn.Parameter(rows(4, 4))), 7, 3, 4)


def case_graph_convolution(wrap):
    def forward(self, x, adjacency):
        return self.second(adjacency.to_sparse() @ (adjacency @ self.first(x)).relu())

    model = wrap.model(Custom(forward, first=nn.Linear(4, 8), second=nn.Linear(8, 8)).double())
    return train(model, lambda step: model(rows(9, 4), rows(9, 9).relu()).sin().mean())


def case_two_views_in_one_batch(wrap):
    def forward(self, x):
        hidden = self.first(x)
        a, b = self.second(torch.cat([hidden, hidden.flip(1)]).tanh()).chunk(2)
        return a @ b.T

    return fit(wrap, Custom(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 3)), 7, 4)


@unsplit
def case_sparse_and_tied_embeddings(wrap):
    def forward(self, tokens):
        return self.bag(tokens) + self.sparse(tokens).sum(1) + self.counted(tokens).mean(1)

    model = Custom(
        forward,
        bag=nn.EmbeddingBag(9, 3, sparse=True),
        sparse=nn.Embedding(9, 3, sparse=True, padding_idx=0),
        counted=nn.Embedding(9, 3, max_norm=1.0, scale_grad_by_freq=True),
    )
    model = wrap.model(model.double())
    for _ in range(2):
        model(torch.randint(9, (7, 4))).square().sum().backward()
    assert model.sparse.weight.grad.is_sparse and model.bag.weight.grad.is_sparse
    return results(model)


@within(0.03)
def case_bfloat16_autocast_with_a_scaler(wrap):
    layers = nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.GELU(), nn.Dropout(0.2), nn.Flatten()
    model = wrap.model(nn.Sequential(*layers, nn.Linear(72, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        x = torch.randn(13, 2, 5, 5)
        with torch.autocast("cpu", dtype=torch.bfloat16):
            scores = model(x)
            loss = F.cross_entropy(scores, torch.arange(13) % 3)
        if step == 2:  # One worker's row overflows; all must skip the step.
            scores.register_hook(lambda grad: grad.index_fill(0, torch.tensor(12), torch.inf))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return results(model, scale=torch.tensor(scaler.get_scale()).log2(), scores=scores)


@within(2e-3)
def case_a_scaler_skips_the_steps_that_overflow_float16(wrap):
    """Each worker's term of the weight's gradient still fits when their sum does not."""
    model, scaler = wrap.model(nn.Linear(4, 2)), torch.GradScaler("cpu", init_scale=2.0**15)
    optimizer, scales = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for _ in range(5):
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.ones(12, 4)).float().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return results(model, scales=torch.tensor(scales))
