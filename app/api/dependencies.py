"""Access to the `Service` from a request."""

from fastapi import Request

from app.serving.service import Service


def get_service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service
