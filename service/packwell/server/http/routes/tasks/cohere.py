"""Serves ranks as the APIs of Cohere and Jina do."""

from typing import Any

from pydantic import Field, PositiveInt

from packwell.errors import Error
from packwell.server.access import Role
from packwell.server.http.request import HttpRequest
from packwell.server.http.response import HttpResponse
from packwell.server.http.routes.tasks import codec
from packwell.server.http.routing import Routes
from packwell.tasks.calls import Rerank
from packwell.wire.results import Ranking


def _error_body(message: str, error: Error) -> object:
    return {"message": message, "code": error.code}


routes = Routes("Cohere's API", error_body=_error_body, takes_keys=True)


class RerankRequest(codec.TaskDocument):
    model_config = codec.example(model="reranker", query="A fruit", documents=["Paris", "Pear"])

    model: str = Field(description="`NAME` or `NAME:VERSION`.")
    query: str
    documents: list[Any] = Field(description="Strings, or objects with a `text`.")
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    raw_scores: bool = Field(False, description="Give each logit in place of its sigmoid.")


def _signature(body: RerankRequest) -> None:
    """Declare the body of `rerank` for the OpenAPI document."""


@routes.add("POST /v1/rerank", Role.RUN, raw=_signature, name="rerank_v1")
@routes.add("POST /v2/rerank", Role.RUN, raw=_signature)
async def rerank(request: HttpRequest) -> HttpResponse:
    """Order documents by how well each answers a query, best first."""
    body = await codec.parsed(request, RerankRequest)
    texts = [each.get("text", each) if isinstance(each, dict) else each for each in body.documents]

    def answer(ranking: Ranking) -> object:
        results = []
        for rank in ranking:
            row: dict[str, object] = {
                "index": rank.index,
                "relevance_score": rank.score,
                "truncated": rank.truncated,
            }
            if body.return_documents:
                row["document"] = {"text": texts[rank.index]}
            results.append(row)
        usage = {"total_tokens": ranking.tokens}
        return {"id": request.id, "model": body.model, "results": results, "usage": usage}

    call = Rerank(
        texts, body.truncates, query=body.query, raw_scores=body.raw_scores, top_n=body.top_n
    )
    return await codec.run(request, body.model, call, answer)
