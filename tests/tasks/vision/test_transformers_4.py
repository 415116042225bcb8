import pytest

from tests.export.test_transformers_4 import assert_versions_agree, load_under_transformers_4
from tests.support.jobs import run_tiny
from tests.tasks.vision.support import VISION_MODELS, vision_job


@pytest.mark.slow
def test_transformers_4_and_5_give_the_same_logits_and_ids(tmp_path):
    for name in VISION_MODELS:
        assert run_tiny(vision_job(tmp_path / name, name, training__steps=1)) == 0
    load_under_transformers_4(tmp_path)
    for name in VISION_MODELS:
        assert_versions_agree(tmp_path / name / "run")
