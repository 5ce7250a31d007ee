"""Lists every route, in the order of the OpenAPI document."""

from packwell.server.http.routes import caches, models, monitoring, operators, protocol, repository

SECTIONS = [
    operators.routes,
    models.routes,
    caches.routes,
    protocol.routes,
    repository.routes,
    monitoring.routes,
]
