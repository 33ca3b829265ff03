"""The two roles around a buffer, with numbers for weights."""

import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from greenroom.core.rollouts.buffer import open_buffer
from greenroom.core.rollouts.synchronizer import Synchronizer, staleness_bound
from greenroom.core.rollouts.types import ExperienceBatch
from greenroom.core.schema.exploration import ExplorationKeys

STEPS = 12


@settings(max_examples=60)
@given(
    st.sampled_from(["fixed", "dynamic_by_explorer", "dynamic_by_trainer"]),
    st.integers(1, 4),
    st.integers(0, 3),
    st.none() | st.integers(0, 4),
    st.integers(0, 5),
)
def test_any_schedule_resumed_anywhere_ends_within_its_bound(style, interval, offset, bound, done):
    bound = None if style == "fixed" else bound
    keys = ExplorationKeys(sync_style=style, sync_interval=interval, sync_offset=offset, max_staleness=bound)
    synchronizer, steps = Synchronizer(keys, {}, done, lambda _: None), range(done + 1, STEPS + 1)

    def explore():
        for step in steps:
            version, weights = synchronizer.weights_for(step)
            synchronizer.put(ExperienceBatch(step=step, version=weights if weights == version else -99, groups=[]))

    explorer = threading.Thread(target=explore, daemon=True)
    explorer.start()
    for step in steps:
        batch, state = synchronizer.take(step, lambda step=step: step - 1, lambda: None)
        assert batch.step == step and 0 <= step - 1 - batch.version == state.policy_lag <= staleness_bound(keys)
    explorer.join()


@pytest.mark.parametrize("storage", ["sql", "file"])
def test_a_buffer_reopens_with_only_what_the_checkpoints_weights_could_have_played(tmp_path, storage):
    buffer = open_buffer(storage, tmp_path, 0)
    for step, version in ((3, 2), (4, 2), (5, 3), (6, 4)):
        buffer[step] = ExperienceBatch(step=step, version=version, groups=[])
    (tmp_path / "7.json").write_text('{"step": 7, "ver')
    reopened = open_buffer(storage, tmp_path, 3)
    assert {step: batch.version for step, batch in reopened.items()} == {4: 2, 5: 3}
