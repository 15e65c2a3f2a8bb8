"""A teacher of another architecture, depth and width on the learner's own ranks."""

import pytest
from engines.recording import assert_same_gradients
from engines.teacher_cases import SPLITS
from support.gradient_cases import make_rows
from support.models import larger_model
from support.teacher_cases import assert_scored_as_plain

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", ["fsdp", "lora", *SPLITS])
def test_its_log_probs_are_those_of_transformers(learners, case):
    assert_scored_as_plain(learners[f"teacher/{case}"], larger_model(), make_rows())


@pytest.mark.parametrize("split", SPLITS)
def test_megatron_gives_fsdps_gradient(learners, split):
    assert_same_gradients(learners[f"teacher/{split}"], learners["teacher/fsdp"])
