"""Runs every benchmark, or the one named with its own arguments."""

import subprocess
import sys

MODULES = {
    "layers": "operators.layers",
    "outliers": "operators.outliers",
    "models": "models.convolutional",
    "published": "models.published",
    "transformers": "models.transformers",
    "folders": "models.folders",
    "padding": "models.padding",
    "threads": "models.threads",
    "shapes": "models.shapes",
    "overheads": "operators.overheads",
    "tenants": "tenants",
    "text-tenants": "service.text_tenants",
    "memory": "models.memory",
    "sharing": "service.sharing",
    "startup": "service.startup",
    "serving": "service.serving",
    "merging": "merging",
    "precision": "precision",
    "keys": "service.keys",
    "remote": "service.remote",
    "costly": "service.costly",
    "json": "service.json_libraries",
}


def run(name: str, *arguments: str) -> None:
    """Run a benchmark in a process of its own, so that it inherits no threads and no memory."""
    if name not in MODULES:
        sys.exit(f"benchmark {name!r} is unknown: it must be one of {', '.join(MODULES)}")
    subprocess.run([sys.executable, "-m", f"benchmarks.{MODULES[name]}", *arguments], check=True)


def main() -> None:
    if len(sys.argv) > 1:
        run(*sys.argv[1:])
        return
    for name in MODULES:
        run(name)


if __name__ == "__main__":
    main()
