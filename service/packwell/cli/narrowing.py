"""Words what `packwell inspect --precision` found, as lines of a model's report."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from packwell.cli import output


def count_summary(count: int) -> str:
    """Say how much of a model a precision narrows."""
    if not count:
        return "nothing is narrowed, since it has no large fully connected layer or table in floats"
    return (
        f"{count} layers and tables are narrowed" if count > 1 else "1 layer or table is narrowed"
    )


def report_lines(narrowing: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the label and the text of each line."""
    before, after = narrowing["bytes_without"], narrowing["bytes_with"]
    summary = count_summary(narrowing["narrowed"])
    if narrowing["narrowed"]:
        summary = (
            f"{output.size(after)} packed, {after / before:.2f} of {output.size(before)}; {summary}"
        )
    yield narrowing["precision"], summary
    if answers := narrowing["answers"]:
        cut = f", of which {answers['truncated']} truncated" if answers["truncated"] else ""
        yield (
            "compared",
            f"{answers['inputs']} {'pairs of texts' if answers['pairs'] else 'inputs'}{cut}",
        )
        yield from _answer_lines(answers)


def _answer_lines(answers: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    worst = f"(line {answers['worst_line']})"
    if "mean_cosine" in answers:
        mean, least = answers["mean_cosine"], answers["worst_cosine"]
        yield "cosine", f"{mean:.6f} on average, {least:.6f} at worst {worst}"
        return
    change = f"{answers['largest_score_change']:.2g} at most {worst}"
    if "entities" in answers:
        count = answers["entities"]
        kept = f"{_percent(answers['entities_kept'])} of {count} kept" if count else "none to keep"
        yield "entities", f"{kept}, {answers['entities_added']} added"
        if not count:
            return
    elif "queries" in answers:
        change = f"{answers['mean_score_change']:.2g} on average, {change}"
        if count := answers["queries"]:
            yield (
                "top document",
                f"kept for {_percent(answers['top_documents_kept'])} of {count} queries",
            )
        else:
            yield "top document", "not compared: repeat each query with several documents"
    elif answers["top_labels_kept"] is None:
        yield "top label", "it has only one. If it ranks, write a query, a tab and a document"
    else:
        yield "top label", f"kept for {_percent(answers['top_labels_kept'])}"
    yield "score change", change


def _percent(share: float) -> str:
    """Round down, so that 100% means all."""
    return f"{math.floor(round(share * 1000, 6)) / 10:g}%"
