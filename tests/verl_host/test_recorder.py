"""Which groups a step stores, and how they read. TransferQueue's own code packs the fields, with no Ray."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transfer_queue as tq
from support.plugins import registry_with
from support.settings import configured
from tensordict import TensorDict
from transfer_queue import KVBatchMeta
from transfer_queue.storage import AsyncSimpleStorageManager

from grpo_plugins import Method
from grpo_plugins.hosts.verl.rollout.report import FailedSample, FailedSamples
from grpo_plugins.hosts.verl.samples.recorder import Recorder
from grpo_plugins.inspection.samples import read_groups, stored_steps

LETTERS = SimpleNamespace(decode=lambda tokens: "".join(map(chr, tokens)), eos_token="$")
QUESTION = [{"role": "user", "content": "Q"}]


def mute_sevens(groups):
    groups.mute(groups.rewards == 7)
    return groups.rewards


class Queue:
    def __init__(self, folder, flags):
        config = configured(f"+recipe=grpo run_dir={folder} data.max_response_length=8 {flags}")
        self.folder, self.recorder = folder, Recorder(config, LETTERS, [ord("$")], 0)
        self.rows, self.tags, self.fetched = {}, {}, 0

    def get(self, keys, partition, fields):
        self.fetched += len(keys) * ("responses" in fields)
        names = [name for name in fields if all(name in self.rows[key] for key in keys)]
        pack = AsyncSimpleStorageManager._pack_field_values
        return TensorDict({name: pack([self.rows[key][name] for key in keys]) for name in names}, len(keys))

    def put(self, key, reward, response="a$", prompt="Q", source="math", **parts):
        """A capital in the response is the environment's."""
        own = torch.tensor([int(not letter.isupper()) for letter in response])
        self.rows[key] = {
            name: torch.tensor([*map(ord, text)]) for name, text in [("prompts", prompt), ("responses", response)]
        }
        self.rows[key] |= {"loss_mask": own, "response_mask": own, "raw_prompt": QUESTION, "data_source": source}
        self.rows[key]["rm_scores"] = torch.tensor([0.0] * (len(own) - 1) + [reward])
        self.rows[key]["extra_fields"] = {"reward_extra_info": parts}
        self.tags[key] = {"response_len": len(own), "seq_len": len(own) + len(prompt)}

    def put_group(self, uid, *rewards, **columns):
        for number, reward in enumerate(rewards):
            self.put(f"{uid}_{number}_0", reward, **columns)

    def learn(self, *uids):
        keys = sorted(key for key in self.rows if not uids or key.split("_")[0] in uids)
        method = Method.from_config(
            {"shapers": ["mute_sevens"], "estimator": "dr_grpo"}, registry=registry_with(shapers=[mute_sevens])
        )
        rewards = torch.stack([self.rows[key]["rm_scores"].sum() for key in keys]).double()
        groups, episodes = ([key.split("_")[place] for key in keys] for place in (0, 1))
        estimate = method.estimate(rewards, groups, episode_ids=episodes)
        for key, advantage in zip(keys, estimate.advantages, strict=True):
            self.rows[key]["advantages"] = (advantage * self.rows[key]["response_mask"]).float()
        self.recorder.add_learned(
            KVBatchMeta(keys=keys, tags=[self.tags[key] for key in keys], partition_id="train"), rewards, estimate
        )

    def stored(self, step=1):
        self.recorder.write(step)
        return [*read_groups(path)] if (path := stored_steps(self.folder).get(step)) else []


@pytest.fixture
def queue(tmp_path, monkeypatch):
    def build(flags=""):
        built = Queue(tmp_path, flags)
        monkeypatch.setattr(tq, "kv_batch_get", built.get)
        return built

    return build


def failed(uid, whole, why="TimeoutError: slow"):
    return FailedSamples(uid, "math", [FailedSample(9, why, QUESTION, [([81], [120], [1])], {})], whole)


def busy_step(queue):
    for number in range(40):
        queue.put_group(f"a{number:02}", 0, 1, source="code" if number == 39 else "math")
    for uid, rewards in {"b": (1, 1), "c": (7, 1), "d": (0, 1), "z": (0, 0)}.items():
        queue.put_group(uid, *rewards)
    queue.recorder.add_dropped({"z": "it tied"}, queue.tags | {"z": {"is_prompt": True}})
    queue.recorder.add_failed([failed("d", whole=False)])
    queue.learn(*{key.split("_")[0] for key in queue.rows} - {"z"})
    return queue.stored()


def test_each_kind_and_source_is_stored_and_no_other_group_is_fetched(queue):
    groups = busy_step(queue := queue())
    assert [group.kind for group in groups] == ["failed", "mixed", "tied", "muted", "dropped", "mixed"]
    assert (groups[1].source, queue.fetched) == ("code", 12)
    assert [(row.status, row.reward, row.advantage, row.turns[0].text) for row in groups[0].rows] == [
        ("failed", None, None, "x"),
        ("trained", 0, -0.5, "a"),
        ("trained", 1, 0.5, "a"),
    ]
    assert groups[3].rows[0].why.startswith("mute_sevens muted it")
    assert [(row.why, row.reward, row.advantage) for row in groups[4].rows] == [("it tied", 0, None)] * 2


@pytest.mark.parametrize(("setting", "groups"), [("all", 44), ("none", 0)])
def test_a_setting_stores_every_group_or_none(queue, setting, groups):
    assert len(busy_step(queue(f"store_samples={setting}"))) == groups


def test_an_episode_is_one_row_that_reads_in_order(queue):
    queue = queue()
    queue.put("u_0_0", 1, "callSEENmore")
    queue.put(
        "u_0_1", 1, "end$", prompt="QcallSEENmoreNEWS", score=1, acc=np.float32(1), steps=np.ones(2), odd="\ud800"
    )
    queue.put("u_1_0", 0)
    queue.rows["u_0_0"]["extra_fields"]["turn_reward"], queue.rows["u_0_1"]["extra_fields"]["turn_reward"] = [0, 2], -1
    queue.learn()
    [group] = queue.stored()
    episode, plain = group.rows
    assert [turn.text for turn in episode.turns] == ["call", "SEEN", "more", "NEWS", "end"]
    assert [turn.advantage for turn in episode.turns] == [0.5, None, 0.5, None, 0.5]
    assert (group.prompt, episode.prompt, episode.tokens, episode.truncated, plain.truncated) == (
        "Q",
        None,
        12,
        True,
        False,
    )
    assert episode.parts == {"turn_reward": "[0, 2, -1]", "acc": 1, "steps": "[1.0, 1.0]", "odd": "\\ud800"}


def test_failed_rows_wait_for_the_rest_of_their_group_and_hold_no_key(queue, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-0123456789")
    queue = queue()
    queue.recorder.add_failed([failed("late", whole=False), failed("gone", whole=True, why="bad sk-0123456789")])
    assert [[row.why for row in group.rows] for group in queue.stored(1)] == [["bad [secret]"]]
    queue.put_group("late", 0, 1)
    queue.learn()
    assert [[row.number for row in group.rows] for group in queue.stored(2)] == [[9, 0, 1]]
