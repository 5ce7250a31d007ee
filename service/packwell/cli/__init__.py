"""Defines the `packwell` command. Each subcommand imports lazily, so that the others start fast."""

from typing import Any

import click

from packwell import __version__
from packwell.cli import buckets, cache, demo, keys, models, remote, serve, usage, versions
from packwell.errors import Error


class _Commands(click.Group):
    """A group that prints a refusal or a file's error as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one.
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        serve.serve,
        demo.demo,
        remote.push,
        remote.infer,
        versions.list_models,
        versions.promote,
        versions.rollback,
        versions.pull,
        versions.delete,
        keys.keys,
        usage.usage,
        models.inspect,
        models.pack,
        cache.cache,
        buckets.backup,
        buckets.restore,
        buckets.collect,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="packwell %(version)s")
def main() -> None:
    """Serve neural-network operators and models on CPUs, each weight packed once.

    Every flag has a PACKWELL_* variable. Logs and progress go to stderr.
    """
