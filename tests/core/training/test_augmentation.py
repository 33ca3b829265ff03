"""Varying the texts of scarce labelled rows."""

from greenroom.core.data.rendering import IGNORED, Example
from greenroom.core.schema.recipe import Recipe
from greenroom.core.training.stage_data import StageData, StepSampler

START, END = [1, 2, 3], [4, 5]


def row(label, number):
    prompt = [*START, *range(100 * label + 10 * number, 100 * label + 10 * number + 8), *END]
    return Example([*prompt, label, 6], [IGNORED] * len(prompt) + [label, 6])


def test_only_the_text_changes_within_its_own_labels_words_and_a_resumed_run_sees_the_same():
    rows = [row(label, number) for label in (7, 8) for number in range(4)]
    data = StageData(Recipe(augment=True), 40, rows, [], [], is_continued=False)
    steps = list(StepSampler(data, 0))
    assert steps[25:] == list(StepSampler(data, 25))
    varied = [one for step in steps for one in step]
    assert 0.15 < sum(one in rows for one in varied) / len(varied) < 0.35
    for one in varied:
        *prompt, label, _ = one.input_ids
        assert (prompt[:3], prompt[-2:], one.labels) == (START, END, [IGNORED] * len(prompt) + [label, 6])
        assert {token // 100 for token in prompt[3:-2]} == {label}
        assert len(prompt) <= 13
    assert any(len({token // 10 for token in one.input_ids[3:-4]}) == 2 for one in varied)
