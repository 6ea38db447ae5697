"""What the tests share: users' parts, references to compare with, and stand-ins for hardware."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures/format1"
