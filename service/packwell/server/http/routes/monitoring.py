"""The route that Prometheus scrapes."""

from fastapi.responses import PlainTextResponse

from packwell.server.access import Role
from packwell.server.http.routing import Routes, Service
from packwell.server.metrics.prometheus import MEDIA_TYPE

routes = Routes("Monitoring")


@routes.add("GET /metrics", Role.READ, response_class=PlainTextResponse)
async def metrics(service: Service) -> PlainTextResponse:
    """The counters of all workers, in Prometheus's text format."""
    return PlainTextResponse(await service.prometheus_text(), media_type=MEDIA_TYPE)
