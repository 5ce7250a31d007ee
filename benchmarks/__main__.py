"""Runs every benchmark, or the one named with its own arguments."""

import subprocess
import sys

PARTS = (
    "layers",
    "outliers",
    "models",
    "published",
    "transformers",
    "threads",
    "shapes",
    "overheads",
    "tenants",
    "memory",
    "sharing",
    "startup",
    "serving",
    "costly",
)


def main() -> None:
    # Each in a process of its own, so that none inherits another's threads or memory.
    for part, *arguments in [sys.argv[1:]] if sys.argv[1:] else [[part] for part in PARTS]:
        if part not in PARTS:
            sys.exit(f"benchmark {part!r} is unknown: it must be one of {', '.join(PARTS)}")
        subprocess.run([sys.executable, "-m", f"benchmarks.{part}", *arguments], check=True)


if __name__ == "__main__":
    main()
