"""Runs the command line as `python -m packwell`."""

from packwell.cli import main

main(prog_name="packwell")
