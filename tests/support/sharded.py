"""Models with repeated blocks that do what `fully_shard` alone cannot take, as scenarios for three ranks."""

from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from balanced.memory.chunked_loss.heads import chunked
from balanced.memory.recompute import Recomputation
from balanced.strategies import BUILDERS
from tests.support.scenarios import SCENARIOS, VOCAB, Images, Scenario, assert_matches, grouped_adamw, image_batch, run

WIDTH = 7  # three ranks hold 3, 3 and 1 rows of it, and 1, 1 and none of a gate


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
        self.gain = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    """A tied head, a weight that is tied across blocks, a frozen block, and one that is called twice."""

    def __init__(self, block=Block):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head.weight, self.blocks[3].up.weight = self.embed.weight, self.blocks[2].up.weight
        self.blocks[1].requires_grad_(False)

    def forward(self, ids):
        x = self.embed(ids)
        for block in (*self.blocks, self.blocks[0]):
            x = self.through(block, x)
        return self.head(x)

    def through(self, block, x):
        return block(x)


class Adapted(Stack):
    """As under LoRA: nothing before the first trained matrix has a gradient."""

    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        for block in self.blocks[1:]:
            block.down.weight.requires_grad_()


class Skipping(Stack):
    """A block runs only for the rows that start with its own tokens, so ranks skip different ones."""

    def forward(self, ids):
        x = self.embed(ids)
        for number, block in enumerate(self.blocks):
            if (chosen := ids[:, 0] % 5 == number).any():
                x = torch.where(chosen[:, None, None], block(x), x)
        return self.head(x)


class Routed(Block):
    """Experts that some ranks leave unused, and one that all do."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        route, x = x[:, 0, :3].argmax(-1), super().forward(x)
        for number, expert in enumerate(self.experts):
            if (chosen := route == number).any():
                x = torch.where(chosen[:, None, None], x + expert(x).tanh(), x)
        return x


class Nested(nn.Module):
    """A block by its whole weights. By the last rank's rows it is mostly a list of blocks, and so a stage."""

    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Block(), Block())
        self.up, self.middle, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.inner(x)))).tanh()


class Reaching(Stack):
    """It uses the blocks' weights and layers outside the blocks, and through references of its own."""

    def __init__(self):
        super().__init__()
        self.kept = [self.blocks[1].down.weight, self.blocks[2].down.weight, self.embed.weight]

    def through(self, block, x):
        x = x + sum(weight.mean() for weight in self.kept if block is self.blocks[0])
        x = x.to(block.down.weight.dtype) + block.down.weight.square().sum(1)
        return block(x) + F.linear(block.up(x), block.down.weight)


class InPlace(Block):
    """It changes its input, returns a view and a weight, and keeps a result that it makes after its output."""

    def forward(self, parts):
        x = parts["x"].relu_()
        output = self.down(self.up(x))
        parts["extra"] = self.down(self.up(x).sin())
        return output, self.down.weight.T[0]


class Awkward(Stack):
    def __init__(self):
        super().__init__(InPlace)

    def through(self, block, x):
        output, row = block(parts := {"x": x + 0.5})
        return output.add_(parts["extra"]).add_(row).tanh()


class Checkpointed(Stack):
    """Its own activation checkpointing: around the blocks in both of torch's ways, and inside one."""

    def through(self, block, x):
        if block is self.blocks[2]:
            return checkpoint(lambda x: x + block.down(block.up(x)), x, use_reentrant=False)
        return checkpoint(block, x, use_reentrant=block is self.blocks[3] and x.requires_grad)


class Siamese(Stack):
    """Each block is called twice, under reentrant checkpoints: around the block, or around its layers."""

    def forward(self, ids):
        return super().forward(ids) + super().forward(ids.flip(1))

    def through(self, block, x):
        run = block if block is not self.blocks[2] else lambda x: x + block.down(block.up(x))
        return checkpoint(run, x, use_reentrant=x.requires_grad)


class InPieces(Stack):
    """It calls a block's layers itself, under a checkpoint."""

    def through(self, block, x):
        return x + checkpoint(lambda x: block.down(block.up(x).tanh()), x, use_reentrant=False)


class Adversarial(Stack):
    """It takes a gradient in its forward pass, as FGSM does, and goes on with a weight that it got before."""

    def forward(self, ids):
        weight, x = self.head.weight, self.embed(ids)
        with torch.enable_grad():
            probe = x.detach().requires_grad_()
            (grad,) = torch.autograd.grad(self.head(self.blocks[2](self.blocks[0](probe))).sin().sum(), probe)
        return F.linear(self.blocks[0](x + 0.1 * grad), weight) + self.head(x)


class Tapped(Stack):
    """Its logits come from what hooks saw: of the first block's output, and inside one whose output is not used."""

    def forward(self, ids):
        seen, x = [], self.embed(ids)
        with self.blocks[0].register_forward_hook(lambda *call: seen.append(call[2])):
            self.blocks[0](x)
        with self.blocks[2].down.register_forward_hook(lambda *call: seen.append(call[2].sin())):
            self.blocks[2](seen[0])
        return self.head(self.blocks[0](seen[1]))


class Asking(Stack):
    """It first asks each block in inference mode, as a teacher is asked."""

    def through(self, block, x):
        with torch.inference_mode():
            answer = block(x)
        return block(x + answer.clone())


