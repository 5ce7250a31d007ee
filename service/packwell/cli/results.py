"""Prints labels, entities and ranks for `packwell infer`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from packwell.cli import output

if TYPE_CHECKING:
    from packwell.wire.results import Ranking


def print_labels(results: Sequence[Any], texts: Sequence[str], as_json: bool) -> None:
    """Print each input's likeliest label, or each entity that a tagger found in the `texts`."""
    if as_json:
        output.print_json({"data": results})
    elif hasattr(results[0], "entities"):
        entities = [
            (number, entity.label, f"{entity.score:.4g}", texts[number][entity.start : entity.end])
            for number, result in enumerate(results)
            for entity in result.entities
        ]
        output.print_table(("INPUT", "LABEL", "SCORE", "TEXT"), entities)
    else:
        labels = [(n, result.label, f"{max(result.probs):.4g}") for n, result in enumerate(results)]
        output.print_table(("INPUT", "LABEL", "SCORE"), labels)


def print_ranks(ranking: "Ranking", texts: Sequence[str], as_json: bool) -> None:
    """Print the texts, best first."""
    if as_json:
        output.print_json({"results": ranking.ranks})
    else:
        rows = [(rank.index, f"{rank.score:.4g}", texts[rank.index]) for rank in ranking]
        output.print_table(("INPUT", "SCORE", "TEXT"), rows)
