"""Each trainer is stopped in each way, and resumed. One run folder a trainer: each launch resumes the one before."""

import contextlib
import json
import signal
from statistics import fmean

import psutil
import pytest
import torch
from support.plugins import add_entry_point
from support.runs import VERL, environment, run, train

from grpo_plugins.hosts.verl.run.state import latest_checkpoint_in, read_record, step_of
from grpo_plugins.inspection.samples import read_groups, stored_steps

pytestmark = pytest.mark.slow
BATCH, UPDATES, PROMPTS = 4, 4, 460
REWARD = "reward.custom_reward_function"
COMMON = [
    f"data.train_batch_size={BATCH}",
    "data.shuffle=false",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.max_num_seqs=16",  # so that requests are cut short
    "trainer.val_before_train=false",
    "trainer.test_freq=-1",
    "trainer.max_actor_ckpt_to_keep=1",
    f"{REWARD}.path=pkg://support.stops",
    f"{REWARD}.name=reward",
]
# So that even these short responses are penalised, and an outage is soon noticed.
DAPO = ["grpo.shapers=[overlong,tally]", "grpo.options.overlong.buffer=6", "grpo.dynamic_sampling.max_rounds=4"]


class Launches:
    """The launches of one run, and what each left behind. The reward is noise, so the run is not a healthy one."""

    def __init__(self, folder, recipe, *flags, tie_every=PROMPTS + 1):
        self.folder, self.recipe, self.checkpoints = folder, recipe, folder / "out/checkpoints"
        self.flags = [*COMMON, *flags, f"++grpo.options.tally.folder={folder}"]
        self.flags += [f"+{REWARD}.reward_kwargs={{folder:'{folder}',tie_every:{tie_every}}}"]
        self.mixed = [index for index in range(PROMPTS) if (index + 1) % tie_every]
        """The prompts that are to be trained on, in the order of the data."""
        # A Ray that the shaper started by accident would not be on loopback.
        self.environment = environment(folder, RAY_ENABLE_AUTO_CONNECT="0")
        (folder / "drawn").mkdir()
        add_entry_point(folder, "stops", "support.stops")

    def ctrl_c(self):
        """While the third step waits for its last two prompts. By then `separate_async` has trained on the others."""
        trained, sent = 10 if "grpo.trainer=separate_async" in self.flags else 8, []
        self._set_fault(kind="slow", from_prompt=self.mixed[10], after_prompts=trained)

        def interrupt(process, output):
            if (self.folder / "ready").exists() and "step 2/" in output and not sent:
                sent.append(process.send_signal(signal.SIGINT))

        stopped = train(
            self.folder, self.recipe, *self.flags, env=self.environment, each_second=interrupt, healthy=False
        )
        assert (stopped.status, "Traceback" in stopped.stderr) == (130, False), stopped.stderr
        assert self.saved_step() == len(stopped.steps()) == 2
        assert sorted(self.tally()["trained"]) == self.mixed[:trained]
        assert len(stopped.processes) > 10 and stopped.survivors() == []
        assert not (self.folder / "out/STOP").exists()

    def outage(self):
        self._set_fault(kind="outage", from_prompt=self.mixed[22])
        stopped = self._stock_command()
        assert "samples failed. The most common cause: ConnectionError" in stopped.stderr, stopped.stderr[-4000:]
        assert self.saved_step() == len(stopped.steps()) >= 4

    def kill_while_saving(self, whole_saves):
        before = self.saved_step()
        self._set_fault(while_saving=before + whole_saves + 1)

        def kill(process, _):
            if (self.folder / "ready").exists():
                for victim in [*process.children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        victim.kill()

        killed = self._stock_command("trainer.save_freq=1", each_second=kill)
        assert killed.status == -9, killed.stderr[-4000:]
        assert self.saved_step() == before + whole_saves

    def finish(self, *flags):
        """Trains until it is well past every prompt that a stop has met. Dynamic sampling then finds only ties."""
        self.met = max(int(path.name) for path in (self.folder / "drawn").iterdir())
        end = self.met + 4 * BATCH
        if self.recipe == "dapo":
            self._set_fault(kind="ties", from_prompt=end)
            self.last = self._stock_command("trainer.total_training_steps=100", *flags)
            assert "Dynamic sampling stopped after" in self.last.stderr, self.last.stderr[-4000:]
        else:
            self._set_fault()
            self.last = self._stock_command(f"trainer.total_training_steps={end // BATCH}", *flags).ok()
        self.last.assert_on_loopback()
        self.steps = self.last.steps()
        return self

    def saved_step(self):
        return step_of(latest) if (latest := latest_checkpoint_in(self.checkpoints)) else 0

    def tally(self):
        return read_record(latest_checkpoint_in(self.checkpoints))["plugins"]["tally"]

    def _set_fault(self, **fault):
        (self.folder / "fault.json").write_text(json.dumps(fault))
        (self.folder / "ready").unlink(missing_ok=True)

    def _stock_command(self, *flags, **kwargs):
        command = [*VERL, "+machine=cpu", "+task=toy_math", f"+recipe={self.recipe}", *self.flags, *flags]
        command += [f"run_dir={self.folder / 'out'}", f"trainer.default_local_dir={self.checkpoints}"]
        return run(command, self.folder, self.environment, healthy=False, **kwargs)


@pytest.fixture(scope="module")
def sync(tmp_path_factory):
    launches = Launches(tmp_path_factory.mktemp("sync"), "dapo", *DAPO)
    launches.ctrl_c()
    launches.outage()
    launches.kill_while_saving(whole_saves=1)
    return launches.finish()


@pytest.fixture(scope="module")
def colocate_async(tmp_path_factory):
    mode = "trainer.v1.trainer_mode=colocate_async"  # as a script of verl's gives it
    launches = Launches(tmp_path_factory.mktemp("colocate"), "adaptive_grpo", mode, "grpo.shapers=[tally]")
    launches.kill_while_saving(whole_saves=0)
    launches.ctrl_c()
    launches.outage()
    return launches.finish()


@pytest.fixture(scope="module")
def separate_async(tmp_path_factory):
    launches = Launches(tmp_path_factory.mktemp("separate"), "dapo", *DAPO, "grpo.trainer=separate_async", tie_every=5)
    launches.ctrl_c()
    launches.outage()
    launches.kill_while_saving(whole_saves=1)
    return launches.finish("actor_rollout_ref.actor.optim.lr=1e-4", "resume_other_method=true")


@pytest.fixture(params=["sync", "colocate_async", "separate_async"])
def launches(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["colocate_async", "separate_async"])
def asynchronous(request):
    return request.getfixturevalue(request.param)


def test_every_prompt_is_trained_on_once(launches):
    trained = launches.tally()["trained"]
    assert len(trained) == len(set(trained))
    assert [index for index in sorted(trained) if index <= launches.met] == [
        index for index in launches.mixed if index <= launches.met
    ]
    # The optimiser agrees with the count: here each update has one prompt.
    checkpoint = latest_checkpoint_in(launches.checkpoints)
    optimizer = torch.load(checkpoint / "actor/optim_world_size_1_rank_0.pt", weights_only=False)
    assert {int(parameter["step"]) for parameter in optimizer["state"].values()} == {len(trained)}
    assert len(trained) // BATCH == len(launches.steps)


def test_every_step_is_saved_logged_and_counted_once(launches):
    steps = launches.steps
    assert [step["training/global_step"] for step in steps] == list(range(1, launches.saved_step() + 1))
    assert {step["grpo/optimizer_steps"] for step in steps} == {UPDATES}
    assert steps[-1]["grpo/rollouts_total"] == sum(step["grpo/rollouts"] for step in steps)


def test_every_step_has_its_samples_once(launches):
    files = stored_steps(launches.folder / "out")
    assert list(files)[: launches.saved_step()] == list(range(1, launches.saved_step() + 1))
    assert all({group.step for group in read_groups(path)} == {step} for step, path in files.items())
    if launches.recipe == "dapo":  # the step that ran out of prompts shows why
        reasons = {row.why for group in read_groups(files[max(files)]) for row in group.rows}
        assert any(why and why.startswith("dynamic sampling dropped its group") for why in reasons)
    # The outage's step was drawn again.
    aside = (launches.folder / "out/samples").glob("superseded-*/*")
    assert any("ConnectionError: the judge is down" in path.read_text() for path in [*aside, *files.values()])


def test_resuming_adds_no_prompts_in_flight_and_no_staleness(asynchronous):
    assert asynchronous.tally()["most_untrained"] == 2 * BATCH  # the step's batch, and the one that is started early
    assert 0 < fmean(step["training/off_policy/trajectory_staleness/mean"] for step in asynchronous.steps) < 1.25


def test_stale_rows_are_corrected_and_none_is_dropped(asynchronous):
    weights = [step["grpo/rollout_weight"] for step in asynchronous.steps]
    assert any(abs(weight - 1) > 1e-4 for weight in weights) and all(0.5 < weight < 1.5 for weight in weights)
    assert not any(step.get("training/off_policy/evicted_samples") for step in asynchronous.steps)


def test_dynamic_sampling_stops_at_its_budget(sync):
    assert "Dynamic sampling stopped after 4 rounds: of 16 prompts" in sync.last.stderr
    assert all(step["grpo/overlong_penalty"] >= 0.5 for step in sync.steps)


def test_dynamic_sampling_trains_on_no_tied_group(separate_async):
    assert any(step["grpo/filtered_share"] > 0 for step in separate_async.steps)
    assert set(separate_async.tally()["trained"]) <= set(separate_async.mixed)


def test_an_allocator_sizes_the_groups_of_an_asynchronous_run(colocate_async):
    assert any("grpo/group_size_max" in step for step in colocate_async.steps)
    assert all(step["grpo/tokens_saved_share"] > 0 for step in colocate_async.steps)


def test_separate_async_scores_later_updates_by_the_steps_first_weights(separate_async):
    assert all(step["actor/ppo_kl"] != 0 for step in separate_async.steps[:2])
