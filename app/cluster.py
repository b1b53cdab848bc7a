"""Ray Serve entry point for the FastAPI application: `serve run app.cluster:build`."""

import os
from typing import Any

# Read when `serve run` starts a local Ray instance.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve

from app.serving.config import read_config
from app.settings import Settings


class ScalingOptions(BaseModel):
    model_config = ConfigDict(extra="forbid")

    min_replicas: int = Field(1, ge=0)
    max_replicas: int = Field(4, ge=1)
    target_ongoing_requests: int = Field(16, ge=1)
    # Resources reserved per replica.
    cpus: int = Field(2, ge=1)
    gpus: float = Field(0, ge=0, le=1)


def build(arguments: dict[str, str]) -> Any:
    """Build the deployment. Every replica inherits this process's `MIXSERVE_*` settings."""
    scaling = ScalingOptions.model_validate(arguments)
    settings = Settings(threads=scaling.cpus, workers=1)
    if settings.config:
        # A replica has a different working directory. Validate the file now, so that an error
        # is reported here instead of in the replica's log.
        settings.config = settings.config.absolute()
        read_config(settings.config, settings)

    def create_replica_app() -> FastAPI:
        # Deferred, so that only the replicas import torch.
        from app.api.factory import create_app

        return create_app(settings)

    class Replica:
        app: FastAPI

        def check_health(self) -> None:
            """Raise if a model has failed, so that Ray replaces the replica."""
            self.app.state.service.check_health()

    deployment = serve.deployment(
        name="mixserve",
        # Ray's default of 5 would limit every batch to 5 requests.
        max_ongoing_requests=settings.max_pending_requests,
        max_queued_requests=settings.max_pending_requests,
        health_check_period_s=2,
        ray_actor_options={"num_cpus": scaling.cpus, "num_gpus": scaling.gpus},
        autoscaling_config=scaling.model_dump(exclude={"cpus", "gpus"}),
    )
    return deployment(serve.ingress(create_replica_app)(Replica)).bind()
