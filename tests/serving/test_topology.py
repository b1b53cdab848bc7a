"""How `--workers` is resolved to numbers of worker and engine processes."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from app.hardware import get_memory_limit
from app.serving import topology
from app.serving.topology import Topology, choose_topology
from app.settings import MIB, Settings


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, Topology(15, 1)),
        ({"core_count": 2}, Topology(2, 1)),
        ({"core_count": 64, "gpu_count": 4}, Topology(60, 4)),
        ({"core_count": 2, "gpu_count": 4}, Topology(2, 2)),
        ({"gpu_count": 4, "device": "cuda:2"}, Topology(15, 1)),
        ({"threads": 4}, Topology(3, 1)),
        ({"memory_gib": 6}, Topology(5, 1)),
        ({"memory_gib": 2}, Topology(1, 1)),
        ({"workers": 1}, Topology(1, 0)),
        ({"workers": 3, "memory_gib": 2}, Topology(3, 1)),
        ({"gpu_count": 0}, Topology(1, 0)),
        ({"gpu_count": 0, "workers": 3}, Topology(3, 0)),
    ],
    ids=str,
)
def test_topology_respects_cores_memory_and_gpus(monkeypatch, overrides, expected):
    defaults = {"core_count": 16, "gpu_count": 1, "memory_gib": 128}
    defaults |= {"workers": "auto", "device": "auto", "threads": None}
    host = SimpleNamespace(**defaults | overrides)
    monkeypatch.setattr(topology, "count_available_cores", lambda: host.core_count)
    monkeypatch.setattr(topology, "get_memory_limit", lambda: host.memory_gib * 1024 * MIB)
    settings = Settings(workers=host.workers, device=host.device, threads=host.threads)
    files = SimpleNamespace(
        models={"model": SimpleNamespace(settings=settings)},
        count_weight_bytes=lambda: 240 * MIB,
    )
    assert choose_topology(settings, files, host.gpu_count) == expected


@pytest.mark.parametrize("file_name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_memory_limit_is_the_lower_of_cgroup_and_physical_memory(tmp_path, file_name):
    physical_bytes = get_memory_limit(tmp_path)
    (tmp_path / "memory").mkdir()
    for content, expected in (("4096\n", 4096), ("max\n", physical_bytes), (2**63, physical_bytes)):
        (tmp_path / file_name).write_text(str(content))
        assert get_memory_limit(tmp_path) == expected


@pytest.mark.parametrize("value", ["0", "-1", "many", "1.5"])
def test_invalid_worker_count_is_rejected(value):
    with pytest.raises(ValidationError, match="expected auto or a positive integer"):
        Settings(workers=value)
