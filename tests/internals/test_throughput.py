"""The speed of a device that lags behind its host, on a scripted clock."""

from types import SimpleNamespace

import pytest

from balanced.comm.world import World
from balanced.core.devices import CPU
from balanced.training import throughput


@pytest.mark.parametrize("host_s", [[0.1] * 12, [1.0] * 12, [0.1] * 5 + [2.0] + [0.1] * 6])
def test_no_entry_shows_more_than_the_device_can_do(monkeypatch, clock, host_s):
    """The device takes a second for each step of 10 samples, and the host `host_s` to queue it."""
    monkeypatch.setattr(throughput, "_WARM_UP_STEPS", 0)
    meter = throughput.RunMeters(SimpleNamespace(sampled=False, peaks=lambda: [1]), [CPU], World(), separate=False)
    done, owed, speeds = 0.0, None, []
    for seconds in host_s:
        with meter.training(None, 10):
            done, clock.now = max(done, clock.now) + 1, clock.now + seconds
        if owed:
            awaited, clock.now = owed[0] > clock.now, max(owed[0], clock.now)
            meter.reached(owed[1], just_now=awaited)
            speeds.append(meter.scalars()["speed/samples_per_s"])
        clock.now += 1e-6
        owed = done, meter.now()
    assert max(speeds) < 10.01 and speeds[-1] == pytest.approx(10, rel=1e-3)
