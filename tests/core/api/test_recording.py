"""Traffic on /v1 as trajectories."""

ASKED = [
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three"},
]


def test_only_an_archetype_that_is_recording_keeps_its_replies_and_they_can_be_rewarded_by_id(client, api, tiny_base):
    client.add_archetype("ada", base=tiny_base, quantization="none")
    how = {"model": "ada", "max_tokens": 4, "seed": 1}
    api.chat.completions.create(messages=ASKED, **how)
    assert client.trajectories().total == 0

    client.edit_archetype("ada", recording=True)
    whole = api.chat.completions.create(messages=ASKED, n=2, user="caller", **how)
    first, second = client.trajectory(whole.id), client.trajectory(f"{whole.id}-1")
    assert [one.messages[-1]["content"] for one in (first, second)] == [c.message.content for c in whole.choices]
    assert first.messages[:3] == [ASKED[0], ASKED[1] | {"weight": 0}, ASKED[2]]
    assert (first.archetype, first.agent_id, first.source, first.total_reward) == ("ada", "caller", "api", None)
    assert first.scenario_id == second.scenario_id is not None
    assert first.steps[0].llm_calls[0].model_version == "base"
    assert client.reward_trajectory(whole.id, 1).total_reward == 1

    chunks = list(api.chat.completions.create(messages=ASKED, stream=True, metadata={"scenario_id": "s"}, **how))
    streamed = client.trajectory(chunks[0].id)
    assert (streamed.scenario_id, streamed.messages) == ("s", first.messages)
    continued = client.trajectory(api.completions.create(prompt="Once", **how).id)
    assert (continued.opening, continued.is_training_data) == ("Once", False)
    assert client.trajectories().total == 4
