"""A user's recipe file, as every host reads it. tests/cli has the keys inside verl's sections."""

import pytest
from omegaconf import OmegaConf

from grpo_plugins import ConfigError, Method
from grpo_plugins.core.recipe_files import load_recipe

CLEAN = "defaults: [dapo]\ngrpo:\n  loss: abc  # café\n  options:\n    abc: {eps1: 0.28}\n"
NAMES = "".join(f"ka{n}: a{n}\n" for n in range(15))
ANCHOR_BOMB = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(9))


def references(count, value):
    """A recipe in which each variable refers to the one before it, as `value` spells that."""
    lines = [f"a{n + 1}: {value.replace('@', f'a{n}')}\n" for n in range(count)]
    return "".join(["a0: x\n", *lines, f"grpo: {{loss: '${{a{count}}}'}}"])


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
        return Method.from_recipe(tmp_path / "mine.yaml")

    return from_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("default: [dapo]\ngrpo: {loss: abc}", "no setting default. Did you mean defaults"),
        ("Defaults: [dapo]", "Did you mean defaults"),
        ("defaults: [dapo, abc_grpo]", "extends dapo and abc_grpo"),
        ("defaults: [papers/dapo, {/recipe: grpo}]", "extends dapo and grpo"),
        ("defaults: [grpo, {tsak: math}]", "no tsak 'math'"),
        ("defaults: [{recipe: grpo, task: math}]", "must be a list of names"),
        ("grpo:\n  loss: abc\noptions:\n  abc: {eps1: 0.3}", "Did you mean grpo.options"),
        ("grpo:\n  options:\n  abc: {eps1: 0.3}", "(?s)grpo.options is empty.*Did you mean grpo.options.abc"),
        ("defaults: [grpo]\nloss: abc", "Did you mean grpo.loss"),
        ("defaults: [grpo]\ngrpo.loss: abc", "write grpo.loss as `grpo: {loss: ...}`"),
        ("defaults: [grpo]\ngpro: {loss: abc}", "Did you mean grpo"),
        ("defaults: [grpo]\nsizing: {node: 4}", "Did you mean sizing.nodes"),
        ("defaults: [grpo]\ntrainer:", "section trainer is empty"),
        ("defaults: [grpo]\nxyz: 1", r"new_keys: \[xyz\]"),
        ("defaults: [grpo]\n7: 1", "no setting 7"),
        ("grpo: {}\nnew_keys: xyz", "must be a list"),
        ("grpo: {loss: abc}\ngrpo: {kl: k3}", "duplicate key grpo"),
        ("'grpo: {}'", "must be a mapping"),
        pytest.param(ANCHOR_BOMB, "more than 10,000", id="anchors"),
        pytest.param("grpo: &a {options: *a}", "contains itself", id="cycle"),
        pytest.param("grpo: " + "[" * 30 + "]" * 30, "20 levels", id="deep"),
        pytest.param("grpo: " + "{a: " * 5000 + "}" * 5000, "20 levels", id="deeper than Python's stack"),
        pytest.param("#" * 2**21, "1 MiB", id="large"),
        ("grpo: {loss: '${grpo.kl}', kl: '${grpo.loss}'}", "circle, grpo.loss -> grpo.kl -> grpo.loss"),
        ("grpo: {loss: abc}\ndata: {train_files: '${.val_files}', val_files: ['${data}']}", "circle"),
        ("a: ${a}\ndefaults: ['${a}']", "circle"),
        ("defaults: [grpo, {task: '${nowhere}'}]", "nowhere"),
        ("defaults: [grpo]\ngrpo: {estimator: '${algorithm.adv_estimator}'}", "circle"),
        pytest.param(references(15, "'${@}${@}${@}'"), "more than 5,000", id="references that multiply"),
        pytest.param(references(9, "['${@}', '${@}', '${@}']"), "more than 5,000", id="lists that multiply"),
        pytest.param(references(15, "'${oc.select:@,1}${.@}${ @ }'"), "more than 5,000", id="other spellings"),
        pytest.param(NAMES + references(15, "'${${k@}}${${k@}}'"), "more than 5,000", id="keys from references"),
        pytest.param(references(300, "'${@}'"), "chain of more than 20", id="a long chain"),
        pytest.param("grpo: {loss: '" + "${" * 200 + "x" + "}" * 200 + "'}", "8 levels", id="nested references"),
        pytest.param("grpo: {loss: '" + "${oc.env:A,${b}}" * 50_000 + "'}", "5,000", id="many references"),
    ],
)
def test_a_mistake_is_refused_by_name(load, text, message):
    with pytest.raises(ConfigError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (f"---\n{CLEAN}...\n", "utf-8"),
        (CLEAN.replace("[dapo]", "[_self_, recipe/dapo, /machine: megatron]"), "utf-8"),
        (CLEAN.replace("[dapo]", "[dapo, override /model_engine: megatron]"), "utf-8"),
        ("wide: 0.28\n" + CLEAN.replace("0.28", "'${wide}'"), "utf-8"),
        ("size: s\nby: {s: 0.28}\n" + CLEAN.replace("0.28", "'${by.${size}}'"), "utf-8"),
        ("x-clip: &clip {eps1: 0.28}\n" + CLEAN.replace("{eps1: 0.28}", "{<<: *clip}"), "utf-8"),
        (CLEAN + "new_keys: [sandbox]\nsandbox: {port: 1}", "utf-8"),
        (CLEAN + "data: {custom_cls: {path: mine.py}}\nmy_environment: {port: 1}", "utf-8"),
    ],
)
def test_other_spellings_give_the_same_method(load, text, encoding):
    method = load(text, encoding)
    assert (method.config.shapers, method.parts.loss.options["eps1"]) == (["overlong"], 0.28)


@pytest.mark.parametrize(
    ("paper", "prompts", "responses_per_update", "epochs"),
    [("dr_grpo", 128, 128, 20), ("abc_grpo", 256, 512, 5), ("ta_grpo", 64, 1024, 2)],
)
def test_a_paper_takes_as_many_steps_as_its_authors_script(paper, prompts, responses_per_update, epochs):
    recipe, method = load_recipe(f"papers/{paper}"), Method.from_recipe(f"papers/{paper}")
    responses = prompts * OmegaConf.select(recipe, "actor_rollout_ref.rollout.n") * method.group_factor
    assert (recipe.data.train_batch_size, recipe.trainer.total_epochs) == (prompts, epochs)
    assert responses / method.config.updates_per_rollout == responses_per_update
