"""Lists every route, in the order of the OpenAPI document."""

from packwell.server.http.routes import (
    caches,
    keys,
    models,
    monitoring,
    operators,
    protocol,
    repository,
    usage,
    versions,
)
from packwell.server.http.routes.tasks import classify, cohere, openai, tei

SECTIONS = [
    operators.routes,
    models.routes,
    versions.routes,
    caches.routes,
    keys.routes,
    usage.routes,
    protocol.routes,
    openai.routes,
    cohere.routes,
    classify.routes,
    tei.routes,
    repository.routes,
    monitoring.routes,
]
