"""A run that learns from Atropos, from the command line."""

from tests.support.atropos import AtroposStandIn, group
from tests.support.engines import eventually


def test_a_run_needs_no_file_shows_the_queue_and_can_be_repeated(client, cli, text, tiny_base):
    client.add_archetype("a", base=tiny_base, quantization="none")
    with AtroposStandIn() as atropos:
        atropos.queued = 2
        keys = ("environment=atropos", f"environment_options.url={atropos.url}", "max_steps=1")
        run = cli("train", "a", "--method", "grpo", *(word for key in keys for word in ("--set", key)), "--detach")[
            "run"
        ]
        queue = eventually(lambda: (cli("run", "show", run)["exploration"] or {}).get("atropos"))
        assert (queue["url"], queue["groups"], queue["published_step"]) == (atropos.url, 2, 0)
        assert "and 2 groups · Published step 0\nWaiting for a batch of 16" in text("run", "show", run).out
        atropos.batches.append([group()] * 4)
        client.wait_for_run(run)
        atropos.queued = 0
        again = cli("run", "again", run, "--detach")["run"]
        eventually(lambda: (cli("run", "show", again)["exploration"] or {}).get("atropos"))
        atropos.batches.append([group()] * 4)
        assert client.wait_for_run(again).version == "v1.0.1"
