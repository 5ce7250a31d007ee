"""Times merged runs through HTTP, on the 12-layer MiniLM: python -m benchmarks merging [PART]..."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.merging import lists, one_model, tenants
from benchmarks.parts import PartsParser

PARTS = {"tenants": tenants.main, "one-model": one_model.main, "lists": lists.main}
OTHERS = ["unmerged", "one-tenant", "peft", "onnxruntime", "openvino", "infinity"]


def main(arguments: Sequence[str] = ()) -> None:
    parser = PartsParser(__doc__, PARTS)
    add = parser.add_argument
    add("--tenants", type=int, default=1000, help="about 2 MB of disk each; caps the lists too")
    add("--seconds", type=float, default=1.5, help="for each contender in a round")
    add("--rounds", type=int, default=3)
    add("--contenders", nargs="*", choices=OTHERS, default=OTHERS, help="those beside packwell")
    add("--texts", nargs="+", choices=one_model.TEXTS, default=[*one_model.TEXTS])
    add("--clients", nargs="+", type=int, default=[1, 32], help="in one-model, as is --texts")
    add("--before", type=Path, metavar="PATH", help="another checkout, to add to one-model")
    parser.set_defaults(precision=None)
    options = parser.options(arguments)
    if min(options.tenants, options.seconds, options.rounds, *options.clients) <= 0:
        parser.error("--tenants, --seconds, --rounds and --clients must be above 0")
    if options.before and not (options.before / "service/packwell").is_dir():
        parser.error(f"--before is {options.before}, and must be a checkout of packwell")
    parser.run(options)


if __name__ == "__main__":
    main(sys.argv[1:])
