"""Small plain models from a seed. Each `forward` is source text, so that a graph may break on any line."""

import dataclasses
import random

import torch
import torch.nn.functional as F
from torch import nn

CHANNELS = 4
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.ELU, nn.LeakyReLU, nn.SiLU, nn.Hardswish)
VIEWS = (
    "x.movedim(1, -1).contiguous().movedim(-1, 1)",
    "x.contiguous()",
    "x.clone()",
    "x.flatten(2).view(x.shape)",
    "x.view(len(x), -1).view(x.shape)",
    "x.transpose(1, 2).transpose(2, 1)",
    "torch.cat([x, x.sigmoid()], 1).chunk(2, 1)[1]",
    "x[..., 1:]",
)
CHANGES = ("{}.mul_(-2)", "{}.add_(0.5)", "{}[:, 1].zero_()", "{}.transpose(0, 1).mul_(3)")


class Drawn(nn.Module):
    def __init__(self, draw, rank, is_inverted=False):
        super().__init__()
        self.parts, self.lines, self.rank = nn.ModuleList(), [], rank
        for _ in range(draw.choice((1, 1, 2))):
            (self._add_inverted_residual if is_inverted else self._add_block)(draw)
        self.lines.append(draw.choice(("return x", "return x", "return x.flatten(2)", "return x.sigmoid()")))
        self.source = "\n    ".join(["def forward(self, x):", *self.lines])
        exec(self.source, names := {"torch": torch, "F": F, "__name__": __name__})
        self.__class__ = type("Drawn", (Drawn,), {"forward": names["forward"]})

    def _add_block(self, draw):
        def maybe(chance, *lines):
            if draw.random() < chance:
                self.lines.append(draw.choice(lines))

        def between():
            maybe(0.15, *[f"x = {view}" for view in VIEWS])
            maybe(0.08, *[change.format("x") for change in CHANGES])
            maybe(0.08, "torch._dynamo.graph_break()")

        def norm_and_activation(chance):
            if draw.random() < chance:
                self._call(self._norm(draw))
                maybe(0.1, f"x = x + self.parts[{len(self.parts) - 1}].running_var.to(torch.float64)[0]")
            if draw.random() < 0.6:
                kind = draw.choice((*ACTIVATIONS, nn.GELU))
                self._call(kind(inplace=draw.random() < 0.3) if kind in ACTIVATIONS else kind())

        between()
        if draw.random() < 0.35:
            norm_and_activation(0.8)
        self.lines.append("before = x")
        maybe(0.2, *[f"x = {view}" for view in VIEWS[:-1]])
        keeps_size = self._add_layer(draw)
        norm_and_activation(0.35)
        between()
        if keeps_size:
            maybe(0.4, "before += x; x = before", "x += before", "x = x + before")
        maybe(0.15, *[change.format("before") for change in CHANGES])

    def _add_inverted_residual(self, draw):
        """Most are as MobileNetV2's or EfficientNet's, and a few have something in between."""
        # Inductor moves an NCHW graph only if it has over 64 channels.
        inner, taps, stride = draw.choice((3, 72, 72)), draw.choice((3, 3, 5)), draw.choice((1, 1, 2))
        is_training, activation = draw.random() < 0.8, draw.choice((nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish))
        changes = [change.format("x") for change in CHANGES]
        odd = [
            *(f"x = {view}" for view in VIEWS),
            *changes,
            "torch._dynamo.graph_break()",
            "x = x + x.mean()",
        ]

        def add(*parts):
            for part in parts:
                self._call(part)
                self.lines += [draw.choice(odd)] * (draw.random() < 0.05)

        def layer(*sizes, **named):
            return nn.Conv2d(*sizes, bias=draw.random() < 0.3, **named)

        def norm(channels):
            return self._norm(draw, channels).train(is_training)

        self.lines.append("before = x")
        add(layer(CHANNELS, inner, 1), norm(inner), activation(inplace=draw.random() < 0.5))
        add(layer(inner, inner, taps, stride, taps // 2, groups=inner), norm(inner), activation())
        if draw.random() < 0.5:
            mean = draw.choice(("x.mean((2, 3), keepdim=True)", "F.adaptive_avg_pool2d(x, 1)"))
            self.lines.append(f"planes = x; x = {mean}")
            self._call(layer(inner, inner, 1))
            self.lines.append(draw.choice(("x = planes * x.sigmoid()", "x = F.hardsigmoid(x).mul(planes)")))
        add(layer(inner, CHANNELS, 1), norm(CHANNELS))
        self.lines += [draw.choice(("x += before", "x = x + before", "pass"))] * (stride == 1)

    def _add_layer(self, draw):
        """Returns whether it keeps the size."""
        rank, taps, stride = self.rank, draw.choice((2, 3, 3, 4)), draw.choice((1, 1, 1, 2))
        shared = {"groups": draw.choice((CHANNELS, CHANNELS, CHANNELS, 2)), "bias": draw.random() < 0.6}
        way = draw.choice(("pad", "pad", "same", "zeros", "reflect", "transposed"))
        if way == "transposed":
            shared["groups"] = draw.choice((1, 2, CHANNELS))
            self._call(getattr(nn, f"ConvTranspose{rank}d")(CHANNELS, CHANNELS, 3, stride, 1, **shared))
            return stride == 1
        if way == "pad":
            before = draw.choice((taps - 1, (taps - 1) // 2))
            self.lines.append(f"x = F.pad(x, {(before, taps - 1 - before) * rank})")
        elif way == "same":
            shared, stride = shared | {"padding": "same"}, 1
        else:
            shared, taps = shared | {"padding": 1, "padding_mode": way}, 3
        self._call(getattr(nn, f"Conv{rank}d")(CHANNELS, CHANNELS, taps, stride, **shared))
        return stride == 1

    def _norm(self, draw, channels=CHANNELS):
        norm = getattr(nn, f"BatchNorm{self.rank}d")(channels).train(draw.random() < 0.6)
        nn.init.uniform_(norm.weight, 0.5, 2)
        nn.init.uniform_(norm.bias, -1, 1)
        return norm

    def _call(self, part):
        self.lines.append(f"x = self.parts[{len(self.parts)}](x)")
        self.parts.append(part.requires_grad_(torch.rand(()).item() < 0.8))


@dataclasses.dataclass
class Step:
    """A model, its batch, and what its caller does before the backward pass."""

    model: nn.Module
    batch: torch.Tensor
    afterwards: str

    def __str__(self):
        batch = f"{self.batch.dtype} {list(self.batch.shape)} strides {self.batch.stride()}"
        trained = [name for name, own in self.model.named_parameters() if own.requires_grad]
        facts = f"{batch}, requires_grad={self.batch.requires_grad}, trained: {trained}"
        return f"{self.model.parts}\n{self.model.source}\nafterwards: {self.afterwards}\n{facts}"

    def run(self, model, call):
        """All that the caller can see after a training step, by name."""
        model.zero_grad()
        leaf = self.batch.detach().clone().requires_grad_(self.batch.requires_grad)
        y = call(x := leaf * 2)
        exec(self.afterwards, {"x": x, "y": y})
        (y * torch.arange(y.numel(), device=y.device).sin().view(y.shape)).sum().backward()
        gradients = {f"{name}.grad": own.grad for name, own in [("x", leaf), *model.named_parameters()]}
        seen = {"x": x, "y": y, **gradients, **dict(model.named_buffers())}
        return {name: own.detach().clone() for name, own in seen.items() if own is not None}, _strides(y)


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def drawn_step(seed, device, is_inverted=False):
    """One that plain PyTorch can run."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        rank, dtype = draw.choice((1, 1, 2, 2, 2, 2, 3)), draw.choice((torch.float32,) * 3 + (torch.float64,))
        rank = 2 if is_inverted else rank
        model = Drawn(draw, rank, is_inverted).to(device, dtype)
        batch = torch.randn(2, CHANNELS, *{1: (9,), 2: (6, 7), 3: (4, 4, 5)}[rank]).to(device, dtype)
        if draw.random() < 0.5:
            batch = batch.movedim(1, -1).contiguous().movedim(-1, 1)
        if rank > 1 and draw.random() < 0.3:
            model.to(memory_format=torch.channels_last if rank == 2 else torch.channels_last_3d)
        afterwards = "; ".join(draw.choice(CHANGES).format(name) for name in "xy" if draw.random() < 0.6)
        step = Step(model, batch.requires_grad_(draw.random() < 0.75), afterwards)
        try:
            step.run(model, model)
        except (
            RuntimeError,
            ValueError,
        ):  # A saved tensor was changed, a view is impossible, or nothing trains.
            continue
        return step
