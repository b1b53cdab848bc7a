"""Mutation fuzzing of uploads, and schema-based fuzzing of the routes."""

import subprocess
import sys
from pathlib import Path

import pytest

from testkit.mutations import post_mutations

pytestmark = pytest.mark.slow

SCHEMATHESIS_CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)


def test_mutated_uploads_return_success_or_client_error(server):
    status_counts = post_mutations(server, 1000)
    assert status_counts.keys() >= {200, 400, 415, 422}
    assert status_counts.keys() <= {200, 400, 413, 415, 422}


def test_responses_conform_to_openapi_schema(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += ["--checks", ",".join(SCHEMATHESIS_CHECKS), "--seed", "0", "-n", "15"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
