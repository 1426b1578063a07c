"""Times the same UNet in PyTorch alone, for `accelerator.py replay`. Arguments: FOLDER TASK COUNT REPEATS.

It runs in bfloat16 and channels-last, under `torch.compile`, with fused Adam.
"""

import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from measuring import seconds
from torch import Tensor, nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
compiled = functools.partial(torch.compile, backend=os.environ.get("TORCH_COMPILE_BACKEND", "inductor"))


class Attention(nn.Module):
    def __init__(self, channels: int, model: Any) -> None:
        super().__init__()
        self.heads, self.norm = channels // (model.head_channels or channels), nn.GroupNorm(model.groups, channels)
        self.inward, self.outward = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).permute(0, 2, 3, 1).flatten(1, 2)
        query, key, value = self.inward(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        return x + self.outward(attended).unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, attend: bool, model: Any) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(model.groups, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))
        self.time = nn.Linear(4 * model.width, outputs)
        self.second = nn.Sequential(
            nn.GroupNorm(model.groups, outputs),
            nn.SiLU(),
            nn.Dropout(model.dropout),
            nn.Conv2d(outputs, outputs, 3, 1, 1),
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        self.attention = Attention(outputs, model) if attend else nn.Identity()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return self.attention(self.shortcut(x) + self.second(self.first(x) + self.time(embedding)[:, :, None, None]))


class UNet(nn.Module):
    def __init__(self, model: Any, channels: int) -> None:
        super().__init__()
        width, widths = model.width, model.level_widths
        self.register_buffer("frequencies", torch.logspace(0, -4, width // 2))
        self.time = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, 4 * width), nn.SiLU())
        self.first, self.down, self.up = nn.Conv2d(channels, width, 3, 1, 1), nn.ModuleList(), nn.ModuleList()
        skips = [width]
        for level, own in enumerate(widths):
            for _ in range(model.blocks):
                self.down.append(Block(skips[-1], own, level in model.attention_levels, model))
                skips.append(own)
            if level < len(widths) - 1:
                self.down.append(nn.Conv2d(own, own, 3, 2, 1))
                skips.append(own)
        now = widths[-1]
        self.middle = nn.ModuleList(Block(now, now, attend, model) for attend in (True, False))
        for level, own in reversed(list(enumerate(widths))):
            for _ in range(model.blocks + 1):
                self.up.append(Block(now + skips.pop(), own, level in model.attention_levels, model))
                now = own
            if level:
                self.up.append(nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(own, own, 3, 1, 1)))
        self.last = nn.Sequential(nn.GroupNorm(model.groups, now), nn.SiLU(), nn.Conv2d(now, channels, 3, 1, 1))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        angles = t[:, None] * self.frequencies
        embedding = self.time(torch.cat([angles.sin(), angles.cos()], 1).to(x.dtype))
        skips = [h := self.first(x)]
        for layer in self.down:
            skips.append(h := layer(h, embedding) if isinstance(layer, Block) else layer(h))
        for layer in self.middle:
            h = layer(h, embedding)
        for layer in self.up:
            h = layer(torch.cat([h, skips.pop()], 1), embedding) if isinstance(layer, Block) else layer(h)
        return self.last(h)


def training(network: UNet, x0: Tensor, betas: Tensor) -> Callable[[], Tensor]:
    """Noise, dropout, clipping, Adam and the moving average, as in our step."""
    weights, alpha_bar = list(network.parameters()), (1 - betas).cumprod(0)
    optimizer, averages = torch.optim.Adam(weights, 1e-6, fused=True), [weight.detach().clone() for weight in weights]

    @compiled
    def loss_of(x0: Tensor) -> Tensor:
        t, eps = torch.randint(len(betas), x0.shape[:1], device=DEVICE), torch.randn_like(x0)
        kept = alpha_bar[t][:, None, None, None]
        with torch.autocast(DEVICE, torch.bfloat16):
            return functional.mse_loss(network(kept.sqrt() * x0 + (1 - kept).sqrt() * eps, t).float(), eps)

    def step() -> Tensor:
        (loss := loss_of(x0)).backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(averages, weights, 1e-4)
        return loss.detach()

    return step


def sampling(network: UNet, x: Tensor, betas: Tensor) -> Callable[[], Tensor]:
    """One ancestral step, with the weights themselves in bfloat16."""
    network, alpha_bar, t = network.eval().bfloat16(), (1 - betas).cumprod(0), torch.full([len(x)], 500, device=DEVICE)

    @compiled
    def step(x: Tensor, t: Tensor) -> Tensor:
        beta, kept = (table[t][:, None, None, None] for table in (betas, alpha_bar))
        mean = (x - beta / (1 - kept).sqrt() * network(x.bfloat16(), t)) / (1 - beta).sqrt()
        return mean + beta.sqrt() * torch.randn_like(x)

    return torch.no_grad()(lambda: step(x, t))


def main(folder: Path, task: str, count: int, repeats: int) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    data, layout = settings["data"], {"device": DEVICE, "memory_format": torch.channels_last}
    network = UNet(SimpleNamespace(**settings["model"]), data["channels"]).to(**layout)
    if sum(weight.numel() for weight in network.parameters()) != settings["parameters"]:
        sys.exit("The PyTorch network has no classes, block_size or learned variance. Write a model without them.")
    torch.backends.cudnn.benchmark = True
    x = torch.randn(settings["batch"][task], data["channels"], *data["image_size"]).to(**layout)
    step = {"training": training, "sampling": sampling}[task](
        network, x, torch.linspace(1e-4, 0.02, 1000, device=DEVICE)
    )

    def advance() -> None:
        for _ in range(count):
            result = step()
        assert result.isfinite().all()  # this also waits for the device

    device = torch.cuda.get_device_name() if DEVICE == "cuda" else DEVICE
    print(json.dumps({"secs": seconds(advance, repeats), "on": f"{device}, PyTorch {torch.__version__}"}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
