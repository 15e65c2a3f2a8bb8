"""From the `sources` block to verl's data set and reward worker, and what is refused on the way."""

import asyncio
import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest
from support import host_case
from support.judges import judge_server
from support.settings import configured
from verl.experimental.agent_loop import AgentLoopOutput
from verl.trainer.ppo.utils import create_rl_dataset
from verl.utils.dataset.rl_dataset import collate_fn

from grpo_plugins import GrpoError
from grpo_plugins.core.sources import sources_of, weights_of
from grpo_plugins.evaluation.by_source import read_by_source
from grpo_plugins.hosts.common.outcomes import prompt_columns
from grpo_plugins.hosts.openrlhf.flags import launch_flags
from grpo_plugins.hosts.verl.launch import prepare_launch
from grpo_plugins.hosts.verl.rollout.reward_guard import GuardedRewardWorker
from grpo_plugins.hosts.verl.rollout.reward_request import RewardRequest
from grpo_plugins.hosts.verl.sources.dataset import use_mixed_files
from grpo_plugins.provenance import differing, made_from

MODEL = "actor_rollout_ref.model.path=model"
SUMS = "sources.sums={files:sums.parquet,reward:math}"


def rows(count, start=0, **columns):
    row = {"data_source": "theirs", "reward_model": {"ground_truth": "4"}} | columns
    return [{"prompt": host_case.messages([5, start + number]), **row} for number in range(count)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """One file as `prepare` types it, and one from pandas with other columns and other types."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    host_case.model().save_pretrained("model")
    host_case.tokenizer().save_pretrained("model")
    for name, found in (("sums", rows(30, extra_info={"index": 1})), ("sums.val", rows(2, start=40))):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(found), f"{name}.parquet")
    other = rows(10, reward_model={"ground_truth": [1, 2]}, extra_info={"index": "x"}, agent_name="single_turn_agent")
    pandas.DataFrame(other, index=[f"r{n}" for n in range(10)]).to_parquet("pandas.parquet")
    (tmp_path / "mine.py").write_text(
        "def score(data_source, ground_truth, bonus=0, **_):\n"
        "    return {'score': len(ground_truth) + bonus, 'saw': data_source}\n"
    )


def launched(tmp_path, *flags, recipe="grpo"):
    return prepare_launch(recipe, [MODEL, "data.train_batch_size=8", "+machine=cpu", *flags], tmp_path / "out")


def dataset(config, most=-1):
    use_mixed_files(config)
    return create_rl_dataset(config.data.train_files, config.data, host_case.tokenizer(), None, max_samples=most)


def test_a_plain_list_may_mix_files_whose_columns_and_types_differ():
    config = configured("+recipe=grpo data.train_files=[sums.parquet,pandas.parquet]")
    mixed = dataset(config)
    batch = collate_fn([mixed[0], mixed[39]])
    assert {len(column) for column in batch.values()} == {2} and len(mixed) == 40
    assert [each["ground_truth"] for each in batch["reward_model"]] == ["4", [1, 2]]
    assert list(batch["agent_name"]) == ["single_turn_agent"] * 2 and list(batch["data_source"]) == ["theirs"] * 2


def test_one_files_column_does_not_hide_what_another_keeps_in_extra_info():
    kept = {"rubric": "Be kind.", "agent_name": "only a note"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(1, extra_info=kept)), "kept.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(1, rubric="Be brief.")), "own.parquet")
    mixed = dataset(configured("+recipe=grpo data.train_files=[kept.parquet,own.parquet,pandas.parquet]"))
    assert [prompt_columns(mixed[n])["rubric"] for n in range(3)] == ["Be kind.", "Be brief.", None]
    assert mixed[0]["agent_name"] == "single_turn_agent"


def test_files_that_verl_can_join_give_the_rows_that_it_would():
    line = "+recipe=grpo data.train_files=[sums.parquet,sums.val.parquet] data.seed=3"
    stock = configured(line).data
    theirs = create_rl_dataset(stock.train_files, stock, host_case.tokenizer(), None, max_samples=9)
    ours = dataset(configured(line), most=9)
    assert [ours[n]["prompt"] for n in range(len(ours))] == [theirs[n]["prompt"] for n in range(9)]


def test_each_row_goes_to_the_reward_of_its_source(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows(4)).drop_columns("data_source"), "essays.parquet")
    with judge_server(lambda response: "Fine.\nScore: 3") as (endpoint, requests):
        (tmp_path / "mix.yaml").write_text(
            "defaults: [grpo, _self_]\nsources:\n"
            "  sums: {files: sums.parquet, reward: math, weight: 2}\n"
            "  own: {files: [pandas.parquet], reward: 'mine.py:score', options: {bonus: 5}}\n"
            "  essays: {files: essays.parquet, reward: judge, options: {model: m, max_score: 4, rubric: 'Pay \\${x}'}}"
        )
        launch = launched(tmp_path, f"sources.essays.options.endpoint={endpoint}", recipe="mix.yaml")
        mixed = dataset(launch.config)
        output = AgentLoopOutput(prompt_ids=[5], response_ids=[7], response_mask=[1], metrics={})

        async def score_all():
            worker = GuardedRewardWorker(launch.config)
            firsts = [mixed[mixed.rows_of(name)[0]] for name in ("sums", "own", "essays")]
            return [await worker.score_request(RewardRequest.of([output], row)) for row in firsts]

        launch.config.reward_timeout = None
        sums, own, essays = asyncio.run(score_all())
    assert (sums["reward_extra_info"]["acc"], own["reward_score"], essays["reward_score"]) == (0, 7, 0.75)
    assert own["reward_extra_info"]["saw"] == "theirs" and "Pay ${x}" in json.dumps(requests[-1])
    assert launch.findings["sources"].splitlines() == [
        "sums: 30 rows, 4 a step, 2 held out; reward math",
        "own: 10 rows, 2 a step, not validated; reward mine.py:score",
        "essays: 4 rows, 2 a step, not validated; reward judge",
    ]
    assert [line.partition(" for")[0] for line in launch.findings["reward"].splitlines()] == ["sums: 0", "essays: 0.75"]


def test_a_source_without_a_reward_has_the_runs(tmp_path):
    launch = launched(tmp_path, "+task=math", "sources.sums.files=sums.parquet")
    assert launch.findings["reward"].startswith("sums: 0") and launch.config.data.val_files == ["sums.val.parquet"]


def test_weights_are_sizes_unless_one_is_given():
    def weights(**given):
        block = {name: {"files": name, "weight": given.get(name)} for name in "abc"}
        return weights_of(sources_of({"sources": block}), {"a": 10, "b": 30, "c": 5})

    assert (weights(c=0), weights(a=3)) == ({"a": 10, "b": 30}, {"a": 3, "b": 1, "c": 1})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("sources.sums.wieght=2", "sources.sums.wieght is not an option. Did you mean weight"),
        ("sources.sums.weight=-1", "sources.sums.weight=-1"),
        ("sources.sums.weight=0", "No source is trained on"),
        ("sources.summs.weight=2", "sources.summs.files is required"),
        ("sources.sums.reward=maths", "sources.sums: .*Did you mean math"),
        ("sources.sums.reward=null", "sources.sums.reward is required"),
        ("sources.sums.reward=sandbox_fusion", "sources.sums.options.url is required"),
        ("sources.sums.reward=code", "sums.parquet, row 0"),
        ("sources.sums.reward=none.py", "cannot be loaded"),
        ("sources.sums.val_files=[]", "No source has validation data"),
        ("sources.more={files:./sums.parquet,reward:math}", "sums.parquet is in several sources"),
        ("data.train_files=pandas.parquet", "Leave out data.train_files"),
        ("data.val_files=[pandas.parquet]", "pandas.parquet is in no source"),
        ("reward.custom_reward_function.path=mine.py", "has no effect, since every source names its reward"),
    ],
)
def test_faults_are_refused_by_name(tmp_path, flags, message):
    with pytest.raises(GrpoError, match=message):
        launched(tmp_path, SUMS, flags)


def test_openrlhfs_flags_are_refused_for_a_recipe_with_sources(tmp_path):
    (tmp_path / "mix.yaml").write_text("defaults: [grpo, _self_]\nsources: {a: {files: a.parquet, reward: math}}")
    with pytest.raises(GrpoError, match=r"only verl reads\. On OpenRLHF"):
        launch_flags("mix.yaml")


def test_resuming_knows_each_sources_reward_and_weight_but_not_where_its_server_is(tmp_path):
    def record(**changes):
        source = {"files": "sums.parquet", "reward": "mine.py:score", "options": {"endpoint": "a", "scale": 1}}
        return made_from({"sources": {"sums": source | changes}})

    before = record()
    assert not differing(before, record(options={"endpoint": "b", "scale": 1}))
    assert differing(before, record(weight=2, options={"scale": 2})) == ["sources.*.weight", "sources.*.options"]
    (tmp_path / "mine.py").write_text("# edited")
    assert differing(before, record()) == ["sources.*.reward_file"]


def test_eval_gives_each_file_to_its_source_or_to_the_one_that_suits_it(tmp_path):
    block = {"sums": {"files": "sums.parquet", "reward": "math"}, "own": {"files": "pandas.parquet", "reward": "f.py"}}
    sources = sources_of({"sources": block})
    (tmp_path / "bench.csv").write_text("question,answer\nWhat is 2 + 2?,4\n")
    tables, _ = read_by_source([tmp_path / "pandas.parquet", tmp_path / "bench.csv"], sources, lambda _: "math", [])
    assert {name: set(table["eval_source"].to_pylist()) for name, table in tables.items()} == {
        "own": {"own"},
        "sums": {"bench"},
    }
    with pytest.raises(GrpoError, match="none of them would suit it"):
        read_by_source([tmp_path / "bench.csv"], sources, lambda _: "code", [])
