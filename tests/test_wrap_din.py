"""The example that puts `TimeStream` in front of another library's DIN."""

import runpy
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score


def test_a_trained_din_is_unchanged_at_the_start_and_better_after_fine_tuning():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "wrap_din.py"))
    label, scores = example["main"]()
    torch.testing.assert_close(scores["wrapped"], scores["DIN"], atol=1e-6, rtol=0)
    assert torch.equal(scores["DIN afterwards"], scores["DIN"])
    before, after = (roc_auc_score(label, scores[name]) for name in ("DIN", "fine-tuned"))
    assert before > 0.6
    assert after > before + 0.03
