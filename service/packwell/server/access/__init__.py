"""Decides who has sent a request, and whether they may take its route."""

from packwell.server.access.gate import Gate
from packwell.server.access.origins import is_loopback
from packwell.server.access.policy import AccessPolicy, Role
from packwell.server.access.rates import RateLimiter

__all__ = ["AccessPolicy", "Gate", "RateLimiter", "Role", "is_loopback"]
