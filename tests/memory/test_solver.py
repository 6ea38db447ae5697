"""The pure solver, against brute force."""

import itertools
import random

import pytest

from balanced.memory.solver import Curve, Device, assess, plan
from balanced.planning.timeline import bias_scratch
from balanced.utils.units import parse_bytes


def device(budget, fixed=10, per_row=1, **timing):
    curve = Curve(((fixed, per_row),))
    return Device(budget, fixed, curve, curve, **timing)


def splits(batch, count):
    return [split for split in itertools.product(range(batch + 1), repeat=count) if sum(split) == batch]


def fullest(devices, peaks):
    return max(peak / each.budget for peak, each in zip(peaks, devices, strict=True))


def brute_force(devices, batch, accumulate):
    """(seconds, fullest fraction) of every split that fits, worked out without the solver's code."""
    found = []
    for split in splits(batch, len(devices)):
        pairs = list(zip(devices, split, strict=True))
        peaks = [max(a + b * -(-n // accumulate) for a, b in d.once.lines) if n else d.idle for d, n in pairs]
        seconds = max(d.join_s + min(n, accumulate) * d.pass_s + n * d.row_s if n else 0 for d, n in pairs)
        if fullest(devices, peaks) <= 1:
            found.append((seconds, fullest(devices, peaks)))
    return found


@pytest.mark.parametrize("seed", range(300))
def test_it_is_the_fastest_and_then_the_most_even(seed):
    draw = random.Random(seed)
    batch, devices = draw.randint(1, 9), []
    for _ in range(draw.randint(1, 3)):
        curve = Curve.of([(10, draw.randint(1, 4)), (draw.randint(10, 16), 1)])
        timing = {
            "row_s": draw.choice([1, 1, 2, 5]),
            "pass_s": draw.choice([0, 1, 3]),
            "join_s": draw.choice([0, 0, 2]),
        }
        devices.append(Device(draw.randint(10, 40), 10, curve, curve, **timing))
    options = {count: found for count in range(1, batch + 1) if (found := brute_force(devices, batch, count))}
    got, frugal = plan(devices, batch), plan(devices, batch, trade=False)
    if not options:
        assert got is None and frugal is None
        return
    assert sum(got.split) == batch and got.fits(devices)
    assert got.seconds == pytest.approx(min(min(found)[0] for found in options.values()))
    assert frugal.accumulate == min(options)
    assert (frugal.seconds, fullest(devices, frugal.peaks)) == pytest.approx(min(options[frugal.accumulate]))


@pytest.mark.parametrize("seed", range(100))
def test_optimizer_state_goes_where_memory_is_free(seed):
    draw = random.Random(seed)
    devices = [device(draw.randint(11, 40), row_s=1) for _ in range(3)]
    batch, state = draw.randint(1, 9), draw.randint(1, 40)
    got = plan(devices, batch, state, trade=False)
    if sum(each.budget - 10 for each in devices) > batch + state:
        assert got.accumulate == 1 and got.fits(devices) and abs(sum(got.state) - state) <= 2
    elif sum(each.budget - 10 for each in devices) < 1 + state:
        assert got is None


def test_a_small_share_takes_more_of_the_state():
    assert assess([device(1000)] * 3, [2, 20, 20], 1, 48).state == (28, 10, 10)


@pytest.mark.parametrize("seed", range(50))
def test_a_curve_keeps_its_highest_lines(seed):
    draw = random.Random(seed)
    lines = [(draw.randint(0, 100), draw.randint(0, 9)) for _ in range(20)]
    assert [Curve.of(lines)(n) for n in range(120)] == [max(a + b * n for a, b in lines) for n in range(120)]


def test_1024_devices():
    devices = [device(1000 + i, per_row=10, row_s=1 + i % 3, pass_s=1) for i in range(1024)]
    got = plan(devices, 65536, state=100_000)
    assert sum(got.split) == 65536 and got.fits(devices) and got.split[0] > got.split[2]


@pytest.mark.parametrize(("text", "size"), [("300MiB", 300 * 2**20), ("1.5 gb", 1_500_000_000), (4096, 4096)])
def test_sizes(text, size):
    assert parse_bytes("limit", text) == size


@pytest.mark.parametrize(("columns", "vector"), [(4194, 2), (32000, 4), (512, 4), (1001, 1), (50257, 1)])
@pytest.mark.parametrize("rows", [4, 32, 64, 128])
def test_the_buffer_of_a_bias_sum_is_that_of_torchs_kernel(columns, vector, rows):
    """The reference goes through the launch configuration of Reduce.cuh, for 132 multiprocessors."""
    threads = 512 // vector
    each, grid, target = 64 * rows // (threads // 32), -(-columns // (32 * vector)), 132 * (2048 // threads)
    blocks = max(min(-(-target // grid), -(-each // 16)), -(-each // 256)) if each >= 256 and grid <= target else 0
    fixed, per_row = bias_scratch(64, columns, rows, 132 * 2048)
    assert fixed + per_row * rows == pytest.approx(4 * columns * blocks * 32 * vector, rel=0.1)
