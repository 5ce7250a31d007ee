"""The folders that tests read."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
STORE_FIXTURES = ROOT / "tests/store/fixtures"
SHARED = ROOT.parent / "shared"
"""Outside material. A test that reads it skips where it is absent."""
