"""The checks for losses."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from grpo_plugins.api.tokens import Tokens
from grpo_plugins.core.method import weighted_sum
from grpo_plugins.testing.suite import STEP, Columns, Fault, Suite, close, expect

Case = dict[str, Tensor]
TRAIT_OF = {"ref_log_probs": "reference", "teacher_log_probs": "teacher", "entropy": "entropy"}
COLUMN = "column/"
LENGTHS = [12, 7, 1, 10, 4, 12]
ADVANTAGES = [1.3, -0.7, 2.0, 0.0, -1.9, 0.4]


def _case() -> Case:
    """Ratios on both sides of the usual clips, uneven lengths, and a tool's tokens inside one response."""
    noise = torch.rand(5, len(LENGTHS), max(LENGTHS), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask[0, 3:5] = False
    old = -1 - 3 * noise[0]
    return {
        "log_probs": old + 1.4 * (noise[1] - 0.5),
        "old_log_probs": old,
        "advantages": torch.tensor(ADVANTAGES, dtype=torch.float64)[:, None].expand_as(old),
        "mask": mask,
        "ref_log_probs": old + noise[2] - 0.5,
        "rollout_log_probs": old + 0.2 * (noise[3] - 0.5),
        "entropy": 3 * noise[4],
        "teacher_log_probs": old + 2 * (noise[2].flip(1) - 0.5),
    }


class LossChecks(Suite):
    CHECKS: ClassVar[tuple[str, ...]] = (
        *Suite.CHECKS,
        *("extremes", "gradient", "finite_differences", "direction", "other_rows", "padding", "reports", "device"),
        *("zero_at_zero_advantage", "follows_teacher"),
    )
    ARGUMENTS = ("tokens",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.read: set[str] = set()

    def runs(self) -> None:
        expect(self.apply(self.case()).isfinite().all(), "its loss or gradient is not finite on ordinary tokens.")

    def repeatable(self) -> None:
        expect(
            torch.equal(self.apply(self.case()), self.apply(self.case())),
            "two calls on the same tokens differ. Keep no state between calls, and draw no random numbers.",
        )

    def declarations(self) -> None:
        super().declarations()
        case = self.case()
        expect(
            not getattr(self.traits, "ignores_old_policy", False)
            or close(self.apply(case | {"old_log_probs": case["log_probs"]}), self.apply(case)),
            "it depends on the old log-probs. Remove ignores_old_policy=True.",
        )
        expect(
            not getattr(self.traits, "ignores_advantages", False)
            or close(self.apply(case | {"advantages": -case["advantages"]}), self.apply(case)),
            "it depends on the advantages. Remove ignores_advantages=True.",
        )
        for name, trait in TRAIT_OF.items():
            if getattr(self.traits, trait):
                expect(name in self.read, f"it never reads tokens.{name}, which costs time. Remove {trait}=True.")
            else:
                expect(name not in self.read, f"it reads tokens.{name}. Add @declare({trait}=True).")

    def extremes(self) -> None:
        case = {name: values.float() for name, values in self.case().items()}
        old = case["old_log_probs"]
        overflow, guard = "Use tokens.ratio or bounded_exp, not exp.", "Guard each divisor, root and logarithm."
        edits: dict[str, tuple[Case, str]] = {
            "the ratio is exactly 1": ({"log_probs": old, "ref_log_probs": old}, guard),
            "every advantage is 0": ({"advantages": 0 * old}, guard),
            "the entropy is 0": ({"entropy": 0 * old}, guard),
            "a token's probability is 1": ({"log_probs": 0 * old, "old_log_probs": 0 * old}, guard),
            "a row has no tokens": ({"mask": case["mask"].index_fill(0, torch.tensor(0), False)}, guard),
            "the log-ratio is 100": ({"old_log_probs": old - 100, "ref_log_probs": old - 100}, overflow),
            "the teacher agrees with the policy": ({"log_probs": old, "teacher_log_probs": old}, guard),
            "the teacher's log-prob is 100 lower": ({"teacher_log_probs": old - 100}, overflow),
            "the log-ratio is -100": ({"log_probs": old - 100}, overflow),
        }
        for when, (edit, advice) in edits.items():
            finite = self.apply(case | edit).isfinite().all()
            expect(finite, f"its loss or gradient is not finite when {when}. {advice}")

    def gradient(self) -> None:
        expect(
            self.apply(self.case())[1:].any(),
            "it has no gradient. Build it from tokens.log_probs, log_ratio or ratio, and do not detach them.",
        )

    def finite_differences(self) -> None:
        if self.traits.stops_gradient:
            return
        case, step = self.case(), 1e-6
        gradient = self.apply(case)[1]
        for row, column in case["mask"].nonzero().tolist():
            nudge = torch.zeros_like(gradient)
            nudge[row, column] = step
            up, down = (self.total(case | {"log_probs": case["log_probs"] + sign * nudge}) for sign in (1, -1))
            slope = (up - down) / (2 * step)
            expect(
                abs(slope - gradient[row, column]) <= 1e-5 * gradient.abs().max() + 1e-8,
                f"autograd gives {gradient[row, column]:.6g} where the loss's slope is {slope:.6g}. Look for a detach, "
                ".item() or cast to float32. If it stops the gradient on purpose, as CISPO does, declare "
                "stops_gradient=True, or skip this check.",
            )

    def direction(self) -> None:
        case = self.case()
        # With no gap to the old policy, the reference or the teacher, only the policy term has a gradient.
        case |= dict.fromkeys(("log_probs", "ref_log_probs", "teacher_log_probs"), case["old_log_probs"])
        good, bad = (self.apply(case | {"advantages": torch.full_like(case["log_probs"], a)})[1].sum() for a in (1, -1))
        expect(
            good <= bad + 1e-9,
            "descending it makes responses with a positive advantage less likely. Return minus the objective.",
        )

    def follows_teacher(self) -> None:
        case = self.case()
        case["log_probs"] = old = case["old_log_probs"]
        liked, disliked = (self.apply(case | {"teacher_log_probs": old + gap})[1].sum() for gap in (0.1, -0.1))
        expect(
            liked <= disliked + 1e-9,
            "descending it makes the tokens that the teacher prefers less likely. Turn the sign of the gap round.",
        )

    def other_rows(self) -> None:
        case = self.case()
        alone = [self.apply({name: values[[row]] for name, values in case.items()}) for row in range(len(LENGTHS))]
        expect(
            close(torch.cat(alone, dim=1), self.apply(case)),
            "a row's loss depends on the other rows, so the gradient would change with the micro-batch split. "
            "Reduce along dim=1 only.",
        )

    def padding(self) -> None:
        case, extra = self.case(), 29
        wider = self.apply({name: torch.nn.functional.pad(values, (0, extra)) for name, values in case.items()})
        expect(
            close(wider[..., :-extra], self.apply(case)),
            "a row's loss depends on the padded width, which differs between micro-batches. "
            "Count tokens with tokens.mask.sum(1), and leave masked tokens out of means and ranks.",
        )

    def reports(self) -> None:
        case, names = self.case(), set()
        for edit in ({}, {"log_probs": case["old_log_probs"]}, {"advantages": 0 * case["advantages"]}):
            self.watched(tokens := self.tokens(case | edit))
            names.add(frozenset(tokens.reports))
        expect(len(names) == 1, "it reports a name on some calls only, so ranks would disagree. Always report it.")

    def device(self) -> None:
        # PyTorch's meta device stands in for a GPU: it too refuses to mix with CPU tensors.
        try:
            self.part(self.tokens({name: values.to("meta") for name, values in self.case().items()}))
        except Exception as error:  # it holds no data, so it also refuses what a GPU would run
            if "device" in str(error) and "cpu" in str(error):
                raise Fault("it makes a tensor on the CPU. Pass device=tokens.mask.device.") from None

    def zero_at_zero_advantage(self) -> None:
        case, signals = self.case(), self.traits.signal_columns
        case |= {COLUMN + name: 0 * case["log_probs"] for name in (self.traits.columns if signals is None else signals)}
        expect(
            not self.traits.zero_at_zero_advantage or not self.apply(case)[:, ADVANTAGES.index(0.0)].any(),
            "a row with advantage 0 has a loss or a gradient, which skipping such rows would lose. "
            "Remove zero_at_zero_advantage=True, or name the columns that cause it in signal_columns.",
        )

    def case(self) -> Case:
        """Return example tokens.

        Each declared column is under `column/NAME`, going through its examples token by token.
        """
        case = _case()
        for name in self.traits.columns:
            examples = torch.cat([torch.as_tensor(each).double().flatten() for each in self.examples[name]])
            case[COLUMN + name] = examples[torch.arange(case["mask"].numel()) % len(examples)].view_as(case["mask"])
        return case

    def tokens(self, case: Case) -> Tokens:
        columns = {name.removeprefix(COLUMN): values for name, values in case.items() if name.startswith(COLUMN)}
        tensors: dict[str, Any] = {name: values for name, values in case.items() if not name.startswith(COLUMN)}
        return Tokens(**tensors, columns=Columns(columns, self.columns_read), step=STEP)

    def per_token(self, tokens: Tokens) -> Tensor:
        losses = self.watched(tokens)
        self.read |= vars(tokens).keys() & {*TRAIT_OF, "rollout_log_probs"}  # cached properties, set when read
        expect(
            isinstance(losses, Tensor) and losses.shape == tokens.mask.shape,
            "it must return one loss per token, shaped like tokens.mask. Do not reduce: grpo.aggregation does that.",
        )
        return losses

    def total(self, case: Case) -> float:
        tokens = self.tokens(case)
        return float(weighted_sum(self.per_token(tokens), tokens.mask, torch.ones(len(tokens.mask))))

    def apply(self, case: Case) -> Tensor:
        """`[3, rows, width]`: the losses, and the gradients of their sum by the log-probs and by the entropy."""
        leaves = {name: case[name].clone().requires_grad_() for name in ("log_probs", "entropy")}
        tokens = self.tokens(case | leaves)
        losses = torch.where(tokens.mask, self.per_token(tokens), 0.0)
        if losses.requires_grad:
            losses.sum().backward()
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves.values()]
        return torch.stack([losses.detach(), *gradients])

    def inputs(self, *arguments: Any) -> dict[str, Any]:
        names = ["log_probs", "old_log_probs", "advantages", "mask", "log_ratio", "ratio"]
        return {f"tokens.{name}": getattr(arguments[0], name) for name in [*names, *sorted(self.read)]}


class CorrectionChecks(LossChecks):
    CHECKS = (*Suite.CHECKS, "extremes", "not_negative", "other_rows", "padding", "reports", "device")

    def not_negative(self) -> None:
        expect((self.apply(self.case())[0] >= 0).all(), "a weight is below 0, which would turn the gradient round.")
