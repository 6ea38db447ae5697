"""How each kind of figure is written. The table, the verdicts and the charts all ask here, so that they agree."""

from collections.abc import Iterable
from dataclasses import dataclass

from balanced.utils.units import format_bytes


def short(value: float, form: str = ".4f") -> str:
    """`value` in the format `form`, or with an exponent if it is huge."""
    return format(value, form if abs(value) < 1e5 else "+" * form.startswith("+") + ".2e")


def metric_text(metric: str, value: float, like: float | None = None) -> str:
    """A validation metric. Accuracy is a percentage. A spread has the form of the mean that it is `like`."""
    tiny = 0 < abs(value if like is None else like) < 1e-3  # four decimals would make ties of these
    return short(value, ".2%" if metric == "accuracy" else ".2e" if tiny else ".4f")


def difference(metric: str, value: float) -> str:
    """A signed difference: of accuracy in percentage points, and of a loss with enough digits to show rounding."""
    if metric == "accuracy":
        return f"{short(100 * value, '+.2f')} pt" if abs(value) >= 5e-5 else "0.00 pt"
    return "0" if value == 0 else short(value, "+.4f" if abs(value) >= 1e-4 else "+.0e")


def speed_text(value: float, like: float | None = None) -> str:
    """Samples per second. A spread has the decimals of the mean that it is `like`."""
    return f"{value:,.{0 if (like or value) >= 10 else 2}f}"


def imbalance_text(value: float) -> str:
    """The largest peak over the mean peak."""
    return f"{value:.2f}"


@dataclass(frozen=True)
class MemoryUnit:
    """The one unit in which a comparison gives all its peaks."""

    name: str
    size: int  # in bytes

    @classmethod
    def of(cls, peaks: Iterable[int]) -> "MemoryUnit":
        """The unit that suits the largest of `peaks`."""
        name = format_bytes(max(peaks, default=0)).split()[1]
        return cls(name, 1024 ** ["B", "KiB", "MiB", "GiB"].index(name))

    def text(self, peak: int) -> str:
        """A peak's number, with the digits that its run printed. Below one unit it keeps three."""
        value = peak / self.size
        return f"{value:#.3g}" if 0 < value < 1 else f"{value:,.{2 if value < 10 else 1}f}"
