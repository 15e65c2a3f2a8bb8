"""What the adapter takes from the insides of verl and Ray.

`contract.json` records the methods that we override, the functions that we import and the private names that we use:
their parameters, and a hash of what they return. It also lists the settings that we read and verl's YAML lacks. A new
release of verl that changes any of these makes the first test name it.
After reading what changed, rewrite the file with `PYTHONPATH=tests python tests/verl_host/test_contract.py`.
"""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import ray
from ray._private import auto_init_hook, ray_constants, services
from support import contract
from support.settings import configured
from verl.experimental.reward_loop import RewardLoopManager
from verl.single_controller.base import Worker
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.llm_server import LLMServerClient

from grpo_plugins.hosts.verl.checks.preflight import Review
from grpo_plugins.hosts.verl.local.server import TransformersServer

RECORD = Path(__file__).with_name("contract.json")


def found():
    parts = (contract.overrides, contract.imported_functions, contract.private_names, contract.unlisted_settings)
    return {part.__name__: dict(sorted(part().items())) for part in parts}


def test_what_we_override_import_call_and_read_is_as_on_record():
    record = json.loads(RECORD.read_text())
    for part, now in found().items():
        assert now == record[part], f"Read the difference, then run: PYTHONPATH=tests python {__file__}"


def test_verl_provides_every_attribute_that_our_subclasses_read():
    missing = contract.missing_attributes()
    assert len(missing) > 10
    assert {name: attributes for name, attributes in missing.items() if attributes} == {}


def test_a_worker_tells_its_data_parallel_rank(monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "RANK": "3", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Worker, "_setup_env_cuda_visible_devices", lambda self: None)
    monkeypatch.setattr(Worker, "_configure_with_store", lambda self, store: None)  # it writes to the environment
    worker = Worker()
    worker._register_dispatch_collect_info("actor", dp_rank=1, is_collect=True)
    assert worker._query_dispatch_info("actor").dp_rank == 1


def test_our_rollout_server_names_every_argument_that_verl_always_sends():
    call = inspect.getsource(LLMServerClient.generate).partition("server.generate.remote(")[2].partition("    )")[0]
    sent = {line.split("=")[0].strip() for line in call.splitlines() if "=" in line}
    assert sent - {"image_data", "video_data"} <= inspect.signature(TransformersServer.generate).parameters.keys()
    assert "prompt_ids" in sent
    assert get_rollout_class("transformers").__name__ == "WeightSender"


def test_the_reward_manager_hands_out_the_workers_that_we_put_in_it():
    assert "return self.reward_loop_workers" in inspect.getsource(RewardLoopManager.reward_loop_worker_handles.fget)


def test_rays_private_names(monkeypatch, request):
    assert services.find_bootstrap_address("/no/such/folder") is None
    raylet = SimpleNamespace(info={"cmdline": ["raylet", "--gcs-address=127.0.0.1:1"]})
    monkeypatch.setattr(services.psutil, "process_iter", lambda *_, **__: [raylet])
    services.find_gcs_addresses.cache_clear()
    request.addfinalizer(services.find_gcs_addresses.cache_clear)
    assert services.find_gcs_addresses() == {"127.0.0.1:1"}
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    assert services.get_node_ip_address() == "127.0.0.1"


def test_a_plugin_that_calls_ray_during_the_checks_cannot_start_one(monkeypatch):
    """That Ray would have none of the settings that keep it on loopback."""
    starts = []
    monkeypatch.setattr(ray, "init", lambda: starts.append("started"))
    monkeypatch.setattr(auto_init_hook, "enable_auto_connect", True)
    auto_init_hook.auto_init_ray()
    Review(configured("+machine=cpu +recipe=grpo"))
    auto_init_hook.auto_init_ray()
    assert starts == ["started"]


if __name__ == "__main__":
    RECORD.write_text(json.dumps(found(), indent=2) + "\n")
