"""One step of a recipe through verl's own command, for `make test-newest`."""

from support.runs import train


def test_a_recipe_takes_a_step(tmp_path):
    [step] = train(tmp_path, "dapo", "grpo.kl=k3", "trainer.total_training_steps=1").ok().steps()
    assert 0 < step["actor/grad_norm"] < float("inf")
    assert step["grpo/failed_rows"] == 0
