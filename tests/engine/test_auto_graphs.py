"""`graphs="auto"`, on graphs that are recorded on the CPU."""

import pytest

from balanced.core.devices import CPU
from tests.support.auto_graphs import AutoGraphs
from tests.support.cpu_graphs import graphs_on_the_cpu


class TestOnTheCpu(AutoGraphs):
    @pytest.fixture
    def devices(self):
        with graphs_on_the_cpu():
            yield [CPU] * 2
