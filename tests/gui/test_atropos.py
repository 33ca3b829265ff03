"""A run that learns from Atropos, on the Training page."""

from tests.support.atropos import AtroposStandIn, group


def test_a_run_is_set_up_without_data_and_shows_the_queue(client, two_archetypes, user):
    with AtroposStandIn() as atropos:
        fields = user.go("Training").form.recipe
        user.click("GRPO")
        user.click("exact")
        user.pick("Environment", "atropos")
        user.sees("needs its API server's address")
        assert not {"rewards", "sync_method", "vllm_server_base_url"} & set(fields.values)
        user.type("url", atropos.url)
        user.type("Steps", "2")
        user.sees("A step is 16 sequences")
        atropos.queued, atropos.batches = 3, [[group()] * 4]
        user.click("Start training")
        user.sees("Queue 0 steps and 3 groups · Published step 1")
        user.sees("Waiting for a batch of 16 sequences from environments that play ada@training")
        atropos.batches.append([group()] * 4)
        user.sees("Final averages: atropos 0.375")