class Recurrent(Stack):
    """Weights that stay whole: an RNN's, and one whose gradient a hook changes."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.blocks[0].down.weight.register_hook(lambda grad: 2 * grad)

    def through(self, block, x):
        return block(self.rnn(x)[0])


def layers():
    """No repeated blocks, so its large layers are gathered one by one."""
    return nn.Sequential(
        nn.Embedding(VOCAB, 128), nn.Linear(128, 129), nn.ReLU(True), nn.Linear(129, 128), nn.Linear(128, VOCAB)
    )


class WideHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, VOCAB)

    def forward(self, x):
        return self.linear(x)


class ManyHeads(nn.Module):
    """Its blocks end in layers that the chunked loss would take."""

    def __init__(self):
        super().__init__()
        self.embed, self.outputs = nn.Embedding(VOCAB, 2), nn.ModuleList([WideHead(), WideHead()])

    def forward(self, ids):
        return self.outputs[0](self.embed(ids)) + self.outputs[1](self.embed(ids).sin())


class BareHead(ManyHeads):
    """Its logits come from a block's wide layer, which it calls without the block."""

    def forward(self, ids):
        x = self.embed(ids)
        return self.outputs[0].linear(x + self.outputs[1](x)[..., :2])


class NormBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2)

    def forward(self, x):
        return x + self.norm(self.conv(x)).tanh()


def residual():
    return nn.Sequential(NormBlock(), NormBlock(), NormBlock(), Images()).to(memory_format=torch.channels_last)


class Residual(Scenario):
    batchnorm = True


short = partial(Scenario, sizes=(12, 7, 2, 12))
images = partial(Residual, residual, image_batch, sizes=(12, 7, 12))
SHARDED = {
    "blocks": short(Stack, gpu0_bsz=1, optimizer=grouped_adamw, clip_norm=0.1),
    "blocks, idle rank": short(Stack, split=(9, 0, 3), accumulate=4),
    "adapters": short(Adapted, gpu0_bsz=0, optimizer=grouped_adamw),
    "skipped blocks": short(Skipping, gpu0_bsz=2, optimizer=grouped_adamw),
    "unused experts": short(partial(Stack, Routed), gpu0_bsz=1, optimizer=grouped_adamw, accumulate=2),
    "weights outside their blocks": short(Reaching, gpu0_bsz=0, sizes=(12, 7)),
    "blocks in blocks": short(partial(Stack, Nested), gpu0_bsz=1, sizes=(12,)),
    "in place": short(Awkward, gpu0_bsz=2),
    "own checkpoints": short(Checkpointed, gpu0_bsz=0, sizes=(12, 7)),
    "reentrant checkpoints, twice": short(Siamese, gpu0_bsz=0, sizes=(12, 7)),
    "a block's layers in a checkpoint": short(InPieces, gpu0_bsz=0, sizes=(12, 7)),
    "a gradient in forward": short(Adversarial, gpu0_bsz=0, sizes=(12, 7)),
    "hooks' results": short(Tapped, gpu0_bsz=0, sizes=(12, 7)),
    "inference mode": short(Asking, gpu0_bsz=0, sizes=(12, 7)),
    "whole weights": short(Recurrent, gpu0_bsz=0, clip_norm=0.1, sizes=(12, 7)),
    "large layers": short(layers, gpu0_bsz=0, sizes=(12, 7)),
    "wide layers in blocks": short(ManyHeads, gpu0_bsz=0, sizes=(12, 7)),
    "a block's wide layer alone": short(BareHead, gpu0_bsz=0, sizes=(12,)),
    "batchnorm in blocks": images(gpu0_bsz=1, clip_norm=0.5),
    "batchnorm in blocks, idle rank": images(gpu0_bsz=0, accumulate=2),
}


def recomputing(setup):
    """A builder for `run`: `fsdp`, with rank 1 alone keeping its activations."""
    recomputation = Recomputation(setup.module, True, len(setup.devices), setup.world)
    recomputation.devices -= {1}
    return BUILDERS["fsdp"](replace(setup, loss_fn=recomputation.around(setup.loss_fn), recomputation=recomputation))


def out_of_memory(*_):
    raise torch.OutOfMemoryError("planted")


class Short(Stack):
    """Rank 1 runs out of memory between two blocks: in forward with four rows or more, in backward with two."""

    def through(self, block, x):
        if dist.is_initialized() and dist.get_rank() == 1 and block is self.blocks[2]:
            if len(x) >= 4:
                out_of_memory()
            if len(x) >= 2 and x.requires_grad:
                x.register_hook(out_of_memory)
        return block(x)


SHARDED["out of memory"] = short(Short, optimizer=grouped_adamw, sizes=(12, 7))


def every_scenario(names, recomputed, devices, world):
    """Results by scenario's name, without and with recomputation."""
    every = SCENARIOS | SHARDED
    results = [(name, run("fsdp", every[name], devices, world, wrap=chunked)) for name in names]
    return results + [
        (name, run("fsdp", every[name], devices, world, wrap=chunked, build=recomputing)) for name in recomputed
    ]


def assert_all_match(results):
    for name, result in results:
        try:
            assert_matches(result, (SCENARIOS | SHARDED)[name])
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


class Wide(nn.Module):
    """Its weights outweigh all else."""

    def __init__(self, width=128, blocks=24):
        super().__init__()
        self.first, self.last = nn.Linear(6, width), nn.Linear(width, 3)
        self.blocks = nn.Sequential(*(WideBlock(width) for _ in range(blocks)))

    def forward(self, x):
        return self.last(self.blocks(self.first(x)))


class WideBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + self.linear(x).tanh() / 8
